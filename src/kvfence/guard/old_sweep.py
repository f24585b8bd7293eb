"""Reads sealed rows again while their request decodes, to catch a write that lands late."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import partial

import torch

from kvfence.guard.errors import GuardError
from kvfence.guard.readback import Readback, own_copy
from kvfence.guard.seal import PageSealer, Reading

Changed = Callable[[Hashable], object]


@dataclass
class _Watch:
    reading: Reading
    cursor: int = 0


class Sweep:
    """Requests take turns, a chunk of one buffer at a time.

    A stray write touches every buffer, so a request's chunks come first: each pass over them moves
    to the next buffer. One changed byte is found within a pass over all buffers.
    """

    def __init__(self, sealer: PageSealer, bytes_a_step: int) -> None:
        self._sealer = sealer
        self._bytes_a_step = bytes_a_step
        self._watches: OrderedDict[Hashable, _Watch] = OrderedDict()
        self._chunks = 0  # of all watches, in all buffers

    def __contains__(self, request: Hashable) -> bool:
        return request in self._watches

    def watch(self, request: Hashable, reading: Reading) -> None:
        self.forget(request)
        if len(reading.rows):
            self._watches[request] = _Watch(reading)
            self._chunks += reading.marks.numel()

    def moved(self, request: Hashable, rows: torch.Tensor) -> None:
        """The same bytes are now in these rows, as after a retraction."""
        old = self._watches[request].reading
        if len(rows) < len(old.rows):
            raise GuardError("sealed rows were moved to fewer rows")
        rows = own_copy(rows[: len(old.rows)], old.rows.device)
        self.watch(request, Reading(rows, old.digests, old.marks))

    def forget(self, request: Hashable) -> Reading | None:
        if (watch := self._watches.pop(request, None)) is None:
            return None
        self._chunks -= watch.reading.marks.numel()
        return watch.reading

    def step(self, readback: Readback, changed: Changed) -> None:
        """Check as many chunks as fit the budget. `changed` is called at the flush."""
        sealer, budget = self._sealer, self._bytes_a_step
        cost = sealer.chunk * max(sealer.pool.row_bytes)
        for _ in range(min(max(1, budget // cost), self._chunks) if budget else 0):
            request, watch = next(iter(self._watches.items()))
            self._watches.move_to_end(request)
            buffers, chunks = watch.reading.marks.shape
            buffer, chunk = divmod(watch.cursor, chunks)
            watch.cursor = (watch.cursor + 1) % (buffers * chunks)
            rows = watch.reading.rows[chunk * sealer.chunk : (chunk + 1) * sealer.chunk]
            mark = sealer.marks(sealer.pool.digest(rows, range(buffer, buffer + 1)))
            differs = mark != watch.reading.marks[buffer, chunk]
            readback.later(differs, partial(_report, request, changed))

    def everything(
        self, requests: Iterable[Hashable], readback: Readback, changed: Changed
    ) -> None:
        """Strict mode: all sealed rows of these requests, after a step and before its token."""
        for request in requests:
            if watch := self._watches.get(request):
                differs = self._sealer.read(watch.reading.rows).marks != watch.reading.marks
                readback.later(differs.any(), partial(_report, request, changed))


def _report(request: Hashable, changed: Changed, differs: torch.Tensor) -> None:
    if differs.item():
        changed(request)
