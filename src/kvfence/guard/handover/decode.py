"""One decode rank's side of the hand-over."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from kvfence.guard.errors import Reason
from kvfence.guard.handover.effects import Action, Quiet, Read, Release, Stop
from kvfence.guard.handover.envelope import Envelope, Room
from kvfence.protocol import (
    DECODE,
    Abort,
    Cancel,
    Commit,
    DecodeNode,
    Drained,
    Effect,
    Failed,
    Open,
    Refused,
    Reserve,
    Restart,
    State,
)
from kvfence.protocol.messages import Pages, Party, Ticket

_HOLDING = (State.HELD, State.QUARANTINED)


@dataclass
class _Use:
    """One attempt at a room, which is one ticket of the node."""

    ticket: Ticket
    attempt: str
    ranks: tuple[Party, ...]  # prefill's
    group: tuple[Party, ...] = ()
    pages: Pages = ()
    layout: str = ""
    seals: dict[Party, str] = field(default_factory=dict)
    reason: Reason | None = None
    quiet: bool = False


class DecodeSide:
    """Puts each room to `DecodeNode`, and its messages in envelopes.

    The ranks of one decode worker must read and free pages together. So beside prefill's ranks, a
    transfer can wait for a `group` of decode's own, each of which answers through `confirm`.
    """

    def __init__(self, name: Party, limit: int, budget: int) -> None:
        self.name = name
        self.node = DecodeNode(limit, budget)
        self.uses: dict[Room, _Use] = {}
        self.tickets = 0

    def state_of(self, room: Room) -> State:
        use = self.uses.get(room)
        return self.node.state_of(use.ticket) if use else State.NEW

    def rejection(self, tokens: int) -> Reason | None:
        """Why a prompt of this length may not come in, if it may not."""
        ticket = self._ticket()
        refused = self.node.receive(Open(ticket, DECODE, tokens))
        self.node.receive(Cancel(ticket, DECODE))
        if not refused:
            return None
        return Reason.TOO_LONG if self.node.healthy else Reason.DRAINING

    def open(self, room: Room, attempt: str, tokens: int, ranks: Iterable[Party]) -> list[Action]:
        """An admitted request has found prefill's ranks. The room must not be in use."""
        if room in self.uses:
            raise ValueError("the room is in use")
        use = self.uses[room] = _Use(self._ticket(), attempt, tuple(ranks))
        if effects := self.node.receive(Open(use.ticket, DECODE, 0)):
            use.reason = Reason.DRAINING
            return self._advance(room, effects)
        return [self._envelope(room, Open(use.ticket, rank, tokens)) for rank in use.ranks]

    def reserve(
        self,
        room: Room,
        pages: Pages,
        writers: Iterable[Party],
        group: Iterable[Party] = (),
        layout: str = "",
    ) -> list[Action]:
        """Prefill may be told where to write only if the room is WAITING after this."""
        if self.state_of(room) is not State.ADMITTED:
            return []
        if not self.node.healthy:
            return [Stop(room, Reason.DRAINING), *self.abort(room, Reason.DRAINING)]
        use = self.uses[room]
        use.pages, use.group, use.layout = pages, tuple(group), layout
        return self._advance(room, self.node.reserve(use.ticket, pages, (*writers, *use.group), ""))

    def expects(self, envelope: Envelope) -> bool:
        """Whether it answers the room's present attempt, from one of the ranks that it asked."""
        use = self.uses.get(envelope.room)
        if use is None or (envelope.to, envelope.attempt) != (self.name, use.attempt):
            return False
        return envelope.sender in use.ranks and envelope.message.ticket == use.ticket

    def receive(self, envelope: Envelope) -> list[Action]:
        if not self.expects(envelope):
            return []
        room, message, use = envelope.room, envelope.message, self.uses[envelope.room]
        use.reason = use.reason or envelope.reason
        match message:
            case Refused():
                return self._advance(room, self.node.abort(use.ticket))
            case Drained() if message.written:
                use.seals.setdefault(envelope.sender, envelope.note)
        if isinstance(message, Failed | Drained):
            return self._advance(room, self.node.receive(message))
        return []

    def seals(self, room: Room) -> list[str] | None:
        """What prefill's ranks sent, once all of them have written their share and drained."""
        if self.state_of(room) is not State.WAITING or self._writers(room):
            return None
        return list(self.uses[room].seals.values())

    def confirm(self, room: Room, rank: Party, sealed: bool = False) -> list[Action]:
        """A rank of the group has found its seals to match, or else has reported `Quiet`."""
        if (use := self.uses.get(room)) is None or rank not in use.group:
            return []
        drained = Drained(use.ticket, rank, use.pages if sealed else ())
        return self._advance(room, self.node.receive(drained))

    def abort(self, room: Room, reason: Reason | None = None) -> list[Action]:
        """The request has ended here. Its pages must be held until the `Release`."""
        if (use := self.uses.get(room)) is None:
            return []
        use.reason = use.reason or reason
        # With nothing reserved the node has nobody to wait for, but prefill's half must end too.
        told = use.ranks if self.state_of(room) is State.ADMITTED else ()
        aborts = [Abort(use.ticket, rank) for rank in told]
        return self._advance(room, [*aborts, *self.node.receive(Cancel(use.ticket, DECODE))])

    def finish(self, room: Room) -> list[Action]:
        """The request has no more need of the hand-over, after a `Read`."""
        use = self.uses.get(room)
        return self._advance(room, self.node.finish(use.ticket)) if use else []

    def abandon(self, room: Room) -> list[Action]:
        """End the transfer with no word from prefill, and no `Read`.

        For an engine that has itself seen every write land, or a guard that holds nothing back.
        """
        if (use := self.uses.get(room)) is None:
            return []
        effects = self.node.receive(Cancel(use.ticket, DECODE))
        if transfer := self.node.transfers.get(use.ticket):
            for rank in sorted(transfer.pending):
                effects += self.node.receive(Drained(use.ticket, rank))
        return self._advance(room, [each for each in effects if isinstance(each, Restart)])

    def time_out(self, room: Room) -> list[Action]:
        """A hold has lasted too long: quarantine it, and ask again."""
        use = self.uses.get(room)
        return self._advance(room, self.node.time_out(use.ticket)) if use else []

    def _ticket(self) -> Ticket:
        self.tickets += 1
        return self.tickets

    def _writers(self, room: Room) -> set[Party]:
        use = self.uses[room]
        return self.node.transfers[use.ticket].pending.difference(use.group)

    def _envelope(self, room: Room, message: Open | Reserve | Abort) -> Envelope:
        use = self.uses[room]
        note = use.layout if isinstance(message, Reserve) else ""
        return Envelope(message, room, use.attempt, message.to, self.name, use.reason, note)

    def _advance(self, room: Room, effects: Iterable[Effect]) -> list[Action]:
        use, state = self.uses[room], self.state_of(room)
        actions: list[Action] = []
        for effect in effects:
            match effect:
                case Reserve() | Abort() if effect.to not in use.group:
                    actions.append(self._envelope(room, effect))
                case Refused():
                    actions.append(Stop(room, use.reason))
                case Commit():
                    actions.append(Read(room))
                case Restart():
                    actions.append(effect)
        if state is State.ENDED:
            del self.uses[room]
            actions.append(Release(room, use.pages))
        elif state in _HOLDING and not use.quiet and not self._writers(room):
            use.quiet = True
            actions.append(Quiet(room))
        return actions
