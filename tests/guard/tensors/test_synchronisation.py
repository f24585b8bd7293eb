"""What the GPU's backend asks of its device, seen through stand-ins for streams and the launch."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest

pytest.importorskip("triton", reason="needs an engine's triton: make test-guard")

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kvfence.guard.digest import Buffer, Digester, Region
from kvfence.guard.digest.kernel import TritonBackend
from kvfence.guard.sweep import Sweep

aten = torch.ops.aten
NO_DEVICE_WORK = {aten.empty, aten.slice, aten.detach}
SEAL = ["side stream", "async copy", "launch", "async copy", "record", "caller's stream"]


class Device(TorchDispatchMode):
    """Stands for `torch.cuda`, its streams and events, and the kernel. Its work never finishes."""

    def __init__(self):
        super().__init__()
        self.log = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation.overloadpacket in (aten._to_copy, aten.copy_):
            self.log.append(
                "async copy" if kwargs.get("non_blocking", args[2:]) else "blocking copy"
            )
        elif operation.overloadpacket not in NO_DEVICE_WORK:
            self.log.append(str(operation))
        return operation(*args, **kwargs)

    def noting(self, entry):
        return lambda *_, **__: self.log.append(entry)

    def __getitem__(self, grid):
        return self.noting("launch")

    def event(self):
        names = {"record": "record", "wait": "after the event", "synchronize": "the host waits"}
        return SimpleNamespace(query=bool, **{name: self.noting(names[name]) for name in names})

    @contextmanager
    def stream(self, _):
        self.log.append("side stream")
        yield
        self.log.append("caller's stream")

    def asked(self, work):
        self.log.clear()
        with self:
            work()
        return self.log


@pytest.fixture
def gpu(monkeypatch):
    device = Device()
    module = SimpleNamespace(
        Stream=lambda: SimpleNamespace(wait_stream=device.noting("after the caller's work")),
        Event=device.event,
        stream=device.stream,
        current_stream=id,
    )
    monkeypatch.setattr(torch, "get_device_module", lambda _: module)
    monkeypatch.setattr("kvfence.guard.digest.kernel.digest_kernel", device)
    device.digester = Digester(b"key", torch.device("cpu"), TritonBackend)
    device.buffers = [Buffer.of(torch.zeros((64, 512))) for _ in range(20)]
    return device


def test_both_forms_of_the_kernel_are_launched_at_start(gpu):
    assert gpu.log.count("launch") == 2


def test_a_seal_of_several_plans_is_one_upload_one_launch_and_one_copy_back(gpu):
    regions = [Region(each) for each in gpu.buffers]
    reads = [(gpu.digester.plan(regions[start::3]), np.arange(start, 40)) for start in range(3)]
    assert gpu.asked(lambda: gpu.digester.start(reads, gpu.event()).ready()) == [
        "after the event",
        *SEAL,
    ]
    assert gpu.asked(lambda: gpu.digester.start(reads).result())[-1] == "the host waits"


def test_the_sweep_never_waits_until_its_result_is_taken(gpu):
    sweep, pages = Sweep(gpu.digester, gpu.buffers, 1 << 16), np.arange(64)
    for work in (
        lambda: sweep.watch(pages),
        lambda: sweep.step().ready(),
        lambda: sweep.check(pages),
    ):
        assert gpu.asked(work) == ["after the caller's work", *SEAL]
    assert not gpu.asked(lambda: sweep.forget(pages))
    assert not gpu.asked(lambda: sweep.step().result())
