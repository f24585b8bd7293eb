"""Checks that every page comes back from a world, once faults stop."""

from collections.abc import Iterator

from kvfence.protocol import DECODE, ROUTER, Cancel, Open, State, Write
from kvfence.protocol.messages import Page, Party
from kvfence.verify.moves import decoding, handover
from kvfence.verify.world import Move, System, World


class Recovery:
    """Runs one fair schedule after every message between decode and a rank has been lost.

    With all ranks alive, pages must return with no restart. With a `dead` rank, a restart may
    return them. Decode's own deadline for a transfer is never used: it would hide a hang.
    """

    def __init__(self, system: System, dead: Party | None) -> None:
        self._system, self._dead = system, dead
        start = system.start()
        self._pages = frozenset(row for row in start.free if row[0] != dead)
        self._recovers: set[World] = set()

    def failure(self, world: World) -> tuple[World, list[Move], tuple[Party, Page]] | None:
        """None, or the world after the losses, the moves from there and a page that stays out."""
        kept = (m for m in world.network if m.to == ROUTER or isinstance(m, Open | Cancel))
        first = world = world._replace(network=frozenset(kept))
        path: dict[World, Move] = {}
        while (key := self._books(world)) not in self._recovers:
            move = None if key in path else next(self._fair_moves(world), None)
            if move is None:
                if missing := self._missing(world):
                    return first, list(path.values()), min(missing)
                break
            path[key] = move
            world = self._system.apply(world, move)
        self._recovers.update(path)
        return None

    def _missing(self, world: World) -> frozenset[tuple[Party, Page]]:
        """A page is back when the allocator has it and the ledger would let it be taken."""
        ledger = self._system.decode(world).ledger
        booked = {(DECODE, page) for page in (*ledger.owners, *ledger.cached)}
        return (self._pages - world.free) | booked

    def _books(self, world: World) -> World:
        """The world less the pages' contents and most history, on which no move depends."""
        fenced = frozenset(fact for fact in world.history if fact[0] == "fenced")
        books = world.parties, world.network, world.writes, world.free
        return World(*books, memory=(), history=fenced, restarting=world.restarting)

    def _fair_moves(self, world: World) -> Iterator[Move]:
        system, decode = self._system, self._system.decode(world)
        for ticket in system.tickets:
            for move in handover(system, world, ticket, consume=True):
                if self._dead is None or _actor(move) != self._dead:
                    yield move
        for ticket in system.tickets:
            yield from decoding(system, world, ticket)
        yield from (("end_offload", page) for page in decode.ledger.copying)
        if self._dead and world.restarting:
            yield ("restart",)
        yield from (("call", ROUTER, "cancel", ticket) for ticket in system.router(world).pairs)
        for ticket, transfer in decode.transfers.items():
            if transfer.state in (State.HELD, State.QUARANTINED):
                yield ("call", DECODE, "time_out", ticket)
        yield from (("evict", page) for page in decode.ledger.cached)


def _actor(move: Move) -> Party:
    kind, subject = move[:2]
    if kind == "deliver":
        subject = subject.to
    actor: Party = subject.rank if isinstance(subject, Write) else subject
    return actor
