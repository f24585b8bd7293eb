"""Visits every state of a scenario, breadth first, so that a trace is a shortest one."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kvfence.protocol import OwnershipError
from kvfence.verify import story
from kvfence.verify.moves import every_move
from kvfence.verify.recovery import Recovery
from kvfence.verify.safety import foreign_read
from kvfence.verify.world import Move, Rules, World

if TYPE_CHECKING:
    from kvfence.verify.conformance import Conformance

_Parents = dict[World, tuple[World, Move] | None]


@dataclass
class Search:
    states: int = 0
    steps: int = 0
    broken: str = ""  # safety, conformance or recovery
    trace: list[story.Line] = field(default_factory=list)


def search(rules: Rules, conformance: "Conformance | None" = None) -> Search:
    start, result = rules.start(), Search()
    parents: _Parents = {start: None}
    order = [start]

    def found(broken: str, lines: list[story.Line]) -> Search:
        return Search(len(order), result.steps, broken, lines)

    def told(world: World, *more: Move) -> list[story.Line]:
        return story.tell(rules, start, [*_path(parents, world), *more])

    if conformance and not conformance.starts_clean(start):
        return found("conformance", [story.ending("The model has no such first state.")])
    for world in order:
        for move in every_move(rules, world):
            try:
                after = rules.apply(world, move)
            except OwnershipError as error:
                ending = story.ending(f"The allocator and the ledger disagree: {error}.")
                return found("safety", [*told(world), ending])
            if after is world:
                continue
            result.steps += 1
            if after not in parents:
                parents[after] = world, move
                order.append(after)
                if read := foreign_read(rules, after):
                    return found("safety", [*told(after), story.foreign_read(*read)])
            if conformance and (changed := conformance.mismatch(world, after)):
                return found("conformance", [*told(world, move), story.unexplained(changed)])
    for dead in (None, rules.ranks[0]):
        recovery = Recovery(rules, dead)
        for world in order:
            if failure := recovery.failure(world):
                lossy, moves, page = failure
                lines = told(world) + story.faults(world.network - lossy.network, dead)
                lines += story.tell(rules, lossy, moves)
                return found("recovery", [*lines, story.lost(*page)])
    return found("", [])


def _path(parents: _Parents, world: World) -> list[Move]:
    moves = []
    while parent := parents[world]:
        world, move = parent
        moves.append(move)
    return moves[::-1]
