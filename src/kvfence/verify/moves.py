"""What can happen next in a world."""

from collections.abc import Iterator
from functools import cache
from itertools import combinations

from kvfence.protocol import DECODE, ROUTER, Message, Open, State
from kvfence.protocol.messages import Page, Party, Ticket
from kvfence.verify.world import Move, System, World


def every_move(system: System, world: World) -> Iterator[Move]:
    """Everything that can happen, unless a calm request's hand-over is under way."""
    calm = [t for t in system.tickets if system.scenario.requests[t].calm]
    for ticket in calm:
        for move in handover(system, world, ticket, consume=True):
            if system.scenario.calm_arrive_first or not isinstance(move[1], Open):
                yield move
                return
    for ticket in system.tickets:
        yield from handover(system, world, ticket, consume=ticket in calm)
        yield from decoding(system, world, ticket)
        if ticket not in calm:
            yield from _faults(system, world, ticket)
    yield from _cache(system, world)
    if world.restarting:
        yield ("restart",)


def handover(system: System, world: World, ticket: Ticket, consume: bool) -> Iterator[Move]:
    for message in _in_order(world.network, ticket):
        yield ("deliver", message, consume)
    for rank in system.ranks:
        if size := system.rank(world, rank).to_compute(ticket):
            for sources in combinations(free_pages(world, rank), size):
                yield ("compute", rank, ticket, sources)
    for write, landed in _writes(world, ticket):
        if landed or ("fenced", ticket) in world.history:
            yield ("settle", write, landed)
        else:
            yield ("land", write)


def decoding(system: System, world: World, ticket: Ticket) -> Iterator[Move]:
    decode, request = system.decode(world), system.scenario.requests[ticket]
    ledger, state = decode.ledger, decode.state_of(ticket)
    if state is State.ADMITTED:
        hits = [(p,) for p in sorted(ledger.cached) if ledger.may_borrow(p, request.scope)]
        for pages in combinations(free_pages(world, DECODE), request.pages):
            for prefix in [(), *hits]:
                yield ("reserve", ticket, pages, prefix)
    elif state is State.READING:
        yield ("call", DECODE, "finish", ticket)
        if system.scenario.grows:
            yield from (("grow", ticket, page) for page in free_pages(world, DECODE))
        if system.scenario.shares:
            for page in ledger.pages(ticket):
                if ledger.owners.get(page) == ticket:
                    yield ("call", DECODE, "publish", ticket, (page,))


def free_pages(world: World, party: Party) -> list[Page]:
    return sorted(page for owner, page in world.free if owner == party)


def _faults(system: System, world: World, ticket: Ticket) -> Iterator[Move]:
    if system.scenario.routed:
        yield ("call", ROUTER, "cancel", ticket)
    if ticket in system.decode(world).transfers:
        yield ("call", DECODE, "abort", ticket)
        yield ("call", DECODE, "time_out", ticket)
    for rank in system.ranks:
        if ticket in system.rank(world, rank).jobs:
            yield ("call", rank, "fail", ticket)
            yield ("call", rank, "retry", ticket)
    yield from (("settle", write, False) for write, _ in _writes(world, ticket))


def _cache(system: System, world: World) -> Iterator[Move]:
    ledger = system.decode(world).ledger
    for page in sorted(ledger.cached):
        yield ("evict", page)
        if world.offloads < system.scenario.offloads:
            yield ("begin_offload", page)
    yield from (("end_offload", page) for page in sorted(ledger.copying))
    for copy in sorted(ledger.saved):
        yield from (("restore", copy, page) for page in free_pages(world, DECODE))


def _writes(world: World, ticket: Ticket) -> list[Move]:
    rows = [row for row in world.writes if row[0].ticket == ticket]
    return sorted(rows, key=repr) if len(rows) > 1 else rows


@cache
def _in_order(network: frozenset[Message], ticket: Ticket) -> list[Message]:
    """A set's order changes from run to run, and a trace must not."""
    return sorted((message for message in network if message.ticket == ticket), key=repr)
