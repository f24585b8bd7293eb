"""One node's runs, in bounded memory however long its log is."""

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from typing import Any

from kvfence.check.facts import Event, EventKind, Fact, Node, Origin, Position, Program, Reading
from kvfence.check.sources.log.arguments import Arguments
from kvfence.errors import InputError

MAX_EVENTS = 100_000
MAX_RUNS = 50_000
FULL_RUNS = 20  # older runs keep their events and sizes, but only the essential flags
_RECENT_REQUESTS = 4096
_AFTER_BUILT = 20  # lines; `vllm serve` writes more than these before it listens
_KINDS = len(EventKind)


@dataclass
class ProcessRun:
    node: Node
    arguments: tuple[Arguments, Position] | None = None
    # Sizes by the line that gave them, each the smallest over the ranks.
    pool: Fact[int] | None = None
    pool_held: Fact[int] | None = None
    kinds: set[EventKind] = field(default_factory=set)
    plain_batches: set[str] = field(default_factory=set)
    serving: bool = False
    engine_built: int | None = None  # the latest line on which a vLLM core said so
    # What vLLM's engine says it runs with, which outranks what it was asked for.
    resolved: dict[str, Fact[Any]] = field(default_factory=dict)

    def is_starting(self, line: int) -> bool:
        """Whether the line comes before a first caller's.

        An embedded vLLM never says that it serves, so there only a few lines are taken to.
        """
        if self.node.program is Program.VLLM:
            return self.engine_built is not None and abs(line - self.engine_built) <= _AFTER_BUILT
        called = self.serving or self.kinds & {EventKind.REJECTED, EventKind.TRUNCATED}
        return self.node.program is Program.SGLANG and bool(self.node.started) and not called

    def close(self, *, brief: bool) -> Node:
        self.node.pool_tokens = self.pool_held or self.pool
        if self.arguments:
            arguments, at = self.arguments
            arguments.fill(self.node, at, brief=brief)
        length = self.resolved.pop("max_seq_len", None)
        self.node.context_length = self.node.context_length or length
        if not brief:
            self.node.flags.update(self.resolved)
        return self.node


class NodeLog:
    def __init__(self, file: str, reading: Reading) -> None:
        self.file = file
        self.run = ProcessRun(Node("", Position(file), {Origin.LOG}))
        self.stamped = False  # whether any line had an engine's own prefix
        self.lines: list[int] = []  # the numbers of the first and the latest
        self._reading = reading
        self._recent: deque[ProcessRun] = deque()
        self._old: list[Node] = []
        self._kept = 0
        self._ranks: OrderedDict[object, dict[str, int]] = OrderedDict()
        self._problems: set[str] = set()
        self._parsed: Arguments | None = None

    @property
    def has_role(self) -> bool:
        return bool(self.run.arguments or self.run.node.role)

    def identify(self, program: Program, at: Position) -> Node:
        node = self.run.node
        if node.program is None:
            node.program, node.at = program, at
        return node

    def restart(self, program: Program, at: Position, time: str | None) -> None:
        if len(self._old) >= MAX_RUNS:
            raise InputError(f"{self.file}:{at.line}: over {MAX_RUNS:,} restarts of one node")
        last, node = self.run, self.run.node
        if node.program and (node.started or last.arguments or last.kinds or last.pool):
            self._recent.append(last)
            if len(self._recent) > FULL_RUNS:
                self._old.append(self._recent.popleft().close(brief=True))
        self.run = ProcessRun(Node("", at, {Origin.LOG}, program, started=time))
        self._ranks.clear()

    def parse(self, message: str, start: int) -> Arguments:
        # A node in a crash loop may log the same long line thousands of times.
        if self._parsed is None or self._parsed.text != message:
            self._parsed = Arguments.parse(message, start)
            self._reading.secrets |= self._parsed.secrets()
        return self._parsed

    def is_echo(self, request: object, rank: str) -> bool:
        """Whether another rank has logged this already.

        One rank's repeats all count, or a caller could hide a request by reusing an id.
        """
        counts = self._ranks.setdefault(request, {})
        if len(self._ranks) > _RECENT_REQUESTS:
            self._ranks.popitem(last=False)
        before = max(counts.values(), default=0)
        counts[rank] = counts.get(rank, 0) + 1
        return counts[rank] <= before

    def record(self, event: Event) -> None:
        # A run's first event of each kind is always kept, so that a flood hides no other kind.
        if self._kept < MAX_EVENTS - _KINDS or event.kind not in self.run.kinds:
            self.run.node.events.append(event)
            self.run.kinds.add(event.kind)
            self._kept += 1
        else:
            self.run.node.events_left_out += 1

    def mark_unread(self, line: int, problem: str, remedy: str) -> None:
        if problem not in self._problems:
            self._problems.add(problem)
            self._reading.mark_unread(Position(self.file, line), problem, remedy)

    def finish(self) -> Node | None:
        if self.run.node.program is None:
            return None
        node = self.run.close(brief=False)
        node.earlier_runs = [*self._old, *(run.close(brief=False) for run in self._recent)]
        return node
