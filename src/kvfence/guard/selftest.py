"""Shows at start, on the engine's own device and buffers, that each check fires and can pass."""

from collections.abc import Hashable
from dataclasses import replace

import torch

from kvfence.guard.errors import GuardError
from kvfence.guard.readback import Readback
from kvfence.guard.seal import Binding, PageSealer, as_bytes
from kvfence.guard.sweep import Sweep
from kvfence.guard.tags import PageTags


def check_tags(device: torch.device) -> None:
    tags, readback = PageTags(4, device), Readback()
    pages = torch.arange(2, device=device)
    stale: list[Hashable] = []
    tags.allocated(pages)
    tags.expect("request", "scope", pages)
    for expected in ([], ["request"]):
        tags.check(readback, stale.append)
        readback.flush()
        _expect(stale == expected, "ownership tags")
        tags.freed(pages[1:])


def check_seals(sealer: PageSealer) -> None:
    """It flips a bit in the pool's last row and puts it back, so call it before any request."""
    pool, readback, sweep = sealer.pool, Readback(), Sweep(sealer, 0)
    rows, binding = torch.tensor([pool.rows - 1]), Binding("self-test", [1, 2], "salt")
    changed: list[Hashable] = []

    def digests() -> bytes:
        sweep.everything(["request"], readback, changed.append)
        readback.flush()
        return as_bytes(sealer.read(rows).digests.cpu())

    sweep.watch("request", sealer.read(rows))
    seal = sealer.seal(binding, digests())
    _expect(sealer.matches(binding, digests(), seal) and not changed, "seal")
    _expect(not sealer.matches(replace(binding, salt="other"), digests(), seal), "seal's binding")
    with torch.inference_mode():  # the engine may have made its buffers in that mode
        pool.buffers[-1][-1, -1:].bitwise_xor_(1)
        flipped = digests()
        pool.buffers[-1][-1, -1:].bitwise_xor_(1)
    _expect(not sealer.matches(binding, flipped, seal), "digest")
    _expect(bool(changed), "sweep")


def _expect(holds: bool, part: str) -> None:
    if not holds:
        raise GuardError(f"the self-test of the {part} failed")
