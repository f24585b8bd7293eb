"""The guard's hand-over as a search's subject."""

from collections.abc import Iterable, Iterator, Sequence

from kvfence.protocol import DECODE
from kvfence.verify import trace
from kvfence.verify.guard.moves import every_move
from kvfence.verify.guard.recovery import recover
from kvfence.verify.guard.scenarios import Scenario
from kvfence.verify.guard.trace import describe
from kvfence.verify.guard.world import Sides, System, World
from kvfence.verify.snapshots import Snapshots
from kvfence.verify.trace import TraceStep
from kvfence.verify.world import Move


class Handover(System):
    def __init__(self, sides: Sides, scenario: Scenario) -> None:
        super().__init__(sides, scenario, Snapshots())
        self.served: set[str] = set()  # the requests that read in some state

    def moves(self, world: World) -> Iterable[Move]:
        self.served |= world.readers
        return every_move(self, world)

    def describe(self, world: World, moves: Iterable[Move]) -> list[TraceStep]:
        return describe(self, world, moves)

    def harm(self, world: World) -> TraceStep | None:
        return trace.ending(world.harm) if world.harm else None

    def losses(self, worlds: Sequence[World]) -> Iterator[tuple[World, list[TraceStep]]]:
        for dead in (None, self.ranks[0]):
            known: set[World] = set()
            for world in worlds:
                if not world.owners:
                    continue
                lossy = world._replace(network=frozenset())
                last, moves, page = recover(self, lossy, dead, known)
                if end := self.harm(last) or (page is not None and trace.lost(DECODE, page)):
                    lines = trace.faults(world.network, dead) + self.describe(lossy, moves)
                    yield world, [*lines, end]
