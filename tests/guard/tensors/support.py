"""What the tensor tests share."""

import torch

from kvfence.guard.digest import Pool
from kvfence.guard.readback import Readback
from kvfence.guard.seal import Binding, PageSealer, as_bytes

KEY = b"the key that the nodes share"
BINDING = Binding("request", [5, 6, 7], "salt", 3, "rank 0")


def noise(device, count=3, shape=(32, 24)):
    return [torch.randint(256, shape, dtype=torch.uint8).to(device) for _ in range(count)]


def sealer_of(buffers, key=KEY, **options):
    return PageSealer(Pool(buffers, key), key, **options)


def digests_of(sealer, rows):
    return as_bytes(sealer.read(torch.as_tensor(rows)).digests.cpu())


def seal_of(sealer, rows, binding=BINDING):
    return sealer.seal(binding, digests_of(sealer, rows))


def reported(check):
    """The requests that `check(readback, report)` reports."""
    readback, found = Readback(), set()
    check(readback, found.add)
    readback.flush()
    return found
