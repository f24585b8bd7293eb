"""Checks each of the scheduler's steps before its tokens leave, and ends the requests that fail."""

import sys
from collections import deque
from time import perf_counter
from typing import Any
from weakref import WeakValueDictionary

from sglang.srt.mem_cache import common
from sglang.srt.mem_cache.base_prefix_cache import EvictParams

from kvfence.guard.errors import Reason
from kvfence.guard.patching import Original, around, require
from kvfence.guard.readback import Readback
from kvfence.guard.sglang.aborts import is_aborted
from kvfence.guard.sglang.node import Node


class Steps:
    """The checks are queued when a batch is launched and read when its result is processed.

    With overlap scheduling the next batch has been launched by then, and is not waited for.
    """

    def __init__(self, node: Node) -> None:
        self._node, self._ownership = node, node.ownership
        self._monitor, self._scheduler = node.monitor, node.scheduler
        self._launched: deque[tuple[Readback, list[Any]]] = deque()
        self._requests: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._releasing = False
        scheduler, cache, hook = node.scheduler, node.scheduler.tree_cache, node.monitor.hook
        self._before_forward = hook(self._prepare)
        self._after_forward = hook(self._queue_checks)
        self._before_result = hook(self._judge)
        self._before_release = hook(self._release)
        self._seal_prompt = hook(self._ownership.seal_prompt)
        self._check, self._cached = hook(self._ownership.check), hook(self._ownership.cached)
        require(cache, "evict", "params")
        require(scheduler, "flush_cache", "empty_cache")
        around(scheduler, "run_batch", self._run_batch, "batch")
        around(scheduler, "process_batch_result", self._process_result, "batch", "result")
        around(scheduler, "on_idle", self._idle)
        if not cache.disable:
            caching = "checkpoint" if hasattr(cache, "checkpoint") else "cache_unfinished_req"
            around(cache, caching, self._checkpoint, "req")
        _around_everywhere(common, "release_kv_cache", self._release_kv, "req", "tree_cache")

    def admitted(self, req: Any) -> None:
        """Ranks name a request to one another by its id."""
        self._requests[req.rid] = req

    def _run_batch(self, original: Original, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if not _computes(batch):
            return original(batch, *args, **kwargs)
        start = perf_counter()
        self._before_forward(batch)
        result = original(batch, *args, **kwargs)
        self._after_forward(batch)
        self._monitor.count("step_seconds", perf_counter() - start)
        return result

    def _process_result(self, original: Original, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if not _computes(batch):
            return original(batch, *args, **kwargs)
        start = perf_counter()
        prefilled = self._before_result() or ()
        result = original(batch, *args, **kwargs)
        for req in prefilled:
            self._seal_prompt(req)
        self._monitor.count("step_seconds", perf_counter() - start)
        self._monitor.count("steps")
        return result

    def _prepare(self, batch: Any) -> None:
        self._ownership.follow_batch(batch)
        if self._node.needs_flush and batch.forward_mode.is_decode():
            # A refused request may run once more, and its last page may be another's by now.
            for place, req in enumerate(batch.reqs):
                if req in self._node.tainted and self._ownership.pages.size > 1:
                    batch.out_cache_loc[place] = 0

    def _queue_checks(self, batch: Any) -> None:
        if self._monitor.settings.strict:
            self._node.after_forward()
        prefilled = []
        if self._node.role == "single" and not batch.forward_mode.is_decode():
            prefilled = [r for r in batch.reqs if r.kv.kv_allocated_len >= len(r.origin_input_ids)]
        self._launched.append((self._ownership.step(batch.reqs), prefilled))

    def _judge(self) -> list[Any]:
        """Returns the requests whose prompts the step has completed, with no transfer to come."""
        readback, prefilled = self._launched.popleft()
        readback.flush()
        suspects, self._ownership.suspects = self._ownership.suspects, {}
        found = [(req.rid, reason) for req, reason in suspects.items() if not req.finished()]
        for req in suspects:
            found += [(each.rid, Reason.STALE_TAG) for each in self._ownership.written_over(req)]
        for rid, reason in self._node.ranks.gather(found):
            if (req := self._requests.get(rid)) is not None and not req.finished():
                self._node.refuse_running(req, reason)
        return prefilled

    def _checkpoint(self, original: Original, req: Any, *args: Any, **kwargs: Any) -> Any:
        if self._releasing:
            return original(req, *args, **kwargs)
        self._check(req, contents=True)
        result = original(req, *args, **kwargs)
        self._cached(req)
        return result

    def _release_kv(self, original: Original, req: Any, *args: Any, **kwargs: Any) -> Any:
        self._before_release(req)
        self._releasing = True
        try:
            return original(req, *args, **kwargs)
        finally:
            self._releasing = False
            if req in self._node.tainted:
                # What it had cached earlier is in doubt, and the cache cannot drop just that.
                cache = self._scheduler.tree_cache
                cache.evict(EvictParams(num_tokens=cache.evictable_size()))

    def _release(self, req: Any) -> None:
        node = self._node
        if node.before_release:
            node.before_release(req)
        self._ownership.resumed(req)
        if not req.finished():
            self._ownership.check(req)
        elif node.role != "decode" and not (
            is_aborted(req) or req in node.aborts or node.is_own(req)
        ):
            self._monitor.count("verified")
        if node.role != "decode":
            self._ownership.unseal(req)
        self._ownership.forget(req)

    def _idle(self, original: Original) -> None:
        """After a violation the allocator's books may be out, which its idle check would find."""
        if self._node.needs_flush and self._scheduler.is_fully_idle():
            self._node.needs_flush = not self._scheduler.flush_cache(empty_cache=False)
        original()


def _computes(batch: Any) -> bool:
    return not (batch.forward_mode.is_prebuilt() or batch.forward_mode.is_idle())


def _around_everywhere(module: Any, name: str, wrapper: Original, *parameters: str) -> None:
    """Also in the modules that have imported the function by name."""
    original = require(module, name, *parameters)
    around(module, name, wrapper)
    for path, other in list(sys.modules.items()):
        if path.startswith("sglang.") and vars(other).get(name) is original:
            setattr(other, name, getattr(module, name))
