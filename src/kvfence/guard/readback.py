"""Brings the results of tensor work to the host together, in one synchronisation."""

from collections.abc import Callable

import torch


class Readback:
    def __init__(self) -> None:
        self._pending: list[tuple[torch.Tensor, Callable[[torch.Tensor], object]]] = []
        self.syncs = 0

    def later(self, value: torch.Tensor, then: Callable[[torch.Tensor], object]) -> None:
        """At the next `flush`, call `then` with the value as a flat int64 tensor on the host."""
        self._pending.append((value.reshape(-1).long(), then))

    def flush(self) -> None:
        pending, self._pending = self._pending, []
        if not pending:
            return
        self.syncs += 1
        values = [value for value, _ in pending]
        parts = torch.cat(values).cpu().split([value.numel() for value in values])
        for (_, then), part in zip(pending, parts, strict=True):
            then(part)


def to_device(values: list[int], device: torch.device) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int64).to(device, non_blocking=True)
