"""Faults in the books of SGLang's pools. They know of no guard."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import sglang
import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from .mailbox import Mailbox

Original = Callable[..., Any]
CONTROLLER = "mem_cache.hybrid_cache.hybrid_cache_controller.HybridCacheController"


def install() -> None:
    if sglang.__version__.startswith("0."):
        return
    faults = PoolFaults(Mailbox())
    hooks: dict[str, Original] = {
        "managers.scheduler.Scheduler.run_batch": faults.launch,
        f"{CONTROLLER}.write": faults.write,
        f"{CONTROLLER}.load": faults.load,
    }
    for target, hook in hooks.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)


class PoolFaults:
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._harmed: WeakSet[Any] = WeakSet()
        self._decoy: torch.Tensor | None = None

    def launch(
        self, original: Original, scheduler: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """The order is in the request's id, `free-POOL-…`, so that every rank follows it."""
        result = original(scheduler, batch, *args, **kwargs)
        for req in batch.reqs:
            if req.rid.startswith("free-") and req.output_ids and req not in self._harmed:
                self._harmed.add(req)
                _free(scheduler, req, req.rid.split("-")[1])
        return result

    def write(self, original: Original, controller: Any, *args: Any, **kwargs: Any) -> Any:
        slots = original(controller, *args, **kwargs)
        if slots is not None and len(slots) and self._mailbox.take("misload") is not None:
            self._decoy = slots.clone()
        return slots

    def load(
        self, original: Original, controller: Any, host_indices: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """After `misload`, the next load begins with what the next write put on the host."""
        if self._decoy is not None and len(host_indices) >= len(self._decoy):
            host_indices = torch.cat([self._decoy, host_indices[len(self._decoy) :]])
            self._decoy = None
        return original(controller, host_indices, *args, **kwargs)


def _free(scheduler: Any, req: Any, pool: str) -> None:
    """Give the request's state, or its prompt's last page, to that pool's allocator."""
    allocator, table = scheduler.token_to_kv_pool_allocator, scheduler.req_to_token_pool
    slot = table.req_to_token[req.kv.req_pool_idx, len(req.origin_input_ids) - 1].long().view(1)
    if pool == "state":
        table.mamba_allocator.free(req.kv.mamba_pool_idx.view(1))
    elif pool == "window":
        allocator.swa_attn_allocator.free(allocator.full_to_swa_index_mapping[slot])
    else:
        getattr(allocator, "full_attn_allocator", allocator).free(slot)
