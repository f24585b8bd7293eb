"""The digest on a CPU: NumPy gathers a cache's worth of bytes, and oneDNN multiplies them."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from kvfence.guard.digest.function import BLOCK, SUMS
from kvfence.guard.digest.plan import Extent

_GATHER = 1 << 19  # bytes at once: half of a core's cache
_SHORT_ROW = 4096  # bytes; a longer one repays the time that the processor takes to see its pattern
_ONE_BAG = torch.zeros(1, dtype=torch.int64, device="cpu")


class _Group:
    """Extents of one shape, so that one call can gather from many buffers."""

    def __init__(self, members: list[tuple[Extent, np.ndarray]]) -> None:
        extents, factors = zip(*members, strict=True)
        first, lowest = extents[0], min(each.address for each in extents)
        self.size, self.blocks = first.size, first.blocks
        self.width = min(max(self.size, 2), BLOCK)  # torch misreads a transposed matrix of one row
        self.factors = np.stack(factors).transpose(0, 2, 1).copy()  # [extent, sum, block]
        self.starts = np.array([[each.address - lowest] for each in extents])
        self.steps = np.array([[each.step] for each in extents])
        # An element starts at every address. Only those that start an item are ever read.
        span = max(each.address + each.items * each.step for each in extents) - lowest + 1
        shape, strides = (span, first.runs), (1, first.stride)
        dimensions = 1 + (first.runs > 1)
        self.memory = _array(
            lowest, f"|V{first.run_bytes}", shape[:dimensions], strides[:dimensions]
        )
        self.tables: list[tuple[np.ndarray, torch.Tensor]] = []  # as bytes and as floats
        dense = all(each.step == each.run_bytes and not each.address % 4 for each in extents)
        if dense and self.size <= _SHORT_ROW and not self.size % 4 | self.size % self.width:
            rows = map(_rows, extents)
            self.tables = [(each, torch.from_numpy(each.view(np.float32))) for each in rows]


class CpuBackend:
    def __init__(self, matrix: np.ndarray, device: torch.device) -> None:
        self._matrix = torch.from_numpy(matrix)
        self._multiply = torch._int_mm
        if not (torch.backends.mkldnn.is_available() and torch.cpu._is_vnni_supported()):
            self._matrix, self._multiply = self._matrix.float(), _in_floats
        elif _takes_unsigned():  # which is what the instruction takes, so it is a quarter faster
            self._matrix = self._matrix.view(torch.uint8)
        self._narrowed: dict[int, torch.Tensor] = {}

    def prepare(self, extents: list[Extent], factors: np.ndarray) -> list[_Group]:
        shapes, block = defaultdict(list), 0
        for extent in extents:
            for part in _unpadded(extent):
                shape = part.run_bytes, part.runs, part.stride
                shapes[shape].append((part, factors[block : block + part.blocks]))
                block += part.blocks
        return [_Group(members) for members in shapes.values()]

    def start(self, reads: list[tuple[Any, np.ndarray]], after: Any) -> tuple[np.ndarray, None]:
        found = []
        for groups, items in reads:
            order = items.argsort()  # memory is read fastest in its own order
            ordered, totals = items[order], np.zeros(len(items), np.int64)
            for group in groups:
                self._add(group, ordered, totals)
            found.append(np.empty_like(totals))
            found[-1][order] = totals
        return np.concatenate(found), None

    def wipe(self, extents: list[Extent], items: np.ndarray) -> None:
        for extent in extents:
            _rows(extent)[items] = 0

    def _add(self, group: _Group, items: np.ndarray, totals: np.ndarray) -> None:
        if (matrix := self._narrowed.get(group.width)) is None:
            matrix = self._narrowed[group.width] = self._matrix[:, : group.width].contiguous()
        fit = max(1, _GATHER // group.size)
        count = -(-len(items) // -(-len(items) // fit))  # items at once, in even parts
        read = self._read_rows if group.tables and 4 * count > fit else self._read_any
        for start in range(0, len(items), count):
            part = slice(start, start + count)
            totals[part] += read(group, items[part], matrix)

    def _read_any(self, group: _Group, items: np.ndarray, matrix: torch.Tensor) -> np.ndarray:
        """As many buffers at once as fit."""
        addresses, totals = group.starts + group.steps * items, np.zeros(len(items), np.int64)
        buffers = max(1, _GATHER // (group.size * len(items)))
        for first in range(0, len(addresses), buffers):
            where = addresses[first : first + buffers]
            data = group.memory[where].reshape(where.size, -1).view(np.int8)
            if padding := -group.size % group.width:
                data = np.pad(data, ((0, 0), (0, padding)))
            sums = self._multiply(matrix, torch.from_numpy(data.reshape(-1, group.width).T)).numpy()
            factors = group.factors[first : first + buffers]
            totals += np.einsum("seib,esb->i", sums.reshape(SUMS, *where.shape, -1), factors)
        return totals

    def _read_rows(self, group: _Group, items: np.ndarray, matrix: torch.Tensor) -> np.ndarray:
        """Many short rows, where the time goes to waiting for memory."""
        scratch = torch.empty((len(items), group.size), dtype=torch.int8, device="cpu")
        sums = np.empty((len(group.tables), SUMS, len(items) * group.blocks), np.int32)
        gathered, blocks, ids = (
            scratch.numpy(),
            scratch.view(-1, group.width).T,
            torch.from_numpy(items),
        )
        for (rows, floats), out in zip(group.tables, torch.from_numpy(sums), strict=True):
            # This sum is thrown away. It is the one operation at hand that prefetches rows.
            torch.embedding_bag(floats, ids, _ONE_BAG)
            rows.take(items, 0, gathered, "clip")  # the default mode copies twice
            self._multiply(matrix, blocks, out=out)
        by_block = sums.reshape(len(sums), SUMS, len(items), -1).transpose(3, 0, 1, 2)
        pairs = zip(by_block, group.factors.transpose(2, 0, 1), strict=True)
        return sum(np.einsum("esi,es->i", *pair) for pair in pairs)


def _unpadded(extent: Extent) -> Iterator[Extent]:
    """One run's whole blocks and its short last one apart, as neither then needs padding."""
    tail = extent.size % BLOCK
    if extent.runs > 1 or tail in (0, extent.size):
        yield extent
    else:
        yield extent._replace(run_bytes=extent.size - tail)
        yield extent._replace(address=extent.address + extent.size - tail, run_bytes=tail)


def _in_floats(
    matrix: torch.Tensor, data: torch.Tensor, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Without VNNI torch multiplies integers in a plain loop, and floats far faster."""
    with torch.autocast("cpu", enabled=False):
        sums = matrix @ data.float()
    return sums.int() if out is None else out.copy_(sums)


def _takes_unsigned() -> bool:
    signed = torch.ones((1, 1), dtype=torch.int8)
    try:
        torch._int_mm(signed.view(torch.uint8), signed)
    except RuntimeError:
        return False
    return True


@lru_cache(maxsize=4096)
def _rows(extent: Extent) -> np.ndarray:
    return _array(extent.address, "|i1", (extent.items, extent.size), (extent.step, 1))


def _array(address: int, kind: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    interface = {"data": (address, False), "typestr": kind, "shape": shape, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__={**interface, "version": 3}))
