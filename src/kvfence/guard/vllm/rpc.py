"""What the scheduler asks of the ranks around each step, and what they answer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kvfence.guard.errors import GuardError
from kvfence.guard.settings import Settings
from kvfence.guard.vllm.worker import RUN, SWEEP_EVERY, Order, RankReport, Read


@dataclass
class WorkerCall:
    """An order on its way. Each rank runs calls and steps in the order in which they were sent."""

    reads: list[Read]
    future: Any
    reports: list[RankReport | None] = field(default_factory=list)

    def wait(self) -> None:
        self.reports = self.future.result()

    def digests(self, read: Read) -> list[bytes]:
        """For each wanted block, its digests on all the ranks."""
        ranks = [report.digests.get(read.request, b"") for report in self._all()]
        return [b"".join(rank[at : at + 8] for rank in ranks) for at in range(0, len(ranks[0]), 8)]

    def changed(self) -> list[tuple[str, list[int]]]:
        return [item for report in self._all() for item in report.changed.items()]

    def _all(self) -> list[RankReport]:
        if None in self.reports:
            raise GuardError("the guard has stopped on a rank")
        return [report for report in self.reports if report]


class WorkerCalls:
    def __init__(
        self, settings: Settings, executor: Any, block_size: int, table: Callable[[str], list[int]]
    ) -> None:
        self._executor, self._block_size, self._table = executor, block_size, table
        self._strict = settings.strict
        self._sweeps = settings.strict or settings.sweep_bytes > 0
        self._steps = 0
        self._prompting: dict[str, Any] = {}  # requests whose prompt is to be read once computed
        self._sealing: dict[str, int] = {}  # of those, the ones for decode: where to read on from
        self._watched: set[str] = set()
        self._forget: list[str] = []
        self._digested: set[int] = set()  # full blocks, whose digests the ranks keep
        self.arrivals: list[Read] = []

    def allocated(self, blocks: list[int]) -> None:
        self._digested.difference_update(blocks)

    def computing(self, request: Any, for_decode: bool) -> None:
        if for_decode:
            self._sealing[request.request_id] = 0
        if for_decode or (self._sweeps and request.max_tokens > 1):
            self._prompting[request.request_id] = request

    def arrived(self, request: Any, first: int) -> None:
        """Read a pull before the next step, which may compute the last token into it."""
        request_id = request.request_id
        self.arrivals.append(Read(request_id, self._table(request_id), self._watch(request), first))

    def forget(self, request_id: str) -> None:
        self._prompting.pop(request_id, None)
        self._sealing.pop(request_id, None)
        if self.arrivals:
            self.arrivals = [read for read in self.arrivals if read.request != request_id]
        if request_id in self._watched:
            self._watched.remove(request_id)
            self._forget.append(request_id)

    def before_step(self, wipe: list[int]) -> WorkerCall | None:
        reads, self.arrivals = self.arrivals, []
        return self._send(Order(wipe=wipe, reads=reads)) if wipe or reads else None

    def wipe(self, blocks: list[int]) -> WorkerCall | None:
        return self._send(Order(wipe=blocks)) if blocks else None

    def after_step(self, scheduled: dict[str, int]) -> WorkerCall | None:
        """Runs once the forward pass has, and is answered before its tokens are sent."""
        order = Order()
        if self._strict:
            order.strict = list(self._watched.intersection(scheduled))
        elif self._watched:
            self._steps += 1
            order.sweep = self._steps % SWEEP_EVERY == 0
        for request_id, request in list(self._prompting.items()):
            if request_id in scheduled and request.num_computed_tokens >= request.num_prompt_tokens:
                order.reads += self._computed(request)
        return self._send(order) if order.sweep or order.strict or order.reads else None

    def _computed(self, request: Any) -> list[Read]:
        request_id = request.request_id
        if (start := self._sealing.get(request_id)) is None:
            del self._prompting[request_id]
            whole = self._watch(request)
            return [Read(request_id, self._table(request_id)[:whole], whole, whole)] * bool(whole)
        # If prefill is asked for more than one token, each changes the last block.
        self._sealing[request_id] = request.num_computed_tokens // self._block_size
        return [Read(request_id, self._table(request_id)[start:], 0, start, start)]

    def _watch(self, request: Any) -> int:
        """The blocks before the one with the prompt's last token, which may be computed again."""
        whole: int = (request.num_prompt_tokens - 1) // self._block_size if self._sweeps else 0
        if whole:
            self._watched.add(request.request_id)
        return whole

    def _send(self, order: Order) -> WorkerCall:
        order.forget, self._forget = self._forget, []
        unread: set[int] = set()
        for read in order.reads:
            # A seal is of what prefill holds now, or one bad block would bar its prefix for good.
            afresh = read.request in self._sealing
            unread |= set(read.blocks) if afresh else set(read.blocks) - self._digested
            self._digested.update(read.blocks[: read.watched])
        order.digest = sorted(unread)
        return WorkerCall(
            order.reads, self._executor.collective_rpc(RUN, args=(order,), non_block=True)
        )
