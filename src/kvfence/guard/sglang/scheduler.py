"""SGLang's scheduler process: puts the guard's parts together, and says what they cover."""

from collections.abc import Callable
from typing import Any

import sglang
from sglang.srt.managers.scheduler import Scheduler

from kvfence.guard.checks import Check
from kvfence.guard.monitor import Monitor
from kvfence.guard.patching import Original, around
from kvfence.guard.sglang import coverage, tiers
from kvfence.guard.sglang.aborts import Aborts
from kvfence.guard.sglang.admission import PAST_LIMIT, Admission, Half, longest_prompt
from kvfence.guard.sglang.node import Node


def install(monitor: Monitor) -> None:
    around(Scheduler, "__init__", _Guard(monitor).construct, "server_args")


class _Guard:
    """A part is imported only if a check needs it, so that no other check depends on its hooks."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def construct(
        self, original: Original, scheduler: Any, server_args: Any, *args: Any, **kwargs: Any
    ) -> None:
        monitor = self._monitor
        monitor.hook(self._prepare)(server_args)
        original(scheduler, server_args, *args, **kwargs)
        monitor.hook(self._attach)(scheduler)
        monitor.counters["hook_seconds"] = 0  # the self-test is no part of a step

    def _prepare(self, server_args: Any) -> None:
        """Wrap what the scheduler takes hold of, or starts in threads, as it is built."""
        monitor, settings = self._monitor, self._monitor.settings
        arguments = self._arguments = coverage.resolved(server_args)
        monitor.checks = coverage.in_force(arguments, settings)
        self._uncovered = coverage.by_arguments(arguments)
        # Otherwise the pools may stop more, and the refusal's setting has to be one that starts.
        if Check.TAGS in self._uncovered:
            settings.require_covered(monitor.checks, self._uncovered)
        coverage.check_settings(arguments, settings)
        tiers.prepare(monitor, arguments)
        self._aborts, self._public = Aborts(monitor), None
        if settings.public_prefixes:
            from kvfence.guard.sglang.public import Public

            self._public = Public(monitor, settings.public_prefixes, arguments)
        # Admission alone also ends both halves together.
        admits = Check.ADMISSION in monitor.checks and monitor.enforcing
        paired = coverage.role(arguments) != "single"
        self._hands_over = paired and (admits or Check.SEALS in monitor.checks)
        if self._hands_over:
            from kvfence.guard.sglang.channel import Channel
            from kvfence.guard.sglang.writes import Writes

            self._channel = Channel(monitor)
            self._writes = Writes()

    def _attach(self, scheduler: Any) -> None:
        monitor, arguments = self._monitor, self._arguments
        found = coverage.by_scheduler(arguments, scheduler, monitor.checks)
        monitor.settings.require_covered(monitor.checks, coverage.merged([self._uncovered, found]))
        node = Node(monitor, scheduler, self._aborts, arguments)
        limit = longest_prompt(node)
        half = self._half(node, limit) if self._hands_over else None
        admitted: list[Callable[[Any], None]] = []
        if node.ownership:
            from kvfence.guard.sglang.steps import Steps

            admitted.append(Steps(node, node.ownership).admitted)
        shared = {}
        if self._public:
            shared["public_blocks"] = self._public.attach(node)
            admitted.append(self._public.admitted)
        Admission(node, limit, half, admitted)
        if limit and monitor.enforcing:
            report = {"max_req_input_len": limit + PAST_LIMIT}
            around(scheduler, "get_init_info", lambda original: original() | report)
        monitor.activate(_description(node, limit) | shared)

    def _half(self, node: Node, limit: int | None) -> Half:
        from kvfence.guard.sglang.decode import Decode
        from kvfence.guard.sglang.prefill import Prefill

        if node.ownership is None:
            node.ranks.connect(across_machines=node.arguments.nnodes > 1)
        if node.role == "prefill":
            return Prefill(node, limit, self._channel, self._writes)
        return Decode(node, limit, self._channel)


def _description(node: Node, limit: int | None) -> dict[str, object]:
    allocator = node.scheduler.token_to_kv_pool_allocator
    version, cache = sglang.__version__.partition("+")[0], allocator.get_kvcache()
    return {
        "engine": "sglang",
        "version": version if version in coverage.TESTED else f"{version}(untested)",
        "role": node.role,
        "layout": type(cache).__name__.removesuffix("KVPool").removesuffix("TokenTo").lower(),
        "dtype": str(getattr(cache, "dtype", "mixed")).removeprefix("torch."),
        "page_size": node.scheduler.page_size,
        "ranks": node.ranks.size,
        "overlap": int(node.overlaps),
        "max_prompt": limit or "unchecked",
    }
