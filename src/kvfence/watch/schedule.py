"""What each run covers, so that a run that always stops early starves no probe and no route."""

from collections import defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass

from kvfence.audit.history import History
from kvfence.wire.messages import Route

ProbeRoute = tuple[str, Route]


@dataclass(frozen=True)
class Selection:
    probes: tuple[str, ...]
    routes: tuple[Route, ...]  # empty: those that answer


class Schedule:
    """The queue of runs. A round starts with everything, and later runs take up what it left.

    Each queued selection is smaller than the one that it came from, so a round always ends.
    """

    def __init__(self, whole: Selection) -> None:
        self._whole = whole
        self._queue: deque[Selection] = deque()

    def take(self) -> Selection:
        return self._queue.popleft() if self._queue else self._whole

    def carry_over(self, history: History, settled: Collection[ProbeRoute]) -> None:
        """Queue what a run neither finished nor `settled` on the routes that answered."""
        header = history.header
        groups: defaultdict[tuple[str, ...], list[Route]] = defaultdict(list)
        finished = history.done | set(settled)
        for route in history.served:
            if left := tuple(probe for probe in header.probes if (probe, route) not in finished):
                groups[left].append(route)
        for probes, routes in groups.items():
            if history.done:
                self._queue.append(Selection(probes, tuple(routes)))
            elif len(header.routes) > 1:  # the same selection would get no further next time
                self._queue.extend(Selection(probes, (route,)) for route in routes)
            elif len(header.probes) > 1:
                self._queue.extend(Selection((probe,), tuple(routes)) for probe in probes)
