"""Remembers which tickets have ended, in bounded memory."""

from kvfence.protocol.messages import Ticket


class Tombstones:
    """Past `limit`, the older half is folded into a floor below which every ticket has ended.

    That errs on the safe side: no ended ticket ever looks new. A straggler is ignored, and the
    router's deadline ends its pair. Callers look among their live tickets first.
    """

    def __init__(self, floor: Ticket = 0, limit: int = 1 << 16) -> None:
        self._floor = floor
        self._limit = limit
        self._ended: set[Ticket] = set()

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket < self._floor or ticket in self._ended

    def add(self, ticket: Ticket) -> None:
        if ticket >= self._floor:
            self._ended.add(ticket)
        if len(self._ended) > self._limit:
            newer = sorted(self._ended)[len(self._ended) // 2 :]
            self._floor, self._ended = newer[0], set(newer)
