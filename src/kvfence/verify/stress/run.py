"""The run itself: a phase of faults, then a phase without them in which all must drain."""

from dataclasses import dataclass
from itertools import count

from kvfence.errors import InputError
from kvfence.protocol import OwnershipError, State
from kvfence.protocol.designs import Design
from kvfence.protocol.messages import Ticket
from kvfence.verify.stress.decode import DecodeEngine
from kvfence.verify.stress.front import PREFILL_LIMIT, Front, Request
from kvfence.verify.stress.network import Network
from kvfence.verify.stress.prefill import PrefillEngine
from kvfence.verify.stress.world import LONG, PATIENCE, Violation, World

_WORKERS = 2  # prefill workers, of which each request uses one
_SHARDS = 2  # ranks in a worker
_BATCH = 2  # pages

_RUNNING = frozenset((State.ADMITTED, State.WAITING, State.READING, State.PREPARING, State.SENDING))


@dataclass(frozen=True)
class Outcome:
    requests: int  # how many were opened
    counts: dict[str, int]
    violation: str | None  # the first, at which the run stopped


def stress(design: Design, requests: int, seed: int) -> Outcome:
    """Run the design under faults. The same arguments always give the same outcome."""
    if requests < 1:
        raise InputError(f"a stress run needs at least one request, not {requests}")
    world = World(seed)
    world.counts.update(dict.fromkeys(("served", "refused", "aborted", "pages read"), 0))
    cluster, violation = _Cluster(world, design), None
    try:
        cluster.suffer(requests)
        cluster.drain()
    except Violation as error:
        violation = str(error)
    except OwnershipError as error:
        violation = f"The design refused a step that it should allow: {error}."
    return Outcome(cluster.front.router.next_ticket, dict(sorted(world.counts.items())), violation)


class _Cluster:
    def __init__(self, world: World, design: Design) -> None:
        self._world = world
        self._design = design
        self._names = count()
        self._network = Network(world, self._lost)
        self.front = Front(world, self._network, design.router(), self._audit)
        self._decode = DecodeEngine(world, self._network, self.front, design, _SHARDS)
        self._ranks = [self._start(slot) for slot in range(_WORKERS * _SHARDS)]

    def suffer(self, requests: int) -> None:
        world = self._world
        for _ in range(requests):
            first = world.below(_WORKERS) * _SHARDS
            self.front.open(tuple([e.rank.name for e in self._ranks[first : first + _SHARDS]]))
            if world.strikes("ranks stalled"):
                self._ranks[world.below(len(self._ranks))].stall()
            if world.strikes("ranks crashed"):
                self._crash(world.below(len(self._ranks)))
            if world.now % LONG == 0:
                self._require_ended(world.now - PATIENCE)
            world.tick()

    def drain(self) -> None:
        self._world.faulty = False
        self._wait()
        self._decode.restart_if_pinned()
        self._wait()
        self._decode.require_empty()
        for engine in self._ranks:
            engine.pool.require_full()

    def _wait(self) -> None:
        for _ in range(PATIENCE):
            self._world.tick()
        self._require_ended(self._world.now)

    def _start(self, slot: int) -> PrefillEngine:
        rank = self._design.rank(f"rank {next(self._names)}", PREFILL_LIMIT, _BATCH)
        return PrefillEngine(
            self._world, self._network, self.front, self._decode, rank, slot % _SHARDS
        )

    def _crash(self, slot: int) -> None:
        old, self._ranks[slot] = self._ranks[slot], self._start(slot)
        old.crash()
        self.front.disconnect(old.rank.name)

    def _lost(self, ticket: Ticket) -> None:
        self._decode.rescue(ticket)

    def _audit(self, request: Request) -> None:
        """The pair ended long ago, so neither half may still be working on it."""
        ticket = request.ticket
        if self._decode.node.state_of(ticket) in _RUNNING:
            raise Violation(f"Request {ticket} was left running on decode after its pair ended.")
        for engine in self._ranks:
            if (job := engine.rank.jobs.get(ticket)) and job.state in _RUNNING:
                raise Violation(
                    f"Request {ticket} was left running on {engine.rank.name} after its pair ended."
                )

    def _require_ended(self, before: Ticket) -> None:
        self.front.require_ended(before)
        self._decode.require_ended(before)
        for engine in self._ranks:
            engine.require_ended(before)
