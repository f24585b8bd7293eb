"""Reads pages again while they are in use, to catch a write that lands late."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kvfence.guard.digest import Buffer, Digester, Pending, Region
from kvfence.guard.digest.plan import checked

PASS_STEPS = 16  # in which every watched page is sampled once
_SAMPLE = 64  # bytes in each run of a sample
_SCAN = 4096  # page ids looked through at once for the next to read whole
_WHOLE, _SAMPLED = 0, 1
_NONE = np.empty(0, np.int64)

_Reads = list[tuple[int, np.ndarray]]  # whole or sampled, and which pages


class _Baseline(NamedTuple):
    """Digests of newly watched pages, on their way to the host."""

    watch: int
    reads: _Reads
    pending: Pending


class Changed:
    """The pages that one read found changed, less those that have been forgotten since."""

    def __init__(self, pending: Pending | None, judge: Callable[[], np.ndarray]) -> None:
        self._pending, self._judge = pending, judge

    def ready(self) -> bool:
        return self._pending is None or self._pending.ready()

    def result(self) -> np.ndarray:
        """Waits for the device."""
        return self._judge()


_NOTHING = Changed(None, lambda: _NONE)


class Sweep:
    """Holds watched pages to their digests. For one thread; an item of the buffers is a page.

    A late write replaces whole pages, so a small sample of every page finds it soon. Whole pages
    are read in turn too, within `bytes_a_step`, and that finds any change in the end.
    """

    def __init__(self, digester: Digester, buffers: Sequence[Buffer], bytes_a_step: int) -> None:
        self._digester, self._bytes_a_step = digester, bytes_a_step
        self.plan = digester.plan([Region(each) for each in buffers])
        self._plans = self.plan, digester.plan(_samples(buffers))
        pages = self.plan.items if self.plan.item_bytes else 0
        self._ids = np.arange(pages)
        self._watched = np.zeros(pages, bool)
        self._since = np.zeros(pages, np.int64)  # the number of the call that began the watch
        self._expected = np.zeros((2, pages), np.uint64)
        self._baselines: deque[_Baseline] = deque()
        self._watches = self._turn = self._cursor = self._credit = 0

    def watch(
        self, pages: np.ndarray, digests: np.ndarray | None = None, after: Any = None
    ) -> None:
        """These pages must not change from now on. One that is watched keeps its old baseline.

        `digests` are the pages' under `plan`, and save reading them whole again.
        """
        pages = checked(pages, len(self._watched))
        new = ~self._watched[pages]
        if not len(pages := pages[new]):
            return
        reads = [(_SAMPLED, pages)] if self._bytes_a_step else []
        if digests is None:
            reads.append((_WHOLE, pages))
        else:
            self._expected[_WHOLE][pages] = digests[new]
        self._settle(0)
        self._watches += 1
        self._baselines.append(_Baseline(self._watches, reads, self._start(reads, after)))
        self._watched[pages], self._since[pages] = True, self._watches

    def forget(self, pages: np.ndarray) -> None:
        """Stop watching these pages, also in results that have not been taken yet."""
        self._watched[checked(pages, len(self._watched))] = False

    def resume(self, pages: np.ndarray) -> None:
        """Watch forgotten pages again, against their old baselines: they have not been reused."""
        self._watched[checked(pages, len(self._watched))] = True

    def step(self, steps: int = 1) -> Changed:
        """Do the share of that many steps, in one launch. With no `bytes_a_step` it is nothing."""
        if not self._bytes_a_step or not self._watched.any():
            return _NOTHING
        # Each page has a fixed turn, so that pages which come and go cannot put it off.
        share, reads = -(-len(self._watched) // PASS_STEPS), []
        for _ in range(min(steps, PASS_STEPS)):
            first, self._turn = self._turn * share, (self._turn + 1) % PASS_STEPS
            turn = slice(first, first + share)
            watched, pages = self._watched[turn], self._ids[turn]
            # Where most are watched, the device samples them all, and the host compares slices.
            dense = 2 * np.count_nonzero(watched) > share
            reads.append((_SAMPLED, pages if dense else pages[watched]))
        count, self._credit = divmod(
            self._credit + steps * self._bytes_a_step, self.plan.item_bytes
        )
        return self._compare([*reads, (_WHOLE, self._next(count))], None)

    def check(self, pages: np.ndarray, after: Any = None) -> Changed:
        """Read whole those of these pages that are watched."""
        pages = checked(pages, len(self._watched))
        return self._compare([(_WHOLE, pages[self._watched[pages]])], after)

    def _next(self, count: int) -> np.ndarray:
        """Up to `count` watched pages from the cursor on, none of them twice."""
        found, left = [_NONE], len(self._watched)
        while count and left > 0:
            ahead = self._watched[self._cursor : self._cursor + left]
            gap = int(ahead.argmax())
            pages = ahead[gap : gap + _SCAN].nonzero()[0][:count] + gap
            passed = int(pages[-1]) + 1 if len(pages) else len(ahead)
            found.append(pages + self._cursor)
            self._cursor = (self._cursor + passed) % len(self._watched)
            count, left = count - len(pages), left - passed
        return np.concatenate(found)

    def _compare(self, reads: _Reads, after: Any) -> Changed:
        if not (reads := [read for read in reads if len(read[1])]):
            return _NOTHING
        pending = self._start(reads, after)
        return Changed(pending, partial(self._judge, self._watches, reads, pending))

    def _start(self, reads: _Reads, after: Any) -> Pending:
        return self._digester.start([(self._plans[kind], pages) for kind, pages in reads], after)

    def _judge(self, watches: int, reads: _Reads, pending: Pending) -> np.ndarray:
        found, changed = pending.result(), _NONE
        self._settle(watches)
        for (kind, pages), digests in zip(reads, found, strict=True):
            place = slice(pages[0], pages[-1] + 1) if pages.base is self._ids else pages
            differs = (digests != self._expected[kind][place]) & self._watched[place]
            if differs.any():
                suspects = pages[differs]
                changed = np.union1d(changed, suspects[self._since[suspects] <= watches])
        return changed

    def _settle(self, watches: int) -> None:
        """Take the baselines that have come, as the first `watches` have: reads end in order."""
        baselines = self._baselines
        while baselines and (baselines[0].watch <= watches or baselines[0].pending.ready()):
            watch, reads, pending = baselines.popleft()
            for (kind, pages), digests in zip(reads, pending.result(), strict=True):
                current = self._since[pages] == watch
                self._expected[kind][pages[current]] = digests[current]


def _samples(buffers: Sequence[Buffer]) -> list[Region]:
    """The ends of both halves of a page, in up to five buffers.

    Those are where prompts differ: a page's last token depends on all before it, and a later layer
    on more than the token itself. Keys, values and indexes are listed in any order, so the choice
    is the buffer that ends each quarter of the list, and the last of the widest.
    """
    if not (buffers := [each for each in buffers if each.item_bytes]):
        return []
    chosen = {(len(buffers) * quarter - 1) // 4 for quarter in (1, 2, 3, 4)}
    chosen.add(max(range(len(buffers)), key=lambda index: (buffers[index].item_bytes, index)))
    return [_sample(buffers[index]) for index in sorted(chosen)]


def _sample(buffer: Buffer) -> Region:
    half = buffer.item_bytes // 32 * 16  # a multiple of the widest load
    if half < _SAMPLE:
        return Region(buffer)
    return Region(buffer, buffer.item_bytes - half - _SAMPLE, _SAMPLE, 2, half)
