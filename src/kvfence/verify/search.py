"""Visits every state of a scenario, breadth first, so that a trace is a shortest one."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from kvfence.protocol import OwnershipError
from kvfence.verify import trace
from kvfence.verify.moves import every_move
from kvfence.verify.recovery import Recovery
from kvfence.verify.safety import foreign_read
from kvfence.verify.trace import TraceStep
from kvfence.verify.world import Move, System, World

if TYPE_CHECKING:
    from kvfence.verify.conformance import Conformance

W = TypeVar("W", bound=Hashable)


@dataclass
class SearchResult:
    states: int = 0
    steps: int = 0
    broken: str = ""  # safety, conformance or recovery
    trace: list[TraceStep] = field(default_factory=list)


class Subject(Protocol[W]):
    """What a search needs of a system whose states are of type `W`."""

    def start(self) -> W: ...

    def moves(self, world: W) -> Iterable[Move]: ...

    def apply(self, world: W, move: Move) -> W: ...

    def describe(self, world: W, moves: Iterable[Move]) -> list[TraceStep]: ...

    def harm(self, world: W) -> TraceStep | None:
        """How the state is unsafe, if it is."""

    def losses(self, worlds: Sequence[W]) -> Iterator[tuple[W, list[TraceStep]]]:
        """The states from which a page does not come back, each with the steps that show it."""


def search(system: System, conformance: "Conformance | None" = None) -> SearchResult:
    return explore(_Protocol(system), conformance)


def explore(subject: Subject[Any], conformance: "Conformance | None" = None) -> SearchResult:
    start, result = subject.start(), SearchResult()
    parents: dict[Any, tuple[Any, Move] | None] = {start: None}
    order = [start]

    def found(broken: str, lines: list[TraceStep]) -> SearchResult:
        return SearchResult(len(order), result.steps, broken, lines)

    def steps_to(world: Any, *more: Move) -> list[TraceStep]:
        return subject.describe(start, [*_path(parents, world), *more])

    if conformance and not conformance.starts_clean(start):
        return found("conformance", [trace.ending("The model has no such first state.")])
    for world in order:
        for move in subject.moves(world):
            try:
                after = subject.apply(world, move)
            except OwnershipError as error:
                ending = trace.ending(f"The allocator and the ledger disagree: {error}.")
                return found("safety", [*steps_to(world), ending])
            if after is world:
                continue
            result.steps += 1
            if after not in parents:
                parents[after] = world, move
                order.append(after)
                if harm := subject.harm(after):
                    return found("safety", [*steps_to(after), harm])
            if conformance and (changed := conformance.mismatch(world, after)):
                return found("conformance", [*steps_to(world, move), trace.unexplained(changed)])
    for world, lines in subject.losses(order):
        return found("recovery", [*steps_to(world), *lines])
    return found("", [])


class _Protocol:
    """The protocol's own classes, as a search's subject."""

    def __init__(self, system: System) -> None:
        self._system = system

    def start(self) -> World:
        return self._system.start()

    def moves(self, world: World) -> Iterable[Move]:
        return every_move(self._system, world)

    def apply(self, world: World, move: Move) -> World:
        return self._system.apply(world, move)

    def describe(self, world: World, moves: Iterable[Move]) -> list[TraceStep]:
        return trace.describe(self._system, world, moves)

    def harm(self, world: World) -> TraceStep | None:
        read = foreign_read(self._system, world)
        return trace.foreign_read(*read) if read else None

    def losses(self, worlds: Sequence[World]) -> Iterator[tuple[World, list[TraceStep]]]:
        for dead in (None, self._system.ranks[0]):
            recovery = Recovery(self._system, dead)
            for world in worlds:
                if failure := recovery.failure(world):
                    lossy, moves, page = failure
                    lines = trace.faults(world.network - lossy.network, dead)
                    yield world, [*lines, *self.describe(lossy, moves), trace.lost(*page)]


def _path(parents: dict[W, tuple[W, Move] | None], world: W) -> list[Move]:
    moves = []
    while parent := parents[world]:
        world, move = parent
        moves.append(move)
    return moves[::-1]
