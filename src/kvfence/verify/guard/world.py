"""The guard's two sides, with an engine, a network and memory around them.

The engine is a careless one. It never stops a chunk by itself, and keeps a room's destinations
until it is told to forget them. A seal names a prompt and where it was sent, not the bytes in
decode's pages, so that no digest hides a fault of the hand-over.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

from kvfence.guard.handover import (
    Action,
    DecodeSide,
    Envelope,
    Forget,
    PrefillSide,
    Quiet,
    Read,
    Release,
    Room,
)
from kvfence.protocol import Drained, Failed, Open, Refused, Restart, State
from kvfence.protocol.messages import Page, Party
from kvfence.verify.guard.scenarios import Scenario
from kvfence.verify.snapshots import InPlace, Snapshots
from kvfence.verify.world import Move

Request = str  # a letter, which is also its attempt

_LIMIT = 1  # tokens, on prefill


class Sides(NamedTuple):
    decode: Callable[[Party, int, int], DecodeSide] = DecodeSide
    prefill: Callable[[Party, int], PrefillSide] = PrefillSide


class Destination(NamedTuple):
    """The engine's own word to a prefill rank on where to write. It arrives at most once."""

    rank: Party
    request: Request
    page: Page


class Chunk(NamedTuple):
    prompt: Request  # whose data it is: a room used again can pair it with another's pages
    number: int
    to: Destination
    seals: tuple[tuple[Party, str], ...] | None  # with the last one


class World(NamedTuple):
    """One global state."""

    sides: tuple[int, ...]  # in the order of System.names
    opened: tuple[Request, ...] = ()
    network: frozenset[Envelope] = frozenset()
    posted: frozenset[Destination] = frozenset()
    known: frozenset[Destination] = frozenset()
    begun: frozenset[Chunk] = frozenset()  # until the prompt's request finishes on that rank
    flying: frozenset[Chunk] = frozenset()  # can still land
    failed: frozenset[Chunk] = frozenset()
    finished: frozenset[tuple[Party, Request]] = frozenset()  # on prefill
    owners: frozenset[tuple[Party, Page, Request]] = frozenset()  # the allocators' own books
    memory: frozenset[tuple[Page, Party, int, Request]] = frozenset()  # with rank and chunk
    quiet: frozenset[tuple[Party, Request]] = frozenset()  # yet to be told to the group
    readers: frozenset[Request] = frozenset()
    fenced: frozenset[Request] = frozenset()
    restarting: bool = False
    harm: str = ""


class System:
    """The transition system. As in SGLang, decode's ranks take the engine's steps together."""

    def __init__(self, sides: Sides, scenario: Scenario, store: Snapshots | InPlace) -> None:
        self.sides, self.scenario, self.store = sides, scenario, store
        self.requests = tuple(chr(ord("A") + n) for n in range(len(scenario.rooms)))
        self.room: dict[Request, Room] = dict(zip(self.requests, scenario.rooms, strict=True))
        self.calm = {self.requests[n] for n in scenario.calm}
        self.ranks = tuple(f"rank {n}" for n in range(scenario.prefill_ranks))
        self.group = ("decode", *(f"decode {n}" for n in range(1, scenario.decode_ranks)))
        self.names = (*self.group, *self.ranks)
        self.log: list[tuple[Party, Action]] | None = None  # for a trace
        self._lost: set[type] = set() if scenario.opens else {Open}
        self._lost |= set() if scenario.warns else {Failed, Refused}
        self._renumbered: dict[int, int] = {}

    def start(self) -> World:
        ranks = (self.store.add(self.sides.prefill(name, _LIMIT)) for name in self.ranks)
        return World((*self._worker(), *ranks))

    def side(self, world: World, name: Party) -> Any:
        return self.store[world.sides[self.names.index(name)]]

    def states(self, world: World, request: Request) -> list[State]:
        return [self.side(world, name).state_of(self.room[request]) for name in self.group]

    def users(self, world: World) -> dict[Room, Request]:
        """Decode's latest request in each room."""
        return {self.room[request]: request for request in world.opened}

    def apply(self, world: World, move: Move) -> World:
        after: World = getattr(self, move[0])(world, *move[1:])
        return after

    def open(self, world: World, request: Request) -> World:
        tokens = _LIMIT + (self.requests.index(request) in self.scenario.too_long)
        world = world._replace(opened=(*world.opened, request))
        return self._together(world, "open", request, request, tokens, self.ranks)

    def reserve(self, world: World, request: Request, page: Page) -> World:
        owners = world.owners | {(name, page, request) for name in self.group}
        world = world._replace(owners=owners)
        world = self._together(world, "reserve", request, (page,), self.ranks, self.group)
        if set(self.states(world, request)) != {State.WAITING}:  # the engine keeps the page
            return world._replace(owners=frozenset(r for r in world.owners if r[2] != request))
        posted = {Destination(rank, request, page) for rank in self.ranks}
        return world._replace(posted=world.posted | posted)

    def check(self, world: World, request: Request) -> World:
        """Every decode rank has its seals, and the engine compares them."""
        room, expected = self.room[request], request * (2 + self.scenario.chunks)
        if any(s != expected for name in self.group for s in self.side(world, name).seals(room)):
            return self.abort(world, request)
        for name in self.group:
            world = self._together(world, "confirm", request, name, True)
        return world

    def finish(self, world: World, request: Request) -> World:
        world = world._replace(readers=world.readers - {request})
        return self._together(world, "finish", request)

    def abort(self, world: World, request: Request) -> World:
        world = world._replace(readers=world.readers - {request})
        return self._together(world, "abort", request)

    stop = abort  # after one decode rank has ended the request, and so no fault

    def time_out(self, world: World, request: Request) -> World:
        return self._together(world, "time_out", request)

    def announce(self, world: World, name: Party, request: Request) -> World:
        world = world._replace(quiet=world.quiet - {(name, request)})
        if self.users(world)[self.room[request]] != request:
            return world
        return self._together(world, "confirm", request, name)

    def restart(self, world: World) -> World:
        """The new process has the old one's names, and counts its tickets from the start."""
        sides, none = (*self._worker(), *world.sides[len(self.group) :]), frozenset[Any]()
        world = world._replace(sides=sides, owners=none, memory=none, quiet=none, readers=none)
        return world._replace(fenced=frozenset(world.opened), restarting=False)

    def deliver(self, world: World, envelope: Envelope, consume: bool) -> World:
        world = self.lose(world, envelope) if consume else world
        return self._call(world, envelope.to, "receive", envelope)

    def lose(self, world: World, envelope: Envelope) -> World:
        return world._replace(network=world.network - {envelope})

    def learn(self, world: World, to: Destination) -> World:
        known = self._forgotten(world, to.rank, self.room[to.request]) | {to}
        return world._replace(posted=world.posted - {to}, known=known)

    def begin(self, world: World, prompt: Request, number: int, to: Destination) -> World:
        room, seals = self.room[prompt], None
        after, allowed = self._ask(world, to.rank, "begin_chunk", room)
        if not allowed:
            return after
        if number == self.scenario.chunks - 1:
            earlier = sorted(c for c in world.begun if (c.prompt, c.to.rank) == (prompt, to.rank))
            sent = prompt + "".join(chunk.to.request for chunk in earlier) + to.request
            reserves = self.side(after, to.rank).reservations(room)
            seals = tuple(sorted((name, sent + each.attempt) for name, each in reserves.items()))
        chunk = Chunk(prompt, number, to, seals)
        return after._replace(begun=after.begun | {chunk}, flying=after.flying | {chunk})

    def land(self, world: World, chunk: Chunk) -> World:
        rank, request, page = chunk.to
        part = page, rank, chunk.number
        memory = {row for row in world.memory if row[:3] != part} | {(*part, chunk.prompt)}
        world = world._replace(flying=world.flying - {chunk}, memory=frozenset(memory))
        if any((name, page, request) not in world.owners for name in self.group):
            return world._replace(harm=f"The write lands in page {page}, which had been freed.")
        if request in world.readers:
            return world._replace(harm=f"The write lands in page {page} while {request} reads it.")
        if chunk in world.failed:
            return world
        seals = None if chunk.seals is None else _Seals(chunk.seals)
        return self._call(world, rank, "end_chunk", self.room[chunk.prompt], seals)

    def fail_chunk(self, world: World, chunk: Chunk) -> World:
        world = world._replace(failed=world.failed | {chunk})
        return self._call(world, chunk.to.rank, "fail_chunk", self.room[chunk.prompt])

    def fail(self, world: World, rank: Party, prompt: Request) -> World:
        return self._call(world, rank, "fail", self.room[prompt], None)

    def sent(self, world: World, rank: Party, prompt: Request) -> World:
        begun = frozenset(c for c in world.begun if (c.prompt, c.to.rank) != (prompt, rank))
        world = world._replace(begun=begun, finished=world.finished | {(rank, prompt)})
        return self._call(world, rank, "finish", self.room[prompt])

    def _worker(self) -> list[int]:
        budget = self.scenario.budget
        return [self.store.add(self.sides.decode(name, 2 * _LIMIT, budget)) for name in self.group]

    def _together(self, world: World, method: str, request: Request, *arguments: Any) -> World:
        for name in self.group:
            world = self._call(world, name, method, self.room[request], *arguments)
        return world

    def _call(self, world: World, name: Party, method: str, *arguments: Any) -> World:
        world, actions = self._ask(world, name, method, *arguments)
        for action in actions or ():
            if self.log is not None:
                self.log.append((name, action))
            world = self._perform(world, name, action)
        return world

    def _ask(self, world: World, name: Party, method: str, *arguments: Any) -> tuple[World, Any]:
        index, sides = self.names.index(name), world.sides
        number, result = self.store.call(sides[index], method, *arguments)
        if number != sides[index] and name in self.ranks:
            number = self._renumber(number)
        if number != sides[index]:
            world = world._replace(sides=(*sides[:index], number, *sides[index + 1 :]))
        return world, result

    def _renumber(self, number: int) -> int:
        """Count an idle prefill rank's tickets from 0 again, or repeats would make states for ever.

        Those tickets never leave the rank.
        """
        if number not in self._renumbered:
            side = deepcopy(self.store[number])
            if not side.uses and not side.rank.jobs:
                new = self.sides.prefill(side.name, _LIMIT)
                side.rank, side.tickets = new.rank, new.tickets
            self._renumbered[number] = self.store.add(side)
        return self._renumbered[number]

    def _perform(self, world: World, name: Party, action: Action) -> World:
        match action:
            case Envelope(Drained(), room) if self.has_failed(world, name, room):
                return world._replace(harm=f"A write of {name} failed, yet it says it has drained.")
            case Envelope(message) if (
                type(message) not in self._lost and action not in world.network
            ):
                return world._replace(network=world.network | {action})
            case Forget(room) if (known := self._forgotten(world, name, room)) != world.known:
                return world._replace(known=known)
            case Read(room):
                return self._read(world, self.users(world)[room])
            case Quiet(room):
                return world._replace(quiet=world.quiet | {(name, self.users(world)[room])})
            case Release(_, pages):
                owners = (row for row in world.owners if row[0] != name or row[1] not in pages)
                return world._replace(owners=frozenset(owners))
            case Restart():
                return world._replace(restarting=True)
        return world

    def has_failed(self, world: World, rank: Party, room: Room) -> bool:
        return any(c.to.rank == rank and self.room[c.prompt] == room for c in world.failed)

    def _forgotten(self, world: World, rank: Party, room: Room) -> frozenset[Destination]:
        return frozenset(d for d in world.known if (d.rank, self.room[d.request]) != (rank, room))

    def _read(self, world: World, request: Request) -> World:
        page = min(page for _, page, owner in world.owners if owner == request)
        for rank in self.ranks:
            if any(
                (page, rank, n, request) not in world.memory for n in range(self.scenario.chunks)
            ):
                harm = (
                    f"Decode reads page {page} for {request}, and {rank} did not write it for it."
                )
                return world._replace(harm=harm)
        return world._replace(readers=world.readers | {request})


class _Seals(dict[Party, str]):
    """A mapping that can be the key of a remembered call."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))
