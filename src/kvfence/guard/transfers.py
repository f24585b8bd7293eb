"""Decode's side of the hand-over, with the lock, clock, counters and exit that it leaves out."""

import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count

from kvfence.guard.errors import Reason
from kvfence.guard.handover import Action, DecodeSide, Envelope, Read, Release, Room, Stop
from kvfence.guard.monitor import RESTART_STATUS, Monitor, say
from kvfence.protocol import DECODE, Drained, State
from kvfence.protocol.messages import Party

_EXTENTS = 4096
_LINGER = 5.0  # seconds for the last replies to leave, and for a health check to see why


@dataclass
class _Reservation:
    slots: int
    group: tuple[Party, ...]
    due: float = 0.0
    quarantined: bool = False


class Transfers:
    """A room names one attempt at a request, and can be used again once that has ended.

    The hand-over is told of a reservation as so many extents, each a 4,096th of the pool, so that
    a long prompt costs the host no more than a short one. The tags follow the pages themselves.
    `act` is given all that the hand-over asks for, on the thread whose call caused it.
    """

    def __init__(
        self,
        monitor: Monitor,
        slots: int,
        limit: int,
        clock: Callable[[], float] = time.monotonic,
        name: Party = DECODE,
        act: Callable[[Action], object] = lambda _: None,
    ) -> None:
        self._monitor, self._clock, self._act = monitor, clock, act
        self._extent = max(1, slots // _EXTENTS)
        budget = int(slots * monitor.settings.quarantine_budget)
        monitor.count("budget_slots", budget)
        # An observer holds nothing back, so it has nothing to restart for.
        budget = budget // self._extent if monitor.enforcing else 1 << 62
        self._side, self._lock = DecodeSide(name, limit, budget), threading.RLock()
        self._unused = count()
        self._spare: list[int] = []
        self._live: dict[Room, _Reservation] = {}
        self._held: dict[Room, _Reservation] = {}
        self._exiting = False

    def __contains__(self, room: Room) -> bool:
        return room in self._live

    @property
    def healthy(self) -> bool:
        return self._side.node.healthy

    def is_held(self, room: Room) -> bool:
        return room in self._held

    def rejection(self, tokens: int) -> Reason | None:
        with self._lock:
            return self._side.rejection(tokens)

    def open(self, room: Room, tokens: int = 0, ranks: Iterable[Party] = ()) -> None:
        """Tell prefill's ranks of the request, unless they have been told."""
        with self._lock:
            if room not in self._side.uses:
                self._run(self._side.open(room, secrets.token_hex(8), tokens, ranks))

    def attempt(self, room: Room) -> str:
        return self._side.uses[room].attempt

    def reserve(
        self,
        room: Room,
        slots: int,
        group: Iterable[Party],
        writers: Iterable[Party] = (),
        layout: str = "",
    ) -> bool:
        """Call before prefill is told where to write. If False, it must not be told."""
        with self._lock:
            self.open(room)
            if self._side.state_of(room) is not State.ADMITTED:
                return False
            needed, reservation = max(1, -(-slots // self._extent)), _Reservation(slots, (*group,))
            spare = self._spare
            extents = tuple(spare.pop() if spare else next(self._unused) for _ in range(needed))
            self._live[room] = reservation
            self._run(self._side.reserve(room, extents, writers, reservation.group, layout))
            return room in self._live

    def receive(self, envelope: Envelope) -> None:
        """From any thread. Only the whole group ends a room, or its ranks would reserve apart."""
        with self._lock:
            if envelope.room in self._live:
                self._run(self._side.receive(envelope))
            elif self._side.expects(envelope) and not isinstance(envelope.message, Drained):
                self._act(Stop(envelope.room, envelope.reason))

    def seals(self, room: Room) -> list[str] | None:
        with self._lock:
            return self._side.seals(room)

    def arrived(self, room: Room, sealed: bool) -> bool:
        """Every write has landed. Only a matching seal shows that they covered the reservation."""
        with self._lock:
            actions: list[Action] = []
            if sealed and room not in self._held:
                for rank in self._live[room].group:
                    actions += self._side.confirm(room, rank, sealed)
            read = Read(room) in actions
            # From here on, the tags guard the pages.
            self._run([*actions, *(self._side.finish if read else self._side.abandon)(room)])
            return read

    def abandon(self, room: Room) -> None:
        with self._lock:
            self._run(self._side.abandon(room))

    def abort(self, room: Room, reason: Reason | None = None) -> bool:
        """The transfer ended any other way. True if its pages must be held."""
        with self._lock:
            self._run(self._side.abort(room, reason))
            if (reservation := self._live.get(room)) and room not in self._held:
                reservation.due = self._clock() + self._monitor.settings.hold_seconds
                self._held[room] = reservation
                self._monitor.count("held_slots", reservation.slots)
            return room in self._held

    def confirm(self, room: Room, rank: Party) -> None:
        """Nothing more can land on this rank of the group."""
        with self._lock:
            self._run(self._side.confirm(room, rank))

    def acknowledged(self, room: Room, rank: Party) -> bool:
        """`confirm`, for a held transfer only. True once its pages may be freed."""
        if room not in self._held:
            return False
        self.confirm(room, rank)
        return room not in self._held

    def overdue(self) -> list[Room]:
        """The holds whose time is up. Pass each to `time_out`, which asks its ranks again."""
        now = self._clock()
        return [room for room, reservation in self._held.items() if reservation.due <= now]

    def time_out(self, room: Room) -> None:
        """Apart from `overdue`, so that ranks whose clocks differ can first agree."""
        reservation, monitor, was_healthy = self._held[room], self._monitor, self.healthy
        if not reservation.quarantined:
            reservation.quarantined = True
            monitor.count("quarantined")
            monitor.count("holds_timeout")
            monitor.count("quarantined_slots", reservation.slots)
        with self._lock:
            self._run(self._side.time_out(room))
        reservation.due = self._clock() + max(1.0, monitor.settings.hold_seconds)
        if was_healthy and not self.healthy:
            self.drain()

    def drain(self) -> None:
        """Also for an engine whose quarantine uses up something other than pages."""
        with self._lock:
            self._side.node.drain()
        self._monitor.counters["draining"] = 1
        say("draining: the quarantine is past its budget, and only a restart can empty it")

    def exit_if_drained(self, last_act: Callable[[], None] | None = None) -> None:
        """Call when the engine has no request left. A draining node takes no new one.

        The wait is on a thread of its own, since an idle engine may never run a hook again.
        """
        if self._exiting or self._side.node.state is not State.RESTARTING:
            return
        self._exiting = True
        timer = threading.Timer(_LINGER, _exit, [last_act])
        timer.daemon = True
        timer.start()

    def _run(self, actions: list[Action]) -> None:
        for action in actions:
            if isinstance(action, Release):
                self._release(action)
            self._act(action)

    def _release(self, release: Release) -> None:
        self._live.pop(release.room, None)
        self._spare += release.pages
        if reservation := self._held.pop(release.room, None):
            self._monitor.count("held_slots", -reservation.slots)
            if reservation.quarantined:
                self._monitor.count("quarantined_slots", -reservation.slots)
            else:
                self._monitor.count("holds_acknowledged")


def _exit(last_act: Callable[[], None] | None) -> None:
    say("stopping: drained, for its supervisor to start it again")
    try:
        if last_act:
            last_act()
    finally:
        os._exit(RESTART_STATUS)
