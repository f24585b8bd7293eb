"""Where a `SchedulerGuard` attaches to one engine's scheduler, block pool and executor."""

import copy
from collections.abc import Iterable
from time import perf_counter
from typing import Any

from vllm.v1.request import RequestStatus

from kvfence.guard.monitor import Monitor
from kvfence.guard.patching import Original, around
from kvfence.guard.vllm.rpc import WorkerCall
from kvfence.guard.vllm.scheduler import SchedulerGuard


def attach(monitor: Monitor, guard: SchedulerGuard, core: Any, scheduler: Any) -> None:
    _attach_requests(monitor, guard, scheduler)
    _attach_blocks(monitor, guard, scheduler.kv_cache_manager)
    _attach_steps(monitor, guard, scheduler, core.model_executor)
    for name in ("step", "step_with_batch_queue"):
        around(core, name, lambda original: _timed(monitor, original))


def _attach_requests(monitor: Monitor, guard: SchedulerGuard, scheduler: Any) -> None:
    admit, refuse = monitor.hook(guard.admit), monitor.hook(guard.refuse)
    finishing, finished = monitor.hook(guard.finishing), monitor.hook(guard.finished)

    def add_request(original: Original, request: Any) -> None:
        reason = admit(request)
        original(request)
        if reason:
            refuse(request.request_id, reason)

    def free_request(original: Original, request: Any, *args: Any, **kwargs: Any) -> Any:
        finishing(request)
        params = original(request, *args, **kwargs)
        finished(request, params[0])
        return params

    def matched_tokens(original: Original, *args: Any) -> Any:
        """A worker that is draining starts no pull: it computes the prompts that it has taken."""
        return original(*args) if guard.transfers.healthy else (0, False)

    around(scheduler, "add_request", add_request, "request")
    around(scheduler, "_free_request", free_request, "request")
    if scheduler.connector is not None:
        around(scheduler.connector, "get_num_new_matched_tokens", matched_tokens, "request")


def _attach_blocks(monitor: Monitor, guard: SchedulerGuard, manager: Any) -> None:
    allocated, freed = monitor.hook(guard.allocated), monitor.hook(guard.freed)
    given, giving_up = monitor.hook(guard.given_blocks), monitor.hook(guard.giving_up_blocks)
    advancing, copied = monitor.hook(guard.advancing), monitor.hook(guard.copied)
    checkpointed = monitor.hook(guard.checkpointed)
    running = RequestStatus.RUNNING

    def get_new_blocks(original: Original, *args: Any, **kwargs: Any) -> Any:
        blocks = original(*args, **kwargs)
        allocated(blocks)
        return blocks

    def free_blocks(
        original: Original, ordered_blocks: Iterable[Any], *args: Any, **kw: Any
    ) -> None:
        blocks = list(ordered_blocks)
        original(blocks, *args, **kw)
        if blocks:
            freed(blocks)

    def allocate_slots(original: Original, request: Any, *args: Any, **kwargs: Any) -> Any:
        new = original(request, *args, **kwargs)
        if new is not None and (any(new.blocks) or request.status is not running):
            local = kwargs.get("num_new_computed_tokens", 0)
            given(request, local, kwargs.get("num_external_computed_tokens", 0))
        return new

    def free(original: Original, request: Any) -> Any:
        giving_up(request)
        return original(request)

    def remove_skipped(original: Original, request_id: str, *args: Any, **kwargs: Any) -> Any:
        advancing(request_id)
        return original(request_id, *args, **kwargs)

    def take_copies(original: Original) -> Any:
        copies, retained = original()
        if copies:
            copied(copies)
        return copies, retained

    def take_checkpoints(original: Original) -> Any:
        checkpoints, retained = original()
        if checkpoints:
            checkpointed(checkpoints)
        return checkpoints, retained

    if not all(group.keeps_all for group in guard.groups):
        around(manager.coordinator, "remove_skipped_blocks", remove_skipped, "request_id")
        around(manager, "take_kv_cache_block_copies", take_copies)
        if hasattr(manager, "take_mamba_prefill_checkpoints"):  # 0.33 keeps them in the tables
            around(manager, "take_mamba_prefill_checkpoints", take_checkpoints)
    around(manager.block_pool, "get_new_blocks", get_new_blocks, "num_blocks")
    around(manager.block_pool, "free_blocks", free_blocks, "ordered_blocks")
    around(
        manager,
        "allocate_slots",
        allocate_slots,
        *("request", "num_new_tokens", "num_new_computed_tokens", "new_computed_blocks"),
        *("num_lookahead_tokens", "num_external_computed_tokens"),
    )
    for name in ("free", "pop_blocks_for_free"):
        around(manager, name, free, "request")


def _attach_steps(monitor: Monitor, guard: SchedulerGuard, scheduler: Any, executor: Any) -> None:
    check_tags, review = monitor.hook(guard.check_tags), monitor.hook(guard.review)
    before_step, after_step = monitor.hook(guard.before_step), monitor.hook(guard.after_step)
    calls: dict[int, tuple[WorkerCall | None, WorkerCall | None]] = {}  # by step under way
    unread: list[Any] = []  # the step whose `after_step` is still to be sent

    def read_step() -> None:
        """A draft writes its KV while the step's tokens are sampled. Not every step samples."""
        while unread:
            step = unread.pop()
            calls[id(step)] = calls[id(step)][0], after_step(step.num_scheduled_tokens)

    def sample_tokens(original: Original, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        read_step()
        return result

    def schedule(original: Original, *args: Any, **kwargs: Any) -> Any:
        read_step()
        if guard.blocks.unchecked:
            check_tags()
        step = original(*args, **kwargs)
        if guard.blocks.unchecked:
            check_tags(True)
        return step

    def execute_model(original: Original, step: Any, *args: Any, **kwargs: Any) -> Any:
        before = before_step() if guard.has_orders else None
        result = original(step, *args, **kwargs)
        calls[id(step)] = before, None
        if step.num_scheduled_tokens:
            unread.append(step)
        return result

    def update_from_output(original: Original, step: Any, output: Any) -> Any:
        if unread and unread[0] is step:
            read_step()
        before, after = calls.pop(id(step), (None, None))
        for call in filter(None, (before, after)):
            call.wait()  # the ranks time their own part
        if before or after or guard.pulls.need_review(output.kv_connector_output):
            output = copy.copy(output)  # empty steps share one
            review(before, after, output)
        outputs = original(step, output)
        guard.refusals.deliver(outputs)
        if guard.wipes and not scheduler.has_requests():
            wipe_now()
        return outputs

    def reset_prefix_cache(original: Original, *args: Any, **kwargs: Any) -> Any:
        done = original(*args, **kwargs)
        if guard.wipes:
            guard.wipes.released(guard.blocks.pool.blocks)
            wipe_now()
        return done

    def wipe_now() -> None:
        if call := monitor.hook(guard.wipe)():
            call.wait()

    around(scheduler, "schedule", schedule)
    around(executor, "sample_tokens", sample_tokens, "grammar_output")
    around(executor, "execute_model", execute_model, "scheduler_output")
    around(
        scheduler,
        "update_from_output",
        update_from_output,
        "scheduler_output",
        "model_runner_output",
    )
    around(scheduler, "reset_prefix_cache", reset_prefix_cache)


def _timed(monitor: Monitor, step: Original) -> Any:
    start = perf_counter()
    outputs, ran_a_batch = step()
    if ran_a_batch:
        monitor.count("step_seconds", perf_counter() - start)
        monitor.count("steps")
    return outputs, ran_a_batch
