"""The router's side: one ticket for each attempt, and both halves end together."""

from collections.abc import Iterable

from kvfence.protocol.messages import (
    DECODE,
    Cancel,
    Effect,
    Finished,
    Open,
    Party,
    Refused,
    Reply,
    Ticket,
)
from kvfence.protocol.transitions import PAIR, Event, Machine


class Pair(Machine):
    table = PAIR

    def __init__(self, ticket: Ticket, request_id: str, ranks: Iterable[Party]) -> None:
        super().__init__()
        self.ticket = ticket
        self.request_id = request_id
        self.halves = (DECODE, *ranks)


class Router:
    """A caller's request id names nothing between the nodes, so reusing it is harmless."""

    def __init__(self, first: Ticket = 0) -> None:
        self.next_ticket = first
        self.pairs: dict[Ticket, Pair] = {}

    def open(self, request_id: str, size: int, ranks: Iterable[Party]) -> list[Effect]:
        """Start an attempt, under the ticket that `next_ticket` showed before the call."""
        pair = self.pairs[self.next_ticket] = Pair(self.next_ticket, request_id, ranks)
        self.next_ticket += 1
        pair.move(Event.OPEN)
        return [Open(pair.ticket, half, size) for half in pair.halves]

    def receive(self, message: Refused | Finished) -> list[Effect]:
        event = Event.FINISH if isinstance(message, Finished) else Event.REFUSE
        return self._end(message.ticket, event)

    def cancel(self, ticket: Ticket) -> list[Effect]:
        """The client left, a deadline passed, or a half's connection broke."""
        return self._end(ticket, Event.ABORT)

    def _end(self, ticket: Ticket, event: Event) -> list[Effect]:
        pair = self.pairs.get(ticket)
        if pair is None or not pair.move(event):
            return []
        del self.pairs[ticket]
        reply = Reply(ticket, pair.request_id, served=event is Event.FINISH)
        return [*(Cancel(ticket, half) for half in self._to_cancel(pair, event)), reply]

    def _to_cancel(self, pair: Pair, event: Event) -> tuple[Party, ...]:
        return () if event is Event.FINISH else pair.halves
