"""One prefill rank's side of the hand-over."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kvfence.guard.errors import Reason
from kvfence.guard.handover.effects import Action, Forget, Stop
from kvfence.guard.handover.envelope import Envelope, Room
from kvfence.protocol import (
    Abort,
    Cancel,
    Drained,
    Effect,
    Failed,
    Open,
    PrefillRank,
    Refused,
    Reserve,
    State,
    Write,
)
from kvfence.protocol.messages import Party, Ticket

_WHOLE = (0,)  # the engine picks the pages and cuts the chunks, so a room is one write


@dataclass
class _Use:
    """One use of a room, which is one job of the rank."""

    ticket: Ticket
    askers: dict[tuple[Party, str], Envelope] = field(default_factory=dict)  # the latest of each
    write: Write | None = None
    chunks: int = 0  # under way, or failed: such a chunk may land at any time


class PrefillSide:
    """Lets the engine write a chunk only while `PrefillRank` is sending, and answers decode.

    An aborted room is closed: it is never written again, since the engine may yet hear where its
    pages were. `remembered` bounds the closed rooms, and the rooms that wait for a request.
    """

    def __init__(self, name: Party, limit: int, remembered: int = 1 << 16) -> None:
        self.name, self.remembered = name, remembered
        self.rank = PrefillRank(name, limit, retries=0)
        self.uses: dict[Room, _Use] = {}
        self.closed: dict[Room, Reason | None] = {}
        self.tickets = 0

    def refusal(self, room: Room) -> Reason | None:
        """Why a request for this room cannot be served, if it cannot."""
        return (self.closed[room] or Reason.TRANSFER_FIELDS) if room in self.closed else None

    def reservations(self, room: Room) -> dict[Party, Envelope]:
        """The Reserve of each decode rank that waits for this room."""
        askers = self.uses[room].askers.values() if room in self.uses else ()
        return {each.sender: each for each in askers if isinstance(each.message, Reserve)}

    def receive(self, envelope: Envelope) -> list[Action]:
        room, message = envelope.room, envelope.message
        if envelope.to != self.name or not isinstance(message, Open | Reserve | Abort):
            return []
        if not isinstance(message, Abort) and (reason := self.refusal(room)):
            return [envelope.answer(Refused(message.ticket, self.name), reason)]
        use, asker = self._use(room), (envelope.sender, envelope.attempt)
        if asker not in use.askers or not isinstance(message, Open):
            use.askers[asker] = envelope
        actions: list[Action] = []
        match message:
            case Open():
                effects = self.rank.receive(Open(use.ticket, self.name, message.size))
                if effects:
                    actions = [*self._close(room, Reason.TOO_LONG), Stop(room, Reason.TOO_LONG)]
            case Reserve():
                effects = self.rank.receive(Reserve(use.ticket, self.name, _WHOLE))
            case Abort():
                actions = [*self._close(room, envelope.reason), Stop(room, envelope.reason)]
                effects = self.rank.receive(Abort(use.ticket, self.name))
        return [*actions, *self._advance(room, effects), *self._evict()]

    def begin_chunk(self, room: Room) -> bool:
        """Whether the engine may write a chunk. If so, `end_chunk` or `fail_chunk` must follow."""
        if room in self.closed:
            return False
        use = self._use(room)
        if use.write is None:
            # A decode with no guard sends neither message, and is served all the same.
            self.rank.receive(Open(use.ticket, self.name, 0))
            self.rank.receive(Reserve(use.ticket, self.name, _WHOLE))
            effects = self.rank.computed(use.ticket, _WHOLE)
            use.write = next(each for each in effects if isinstance(each, Write))
        if self.rank.state_of(use.ticket) is not State.SENDING:
            return False
        use.chunks += 1
        return True

    def end_chunk(self, room: Room, seals: Mapping[Party, str] | None = None) -> list[Action]:
        """The chunk has landed. With the last come the decode ranks written to, and their seals."""
        use = self.uses[room]
        use.chunks -= 1
        sending = self.rank.state_of(use.ticket) is State.SENDING
        if seals is None or use.chunks or not (use.write and sending):
            return self._advance(room, [])
        return self._advance(room, self.rank.settled(use.write, True), seals)

    def fail_chunk(self, room: Room) -> list[Action]:
        """A write failed or timed out. It may still land, so the room is never drained."""
        return self.fail(room, None)

    def fail(self, room: Room, reason: Reason | None) -> list[Action]:
        """Prefill has ended the room's request by itself."""
        actions = self._close(room, reason)
        if use := self.uses.get(room):
            actions += self._advance(room, self.rank.fail(use.ticket))
        return actions

    def finish(self, room: Room) -> None:
        """The room's request has ended with nothing to tell. A Reserve may be its next one's."""
        use = self.uses.get(room)
        if use and not use.chunks and (use.write or not self.reservations(room)):
            self._drop(room)

    def _use(self, room: Room) -> _Use:
        if room not in self.uses:
            self.uses[room] = _Use(self.tickets)
            self.tickets += 1
        return self.uses[room]

    def _close(self, room: Room, reason: Reason | None) -> list[Action]:
        self.closed[room] = self.closed.get(room) or reason
        if len(self.closed) <= self.remembered:
            return []
        del self.closed[oldest := next(iter(self.closed))]
        return [] if oldest in self.uses else [Forget(oldest)]

    def _evict(self) -> list[Action]:
        if len(self.uses) > self.remembered:
            for room, use in self.uses.items():
                if not use.chunks:
                    return self.fail(room, None)
        return []

    def _drop(self, room: Room) -> None:
        use = self.uses.pop(room)
        self.rank.receive(Cancel(use.ticket, self.name))
        if use.write:
            self.rank.settled(use.write, False)

    def _advance(
        self, room: Room, effects: list[Effect], seals: Mapping[Party, str] | None = None
    ) -> list[Action]:
        """Between two chunks nothing can land, so there an aborted write is settled at once."""
        use = self.uses[room]
        if use.write and not use.chunks and self.rank.state_of(use.ticket) is State.DRAINING:
            effects = [*effects, *self.rank.settled(use.write, False)]
        answers: list[Action] = [
            answer
            for effect in effects
            for asker in use.askers.values()
            if (answer := self._answer(asker, effect, seals))
        ]
        if self.rank.state_of(use.ticket) is not State.ENDED:
            return answers
        del self.uses[room]
        return [Forget(room), *answers] if answers else []

    def _answer(
        self, asker: Envelope, effect: Effect, seals: Mapping[Party, str] | None
    ) -> Envelope | None:
        asked, reason = asker.message, self.closed.get(asker.room)
        match effect:
            case Failed() | Refused():
                return asker.answer(type(effect)(asked.ticket, self.name), reason)
            case Drained() if seals is None:
                return asker.answer(Drained(asked.ticket, self.name), reason)
            # The room stays open, and the engine may yet write to a rank that it has left out.
            case Drained() if seals and asker.sender in seals and isinstance(asked, Reserve):
                drained = Drained(asked.ticket, self.name, asked.pages)
                return asker.answer(drained, None, seals[asker.sender])
        return None
