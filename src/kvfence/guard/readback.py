"""Brings the results of tensor work to the host together, in one synchronisation."""

from collections.abc import Callable

import numpy as np
import torch


class Readback:
    def __init__(self) -> None:
        self._pending: list[tuple[torch.Tensor, Callable[[torch.Tensor], object]]] = []
        self._copied: list[torch.Event] = []

    def later(self, value: torch.Tensor, then: Callable[[torch.Tensor], object]) -> None:
        """At the next `flush`, call `then` with the value as a flat int64 tensor on the host."""
        self._pending.append((value.reshape(-1).to(torch.int64, copy=True), then))

    def start(self) -> None:
        """Begin to copy what is pending, so that `flush` does not wait for work queued after it."""
        if remote := [(value, then) for value, then in self._pending if value.is_cuda]:
            values, thens = zip(*remote, strict=True)
            host = torch.cat(values).to("cpu", non_blocking=True)
            self._copied.append(torch.cuda.current_stream(values[0].device).record_event())
            self._pending = [each for each in self._pending if not each[0].is_cuda]
            self._pending += zip(host.split([len(each) for each in values]), thens, strict=True)

    def flush(self) -> None:
        while self._copied:
            self._copied.pop().synchronize()
        pending, self._pending = self._pending, []
        if not pending:
            return
        # An adapter may keep its tags on the host, beside seals on an accelerator.
        remote = [value for value, _ in pending if not value.is_cpu]
        parts = iter(
            torch.cat(remote).cpu().split([len(each) for each in remote]) if remote else ()
        )
        for value, then in pending:
            then(value if value.is_cpu else next(parts))


def to_device(values: list[int], device: torch.device) -> torch.Tensor:
    return _upload(torch.from_numpy(np.array(values, np.int64)), device)


def own_copy(indices: torch.Tensor, device: torch.device) -> torch.Tensor:
    """As int64 on `device`, in memory that the engine will not use again."""
    if indices.is_cpu:
        return _upload(indices.to(torch.int64, copy=True), device)
    return indices.to(device, torch.int64, copy=True)


def _upload(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A plain copy to CUDA waits for the stream, as may any from memory that is not pinned."""
    if torch.device(device).type == "cuda":
        values = values.pin_memory()
    return values.to(device, non_blocking=True)
