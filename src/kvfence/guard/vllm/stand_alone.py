"""Admission and the required salt on vLLM, where no check follows the blocks."""

from collections import defaultdict
from typing import Any

from vllm.v1.core.sched.interface import SchedulerInterface
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import RequestStatus

from kvfence.guard.checks import Check
from kvfence.guard.errors import Reason
from kvfence.guard.monitor import Monitor
from kvfence.guard.patching import Original, around, require
from kvfence.guard.vllm import releases


class Refusals:
    """Ends requests with a 400, which leaves with the next step's outputs."""

    def __init__(self, scheduler: Any) -> None:
        require(SchedulerInterface, "finish_requests", "request_ids", "finished_status")
        self._finish = scheduler.finish_requests
        self._by_client: dict[int, list[Any]] = defaultdict(list)

    def end(self, request: Any, reason: Reason) -> None:
        self._finish(request.request_id, RequestStatus.FINISHED_ERROR)
        why = releases.refusal_fields(reason.message)
        self._by_client[request.client_index].append(
            EngineCoreOutput(request.request_id, [], finish_reason=FinishReason.ERROR, **why)
        )

    def deliver(self, outputs: dict[int, Any]) -> dict[int, Any]:
        while self._by_client:
            client, refusals = self._by_client.popitem()
            outputs.setdefault(client, EngineCoreOutputs()).outputs.extend(refusals)
        return outputs


def attach(monitor: Monitor, scheduler: Any, limit: int) -> None:
    """Uses only `SchedulerInterface`, so that it fits a scheduler of any class."""
    refusals, is_admitted = Refusals(scheduler), releases.has_request(scheduler)

    @monitor.hook
    def rejection(request: Any) -> Reason | None:
        if is_admitted(request.request_id) or request.abort_immediately:
            return None
        monitor.count("screened")
        if Check.REQUIRE_SALT in monitor.checks and not request.cache_salt:
            return Reason.NO_SALT
        too_long = Check.ADMISSION in monitor.checks and request.num_prompt_tokens > limit
        return Reason.TOO_LONG if too_long else None

    def add_request(original: Original, request: Any) -> None:
        reason = rejection(request)
        if not reason or not monitor.refuses(request.request_id, reason):
            original(request)
            return
        request.kv_transfer_params = None  # or its end would free the blocks that these name
        original(request)
        refusals.end(request, reason)

    def update(original: Original, *args: Any, **kwargs: Any) -> Any:
        return refusals.deliver(original(*args, **kwargs))

    require(SchedulerInterface, "add_request", "request")
    around(scheduler, "add_request", add_request)
    around(scheduler, "update_from_output", update)


def longest_prompt(config: Any, cache: Any, block_size: int) -> int:
    """In other layouts blocks do not count tokens, and vLLM's own test at start has to do."""
    context = int(config.model_config.max_model_len)
    kinds = [releases.spec_name(group) for group in cache.kv_cache_groups]
    if kinds not in (["FullAttentionSpec"], ["MLAAttentionSpec"]):
        return context
    return min(context, int((cache.num_blocks - 1) * block_size))  # less the null block
