"""Digests and wipes items of KV buffers, with the backend that suits their device."""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any, Protocol

import numpy as np
import torch

from kvfence.guard.digest import function
from kvfence.guard.digest.cpu import CpuBackend
from kvfence.guard.digest.device import TorchBackend, view
from kvfence.guard.digest.plan import Buffer, Extent, Plan, Region, checked

_ANY_ITEM = 1 << 62


class Backend(Protocol):
    def prepare(self, extents: list[Extent], factors: np.ndarray) -> Any:
        """Whatever `start` needs to read these extents, none of which is empty."""

    def start(self, reads: list[tuple[Any, np.ndarray]], after: Any) -> tuple[np.ndarray, Any]:
        """All the reads' digests as int64, and the event until which they are unfinished."""

    def wipe(self, extents: list[Extent], items: np.ndarray | torch.Tensor) -> None: ...


class Pending:
    """Digests on their way to the host."""

    def __init__(self, digests: list[np.ndarray], done: Any, plans: list[Plan]) -> None:
        self._digests, self._done = digests, done
        self._plans = plans  # and so their memory, while it is being read

    def ready(self) -> bool:
        return self._done is None or bool(self._done.query())

    def result(self) -> list[np.ndarray]:
        """For each read, one uint64 for each item. Waits for the device."""
        if not self.ready():
            self._done.synchronize()
        return self._digests


class Digester:
    """An item's digest depends only on the key and on each region's bytes, in order.

    It is no cryptographic hash, and does not bind lengths: a caller puts it under an HMAC.
    """

    def __init__(
        self,
        key: bytes,
        device: torch.device,
        backend: Callable[[np.ndarray, torch.device], Backend] | None = None,
    ) -> None:
        self.device = torch.empty(0, device=device).device  # with its index, for other threads
        self._key = key
        self._backend = (backend or _best_backend(self.device))(function.matrix(key), self.device)
        self._whole: dict[tuple[Buffer, ...], list[Extent]] = {}

    def plan(self, regions: Sequence[Region]) -> Plan:
        extents = _extents(regions)
        factors = function.factors(self._key, sum(each.blocks for each in extents))
        return Plan(
            tuple(regions),
            sum(each.size for each in extents),
            min((each.items for each in extents), default=_ANY_ITEM),
            self._backend.prepare(extents, factors) if extents else None,
        )

    def start(self, reads: Sequence[tuple[Plan, np.ndarray]], after: Any = None) -> Pending:
        """Digest these items of each plan, from any thread. On a GPU it is one launch, unawaited.

        It reads after the event `after`, or else after what the caller's stream holds now.
        """
        wanted = [(plan.prepared, checked(items, plan.items)) for plan, items in reads]
        work = [(prepared, items) for prepared, items in wanted if prepared and len(items)]
        found, done = self._backend.start(work, after) if work else (np.empty(0, np.int64), None)
        digests, found = [], found.view(np.uint64)
        for prepared, items in wanted:
            count = len(items) if prepared else 0
            digests.append(found[:count] if prepared else np.zeros(len(items), np.uint64))
            found = found[count:]
        return Pending(digests, done, [plan for plan, _ in reads])

    def wipe(self, buffers: Sequence[Buffer], items: np.ndarray | torch.Tensor) -> None:
        """Zero these items, on the caller's stream."""
        if (extents := self._whole.get(key := tuple(buffers))) is None:
            extents = self._whole[key] = _extents([Region(each) for each in buffers])
        if not isinstance(items, torch.Tensor) or items.is_cpu:
            limit = min((each.items for each in extents), default=_ANY_ITEM)
            items = checked(np.asarray(items), limit)
        if len(items):
            self._backend.wipe(extents, items)

    def view(self, region: Region) -> torch.Tensor:
        """The region's own memory, as int8 [item, run, byte]."""
        return view(region.extent(), self.device)


def _extents(regions: Sequence[Region]) -> list[Extent]:
    return [extent for region in regions if (extent := region.extent()).size]


def _best_backend(device: torch.device) -> Callable[[np.ndarray, torch.device], Backend]:
    if device.type == "cpu":
        return CpuBackend
    if device.type == "cuda" and find_spec("triton"):  # ROCm's devices have this type too
        from kvfence.guard.digest.kernel import TritonBackend

        return TritonBackend
    return TorchBackend
