"""The searched system: the protocol's real classes, with a faulty network, transport and memory."""

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

from kvfence.protocol import DECODE, ROUTER, DecodeNode, PrefillRank, Prefix, Router, State
from kvfence.protocol.designs import Design
from kvfence.protocol.messages import (
    Commit,
    Drained,
    Effect,
    Free,
    Message,
    Page,
    Pages,
    Party,
    Reserve,
    Restart,
    Ticket,
    Write,
)
from kvfence.verify.scenarios import Scenario
from kvfence.verify.snapshots import Snapshots

Move: TypeAlias = tuple[Any, ...]  # the name of a method of System, then its arguments
Shares: TypeAlias = tuple[Ticket | None, ...]  # whose data each rank's share of a page is


class World(NamedTuple):
    """One global state."""

    parties: tuple[int, ...]  # snapshots, in the order of System.names
    network: frozenset[Message]  # a message stays, so it can arrive at any time, again or never
    writes: frozenset[tuple[Write, bool]]  # each with whether it has landed
    free: frozenset[tuple[Party, Page]]  # the allocators' own books
    memory: tuple[Shares, ...]  # None is what an earlier customer left
    sources: frozenset[tuple[Party, Page, Ticket]] = frozenset()
    host: frozenset[tuple[tuple[Page, Prefix], Shares]] = frozenset()
    history: frozenset[tuple[Any, ...]] = frozenset()  # as the model's facts
    offloads: int = 0
    # An engine acts on what it is told, whatever state the node is in.
    readers: frozenset[Ticket] = frozenset()  # told to read, and not ended since
    restarting: bool = False


class System:
    """The transition system: what each move does to a world."""

    def __init__(self, design: Design, scenario: Scenario) -> None:
        self.design, self.scenario = design, scenario
        self.tickets = range(len(scenario.requests))
        self.ranks = tuple(f"rank {n}" for n in range(scenario.ranks))
        self.names = (ROUTER, DECODE, *self.ranks)
        self.snapshots = Snapshots()
        self.log: list[tuple[Party, Any]] | None = None  # each call's result, for a trace
        self._stale: Shares = (None,) * scenario.ranks
        self._pool = frozenset((DECODE, page) for page in range(scenario.pages))

    def start(self) -> World:
        scenario = self.scenario
        ranks = [self.design.rank(n, scenario.sources, 1, scenario.retries) for n in self.ranks]
        parties = map(self.snapshots.add, (self.design.router(), self._worker(0), *ranks))
        free = self._pool | {(rank, s) for rank in self.ranks for s in range(scenario.sources)}
        memory = (self._stale,) * scenario.pages
        world = World(tuple(parties), frozenset(), frozenset(), free, memory)
        for request in scenario.requests:
            world = self.call(world, ROUTER, "open", "same id", request.pages, self.ranks)
        return world

    def router(self, world: World) -> Router:
        router: Router = self.snapshots[world.parties[0]]
        return router

    def decode(self, world: World) -> DecodeNode:
        decode: DecodeNode = self.snapshots[world.parties[1]]
        return decode

    def rank(self, world: World, name: Party) -> PrefillRank:
        rank: PrefillRank = self.snapshots[world.parties[self.names.index(name)]]
        return rank

    def apply(self, world: World, move: Move) -> World:
        after: World = getattr(self, move[0])(world, *move[1:])
        return after

    def call(self, world: World, party: Party, method: str, *arguments: Any) -> World:
        index = self.names.index(party)
        number, result = self.snapshots.call(world.parties[index], method, *arguments)
        if self.log is not None:
            self.log.append((party, result))
        if number != world.parties[index]:
            world = world._replace(parties=_put(world.parties, index, number))
            if party == DECODE and world.readers:
                state_of = self.decode(world).state_of
                readers = frozenset(t for t in world.readers if state_of(t) is not State.ENDED)
                world = world._replace(readers=readers)
        return self._perform(world, party, result) if isinstance(result, list) else world

    def deliver(self, world: World, message: Message, consume: bool) -> World:
        if consume:
            world = world._replace(network=world.network - {message})
        return self.call(world, message.to, "receive", message)

    def reserve(self, world: World, ticket: Ticket, pages: Pages, prefix: Pages) -> World:
        scope = self.scenario.requests[ticket].scope
        world = _take(world, DECODE, pages)
        return self.call(world, DECODE, "reserve", ticket, pages, self.ranks, scope, prefix)

    def compute(self, world: World, rank: Party, ticket: Ticket, pages: Pages) -> World:
        kept = {row for row in world.sources if row[0] != rank or row[1] not in pages}
        sources = frozenset(kept | {(rank, page, ticket) for page in pages})
        world = _take(world, rank, pages)._replace(sources=sources)
        return self.call(world, rank, "computed", ticket, pages)

    def land(self, world: World, write: Write) -> World:
        (source,), (page,) = write.sources, write.pages
        (author,) = (row[2] for row in world.sources if row[:2] == (write.rank, source))
        shares = tuple(
            author if rank == write.rank or old == author else None
            for rank, old in zip(self.ranks, world.memory[page], strict=True)
        )
        return world._replace(
            writes=world.writes - {(write, False)} | {(write, True)},
            memory=_put(world.memory, page, shares),
            history=world.history | {("landed", write.ticket, write.rank, page)},
        )

    def settle(self, world: World, write: Write, landed: bool) -> World:
        world = world._replace(writes=world.writes - {(write, False), (write, True)})
        return self.call(world, write.rank, "settled", write, landed)

    def grow(self, world: World, ticket: Ticket, page: Page) -> World:
        memory = _put(world.memory, page, (ticket,) * len(self.ranks))
        world = _take(world, DECODE, [page])._replace(memory=memory)
        return self.call(world, DECODE, "grow", ticket, (page,))

    def evict(self, world: World, page: Page) -> World:
        after = self.call(world, DECODE, "ledger.evict", page)
        if after.parties == world.parties:
            return world
        return after._replace(free=after.free | {(DECODE, page)})

    def begin_offload(self, world: World, page: Page) -> World:
        world = world._replace(offloads=world.offloads + 1)
        return self.call(world, DECODE, "ledger.begin_offload", page)

    def end_offload(self, world: World, page: Page) -> World:
        copy = page, self.decode(world).ledger.copying[page]
        world = world._replace(host=world.host | {(copy, world.memory[page])})
        return self.call(world, DECODE, "ledger.end_offload", page)

    def restore(self, world: World, copy: tuple[Page, Prefix], page: Page) -> World:
        memory = _put(world.memory, page, dict(world.host)[copy])
        host = frozenset(row for row in world.host if row[0] != copy)
        world = _take(world, DECODE, [page])._replace(memory=memory, host=host)
        world = self.call(world, DECODE, "ledger.restore", copy, page)
        return self.call(world, DECODE, "ledger.discard", copy)

    def restart(self, world: World) -> World:
        old = self.decode(world)
        seen = [ticket for ticket in self.tickets if old.state_of(ticket) is not State.NEW]
        world = self.call(world, DECODE, "fenced")
        worker = self.snapshots.add(self._worker(max(seen, default=-1) + 1))
        return world._replace(
            parties=_put(world.parties, 1, worker),
            free=world.free | self._pool,
            host=frozenset(),
            restarting=False,
            history=world.history | {("fenced", ticket) for ticket in seen},
        )

    def _worker(self, floor: Ticket) -> DecodeNode:
        return self.design.decode(self.scenario.decode_limit, 0, floor, self.design.ledger())

    def _perform(self, world: World, party: Party, effects: list[Effect]) -> World:
        for effect in effects:
            if isinstance(effect, Write):
                world = world._replace(writes=world.writes | {(effect, False)})
            elif isinstance(effect, Commit):
                world = world._replace(readers=world.readers | {effect.ticket})
            elif isinstance(effect, Restart):
                world = world._replace(restarting=True)
            elif isinstance(effect, Free):
                world = world._replace(free=world.free | {(party, p) for p in effect.pages})
            elif isinstance(effect, Message) and (self.scenario.routed or effect.to != ROUTER):
                history = world.history.union(_said(effect))
                world = world._replace(network=world.network | {effect}, history=history)
        return world


def _said(message: Message) -> list[tuple[Any, ...]]:
    ticket = message.ticket
    if isinstance(message, Reserve):
        return [("party", ticket, message.to), *(("mine", ticket, p) for p in message.pages)]
    if isinstance(message, Drained):
        claims = (("claims", ticket, message.sender, page) for page in message.written)
        return [("drained", ticket, message.sender), *claims]
    return []


def _take(world: World, party: Party, pages: Iterable[Page]) -> World:
    return world._replace(free=world.free - {(party, page) for page in pages})


def _put(row: tuple[Any, ...], index: int, value: Any) -> tuple[Any, ...]:
    return (*row[:index], value, *row[index + 1 :])
