"""An engine's transfers, put to `DecodeNode`, with the clock that the protocol leaves out."""

import os
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from itertools import count

from kvfence.guard.errors import Reason
from kvfence.guard.monitor import RESTART_STATUS, Monitor, say
from kvfence.protocol import DECODE, Cancel, Commit, DecodeNode, Drained, Open, State
from kvfence.protocol.messages import Pages, Party, Ticket

_EXTENTS = 4096
_LINGER = 5.0  # seconds for the last replies to leave, and for a health check to see why


@dataclass
class _Reservation:
    ticket: Ticket
    slots: int
    extents: Pages
    ranks: tuple[Party, ...]
    due: float = 0.0


class Transfers:
    """A `key` names one attempt at a request, and can be used again once that has ended.

    The node is told of a reservation as so many extents, each a 4,096th of the pool, so that a
    long prompt costs the host no more than a short one. `PageTags` follows the pages themselves.
    """

    def __init__(
        self, monitor: Monitor, slots: int, limit: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._monitor, self._clock = monitor, clock
        self._extent = max(1, slots // _EXTENTS)
        budget = int(slots * monitor.settings.quarantine_budget)
        monitor.count("budget_slots", budget)
        # An observer holds nothing back, so it has nothing to restart for.
        self._node = DecodeNode(limit, budget // self._extent if monitor.enforcing else 1 << 62)
        self._tickets, self._unused = count(), count()
        self._spare: list[int] = []
        self._live: dict[Hashable, _Reservation] = {}
        self._held: dict[Hashable, _Reservation] = {}
        self._exiting = False

    def __contains__(self, key: Hashable) -> bool:
        return key in self._live

    @property
    def healthy(self) -> bool:
        return self._node.healthy

    def is_held(self, key: Hashable) -> bool:
        return key in self._held

    def rejection(self, tokens: int) -> Reason | None:
        """Why a prompt of this length may not come in, if it may not."""
        ticket = next(self._tickets)
        refused = self._node.receive(Open(ticket, DECODE, tokens))
        self._node.receive(Cancel(ticket, DECODE))
        if not refused:
            return None
        return Reason.TOO_LONG if self.healthy else Reason.DRAINING

    def reserve(self, key: Hashable, slots: int, ranks: Iterable[Party]) -> bool:
        """Call before prefill is told where to write. If False, it must not be told."""
        if key in self._live:
            return False
        ticket = next(self._tickets)
        if self._node.receive(Open(ticket, DECODE, 0)):
            return False
        needed = max(1, -(-slots // self._extent))
        extents = tuple(
            self._spare.pop() if self._spare else next(self._unused) for _ in range(needed)
        )
        reservation = self._live[key] = _Reservation(ticket, slots, extents, tuple(ranks))
        self._node.reserve(ticket, extents, reservation.ranks, "")
        return True

    def arrived(self, key: Hashable, sealed: bool) -> bool:
        """Every rank is done. Only a matching seal shows that they covered the reservation."""
        reservation, committed = self._live[key], False
        if key in self._held:  # too late to be read, but nothing more will be written
            for rank in reservation.ranks:
                self.acknowledged(key, rank)
            return False
        written = reservation.extents if sealed else ()
        for rank in reservation.ranks:
            effects = self._node.receive(Drained(reservation.ticket, rank, written))
            committed |= Commit(reservation.ticket) in effects
        self._node.finish(reservation.ticket)  # from here on, the tags guard the pages
        self._review(key)
        return committed

    def abort(self, key: Hashable) -> bool:
        """The transfer ended any other way. True if its pages must be held."""
        if (reservation := self._live.get(key)) is None:
            return False
        self._node.abort(reservation.ticket)
        if key not in self._held and self._node.state_of(reservation.ticket) is State.HELD:
            reservation.due = self._clock() + self._monitor.settings.hold_seconds
            self._held[key] = reservation
            self._monitor.count("held_slots", reservation.slots)
        return not self._review(key)

    def acknowledged(self, key: Hashable, rank: Party) -> bool:
        """A rank of a held transfer has drained. True once the pages may be freed."""
        if (reservation := self._held.get(key)) is None:
            return False
        late = self._node.state_of(reservation.ticket) is State.QUARANTINED
        self._node.receive(Drained(reservation.ticket, rank))
        if not self._review(key):
            return False
        self._monitor.count("held_slots", -reservation.slots)
        if late:
            self._monitor.count("quarantined_slots", -reservation.slots)
        else:
            self._monitor.count("holds_acknowledged")
        return True

    def overdue(self) -> list[Hashable]:
        """The holds whose time is up. Pass each to `time_out`, and ask its ranks again."""
        now = self._clock()
        return [key for key, reservation in self._held.items() if reservation.due <= now]

    def time_out(self, key: Hashable) -> None:
        """Apart from `overdue`, so that ranks whose clocks differ can first agree."""
        reservation, monitor, was_healthy = self._held[key], self._monitor, self.healthy
        if self._node.state_of(reservation.ticket) is State.HELD:
            monitor.count("quarantined")
            monitor.count("holds_timeout")
            monitor.count("quarantined_slots", reservation.slots)
        self._node.time_out(reservation.ticket)
        reservation.due = self._clock() + max(1.0, monitor.settings.hold_seconds)
        if was_healthy and not self.healthy:
            self.drain()

    def drain(self) -> None:
        """Also for an engine whose quarantine uses up something other than pages."""
        self._node.drain()
        self._monitor.counters["draining"] = 1
        say("draining: the quarantine is past its budget, and only a restart can empty it")

    def exit_if_drained(self, last_act: Callable[[], None] | None = None) -> None:
        """Call when the engine has no request left. A draining node takes no new one.

        The wait is on a thread of its own, since an idle engine may never run a hook again.
        """
        if self._exiting or self._node.state is not State.RESTARTING:
            return
        self._exiting = True
        timer = threading.Timer(_LINGER, _exit, [last_act])
        timer.daemon = True
        timer.start()

    def _review(self, key: Hashable) -> bool:
        """Drop the reservation if the node has ended it."""
        reservation = self._live[key]
        if self._node.state_of(reservation.ticket) is not State.ENDED:
            return False
        del self._live[key]
        self._held.pop(key, None)
        self._spare += reservation.extents
        return True


def _exit(last_act: Callable[[], None] | None) -> None:
    say("stopping: drained, for its supervisor to start it again")
    try:
        if last_act:
            last_act()
    finally:
        os._exit(RESTART_STATUS)
