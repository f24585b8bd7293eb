"""What the scheduler asks of the ranks around each step, and what they answer."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from kvfence.guard.errors import GuardError
from kvfence.guard.settings import Settings
from kvfence.guard.vllm.groups import Group, Kind
from kvfence.guard.vllm.seals import Section
from kvfence.guard.vllm.worker import RUN, SWEEP_EVERY, Order, RankReport, Read


@dataclass
class WorkerCall:
    """An order on its way. Each rank runs calls and steps in the order in which they were sent."""

    reads: list[Read]
    future: Any
    reports: list[RankReport | None] = field(default_factory=list)

    def wait(self) -> None:
        self.reports = self.future.result()

    def sections(self, read: Read) -> list[Section]:
        """The ranks' digests, put together by the shards' numbers. Each copy is a section."""
        parts: dict[tuple[int, int, int], dict[int, list[bytes]]] = defaultdict(dict)
        for report in self._all():
            for (group, stage, count, number), digests in report.digests[read.request].items():
                parts[group, stage, count].setdefault(number, []).append(digests)
        sections = []
        for (group, stage, count), shards in sorted(parts.items()):
            copies = zip(*(shards[number] for number in range(count)), strict=True)
            for copy in dict.fromkeys(copies):
                starts = range(0, len(copy[0]), 8)
                blocks = [b"".join(shard[at : at + 8] for shard in copy) for at in starts]
                sections.append(Section(group, read.groups[group][0], blocks, stage))
        return sections

    def changed(self) -> list[tuple[str, list[int]]]:
        return [item for report in self._all() for item in report.changed.items()]

    def _all(self) -> list[RankReport]:
        if None in self.reports:
            raise GuardError("the guard has stopped on a rank")
        return [report for report in self.reports if report]


class WorkerCalls:
    """`unsettled` counts the tokens at a prompt's end that may be computed again."""

    def __init__(
        self, settings: Settings, executor: Any, groups: list[Group], unsettled: int
    ) -> None:
        self._executor, self._groups, self._unsettled = executor, groups, unsettled
        self._strict = settings.strict
        self._sweeps = settings.strict or settings.sweep_bytes > 0
        self._steps = 0
        self._prompting: dict[str, Any] = {}  # requests whose prompt is to be read once computed
        self._sealing: set[str] = set()  # of those, the ones for decode
        self._watched: set[str] = set()
        self._forget: list[str] = []
        self._left: dict[str, list[int]] = {}
        self._digested: set[int] = set()  # full blocks, whose digests the ranks keep
        self.arrivals: dict[str, tuple[Any, list[range]]] = {}

    def allocated(self, blocks: list[int]) -> None:
        self._digested.difference_update(blocks)

    def computing(self, request: Any, for_decode: bool) -> None:
        if for_decode:
            self._sealing.add(request.request_id)
        if for_decode or (self._sweeps and request.max_tokens > 1):
            self._prompting[request.request_id] = request

    def arrived(self, request: Any, places: list[range]) -> None:
        """Read a pull before the next step, which may compute the last token into it."""
        self.arrivals[request.request_id] = request, places

    def left(self, request_id: str, blocks: list[int]) -> None:
        if request_id in self._watched:
            self._left.setdefault(request_id, []).extend(blocks)

    def forget(self, request_id: str) -> None:
        self._prompting.pop(request_id, None)
        self._sealing.discard(request_id)
        self.arrivals.pop(request_id, None)
        if request_id in self._watched:
            self._watched.remove(request_id)
            self._left.pop(request_id, None)
            self._forget.append(request_id)

    def before_step(self, wipe: list[int]) -> WorkerCall | None:
        order, arrivals, self.arrivals = Order(wipe=wipe), self.arrivals, {}
        for request, places in arrivals.values():
            self._watch(order, request)
            order.reads.append(self._read(request.request_id, places))
        return self._send(order) if wipe or arrivals else None

    def wipe(self, blocks: list[int]) -> WorkerCall | None:
        return self._send(Order(wipe=blocks)) if blocks else None

    def after_step(self, scheduled: dict[str, int]) -> WorkerCall | None:
        """Runs after the forward pass and any draft's, and is answered before the tokens leave."""
        order = Order()
        if self._strict:
            order.strict = list(self._watched.intersection(scheduled))
        elif self._watched:
            self._steps += 1
            order.sweep = self._steps % SWEEP_EVERY == 0
        for request_id, request in list(self._prompting.items()):
            if request_id in scheduled and request.num_computed_tokens >= request.num_prompt_tokens:
                self._computed(order, request)
        busy = order.sweep or order.strict or order.watch or order.reads
        return self._send(order) if busy else None

    def _computed(self, order: Order, request: Any) -> None:
        """Prefill reads afresh, or one bad block would bar its prefix for good.

        If it is asked for more than one token, it reads after each, as that changes the last block.
        """
        request_id, tokens = request.request_id, request.num_computed_tokens
        if request_id in self._sealing:
            places = []
            for group in self._groups:
                table, end = group.table(request_id), group.end(tokens)
                first = group.first_needed(request.num_prompt_tokens)
                nulls = (at for at in range(end - 1, first - 1, -1) if table[at].is_null)
                places.append(range(first if group.keeps_all else next(nulls, first - 1) + 1, end))
            order.reads.append(self._read(request_id, places))
        else:
            del self._prompting[request_id]
            self._watch(order, request)

    def _read(self, request_id: str, places: list[range]) -> Read:
        """A null block is read like any other, so a seal does not pass over it."""
        groups = []
        for group, wanted in zip(self._groups, places, strict=True):
            blocks = group.table(request_id)[wanted.start : wanted.stop]
            groups.append((wanted.start, [block.block_id for block in blocks]))
        return Read(request_id, groups)

    def _watch(self, order: Order, request: Any) -> None:
        """The prompt's blocks that are still read and will not be written again."""
        tokens, blocks = request.num_prompt_tokens, []
        for group in self._groups if self._sweeps else ():
            if group.kind is not Kind.STATE:
                end = max(0, tokens - self._unsettled) // group.block_size
                first = group.first_needed(tokens - self._unsettled)
                blocks += group.ids(request.request_id, range(first, end))
        if blocks:
            self._watched.add(request.request_id)
            order.watch[request.request_id] = blocks

    def _send(self, order: Order) -> WorkerCall:
        order.forget, self._forget = self._forget, []
        order.left, self._left = self._left, {}
        order.digest = sorted(set().union(*order.watch.values()) - self._digested)
        self._digested.update(order.digest)
        return WorkerCall(
            order.reads, self._executor.collective_rpc(RUN, args=(order,), non_block=True)
        )
