"""The digest on an accelerator: a side stream that never makes the host wait, and plain torch."""

from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from kvfence.guard.digest.function import BLOCK
from kvfence.guard.digest.plan import Extent

_GATHER = 1 << 24  # bytes at once, which take four times as many as floats
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.int8}


class DeviceBackend(ABC):
    """A job goes up in one copy, as [header, items, zeros], and its last part comes back in one."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module = torch.get_device_module(device)
        self._stream = (
            self._module.Stream() if device.type == "cpu" else self._module.Stream(device)
        )

    def start(self, reads: list[tuple[Any, np.ndarray]], after: Any) -> tuple[np.ndarray, Any]:
        header, count = self._header(reads), sum(len(items) for _, items in reads)
        staged = self._staging(len(header) + 2 * count)
        words = staged.numpy()
        np.concatenate(
            [np.array(header, np.int64), *(each for _, each in reads)], out=words[:-count]
        )
        words[-count:] = 0
        if after is None:
            self._stream.wait_stream(self._module.current_stream(self._device))
        else:
            after.wait(self._stream)
        done = self._module.Event()
        with self._module.stream(self._stream):
            job = staged.to(self._device, non_blocking=True, copy=True)
            self._compute(reads, job)
            staged[-count:].copy_(job[-count:], non_blocking=True)
            done.record(self._stream)
        return words[-count:], done

    def wipe(self, extents: list[Extent], items: np.ndarray | torch.Tensor) -> None:
        items = self._upload(items) if isinstance(items, np.ndarray) else items.flatten().long()
        with torch.inference_mode():  # the cached views may have been made in that mode
            for extent in extents:
                _words(extent, self._device).index_fill_(0, items, 0)

    def _header(self, reads: list[tuple[Any, np.ndarray]]) -> list[int]:
        return []

    @abstractmethod
    def _compute(self, reads: list[tuple[Any, np.ndarray]], job: torch.Tensor) -> None:
        """Add each item's digest to its zero."""

    def _constant(self, values: np.ndarray) -> torch.Tensor:
        """Made on the side stream, so that it is neither read too early nor reused too soon."""
        with self._module.stream(self._stream):
            return self._upload(values)

    def _upload(self, values: np.ndarray) -> torch.Tensor:
        staged = self._staging(values.shape, torch.from_numpy(np.empty(0, values.dtype)).dtype)
        staged.numpy()[...] = values
        return staged.to(self._device, non_blocking=True)

    def _staging(self, shape: Any, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        """A copy from or to memory that is not pinned may wait for the stream."""
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self._device.type != "cpu")


class TorchBackend(DeviceBackend):
    """The function as it is defined, in several operations for each region."""

    def __init__(self, matrix: np.ndarray, device: torch.device) -> None:
        super().__init__(device)
        self._matrix = self._constant(matrix.T.astype(np.float32))

    def prepare(self, extents: list[Extent], factors: np.ndarray) -> list[tuple[Any, Any]]:
        parts = self._constant(factors).split([each.blocks for each in extents])
        return [(view(each, self._device), part) for each, part in zip(extents, parts, strict=True)]

    def _compute(self, reads: list[tuple[Any, np.ndarray]], job: torch.Tensor) -> None:
        ids, totals = (half.split([len(items) for _, items in reads]) for half in job.chunk(2))
        with torch.autocast(self._device.type, enabled=False):
            for (regions, _), items, total in zip(reads, ids, totals, strict=True):
                for memory, factors in regions:
                    fit = max(1, _GATHER // (len(factors) * BLOCK))
                    for some, out in zip(items.split(fit), total.split(fit), strict=True):
                        out.add_(self._digests(memory[some].flatten(1), factors))

    def _digests(self, data: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        padded = torch.nn.functional.pad(data, (0, -data.shape[1] % BLOCK))
        sums = padded.reshape(len(data), -1, BLOCK).float() @ self._matrix
        return (sums.long() * factors).sum((1, 2))


def view(extent: Extent, device: torch.device) -> torch.Tensor:
    """The extent's own memory, as int8 [item, run, byte]."""
    shape, strides = (extent.items, extent.runs, extent.run_bytes), (extent.step, extent.stride, 1)
    size = 1 + sum((length - 1) * step for length, step in zip(shape, strides, strict=True))
    storage = torch._C._construct_storage_from_data_pointer(extent.address, device, max(size, 0))
    return torch.empty(0, dtype=torch.int8, device=device).set_(storage, 0, shape, strides)


@lru_cache(maxsize=4096)
def _words(extent: Extent, device: torch.device) -> torch.Tensor:
    """Whole items as the widest integers that they divide into."""
    width = next(n for n in _WORDS if not (extent.address | extent.step | extent.size) % n)
    return view(extent, device)[:, 0].view(_WORDS[width])
