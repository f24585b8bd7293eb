"""The digest on a GPU: one Triton launch for any number of plans, which reads each byte once."""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from kvfence.guard.digest import function
from kvfence.guard.digest.device import DeviceBackend
from kvfence.guard.digest.plan import Extent

_BLOCK, _SUMS = tl.constexpr(function.BLOCK), tl.constexpr(function.SUMS)
_TILE = tl.constexpr(64)  # blocks of one item that a program reads
_COLUMNS = tl.constexpr(16)  # the narrowest matrix that `tl.dot` takes
_READ_WORDS, _EXTENT_WORDS = tl.constexpr(6), tl.constexpr(6)

# Bytes in one load, and bytes of each block at once. In one kernel the two would take so many
# registers that few programs could run together.
WIDE, NARROW = {"unit": 16, "width": 128}, {"unit": 1, "width": 32}


class _Tables(NamedTuple):
    memory: torch.Tensor  # [each block's extent, each block's factors, the extents]
    blocks: int
    tiles: int
    aligned: bool


class TritonBackend(DeviceBackend):
    """Sizes reach the kernel in memory, never as arguments, so both its forms are compiled here."""

    def __init__(self, matrix: np.ndarray, device: torch.device) -> None:
        super().__init__(device)
        self._matrix = self._constant(np.pad(matrix, ((0, _COLUMNS.value - len(matrix)), (0, 0))))
        for form in (WIDE, NARROW):
            own = Extent(self._matrix.data_ptr(), 0, 1, form["unit"], 1, 0)
            tables = self.prepare([own], np.zeros((1, function.SUMS), np.int64))
            self.start([(tables, np.zeros(1, np.int64))], None)[1].synchronize()

    def prepare(self, extents: list[Extent], factors: np.ndarray) -> _Tables:
        blocks = np.array([each.blocks for each in extents])
        rows = np.array([(e.address, e.step, e.run_bytes, e.stride, e.size) for e in extents])
        table = np.column_stack([rows, blocks.cumsum() - blocks])
        owners = np.arange(len(extents)).repeat(blocks)
        memory = self._constant(np.concatenate([owners, factors.ravel(), table.ravel()]))
        tiles = -(-len(owners) // _TILE.value)
        return _Tables(memory, len(owners), tiles, not (rows % WIDE["unit"]).any())

    def _header(self, reads: list[tuple[Any, np.ndarray]]) -> list[int]:
        """For each read: its programs, its tables, and where in the job its items and zeros are."""
        header: list[int] = []
        program, at = 0, _READ_WORDS.value * len(reads)
        count = sum(len(items) for _, items in reads)
        for tables, items in reads:
            end = program + tables.tiles * len(items)
            header += end, program, tables.memory.data_ptr(), tables.blocks, at, at + count
            program, at = end, at + len(items)
        return header

    def _compute(self, reads: list[tuple[Any, np.ndarray]], job: torch.Tensor) -> None:
        programs = sum(tables.tiles * len(items) for tables, items in reads)
        form = WIDE if all(tables.aligned for tables, _ in reads) else NARROW
        digest_kernel[(programs,)](job, self._matrix, **form)


@triton.jit  # type: ignore[untyped-decorator]
def digest_kernel(
    job: tl.tensor, matrix: tl.tensor, unit: tl.constexpr, width: tl.constexpr
) -> None:
    """Adds one tile's share to its item's digest. `unit` divides every address and run."""
    program, read = tl.program_id(0), job
    while tl.load(read) <= program:
        read += _READ_WORDS
    program -= tl.load(read + 1).to(tl.int32)
    tables = tl.load(read + 2).to(tl.pointer_type(tl.int64))
    blocks = tl.load(read + 3)
    tiles = ((blocks + _TILE - 1) // _TILE).to(tl.int32)
    place = program // tiles
    item = tl.load(job + tl.load(read + 4) + place)

    block = program % tiles * _TILE + tl.arange(0, _TILE)
    real = block < blocks
    extent = tables + blocks * (1 + _SUMS) + tl.load(tables + block, real, 0) * _EXTENT_WORDS
    address = tl.load(extent) + item * tl.load(extent + 1)
    run_bytes, stride = tl.load(extent + 2).to(tl.int32), tl.load(extent + 3)
    start = tl.where(real, block - tl.load(extent + 5), 0).to(tl.int32) * _BLOCK
    length = tl.where(real, tl.minimum(tl.load(extent + 4) - start, _BLOCK), 0).to(tl.int32)

    sums = tl.zeros((_TILE, _COLUMNS), tl.int32)
    longest, done = tl.max(length, 0), 0
    while done < longest:
        within = done + tl.arange(0, width // unit)[None, :] * unit
        position = start[:, None] + within
        run = position // run_bytes[:, None]
        source = address[:, None] + run * stride[:, None] + (position - run * run_bytes[:, None])
        source = tl.multiple_of(source.to(tl.pointer_type(tl.int8)), (unit, unit))
        wanted = (within < length[:, None])[:, :, None]
        data = tl.load(source[:, :, None] + tl.arange(0, unit)[None, None, :], wanted, 0)
        rows = tl.multiple_of(done, width) + tl.arange(0, width)
        weights = tl.load(matrix + rows[:, None] + tl.arange(0, _COLUMNS)[None, :] * _BLOCK)
        sums = tl.dot(tl.reshape(data, (_TILE, width)), weights, sums, out_dtype=tl.int32)
        done += width

    column = tl.arange(0, _COLUMNS)[None, :]
    used = real[:, None] & (column < _SUMS)
    factors = tl.load(tables + blocks + block[:, None] * _SUMS + column, used, 0)
    total = tl.sum(tl.sum(sums.to(tl.int64) * factors, 1), 0)
    tl.atomic_add(job + tl.load(read + 5) + place, total, sem="relaxed")
