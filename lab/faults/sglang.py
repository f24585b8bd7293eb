"""Faults for SGLang, each ordered through the mailbox and made once. They know of no guard.

docs/internals/lab.md lists the orders.
"""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from sglang.srt.disaggregation.mooncake.conn import MooncakeKVManager
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from . import sglang_pools
from .mailbox import Mailbox
from .sglang_witness import WATCHED, Witness, buffers, prompt_slots

LONGEST_DELAY = 120  # seconds, in case the test has died

Original = Callable[..., Any]


def install() -> None:
    sglang_pools.install()
    faults = Faults(Mailbox())
    hooks: dict[str, Original] = {
        "disaggregation.decode.DecodePreallocQueue._pre_alloc": faults.reserve,
        "managers.scheduler.Scheduler.process_batch_result": faults.end_step,
    }
    if hasattr(MooncakeKVManager, "_transfer_data"):
        hooks["disaggregation.mooncake.conn.MooncakeKVManager._transfer_data"] = faults.write
    else:
        hooks["disaggregation.mooncake.conn.MooncakeKVManager.send_kvcache"] = faults.write_pages
    # SGLang applies these once every plugin has loaded, so the order of loading does not matter.
    for target, hook in hooks.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)


class Faults:
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._witness = Witness(mailbox)

    def write(
        self, original: Original, manager: Any, session: str, blocks: list[tuple[int, int, int]]
    ) -> Any:
        """On a transfer thread. A request's first write is its pages; its metadata follows."""
        send = partial(original, manager, session, blocks)
        return self._send(send, blocks[len(blocks) // 2][0]) if blocks else send()

    def write_pages(
        self, original: Original, manager: Any, session: str, pages: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """From 1.0 on, a write names no addresses."""
        pool = manager.kv_args
        source = pool.kv_data_ptrs[-1] + int(pages[len(pages) // 2]) * pool.kv_item_lens[-1]
        return self._send(partial(original, manager, session, pages, *args, **kwargs), source)

    def _send(self, send: Callable[[], Any], source: int) -> Any:
        if self._mailbox.take("delay") is not None:
            self._mailbox.put("delayed")
            with suppress(TimeoutError):
                self._mailbox.wait("resume", LONGEST_DELAY)
            status = send()
            self._mailbox.put("landed", status=status)
        elif self._mailbox.take("flip") is not None:
            byte = ctypes.c_uint8.from_address(source)
            byte.value ^= 1
            status = send()
            byte.value ^= 1  # prefill's own copy stays right
            self._mailbox.put("flipped", status=status)
        else:
            status = send()
        return status

    def reserve(self, original: Original, queue: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(queue, req, *args, **kwargs)
        self._witness.reserved(queue.scheduler, req)
        return result

    def end_step(
        self, original: Original, scheduler: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """The witness reports before a token leaves, and faults fall between two steps."""
        self._witness.stepped(scheduler, batch)
        result = original(scheduler, batch, *args, **kwargs)
        if batch.forward_mode.is_decode():
            for req in batch.reqs:
                if req.rid.endswith(WATCHED) and not req.finished():
                    self._harm(scheduler, req)
        return result

    def _harm(self, scheduler: Any, req: Any) -> None:
        if self._mailbox.take(f"change-{req.rid}") is not None:
            slots = prompt_slots(scheduler, req)
            row = buffers(scheduler)[-1][int(slots[len(slots) // 2])]
            row.view(torch.uint8).view(-1)[0] ^= 1
            self._mailbox.put("changed", tokens=len(req.output_ids))
        if self._mailbox.take(f"free-{req.rid}") is not None:
            scheduler.token_to_kv_pool_allocator.free(prompt_slots(scheduler, req))
            self._mailbox.put("freed", tokens=len(req.output_ids))
