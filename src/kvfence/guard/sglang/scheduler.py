"""SGLang's scheduler process: puts the guard's parts together, and says what they cover."""

from collections.abc import Callable
from typing import Any

import sglang
from sglang.srt.managers.scheduler import Scheduler

from kvfence.guard.monitor import Monitor
from kvfence.guard.patching import Original, around
from kvfence.guard.sglang import coverage
from kvfence.guard.sglang.aborts import Aborts
from kvfence.guard.sglang.admission import PAST_LIMIT, Admission, longest_prompt
from kvfence.guard.sglang.channel import Channel
from kvfence.guard.sglang.decode import Decode
from kvfence.guard.sglang.node import Node
from kvfence.guard.sglang.prefill import Prefill
from kvfence.guard.sglang.steps import Steps
from kvfence.guard.sglang.writes import Writes


def install(monitor: Monitor) -> None:
    around(Scheduler, "__init__", _Guard(monitor).construct, "server_args")


class _Guard:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        # These wrap what the scheduler takes hold of, or starts in threads, as it is built.
        self._aborts = Aborts(monitor)
        self._channel = Channel(monitor)
        self._writes = Writes(self._channel)

    def construct(
        self, original: Original, scheduler: Any, server_args: Any, *args: Any, **kwargs: Any
    ) -> None:
        monitor = self._monitor
        monitor.hook(coverage.check_arguments)(server_args, monitor.settings)
        original(scheduler, server_args, *args, **kwargs)
        monitor.hook(self._attach)(scheduler)
        monitor.counters["hook_seconds"] = 0  # the self-test is no part of a step

    def _attach(self, scheduler: Any) -> None:
        monitor = self._monitor
        coverage.check_scheduler(scheduler, monitor.settings)
        node = Node(monitor, scheduler, self._aborts)
        limit = longest_prompt(node)
        half: Prefill | Decode | None = None
        if node.role == "prefill":
            half = Prefill(node, limit, self._channel, self._writes)
        elif node.role == "decode":
            half = Decode(node, limit, self._channel)
        Admission(node, limit, half, Steps(node).admitted)
        if half:
            _tick_after_input(scheduler, half.tick)
        if limit and monitor.enforcing:
            report = {"max_req_input_len": limit + PAST_LIMIT}
            around(scheduler, "get_init_info", lambda original: original() | report)
        monitor.activate(_coverage(node, limit))


def _tick_after_input(scheduler: Any, tick: Callable[[], None]) -> None:
    """Every event loop does this once a turn, on every rank, before it looks at its queues."""

    def process(original: Original, recv_reqs: list[Any]) -> None:
        original(recv_reqs)
        tick()

    around(scheduler, "process_input_requests", process, "recv_reqs")


def _coverage(node: Node, limit: int | None) -> dict[str, object]:
    settings, cache = node.monitor.settings, node.scheduler.token_to_kv_pool_allocator.get_kvcache()
    version, decodes = sglang.__version__.partition("+")[0], node.role != "prefill"
    checks = {
        "admission": settings.admission,
        "tags": True,
        "seals": node.role != "single",
        "quarantine": node.role != "single" and node.monitor.enforcing,
        "sweep": decodes and bool(settings.sweep_bytes or settings.strict),
        "strict": decodes and settings.strict,
        "wipe": settings.wipe and node.monitor.enforcing,
        "require_salt": settings.require_salt,
        "prefill_hosts": node.role == "decode" and settings.prefill_hosts is not None,
    }
    return {
        "engine": "sglang",
        "version": version if version in coverage.TESTED else f"{version}(untested)",
        "role": node.role,
        "layout": node.layout,
        "dtype": str(cache.dtype).removeprefix("torch."),
        "page_size": node.pages.size,
        "ranks": node.ranks.size,
        "overlap": int(node.overlaps),
        "max_prompt": limit or "unchecked",
        **{name: int(on) for name, on in checks.items()},
    }
