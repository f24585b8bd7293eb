"""What can happen next to the guard's hand-over."""

from collections.abc import Iterator
from functools import lru_cache

from kvfence.guard.handover import Envelope
from kvfence.protocol import State
from kvfence.protocol.messages import Party
from kvfence.verify.guard.world import Request, System, World
from kvfence.verify.world import Move

_RUNNING = frozenset((State.ADMITTED, State.WAITING, State.READING))
_HOLDING = frozenset((State.HELD, State.QUARANTINED))
_text = lru_cache(1 << 12)(repr)


def every_move(system: System, world: World, dead: Party | None = None) -> Iterator[Move]:
    """A `dead` rank takes no step, though the chunks that it began can still land."""
    for envelope in envelopes(world, dead):
        yield ("deliver", envelope, envelope.attempt in system.calm)
    yield from (("learn", to) for to in sorted(world.posted) if to.rank != dead)
    for rank in system.ranks:
        if rank != dead:
            yield from _prefill(system, world, rank)
    for chunk in sorted(world.flying):
        if chunk.to.request not in world.fenced:
            yield ("land", chunk)
        if chunk not in world.failed and chunk.to.rank != dead and chunk.prompt not in system.calm:
            yield ("fail_chunk", chunk)
    for request in system.users(world).values():
        yield from _decode(system, world, request)
    yield from (("announce", *row) for row in sorted(world.quiet))
    for request in system.requests[len(world.opened) :][:1]:
        if set(system.states(world, request)) == {State.NEW} and not world.restarting:
            yield ("open", request)
    if world.restarting:
        yield ("restart",)


def fair_moves(system: System, world: World, dead: Party | None) -> Iterator[Move]:
    """The steps that end every request once faults have stopped, most urgent first."""
    yield from (("deliver", envelope, True) for envelope in envelopes(world, dead))
    for chunk in sorted(world.flying - world.failed):
        if chunk.to.rank != dead:
            yield ("fail_chunk" if chunk.to.request in world.fenced else "land", chunk)
    yield from (("announce", *row) for row in sorted(world.quiet))
    for request in system.users(world).values():
        if _RUNNING.intersection(system.states(world, request)):
            yield ("abort", request)


def held(system: System, world: World) -> list[Request]:
    users = system.users(world).values()
    return [each for each in users if _HOLDING.intersection(system.states(world, each))]


def envelopes(world: World, dead: Party | None) -> list[Envelope]:
    """A set's order changes from run to run, and a trace must not."""
    return [each for each in _in_order(world.network) if each.to != dead]


@lru_cache(1 << 14)
def _in_order(network: frozenset[Envelope]) -> list[Envelope]:
    return sorted(network, key=_text)


def _prefill(system: System, world: World, rank: Party) -> Iterator[Move]:
    """A rank serves a room's prompts in turn, whichever of them decode has reached."""
    waiting = [each for each in system.requests if (rank, each) not in world.finished]
    for room, prompt in {system.room[each]: each for each in reversed(waiting)}.items():
        begun = [c for c in world.begun if c.prompt == prompt and c.to.rank == rank]
        if len(begun) < system.scenario.chunks:
            for to in world.known:
                if to.rank == rank and system.room[to.request] == room:
                    yield ("begin", prompt, len(begun), to)
        elif world.flying.isdisjoint(begun):
            yield ("sent", rank, prompt)
        if system.scenario.gives_up and prompt not in system.calm:
            yield ("fail", rank, prompt)


def _decode(system: System, world: World, request: Request) -> Iterator[Move]:
    states, room = set(system.states(world, request)), system.room[request]
    if states == {State.ADMITTED}:
        taken = {page for _, page, _ in world.owners}
        free = [page for page in range(system.scenario.pages) if page not in taken]
        yield from (("reserve", request, page) for page in free[:1])
    elif states == {State.WAITING}:
        if all(system.side(world, name).seals(room) is not None for name in system.group):
            yield ("check", request)
    elif states == {State.READING}:
        yield ("finish", request)
    if states & _RUNNING and states - _RUNNING:
        yield ("stop", request)
    elif states & _RUNNING and request not in system.calm:
        yield ("abort", request)
    elif states & _HOLDING and request not in system.calm:
        yield ("time_out", request)
