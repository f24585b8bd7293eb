"""Trials whose second half waits for a cache that is written some time after the request.

The audit goes on while they wait, so it stands idle only for the last of them.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from kvfence.audit.evidence import Coverage
from kvfence.audit.history import History

Read = Callable[[], Awaitable[bool]]  # a trial's second half; whether it was answered
Plant = Callable[[int], Awaitable[Read | None]]  # the first half of the trial of that number

LEAST_TRIALS = 2  # one each way
_MOST_TRIALS = 160
_LARGEST_BATCH = 32
_FAILURES = 3


def late(case: str) -> str:
    """The name under which a history keeps a case's late trials."""
    return f"late {case}"


@dataclass
class LateSeries:
    """One case's late trials. They go in batches, for as long as they look like a leak."""

    group: object  # once one series of a group has its proof, the others start no more batches
    plant: Plant
    proven: Callable[[], bool]
    unsettled: Callable[[], bool]
    planted: int = 0
    failures: int = 0
    reads: list[Read] = field(default_factory=list)


class LateReads:
    """The batches that are waiting, soonest first."""

    def __init__(self, delay: float) -> None:
        self._delay = delay
        self._waiting: deque[tuple[float, LateSeries]] = deque()
        self._proven: set[object] = set()
        self._unclaimed: list[LateSeries] = []
        self._endings: list[tuple[list[LateSeries], Callable[[], None]]] = []

    async def start(self, series: LateSeries, trials: int = LEAST_TRIALS) -> None:
        self._unclaimed.append(series)
        await self._plant(series, trials)

    def then(self, call: Callable[[], None]) -> None:
        """Call once every series that was started since the last `then` has ended."""
        self._endings.append((self._unclaimed, call))
        self._unclaimed = []
        self._call_endings()

    async def read(self, wait: bool) -> None:
        """Read the batches that are due, or with `wait`, all of them."""
        clock = asyncio.get_running_loop().time
        while self._waiting and (wait or self._waiting[0][0] <= clock()):
            due, series = self._waiting.popleft()
            await asyncio.sleep(max(0.0, due - clock()))
            await self._read(series)
            self._call_endings()

    async def _plant(self, series: LateSeries, trials: int) -> None:
        while len(series.reads) < trials and series.failures < _FAILURES:
            if read := await series.plant(series.planted):
                series.reads.append(read)
                series.planted += 1
            else:
                series.failures += 1
        if series.reads:
            self._waiting.append((asyncio.get_running_loop().time() + self._delay, series))

    async def _read(self, series: LateSeries) -> None:
        reads, series.reads = series.reads, []
        for read in reads:
            series.failures += not await read()
            if series.proven():
                self._proven.add(series.group)
                return
        if series.group not in self._proven and series.unsettled():
            left = _MOST_TRIALS - series.planted
            await self._plant(series, min(3 * series.planted, _LARGEST_BATCH, left))

    def _call_endings(self) -> None:
        endings, self._endings = self._endings, []
        for series, call in endings:
            if any(each.reads for each in series):
                self._endings.append((series, call))
            else:
                call()


async def read_once_more(reads: LateReads, read: Read) -> None:
    """Repeat a read after the delay, of an id that was refused and so has left nothing behind."""

    async def planted(number: int) -> Read:
        return read

    await reads.start(LateSeries(read, planted, lambda: False, lambda: False), 1)


def coverage(history: History, workers: int) -> Coverage:
    """What a pass could have seen, where each prompt was first sent `workers` times."""
    return {"longest_delay_seconds": history.header.cache_delay, "workers": workers}


def how_covered(covered: Coverage) -> str:
    delay, workers = covered["longest_delay_seconds"], covered["workers"]
    when = "at once" if delay is None else f"up to {delay:g} s late"
    where = "on 1 worker" if workers == 1 else f"on each of {workers} workers that take turns"
    return f"That covers a cache written {when}, {where} or shared by all."


def not_covered(covered: Coverage) -> str:
    if (delay := covered["longest_delay_seconds"]) is None:
        return "a cache that is written late: this history has no late reads"
    return f"a cache that is written over {delay:g} s after the request (see --cache-delay)"
