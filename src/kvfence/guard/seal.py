"""Binds the digests of a transfer's rows to the request that they are for."""

import hashlib
import hmac
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from kvfence.guard.digest import Pool, weights
from kvfence.guard.readback import own_copy

SEAL_BYTES = 32
_VERSION = "kvfence seal 1"
_SPAN = 1 << 24  # most digests held at once


@dataclass(frozen=True)
class Binding:
    """What both halves know of a request, each from its own copy."""

    request: str
    tokens: Sequence[int] = field(repr=False)
    salt: str = field(repr=False)
    start: int = 0  # the position of the first sealed row
    shard: str = ""  # which ranks' share, where they differ


@dataclass(frozen=True)
class Reading:
    """What some rows held, on the device: in all buffers for each row, and by chunk for a sweep."""

    rows: torch.Tensor
    digests: torch.Tensor  # [row]
    marks: torch.Tensor  # [buffer, chunk]


class PageSealer:
    def __init__(self, pool: Pool, key: bytes, chunk_bytes: int = 1 << 18) -> None:
        self.pool = pool
        self.chunk = max(1, chunk_bytes // max(pool.row_bytes))  # rows
        self._key = key
        self._places = weights(key, "places", self.chunk).to(pool.device)

    def read(self, rows: torch.Tensor) -> Reading:
        rows = own_copy(rows, self.pool.device)
        span = max(1, _SPAN // (len(self.pool.buffers) * self.chunk)) * self.chunk
        digests, marks = [], []
        for part in rows.split(span):
            matrix = self.pool.digest(part)
            digests.append(matrix.sum(0))
            marks.append(self.marks(matrix))
        return Reading(rows, torch.cat(digests), torch.cat(marks, 1))

    def marks(self, matrix: torch.Tensor) -> torch.Tensor:
        """Fold digests of [buffer, row] into [buffer, chunk]."""
        buffers, rows = matrix.shape
        if rows <= self.chunk and rows:
            return (matrix * self._places[:rows]).sum(1, keepdim=True)
        chunks = -(-rows // self.chunk)
        padded = torch.nn.functional.pad(matrix, (0, chunks * self.chunk - rows))
        return (padded.view(buffers, chunks, self.chunk) * self._places).sum(2)

    def seal(self, binding: Binding, digests: bytes) -> bytes:
        """`digests` are a reading's, through `as_bytes`."""
        words = (_VERSION, self.pool.layout, binding.request, binding.salt, binding.shard)
        mac = hmac.new(self._key, ascii((*words, int(binding.start))).encode(), hashlib.sha256)
        for part in (array("q", binding.tokens).tobytes(), digests):
            mac.update(len(part).to_bytes(8) + part)
        return mac.digest()

    def matches(self, binding: Binding, digests: bytes, seal: bytes) -> bool:
        return hmac.compare_digest(self.seal(binding, digests), seal)


def as_bytes(digests: torch.Tensor) -> bytes:
    """Digests that have come to the host."""
    data: bytes = digests.numpy().astype("<i8").tobytes()
    return data
