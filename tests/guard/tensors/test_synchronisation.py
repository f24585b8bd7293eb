"""On the meta device a tensor has no values, so whatever would wait for one is seen."""

import pytest

pytest.importorskip("torch", reason="needs an engine's torch: make test-guard")

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kvfence.guard.old_sweep import Sweep
from kvfence.guard.readback import Readback
from tests.guard.tensors.support import noise, sealer_of

META, aten = torch.device("meta"), torch.ops.aten
NO_INTEGERS_ON_CUDA = {aten.mv, aten.mm, aten.bmm, aten.dot, aten.addmv, aten.addmm}


class Accelerator(TorchDispatchMode):
    """Counts the copies that wait for a stream. A download gives zeros, which mean "all well"."""

    def __init__(self):
        super().__init__()
        self.waits = self.calls = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        self.calls += 1
        assert operation.overloadpacket not in NO_INTEGERS_ON_CUDA
        if operation is aten._to_copy.default:
            source, target = args[0].device, kwargs.get("device") or args[0].device
            self.waits += source != target and (source == META or not kwargs.get("non_blocking"))
            if source == META != target:
                return torch.zeros_like(args[0], device=target)
        elif operation is aten.copy_.default:
            self.waits += args[0].device != args[1].device
        return operation(*args, **kwargs)


@pytest.mark.parametrize("indices_on_host", [False, True])
def test_a_step_with_everything_in_it_waits_once(indices_on_host):
    sealer, readback, alarms = sealer_of(noise(META), chunk_bytes=96), Readback(), []
    sweep = Sweep(sealer, 200)
    pages = torch.arange(12, device="cpu" if indices_on_host else META)
    with Accelerator() as accelerator:
        reading = sealer.read(pages[:10])
        readback.later(reading.digests, len)
        sweep.watch("a", reading)
        sweep.moved("a", pages)
        sealer.pool.wipe(pages[11:])
        sweep.step(readback, alarms.append)
        sweep.everything(["a"], readback, alarms.append)
        assert accelerator.waits == 0
        readback.flush()
        readback.flush()
    assert (accelerator.waits, alarms) == (1, [])


def test_the_stand_in_notices_a_wait():
    values = torch.arange(3, device=META)
    with Accelerator() as accelerator:
        values.cpu()
        torch.arange(3).to(META)
        for hidden in (
            values.sum().item,
            values.nonzero,
            values.unique,
            lambda: values[values > 0],
        ):
            with pytest.raises(RuntimeError):
                hidden()
    assert accelerator.waits == 2


def test_each_result_goes_to_its_own_callback_as_it_was(device):
    readback, found = Readback(), []
    values = [torch.tensor(each, device=device) for each in ([[1, 2], [3, 4]], True, [], [-5])]
    for value in values:
        readback.later(value, lambda part: found.append(part.tolist()))
        value.zero_()
    readback.flush()
    assert found == [[1, 2, 3, 4], [1], [], [-5]]
