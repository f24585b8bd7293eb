"""Faults in vLLM, each ordered through the mailbox and answered with what it did to the KV bytes.

docs/internals/lab.md lists the orders.
"""

import functools
import hashlib
import os
from collections.abc import Callable
from typing import Any

from .mailbox import Mailbox


@functools.cache
def install() -> None:
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    mailbox = Mailbox()
    for function in (lab_hash, lab_flip, lab_written_blocks):
        setattr(WorkerWrapperBase, function.__name__, function)
    between_steps = _BetweenSteps(mailbox)
    for name in ("step", "step_with_batch_queue"):
        _wrap(EngineCore, name, between_steps)
    _fault_pulls(mailbox)
    if os.environ.get("LAB_ASYNC"):
        _keep_async_scheduling()


def lab_hash(worker: Any, block: int, group: int = 0) -> str:
    return hashlib.sha256(_page(worker.model_runner, block, group).numpy().tobytes()).hexdigest()


def lab_flip(worker: Any, block: int, group: int = 0) -> None:
    _flip(_page(worker.model_runner, block, group))


def lab_written_blocks(worker: Any) -> dict[str, int]:
    """For /collective_rpc: the blocks that are not all zeros, less vLLM's null block."""
    caches = worker.model_runner.kv_caches
    blocks = range(1, len(caches[0]))
    return {"blocks": sum(any(cache[block].any() for cache in caches) for block in blocks)}


class _BetweenSteps:
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._freed: tuple[Any, int, int, str] | None = None

    def __call__(self, step: Callable[..., Any], core: Any) -> Any:
        manager = core.scheduler.kv_cache_manager
        if victim := next((r for r in core.scheduler.running if r.num_output_tokens > 1), None):
            tables = manager.get_blocks(victim.request_id).blocks
            if (order := self._mailbox.take("free")) is not None:
                group, block = _oldest(tables, order)
                self._freed = victim, block.block_id, group, _hash(core, block.block_id, group)
                manager.evict_blocks({block.block_id})  # so that it is the next to be given out
                manager.block_pool.free_blocks([block])
                self._mailbox.put("freed", block=block.block_id)
            if (order := self._mailbox.take("change")) is not None:
                group, block = _oldest(tables, order)
                before = _hash(core, block.block_id, group)
                core.collective_rpc("lab_flip", args=(block.block_id, group))
                self._mailbox.put(
                    "changed",
                    differs=_hash(core, block.block_id, group) != before,
                    tokens=victim.num_output_tokens,
                    spec=_spec_name(manager.kv_cache_config.kv_cache_groups[group]),
                )
        if self._freed:
            victim, block_id, group, before = self._freed
            if victim.is_finished():
                self._freed = None
            elif _hash(core, block_id, group) != before:
                self._freed = None
                self._mailbox.put("reused", block=block_id)
        return step(core)


def _oldest(tables: Any, order: dict[str, Any]) -> tuple[int, Any]:
    group = order.get("group", 0)
    return group, next(block for block in tables[group] if not block.is_null)


def _spec_name(group: Any) -> str:
    specs = getattr(group, "kv_cache_specs", None)  # 0.36 has one for each layer
    return type(specs[group.layer_names[0]] if specs else group.kv_cache_spec).__name__


def _hash(core: Any, block: int, group: int) -> str:
    return str(core.collective_rpc("lab_hash", args=(block, group))[0])


def _fault_pulls(mailbox: Mailbox) -> None:
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_worker import (
        NixlPullConnectorWorker,
    )

    stalled = False

    def pop_done(original: Callable[..., Any], worker: Any, transfers: dict[str, Any]) -> Any:
        nonlocal stalled
        if transfers and mailbox.take("stall") is not None:
            stalled = True
            mailbox.put("stalled")
        if stalled and mailbox.take("resume") is None:
            return set(), set()
        stalled = False
        done, failed = original(worker, transfers)
        if done and (order := mailbox.take("flip")) is not None:
            group, groups = order.get("group", 0), worker.kv_cache_config.kv_cache_groups
            block = worker._recving_metadata[min(done)].local_block_ids[group][0]
            cache = worker.device_kv_caches[groups[group].layer_names[0]]
            _flip(cache.unflatten(0, (worker.kv_cache_config.num_blocks, -1))[block])
            kinds = [_spec_name(each) for each in groups]
            mailbox.put("flipped", block=block, groups=kinds)
        if done and mailbox.take("fail") is not None:
            failed |= done
        return done, failed

    _wrap(NixlPullConnectorWorker, "_pop_done_transfers", pop_done)


def _page(runner: Any, block: int, group: int) -> Any:
    """The block's bytes in a layer of the group."""
    import torch

    config = runner.kv_cache_config
    name = config.kv_cache_groups[group].layer_names[0]
    placement = next(each for each in config.kv_cache_tensors if name in each.layers)
    start = placement.offset + placement.layers.index(name) * placement.layer_stride
    size = min(placement.block_stride, placement.layer_stride)
    raw = torch.empty(0, dtype=torch.uint8).set_(runner.kv_caches[0].untyped_storage())
    return raw[start + block * placement.block_stride :][:size]


def _flip(page: Any) -> None:
    """One bit, in the first number."""
    import torch

    with torch.inference_mode():
        page[(0,) * (page.dim() - 1)].view(torch.uint8)[1] ^= 1


def _keep_async_scheduling() -> None:
    from vllm.platforms import current_platform

    original = type(current_platform).check_and_update_config

    def check_and_update_config(config: Any) -> None:
        original(config)
        config.scheduler_config.async_scheduling = True

    type(current_platform).check_and_update_config = staticmethod(check_and_update_config)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args: wrapper(original, *args)))
