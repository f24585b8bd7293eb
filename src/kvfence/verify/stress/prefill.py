"""The engine around one prefill rank: its source pages, its transport, its stalls and its crash."""

from collections.abc import Callable
from functools import partial

from kvfence.protocol import Abort, Cancel, Drained, Effect, Failed, Free, Open, PrefillRank
from kvfence.protocol.messages import Refused, Reserve, Ticket, Write
from kvfence.verify.stress.clients import Clients
from kvfence.verify.stress.decode import DecodeEngine
from kvfence.verify.stress.loop import LONG, SeededLoop, Violation
from kvfence.verify.stress.network import Network
from kvfence.verify.stress.pool import FakePool

_PAGES = 128
_USUAL = 3  # ticks to compute a prompt, or to write a batch


class PrefillEngine:
    def __init__(
        self,
        loop: SeededLoop,
        network: Network,
        clients: Clients,
        decode: DecodeEngine,
        rank: PrefillRank,
        shard: int,
    ) -> None:
        self.rank = rank
        self.pool = FakePool(rank.name, _PAGES, shards=1)
        self._loop = loop
        self._network = network
        self._clients = clients
        self._decode = decode
        self._target = decode.pool.shards[shard]
        self._memory = self.pool.shards[0]
        self._crashed = False
        self._backlog: list[Callable[[], None]] | None = None  # a list while stalled
        network.attach(rank.name, self._receive)

    def stall(self) -> None:
        """The process pauses. Its transport does not."""
        if self._backlog is None:
            self._backlog = []
            self._loop.within(LONG, self._resume, self._backlog)

    def crash(self) -> None:
        """The process says no more, but the writes that it posted can still land."""
        self._crashed = True
        self._network.detach(self.rank.name)

    def require_ended(self, before: Ticket) -> None:
        if (oldest := min(self.rank.jobs, default=before)) < before:
            raise Violation(f"The job of request {oldest} never ended on {self.rank.name}.")

    def _resume(self, backlog: list[Callable[[], None]]) -> None:
        self._backlog = None
        for step in backlog:
            step()

    def _receive(self, message: Open | Cancel | Reserve | Abort) -> None:
        if self._backlog is not None:
            self._backlog.append(partial(self._receive, message))
        elif not self._crashed:
            self._carry_out(self.rank.receive(message))
            if type(message) is Open and (size := self.rank.to_compute(message.ticket)):
                self._loop.within(_USUAL, self._run, self._compute, message.ticket, size)

    def _run(self, step: Callable[..., list[Effect]], *args: object) -> None:
        if self._backlog is not None:
            self._backlog.append(partial(self._run, step, *args))
        elif not self._crashed:
            self._carry_out(step(*args))

    def _compute(self, ticket: Ticket, size: int) -> list[Effect]:
        if not (sources := self.pool.take(size)):
            self._loop.counts["prefill pool full"] += 1
            return self.rank.fail(ticket)
        if self._memory[sources[0]]:
            self._loop.counts["source pages reused"] += 1
        for page, stamp in zip(sources, self._clients.recent[ticket].prompt, strict=False):
            self._memory[page] = stamp
        return self.rank.computed(ticket, sources)

    def _carry_out(self, effects: list[Effect]) -> None:
        for effect in effects:
            if isinstance(effect, Write):
                self._post(effect)
            elif isinstance(effect, Free):
                self.pool.give(effect.pages)
            elif isinstance(effect, (Drained, Failed, Refused)):
                self._network.send(effect)
            else:
                raise Violation(f"A rank asked for {effect}, which is not its to ask.")

    def _post(self, write: Write) -> None:
        loop, delay = self._loop, _USUAL
        if write.attempt:
            loop.counts["writes retried"] += 1
        if loop.injects("writes slow"):
            delay = LONG
            loop.within(4 * _USUAL, self._run, self.rank.retry, write.ticket)
        elif loop.injects("writes landing after an error"):
            loop.after(1, self._run, self.rank.fail, write.ticket)
            loop.after(2 + loop.below(LONG - 1), self._arrive, write)
            return
        loop.within(delay, self._arrive, write)

    def _arrive(self, write: Write) -> None:
        if self._crashed:
            # Nobody waits for this write any more, so nothing bounds it but decode's restart.
            self._loop.within(LONG << self._loop.below(6), self._land, write)
        else:
            self._land(write)

    def _land(self, write: Write) -> None:
        """The copy reads its source only now, as RDMA does."""
        loop, pages, whole = self._loop, write.pages, True
        if write.ticket < self._decode.floor:
            loop.counts["writes fenced"] += 1
            pages, whole = (), False
        elif self._crashed:
            loop.counts["writes landing after a crash"] += 1
        elif loop.injects("writes torn"):
            pages, whole = pages[:-1], False
        for source, page in zip(write.sources, pages, strict=False):
            self._target[page] = self._memory[source]
        self._run(self.rank.settled, write, whole)
