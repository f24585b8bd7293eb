"""Visits every state of a scenario, breadth first, so that a trace is a shortest one."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kvfence.protocol import OwnershipError
from kvfence.verify import trace
from kvfence.verify.moves import every_move
from kvfence.verify.recovery import Recovery
from kvfence.verify.safety import foreign_read
from kvfence.verify.trace import TraceStep
from kvfence.verify.world import Move, System, World

if TYPE_CHECKING:
    from kvfence.verify.conformance import Conformance

_Parents = dict[World, tuple[World, Move] | None]


@dataclass
class SearchResult:
    states: int = 0
    steps: int = 0
    broken: str = ""  # safety, conformance or recovery
    trace: list[TraceStep] = field(default_factory=list)


def search(system: System, conformance: "Conformance | None" = None) -> SearchResult:
    start, result = system.start(), SearchResult()
    parents: _Parents = {start: None}
    order = [start]

    def found(broken: str, lines: list[TraceStep]) -> SearchResult:
        return SearchResult(len(order), result.steps, broken, lines)

    def steps_to(world: World, *more: Move) -> list[TraceStep]:
        return trace.describe(system, start, [*_path(parents, world), *more])

    if conformance and not conformance.starts_clean(start):
        return found("conformance", [trace.ending("The model has no such first state.")])
    for world in order:
        for move in every_move(system, world):
            try:
                after = system.apply(world, move)
            except OwnershipError as error:
                ending = trace.ending(f"The allocator and the ledger disagree: {error}.")
                return found("safety", [*steps_to(world), ending])
            if after is world:
                continue
            result.steps += 1
            if after not in parents:
                parents[after] = world, move
                order.append(after)
                if read := foreign_read(system, after):
                    return found("safety", [*steps_to(after), trace.foreign_read(*read)])
            if conformance and (changed := conformance.mismatch(world, after)):
                return found("conformance", [*steps_to(world, move), trace.unexplained(changed)])
    for dead in (None, system.ranks[0]):
        recovery = Recovery(system, dead)
        for world in order:
            if failure := recovery.failure(world):
                lossy, moves, page = failure
                lines = steps_to(world) + trace.faults(world.network - lossy.network, dead)
                lines += trace.describe(system, lossy, moves)
                return found("recovery", [*lines, trace.lost(*page)])
    return found("", [])


def _path(parents: _Parents, world: World) -> list[Move]:
    moves = []
    while parent := parents[world]:
        world, move = parent
        moves.append(move)
    return moves[::-1]
