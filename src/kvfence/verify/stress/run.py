"""The run itself: a phase of faults, then a phase without them in which all must drain."""

from dataclasses import dataclass
from itertools import count

from kvfence.errors import InputError
from kvfence.protocol import OwnershipError, State
from kvfence.protocol.designs import Design
from kvfence.protocol.messages import Ticket
from kvfence.verify.stress.clients import PREFILL_LIMIT, Clients, FakeRequest
from kvfence.verify.stress.decode import DecodeEngine
from kvfence.verify.stress.loop import LONG, PATIENCE, SeededLoop, Violation
from kvfence.verify.stress.network import Network
from kvfence.verify.stress.prefill import PrefillEngine

_WORKERS = 2  # prefill workers, of which each request uses one
_SHARDS = 2  # ranks in a worker
_BATCH = 2  # pages

_RUNNING = frozenset((State.ADMITTED, State.WAITING, State.READING, State.PREPARING, State.SENDING))


@dataclass(frozen=True)
class StressResult:
    requests: int  # how many were opened
    counts: dict[str, int]
    violation: str | None  # the first, at which the run stopped


def stress(design: Design, requests: int, seed: int) -> StressResult:
    """Run the design under faults. The same arguments always give the same outcome."""
    if requests < 1:
        raise InputError(f"a stress run needs at least one request, not {requests}")
    loop = SeededLoop(seed)
    loop.counts.update(dict.fromkeys(("served", "refused", "aborted", "pages read"), 0))
    cluster, violation = _Cluster(loop, design), None
    try:
        cluster.run_with_faults(requests)
        cluster.drain()
    except Violation as error:
        violation = str(error)
    except OwnershipError as error:
        violation = f"The design refused a step that it should allow: {error}."
    return StressResult(
        cluster.clients.router.next_ticket, dict(sorted(loop.counts.items())), violation
    )


class _Cluster:
    def __init__(self, loop: SeededLoop, design: Design) -> None:
        self._loop = loop
        self._design = design
        self._names = count()
        self._network = Network(loop, self._lost)
        self.clients = Clients(loop, self._network, design.router(), self._audit)
        self._decode = DecodeEngine(loop, self._network, self.clients, design, _SHARDS)
        self._ranks = [self._start(slot) for slot in range(_WORKERS * _SHARDS)]

    def run_with_faults(self, requests: int) -> None:
        loop = self._loop
        for _ in range(requests):
            first = loop.below(_WORKERS) * _SHARDS
            self.clients.open(tuple([e.rank.name for e in self._ranks[first : first + _SHARDS]]))
            if loop.injects("ranks stalled"):
                self._ranks[loop.below(len(self._ranks))].stall()
            if loop.injects("ranks crashed"):
                self._crash(loop.below(len(self._ranks)))
            if loop.now % LONG == 0:
                self._require_ended(loop.now - PATIENCE)
            loop.tick()

    def drain(self) -> None:
        self._loop.faulty = False
        self._wait()
        self._decode.restart_if_pinned()
        self._wait()
        self._decode.require_empty()
        for engine in self._ranks:
            engine.pool.require_full()

    def _wait(self) -> None:
        for _ in range(PATIENCE):
            self._loop.tick()
        self._require_ended(self._loop.now)

    def _start(self, slot: int) -> PrefillEngine:
        rank = self._design.rank(f"rank {next(self._names)}", PREFILL_LIMIT, _BATCH)
        return PrefillEngine(
            self._loop, self._network, self.clients, self._decode, rank, slot % _SHARDS
        )

    def _crash(self, slot: int) -> None:
        old, self._ranks[slot] = self._ranks[slot], self._start(slot)
        old.crash()
        self.clients.disconnect(old.rank.name)

    def _lost(self, ticket: Ticket) -> None:
        self._decode.rescue(ticket)

    def _audit(self, request: FakeRequest) -> None:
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
        self.clients.require_ended(before)
        self._decode.require_ended(before)
        for engine in self._ranks:
            engine.require_ended(before)
