"""Which bytes a digest reads: buffers, regions of their items, and plans of regions."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from kvfence.guard.digest.function import BLOCK
from kvfence.guard.errors import GuardError

_LONGEST_REGION = (1 << 31) - BLOCK  # the kernel counts a region's bytes in 32 bits


@dataclass(frozen=True)
class Buffer:
    """Memory on the digester's device, as an engine registers it: items of one size."""

    address: int
    item_bytes: int
    items: int
    item_stride: int | None = None  # None: no gap between items
    owner: object = field(default=None, compare=False, repr=False)  # keeps the memory alive

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        """The tensor's items along its first dimension, each in memory's own order."""
        width = tensor.element_size()
        if not tensor.numel():
            return cls(tensor.data_ptr(), 0, len(tensor))
        inner = sorted(range(1, tensor.dim()), key=tensor.stride, reverse=True)
        item = tensor.permute(0, *inner)[0]
        if not item.is_contiguous():
            raise GuardError("an item of a KV buffer is not one stretch of memory")
        size, stride = item.numel() * width, tensor.stride(0) * width
        return cls(tensor.data_ptr(), size, len(tensor), None if stride == size else stride, tensor)


class Extent(NamedTuple):
    """A region in absolute terms: run `r` of item `i` is at `address + i * step + r * stride`."""

    address: int
    step: int
    items: int
    run_bytes: int
    runs: int
    stride: int

    @property
    def size(self) -> int:
        return self.runs * self.run_bytes

    @property
    def blocks(self) -> int:
        return -(-self.size // BLOCK)


@dataclass(frozen=True)
class Region:
    """The same bytes of each item of one buffer: `runs` runs of `run_bytes`, `stride` apart."""

    buffer: Buffer
    offset: int = 0
    run_bytes: int | None = None  # None: to the item's end
    runs: int = 1
    stride: int = 0

    def extent(self) -> Extent:
        """Checked here, since what reads it has only addresses."""
        buffer, offset, runs, stride = self.buffer, int(self.offset), int(self.runs), self.stride
        run = int(buffer.item_bytes - offset if self.run_bytes is None else self.run_bytes)
        step = buffer.item_bytes if buffer.item_stride is None else buffer.item_stride
        end = offset + max(runs - 1, 0) * stride + run
        if min(offset, run, runs, stride, step, buffer.items) < 0 or end > buffer.item_bytes:
            raise GuardError("a region lies outside the items of its KV buffer")
        if runs * run > _LONGEST_REGION:
            raise GuardError("an item of a KV buffer has 2 GiB or more")
        if runs <= 1 or stride == run:
            run, runs, stride = runs * run, 1, 0
        address = int(buffer.address) + offset
        return Extent(address, int(step), int(buffer.items), run, runs, int(stride))


@dataclass(frozen=True, eq=False)
class Plan:
    """Regions that are digested together, made ready by one `Digester`."""

    regions: tuple[Region, ...]
    item_bytes: int  # read for each item
    items: int  # that every region with any bytes has
    prepared: Any = field(repr=False)  # the backend's own form


def checked(items: np.ndarray, limit: int) -> np.ndarray:
    """Item ids as flat int64, all from 0 to below `limit`."""
    items = np.ascontiguousarray(items, np.int64).reshape(-1)
    if len(items) and items.view(np.uint64).max() >= limit:
        raise GuardError("an item lies outside the KV buffers")
    return items
