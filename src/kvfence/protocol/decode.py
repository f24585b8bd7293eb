"""The decode side: reserve pages, read them only when covered, and hold them until drained."""

from collections.abc import Iterable

from kvfence.protocol.ledger import OwnershipError, PageLedger
from kvfence.protocol.messages import (
    DECODE,
    Abort,
    Cancel,
    Commit,
    Drained,
    Effect,
    Failed,
    Finished,
    Free,
    Open,
    Pages,
    Party,
    Refused,
    Reserve,
    Restart,
    Scope,
    Ticket,
)
from kvfence.protocol.tombstones import Tombstones
from kvfence.protocol.transitions import TRANSFER, WORKER, Event, Machine, State

_HOLDING = (State.HELD, State.QUARANTINED)


class Transfer(Machine):
    table = TRANSFER

    def __init__(self, ticket: Ticket) -> None:
        super().__init__()
        self.ticket = ticket
        self.scope: Scope = ""
        self.pages: Pages = ()
        self.ranks = 0
        self.pending: set[Party] = set()  # the ranks that have not drained

    @property
    def weight(self) -> int:
        """Its part of the budget. Holds of no pages would otherwise pile up for ever."""
        return len(self.pages) or 1


class DecodeNode(Machine):
    """One decode worker. Each method returns what the engine must now do, in order.

    `limit` is the longest prompt, and `budget` the most pages that may sit in quarantine. A worker
    that replaces another sets `floor` above every ticket that the other saw.
    """

    table = WORKER

    def __init__(
        self, limit: int, budget: int, floor: Ticket = 0, ledger: PageLedger | None = None
    ) -> None:
        super().__init__(State.SERVING)
        self.limit = limit
        self.budget = budget
        self.ledger = ledger or PageLedger()
        self.transfers: dict[Ticket, Transfer] = {}
        self.quarantined = 0  # pages
        self._under_way: set[Ticket] = set()  # not held, so a restart waits for them
        self._ended = Tombstones(floor)

    @property
    def healthy(self) -> bool:
        return self.state is State.SERVING

    def state_of(self, ticket: Ticket) -> State:
        if transfer := self.transfers.get(ticket):
            return transfer.state
        return State.ENDED if ticket in self._ended else State.NEW

    def receive(self, message: Open | Cancel | Failed | Drained) -> list[Effect]:
        transfer = self._find(message.ticket)
        match message:
            case Open():
                effects = self._admit(transfer, message.size)
            case Cancel():
                effects = self._abort(transfer)
            case Failed() if message.sender in transfer.pending:
                effects = self._failed(transfer)
            case Drained() if message.sender in transfer.pending:
                effects = self._drained(transfer, message)
            case _:
                effects = []
        return self._settle(transfer, effects)

    def reserve(
        self, ticket: Ticket, pages: Pages, ranks: Iterable[Party], scope: Scope, prefix: Pages = ()
    ) -> list[Effect]:
        """Take the `pages` that the allocator picked, to follow the cached pages in `prefix`."""
        transfer, senders = self._find(ticket), sorted(set(ranks))
        if not senders:
            raise ValueError("a transfer needs at least one prefill rank")
        if transfer.state is not State.ADMITTED:
            raise OwnershipError(f"ticket {ticket} is {transfer.state}, so it cannot reserve")
        self.ledger.claim(ticket, pages, scope, prefix)
        transfer.move(Event.RESERVE)
        transfer.pages, transfer.scope = pages, scope
        transfer.ranks, transfer.pending = len(senders), set(senders)
        return [Reserve(ticket, rank, pages) for rank in senders]

    def may_read(self, ticket: Ticket) -> bool:
        return self.state_of(ticket) is State.READING and not self.ledger.stale(ticket)

    def grow(self, ticket: Ticket, pages: Pages) -> None:
        """Take pages for generated tokens, which decode writes itself before it reads them."""
        self.ledger.claim(ticket, pages, self._reading(ticket).scope)

    def publish(self, ticket: Ticket, pages: Pages) -> None:
        """Offer pages as a prefix to the ticket's own scope."""
        self.ledger.publish(ticket, pages, self._reading(ticket).scope)

    def finish(self, ticket: Ticket) -> list[Effect]:
        transfer = self._find(ticket)
        if not transfer.move(Event.FINISH):
            return []
        return self._settle(transfer, [Finished(ticket)])

    def abort(self, ticket: Ticket) -> list[Effect]:
        """Decode gives up by itself: its deadline passed, or a check failed."""
        transfer = self._find(ticket)
        return self._settle(transfer, self._refuse(transfer))

    def time_out(self, ticket: Ticket) -> list[Effect]:
        """A hold has lasted too long: quarantine it, and ask again. Call it until the hold ends."""
        transfer = self._find(ticket)
        if transfer.state not in _HOLDING:
            return []
        return self._settle(transfer, self._overdue(transfer))

    def drain(self) -> list[Effect]:
        """Take no more work, and ask for a restart once the requests under way have ended."""
        self.move(Event.OVERFLOW)
        if self._under_way or not self.move(Event.IDLE):
            return []
        return [Restart()]

    def fenced(self) -> None:
        """The process has ended, and its transport with it. A new worker gets an empty pool."""
        if not self.move(Event.FENCE):
            raise OwnershipError("only a worker that asked for a restart can be fenced")
        for transfer in list(self.transfers.values()):
            transfer.move(Event.FENCE)
            self._settle(transfer, [])
        self.quarantined = 0

    def _find(self, ticket: Ticket) -> Transfer:
        if (transfer := self.transfers.get(ticket)) is None:
            transfer = Transfer(ticket)
            transfer.state = self.state_of(ticket)
        return transfer

    def _reading(self, ticket: Ticket) -> Transfer:
        if (transfer := self._find(ticket)).state is not State.READING:
            raise OwnershipError(f"ticket {ticket} is {transfer.state}, not reading")
        return transfer

    def _admit(self, transfer: Transfer, size: int) -> list[Effect]:
        if size <= self.limit and self.healthy:
            transfer.move(Event.ADMIT)
        elif transfer.move(Event.REFUSE):
            return [Refused(transfer.ticket, DECODE)]
        return []

    def _refuse(self, transfer: Transfer) -> list[Effect]:
        if transfer.state in (*_HOLDING, State.ENDED):
            return []
        return [*self._abort(transfer), Refused(transfer.ticket, DECODE)]

    def _abort(self, transfer: Transfer) -> list[Effect]:
        if not transfer.move(Event.ABORT):
            return []
        effects = self._ask(transfer)
        self._review(transfer)
        return effects

    def _failed(self, transfer: Transfer) -> list[Effect]:
        return self._refuse(transfer)

    def _drained(self, transfer: Transfer, message: Drained) -> list[Effect]:
        transfer.pending.remove(message.sender)
        if transfer.state is not State.WAITING:
            self._review(transfer)
        elif not self._covers(transfer, message.written):
            return self._refuse(transfer)
        elif not transfer.pending and transfer.move(Event.COVER):
            return [Commit(transfer.ticket)]
        return []

    def _covers(self, transfer: Transfer, written: Pages) -> bool:
        return set(written).issuperset(transfer.pages)

    def _review(self, transfer: Transfer) -> None:
        if not transfer.pending:
            self._acknowledge(transfer)

    def _acknowledge(self, transfer: Transfer) -> None:
        if transfer.state is State.QUARANTINED:
            self.quarantined -= transfer.weight
        transfer.move(Event.ACKNOWLEDGE)

    def _overdue(self, transfer: Transfer) -> list[Effect]:
        if transfer.move(Event.TIME_OUT):
            self.quarantined += transfer.weight
        return self._ask(transfer)

    def _ask(self, transfer: Transfer) -> list[Effect]:
        return [Abort(transfer.ticket, rank) for rank in sorted(transfer.pending)]

    def _settle(self, transfer: Transfer, effects: list[Effect]) -> list[Effect]:
        """Bring the books into line with the transfer's new state. Pages are freed only here."""
        if transfer.state in (State.ADMITTED, State.WAITING, State.READING):
            self._under_way.add(transfer.ticket)
        else:
            self._under_way.discard(transfer.ticket)
        if transfer.state is State.ENDED:
            self.transfers.pop(transfer.ticket, None)
            self._ended.add(transfer.ticket)
            if freed := self.ledger.release(transfer.ticket):
                effects.append(Free(transfer.ticket, freed))
        elif transfer.state is not State.NEW:
            self.transfers[transfer.ticket] = transfer
        if self.quarantined > self.budget or not self.healthy:
            effects += self.drain()
        return effects
