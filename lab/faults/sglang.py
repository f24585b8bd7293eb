"""Faults for SGLang, each ordered through the mailbox. They know of no guard.

docs/internals/lab.md lists the orders.
"""

import functools
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from sglang.srt.disaggregation.base import KVPoll
from sglang.srt.disaggregation.common.conn import CommonKVManager
from sglang.srt.disaggregation.mooncake.conn import MooncakeKVManager
from sglang.srt.disaggregation.nixl.conn import NixlKVManager
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from . import sglang_pools
from .mailbox import Mailbox
from .sglang_memory import Memory
from .sglang_stalls import Stalls
from .sglang_witness import Witness
from .sglang_writes import LONGEST_DELAY, Original, WriteFaults

SLOW_STEP_SECONDS = 0.1


def install() -> None:
    sglang_pools.install()
    mailbox = RankMailbox()
    stalls = Stalls(mailbox)
    faults, writes = Faults(mailbox, stalls), WriteFaults(mailbox)
    # SGLang applies these once every plugin has loaded.
    hooks: dict[str, Original] = {
        "disaggregation.decode.DecodePreallocQueue._pre_alloc": faults.reserve,
        "managers.scheduler.Scheduler.run_batch": faults.run_step,
        "managers.scheduler.Scheduler.process_batch_result": faults.end_step,
    }
    for target, hook in hooks.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)
    # These at once, so that they lie under any plugin's hooks, as a fault of the transport would.
    _wrap(CommonKVManager, "update_status", faults.update_status)
    _wrap(MooncakeKVManager, "send_kvcache", stalls.write)
    for manager in (MooncakeKVManager, NixlKVManager):
        _wrap(manager, "send_kvcache", writes.pages)
        _wrap(manager, "send_kvcache_slice", writes.pages)
        _wrap(manager, "maybe_send_extra", writes.state)


def _wrap(owner: type, name: str, hook: Original) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, wrapper)


class RankMailbox(Mailbox):
    """A rank's own messages. Past rank 0, their names end in `@RANK`."""

    def put(self, name: str, **content: Any) -> None:
        super().put(self._own(name), **content)

    def peek(self, name: str) -> dict[str, Any] | None:
        return super().peek(self._own(name))

    def take(self, name: str) -> dict[str, Any] | None:
        return super().take(self._own(name))

    @staticmethod
    def _own(name: str) -> str:
        rank = torch.distributed.get_rank()
        return f"{name}@{rank}" if rank else name


class Faults:
    """Faults in the memory of a node that decodes."""

    _memory: Memory
    _witness: Witness

    def __init__(self, mailbox: Mailbox, stalls: Stalls) -> None:
        self._mailbox, self._stalls = mailbox, stalls
        self._awaited: dict[int, Any] = {}  # requests by room, until their transfer ends
        self._slow: set[str] = set()

    def reserve(self, original: Original, queue: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(queue, req, *args, **kwargs)
        self._attach(queue.scheduler)
        self._witness.reserved(req)
        self._awaited[req.bootstrap_room] = req
        return result

    def update_status(
        self, original: Original, manager: Any, bootstrap_room: int, status: int
    ) -> Any:
        """The bit is flipped after the last write, and before any poll can say that it is done."""
        if status in (KVPoll.Success, KVPoll.Failed):
            req = self._awaited.pop(bootstrap_room, None)
            arrived = req is not None and status == KVPoll.Success
            if arrived and (order := self._mailbox.take("flip")) is not None:
                self._flip(req, order.get("kind", "kv"))
                self._mailbox.put("flipped")
        return original(manager, bootstrap_room, status)

    def run_step(
        self, original: Original, scheduler: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._attach(scheduler)
        mode = batch.forward_mode  # speculation changes it during the step
        for req in batch.reqs if mode.is_decode() else ():
            self._witness.about_to_decode(req)
            self._stalls.before_step(self._prompt_pages(req))
        result = original(scheduler, batch, *args, **kwargs)
        for req in batch.reqs if mode.is_extend() else ():
            self._witness.prefilled(req)
        return result

    def end_step(
        self, original: Original, scheduler: Any, batch: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """The witness reports before a token leaves, and faults fall between two steps."""
        self._attach(scheduler)
        decoded = batch.forward_mode not in (ForwardMode.EXTEND, ForwardMode.PREBUILT)
        self._witness.stepped(batch.reqs, decoded)
        result = original(scheduler, batch, *args, **kwargs)
        for req in filter(self._witness.is_decoding, batch.reqs if decoded else ()):
            with self._witness.between_steps(req):
                self._wait(req)
                self._harm(req)  # last, so that the request's next step follows at once
        return result

    def _attach(self, scheduler: Any) -> None:
        if not hasattr(self, "_memory"):
            self._memory = Memory(scheduler)
            self._witness = Witness(self._mailbox, self._memory)

    def _prompt_pages(self, req: Any) -> Iterator[int]:
        yield from self._memory.items("kv", req, len(req.origin_input_ids))

    def _harm(self, req: Any) -> None:
        prompt, tokens = len(req.origin_input_ids), len(req.output_ids)
        if (order := self._mailbox.take(f"change-{req.rid}")) is not None:
            self._flip(req, order.get("kind", "kv"))
            self._mailbox.put("changed", tokens=tokens)
        if (order := self._mailbox.take(f"overwrite-{req.rid}")) is not None:
            kind = order.get("kind", "kv")
            pages = self._memory.items(kind, req, prompt)
            for buffer in self._memory.buffers[kind]:  # with real KV, as a late write would
                buffer.item(pages[len(pages) // 2])[:] = buffer.item(pages[0])
            self._mailbox.put("overwritten", tokens=tokens)
        if (order := self._mailbox.take(f"free-{req.rid}")) is not None:
            allocator, slots = self._memory.allocations(req, prompt)[order.get("kind", "kv")]
            allocator.free(slots)
            self._mailbox.put("freed", tokens=tokens)

    def _wait(self, req: Any) -> None:
        if self._mailbox.take(f"slow-{req.rid}") is not None:
            self._slow.add(req.rid)
        if req.rid in self._slow:
            time.sleep(SLOW_STEP_SECONDS)
        if self._mailbox.take(f"pause-{req.rid}") is not None:
            self._mailbox.put(f"paused-{req.rid}")
            with suppress(TimeoutError):
                self._mailbox.wait(f"continue-{req.rid}", LONGEST_DELAY)

    def _flip(self, req: Any, kind: str) -> None:
        """The lowest bit of the prompt's middle item, in the last buffer of its kind."""
        items = self._memory.items(kind, req, len(req.origin_input_ids))
        self._memory.buffers[kind][-1].item(items[(len(items) - 1) // 2])[0] ^= 1
