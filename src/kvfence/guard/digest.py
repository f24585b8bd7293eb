"""A fast digest of KV rows, computed where they lie."""

import hashlib
from collections.abc import Iterator, Sequence

import torch

from kvfence.guard.errors import GuardError

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.int8}
_CPU_BLOCK, _DEVICE_BLOCK = 1 << 18, 1 << 26  # bytes gathered at once: a core's cache, or a launch
_SHORTEST_RUN = 1 << 14  # bytes that repay a call of their own


class Pool:
    """An engine's KV buffers, each indexed by row: a token's slot or a block.

    A row's digest is the sum, modulo 2**64, of its words times odd weights drawn from the key. A
    change to one word always changes it. It is no cryptographic hash: the seal's HMAC is what a
    caller cannot forge. It reads bytes, so the layout and the element type do not matter.
    """

    def __init__(self, buffers: Sequence[torch.Tensor], key: bytes) -> None:
        if not buffers or len({(len(each), each.device) for each in buffers}) > 1:
            raise GuardError("the KV buffers do not have the same rows on one device")
        self.device = buffers[0].device
        self.rows = len(buffers[0])
        self.buffers = [_as_words(each) for each in buffers]
        self.row_bytes = [each.shape[1] * each.element_size() for each in self.buffers]
        self.layout = ",".join(map(str, self.row_bytes))
        self._weights = [
            weights(key, f"buffer {index}", each.shape[1]).to(self.device)
            for index, each in enumerate(self.buffers)
        ]

    def digest(self, rows: torch.Tensor, buffers: range | None = None) -> torch.Tensor:
        """The digests of `rows`, as [buffer, row]."""
        buffers = range(len(self.buffers)) if buffers is None else buffers
        rows = rows.long()
        digests = torch.empty((len(buffers), len(rows)), dtype=torch.int64, device=self.device)
        pieces = list(self._pieces(rows))
        for index, out in zip(buffers, digests, strict=True):
            buffer, factors = self.buffers[index], self._weights[index]
            for place, which in pieces:
                words = buffer[which] if isinstance(which, slice) else buffer.index_select(0, which)
                if words.is_cpu:
                    torch.mv(words.long(), factors, out=out[place])
                else:  # accelerators have no integer matrix product
                    torch.sum(words * factors, 1, out=out[place])
        return digests

    def wipe(self, rows: torch.Tensor) -> None:
        rows = rows.to(self.device, torch.int64)
        for buffer in self.buffers:
            buffer.index_fill_(0, rows, 0)

    def _pieces(self, rows: torch.Tensor) -> Iterator[tuple[slice, slice | torch.Tensor]]:
        """Places in the result, each with its rows. Only on a CPU can runs be seen for free."""
        widest = max(self.row_bytes)
        if rows.is_cpu and len(rows):
            starts = [0, *((rows.diff() != 1).nonzero().flatten() + 1).tolist()]
            if len(starts) * _SHORTEST_RUN <= len(rows) * widest:
                firsts, ends = rows[starts].tolist(), [*starts[1:], len(rows)]
                for start, end, first in zip(starts, ends, firsts, strict=True):
                    yield slice(start, end), slice(first, first + end - start)
                return
        size = max(1, (_CPU_BLOCK if rows.is_cpu else _DEVICE_BLOCK) // widest)
        for start in range(0, len(rows), size):
            yield slice(start, start + size), rows[start : start + size]


def weights(key: bytes, purpose: str, count: int) -> torch.Tensor:
    stream = hashlib.shake_128(b"kvfence weights 1 %b %b" % (purpose.encode(), key))
    return torch.frombuffer(bytearray(stream.digest(8 * count)), dtype=torch.int64) | 1


def _as_words(buffer: torch.Tensor) -> torch.Tensor:
    """A view of each row as the widest integers that it divides into, in memory's own order."""
    inner = sorted(range(1, buffer.dim()), key=buffer.stride, reverse=True)
    try:
        raw = buffer.detach().permute(0, *inner).view(len(buffer), -1).view(torch.uint8)
    except RuntimeError:
        raise GuardError("a row of a KV buffer is not one stretch of memory") from None
    measures = (raw.shape[1], raw.stride(0), raw.storage_offset())
    return raw.view(next(kind for n, kind in _WORDS.items() if not any(m % n for m in measures)))
