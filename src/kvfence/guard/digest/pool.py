"""A fast digest of KV rows, computed where they lie."""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch

from kvfence.guard.errors import GuardError
from kvfence.guard.readback import own_copy

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.int8}
_CPU_BLOCK, _DEVICE_BLOCK = 1 << 19, 1 << 26  # bytes gathered at once: a core's cache, or a launch
_SHORTEST_RUN = 1 << 16  # bytes that repay a call of their own


class Pool:
    """An engine's KV buffers, each indexed by row: a token's slot or a block.

    A row's digest is the sum, modulo 2**64, of its words times odd weights drawn from the key. A
    change to one word always changes it. It is no cryptographic hash: the seal's HMAC is what a
    caller cannot forge. It reads bytes, so the layout and the element type do not matter.
    """

    def __init__(self, buffers: Sequence[torch.Tensor], key: bytes) -> None:
        if not buffers or len({(len(each), each.device) for each in buffers}) > 1:
            raise GuardError("the KV buffers do not have the same rows on one device")
        if not all(each.numel() for each in buffers):
            raise GuardError("a KV buffer is empty")
        self.device = buffers[0].device
        self.rows = len(buffers[0])
        self.buffers = [_as_words(each) for each in buffers]
        self.row_bytes = [each.shape[1] * each.element_size() for each in self.buffers]
        self.layout = ",".join(map(str, self.row_bytes))
        self._weights = [
            weights(key, f"buffer {index}", each.shape[1]).to(self.device)
            for index, each in enumerate(self.buffers)
        ]
        self._widest = max(each.shape[1] for each in self.buffers)  # in words
        # On a CPU, NumPy reads the same memory a third faster than torch, and a call costs less.
        self._arrays = [
            (buffer.numpy(), factors.numpy())
            for buffer, factors in zip(self.buffers, self._weights, strict=True)
            if buffer.is_cpu
        ]

    def digest(self, rows: torch.Tensor, buffers: range | None = None) -> torch.Tensor:
        """The digests of `rows`, as [buffer, row]."""
        buffers = range(len(self.buffers)) if buffers is None else buffers
        compute = self._on_cpu if self._arrays else self._on_accelerator
        return compute(rows.long(), buffers)

    def wipe(self, rows: torch.Tensor) -> None:
        rows = own_copy(rows, self.device)
        if self._arrays:
            places = self._checked(rows)
            for words, _ in self._arrays:
                words[places] = 0
            return
        with torch.inference_mode():  # the engine may have made its buffers in that mode
            for buffer in self.buffers:
                buffer.index_fill_(0, rows, 0)

    def _on_accelerator(self, rows: torch.Tensor, buffers: range) -> torch.Tensor:
        """Accelerators have no integer matrix product, and nothing here may look at `rows`."""
        digests = rows.new_empty((len(buffers), len(rows)))
        size = max(1, _DEVICE_BLOCK // (8 * self._widest))
        for index, out in zip(buffers, digests, strict=True):
            for start in range(0, len(rows), size):
                words = self.buffers[index].index_select(0, rows[start : start + size])
                torch.sum(words * self._weights[index], 1, out=out[start : start + size])
        return digests

    def _on_cpu(self, rows: torch.Tensor, buffers: range) -> torch.Tensor:
        digests = np.empty((len(buffers), len(rows)), np.int64)
        places = self._checked(rows)
        order = places.argsort(kind="stable")  # memory is read fastest in its own order
        pieces = list(self._pieces(places[order]))
        found = np.empty(len(places), np.int64)
        scratch = np.empty(max(_CPU_BLOCK, *self.row_bytes), np.uint8)
        for index, out in zip(buffers, digests, strict=True):
            words, factors = self._arrays[index]
            dense = words.flags.c_contiguous  # `take` is faster, but would copy any other buffer
            for place, which in pieces:
                if dense and not isinstance(which, slice):
                    part = np.ndarray((len(which), len(factors)), words.dtype, scratch)
                    words.take(which, 0, part, "clip")  # the default mode copies twice
                else:
                    part = words[which]
                np.einsum("ij,j->i", part, factors, out=found[place])
            out[order] = found
        return torch.from_numpy(digests)

    def _checked(self, rows: torch.Tensor) -> np.ndarray:
        """NumPy would count a negative row from the end, and cut a slice short."""
        places = rows.numpy()
        if len(places) and places.view(np.uint64).max() >= self.rows:
            raise GuardError("a row lies outside the KV buffers")
        return places

    def _pieces(self, rows: np.ndarray) -> Iterator[tuple[slice, slice | np.ndarray]]:
        """Places in the result, each with its rows: long runs where they lie, or else blocks."""
        widest = max(self.row_bytes)
        breaks = (rows[1:] != rows[:-1] + 1).nonzero()[0] + 1
        if (len(breaks) + 1) * _SHORTEST_RUN <= len(rows) * widest:
            for start, end in pairwise([0, *breaks.tolist(), len(rows)]):
                yield slice(start, end), slice(rows[start], rows[start] + end - start)
            return
        size = max(1, _CPU_BLOCK // widest)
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
        measures = (raw.shape[1], raw.stride(0), raw.storage_offset())
        return raw.view(next(_WORDS[n] for n in _WORDS if not any(m % n for m in measures)))
    except RuntimeError:
        raise GuardError("a row of a KV buffer is not one stretch of memory") from None
