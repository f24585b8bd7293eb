"""Checks that each step of the real classes is a step of the proved model."""

from collections.abc import Iterator
from functools import cache

from kvfence.protocol import PUBLIC, DecodeNode, State
from kvfence.verify.finite import Fact, Facts, FiniteModel
from kvfence.verify.model import ACTIONS, FIXED
from kvfence.verify.proof import Actions
from kvfence.verify.world import System, World

_PHASES = {
    State.WAITING: "waiting",
    State.HELD: "held",
    State.QUARANTINED: "held",
}


class Conformance:
    """Reads each world as the model's facts, and asks which actions explain a change in them."""

    def __init__(self, system: System, actions: Actions = ACTIONS) -> None:
        scenario = system.scenario
        domains = {
            "Ticket": system.tickets,
            "Page": range(scenario.pages),
            "Rank": system.ranks,
            "Source": range(scenario.sources),
        }
        self._system = system
        self._model = FiniteModel(domains, actions)
        self._interned: dict[Facts, Facts] = {}
        self._facts = cache(self._abstract)
        self._books = cache(lambda index, number: frozenset(self._books_of(index, number)))
        self.exercised: set[str] = set()

    def starts_clean(self, world: World) -> bool:
        return all(fact[0] in FIXED for fact in self._facts(world))

    def mismatch(self, before: World, after: World) -> Facts | None:
        """None, or the facts that changed in a way that no actions of the model explain."""
        old, new = self._facts(before), self._facts(after)
        if old is new:
            return None
        if (actions := self._model.explain(old, new)) is None:
            return old ^ new
        self.exercised.update(actions)
        return None

    def _abstract(self, world: World) -> Facts:
        books = (self._books(index, number) for index, number in enumerate(world.parties))
        facts = world.history.union(self._physical(world), *books)
        return self._interned.setdefault(facts, facts)

    def _physical(self, world: World) -> Iterator[Fact]:
        yield from (("reading", ticket) for ticket in world.readers)
        for write, _ in world.writes:
            yield ("in_flight", write.ticket, write.rank, *write.pages, *write.sources)
        for page, shares in enumerate(world.memory):
            for rank, author in zip(self._system.ranks, shares, strict=True):
                if author is not None:
                    yield ("holds", page, rank, author)
        yield from (("source_holds", *row) for row in world.sources)
        for (page, prefix), shares in world.host:
            if set(shares) == {prefix.author}:
                yield ("saved_whole", page, prefix.author)

    def _books_of(self, index: int, number: int) -> Iterator[Fact]:
        party = self._system.snapshots[number]
        if index == 0:  # the router's part in the model is to give each ticket its scope
            scopes = list(enumerate(request.scope for request in self._system.scenario.requests))
            yield from (("public", t) for t, scope in scopes if scope is PUBLIC)
            yield from (("same_scope", t, u) for t, a in scopes for u, b in scopes if a == b)
        elif index == 1:
            yield from self._decode_books(party)
        else:
            for ticket, job in party.jobs.items():
                yield from (("pinned", ticket, party.name, s) for s in job.sources or ())

    def _decode_books(self, decode: DecodeNode) -> Iterator[Fact]:
        ledger = decode.ledger
        for ticket in self._system.tickets:
            state = decode.state_of(ticket)
            if state not in (State.NEW, State.ADMITTED):
                yield ("opened", ticket)
            if state in _PHASES:
                yield (_PHASES[state], ticket)
            for page in ledger.pages(ticket):
                if ledger.owners.get(page) != ticket:
                    prefix = ledger.cached.get(page)
                    yield ("borrows", ticket, page, prefix and prefix.author)
        yield from (("owns", ticket, page) for page, ticket in ledger.owners.items())
        for name, rows in (
            ("cached", ledger.cached.items()),
            ("copying", ledger.copying.items()),
            ("saved", ledger.saved),
        ):
            yield from ((name, page, prefix.author) for page, prefix in rows)
