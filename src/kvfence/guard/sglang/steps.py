"""Checks each of the scheduler's steps before its tokens leave, and ends the requests that fail."""

import sys
from time import perf_counter
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from sglang.srt.mem_cache import common
from sglang.srt.mem_cache.base_prefix_cache import EvictParams

from kvfence.guard.checks import Check
from kvfence.guard.errors import Reason
from kvfence.guard.patching import Original, around, require
from kvfence.guard.sglang.aborts import is_aborted
from kvfence.guard.sglang.node import Node
from kvfence.guard.sglang.ownership import Ownership
from kvfence.guard.sglang.pools import Kind
from kvfence.guard.sglang.watch import Watch
from kvfence.guard.tags import Ids

_CHANGED = "changed pages"
_Step = tuple[int, list[Any]]  # its number, and the requests whose prompts it completes


class Steps:
    """The log is sent when a batch is launched, and replayed when its result is processed.

    Other batches may have been launched by then, and are not waited for. All ranks keep the same
    books, so each finds a stale tag by itself. A changed page is one rank's, and is announced.
    """

    def __init__(self, node: Node, ownership: Ownership) -> None:
        self._node, self._ownership = node, ownership
        self._monitor, self._scheduler = node.monitor, node.scheduler
        self._log, self._expectations = ownership.log, ownership.expectations
        self._strict = Check.STRICT in node.monitor.checks
        self._launched: dict[int, _Step] = {}  # by the engine's number for the batch
        self._requests: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._caching = False
        scheduler, cache, hook = node.scheduler, node.scheduler.tree_cache, node.monitor.hook
        self._before_forward, self._before_result = hook(self._prepare), hook(self._judge)
        self._after_result, self._before_release = hook(self._prefilled), hook(self._release)
        self._before_caching = hook(self._loosen)
        self._after_caching = hook(self._expectations.tighten)
        self._catch_up = hook(self._log.replay_arrived)
        node.ranks.subscribe(_CHANGED, self._condemn)
        require(cache, "evict", "params")
        require(scheduler, "flush_cache", "empty_cache")
        around(scheduler, "run_batch", self._run_batch, "batch")
        around(scheduler, "process_batch_result", self._process_result, "batch", "result")
        around(scheduler, "on_idle", self._idle)
        checker = type(scheduler.invariant_checker)
        around(checker, "_check_pool_invariant", self._count_held, "pool_name", "available")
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
        step = self._before_forward(batch)
        self._warn_senders()
        result = original(batch, *args, **kwargs)
        self._warn_senders()
        if step:
            self._launched[batch.forward_iter] = step
        self._monitor.count("step_seconds", perf_counter() - start)
        return result

    def _warn_senders(self) -> None:
        """A transfer thread may seal pages that this batch overwrites, before it is judged."""
        if self._node.role == "prefill":
            self._catch_up()

    def _process_result(self, original: Original, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if not _computes(batch):
            return original(batch, *args, **kwargs)
        start = perf_counter()
        prefilled = self._before_result(batch)
        if prefilled and self._node.role == "decode":  # with no seal, nothing has watched them yet
            self._after_result(prefilled)
            prefilled = None
        result = original(batch, *args, **kwargs)
        if prefilled:
            self._after_result(prefilled)
        self._monitor.count("step_seconds", perf_counter() - start)
        self._monitor.count("steps")
        return result

    def _prepare(self, batch: Any) -> _Step:
        expectations, log = self._expectations, self._log
        if batch.forward_mode.is_decode():
            plain = batch.spec_algorithm.is_none()
            expectations.follow_decode(batch.reqs, batch.seq_lens_cpu if plain else None)
            if self._node.needs_flush and plain and self._ownership.main.size > 1:
                self._divert(batch)
        else:
            expectations.follow_extend(batch)
        prompting, prefilled = expectations.prompting, []
        if prompting and not prompting.isdisjoint(batch.reqs):
            prefilled = [req for req in batch.reqs if req in prompting and _has_prompt(req)]
            prompting.difference_update(prefilled)
        log.send()
        log.step += 1
        return log.step - 1, prefilled

    def _divert(self, batch: Any) -> None:
        """A refused request may run once more, and its last page may be another's by now."""
        for place, req in enumerate(batch.reqs):
            if req in self._node.tainted:
                batch.out_cache_loc[place] = 0

    def _judge(self, batch: Any) -> list[Any]:
        """Returns the requests whose prompts the step has completed."""
        ownership = self._ownership
        step, prefilled = self._launched.pop(batch.forward_iter)
        for req in ownership.stale(step):
            for each in (req, *ownership.written_over(req)):
                self._refuse(each, Reason.STALE_TAG)
        if watch := ownership.watching:
            if self._strict:
                self._check_whole(watch, batch.reqs)
            else:
                for pages in watch.step():
                    self._node.ranks.announce(_CHANGED, *self._finding(pages))
        return prefilled

    def _check_whole(self, watch: Watch, reqs: list[Any]) -> None:
        """A page that the sweep reports is not read again, so its report cannot wait a turn."""
        self._node.after_forward()
        running = set(reqs)
        rows = [row for row, req in self._expectations.requests.items() if req in running]
        changed = [*([watch.everything(rows)] if rows else []), *watch.step()]
        found = [self._finding(pages) for pages in changed if len(pages)]
        for finding in self._node.ranks.gather(found):
            self._condemn(*finding)

    def _finding(self, pages: Ids) -> tuple[list[int], list[str]]:
        return pages.tolist(), [req.rid for req in self._ownership.readers(pages)]

    def _condemn(self, pages: list[int], rids: list[str]) -> None:
        """Who had the pages when they were found changed, and who has taken them since."""
        readers = self._ownership.condemn(np.array(pages, np.int64))
        for req in (*readers, *filter(None, map(self._requests.get, rids))):
            self._refuse(req, Reason.OVERWRITTEN)
        if self._monitor.enforcing:
            self._node.needs_flush = True
            self._evict()

    def _refuse(self, req: Any, reason: Reason) -> None:
        self._ownership.suspects.setdefault(req, reason)
        if not req.finished():
            self._node.refuse_running(req, reason)

    def _prefilled(self, reqs: list[Any]) -> None:
        """The forward pass is over. The second watch is for pages that the cache swapped in."""
        ownership = self._ownership
        for req in reqs:
            if (row := self._expectations.rows.get(req)) is None:
                continue
            if watch := ownership.watching:
                tokens = len(req.origin_input_ids)
                if self._expectations.requests.get(row) is req:
                    watch.prompt(row, tokens)
                self._log.add(watch.prompt, row, tokens)
            if ownership.on_prefilled:
                ownership.on_prefilled(req)

    def _checkpoint(self, original: Original, req: Any, *args: Any, **kwargs: Any) -> Any:
        if self._caching or not self._before_caching(req):
            return original(req, *args, **kwargs)
        result = self._cache(original, req, *args, **kwargs)
        self._after_caching(req)
        return result

    def _cache(self, original: Original, req: Any, *args: Any, **kwargs: Any) -> Any:
        self._caching = True
        try:
            with self._ownership.caching(req):
                return original(req, *args, **kwargs)
        finally:
            self._caching = False

    def _loosen(self, req: Any) -> bool:
        """Decode can cache a retracted request's new pages before it runs on them."""
        self._expectations.follow(req)
        if followed := req in self._expectations.rows:
            self._expectations.loosen(req)
        return followed

    def _release_kv(self, original: Original, req: Any, *args: Any, **kwargs: Any) -> Any:
        self._before_release(req)
        try:
            return self._cache(original, req, *args, **kwargs)
        finally:
            if req in self._node.tainted:
                self._evict()

    def _evict(self) -> None:
        """Something in the cache is in doubt, and the cache cannot drop just that."""
        self._scheduler.tree_cache.evict(
            EvictParams(num_tokens=self._scheduler.max_total_num_tokens)
        )

    def _release(self, req: Any) -> None:
        node = self._node
        if node.before_release:
            node.before_release(req)
        self._expectations.follow(req)  # what goes to the cache needs its label
        own_end = req.finished() and not (is_aborted(req) or req in node.aborts)
        if own_end and node.role != "decode" and not node.is_own(req):
            self._monitor.count("verified")
        self._expectations.forget(req)

    def _idle(self, original: Original) -> None:
        """After a violation the allocator's books may be out, which its idle check would find."""
        if self._node.needs_flush and self._scheduler.is_fully_idle():
            self._node.needs_flush = not self._scheduler.flush_cache(empty_cache=False)
        self._catch_up()
        original()

    def _count_held(self, original: Original, name: str, available: int, *rest: Any) -> Any:
        """To the engine's search for leaks, a page that the guard keeps back is a free one."""
        kind = {"full": Kind.MAIN, "mamba": Kind.STATE}.get(name, Kind.WINDOW)
        pages = self._ownership.pools.get(kind)
        return original(name, available + (pages.withheld_slots if pages else 0), *rest)


def _computes(batch: Any) -> bool:
    return not (batch.forward_mode.is_prebuilt() or batch.forward_mode.is_idle())


def _has_prompt(req: Any) -> bool:
    return bool(req.kv.kv_allocated_len >= len(req.origin_input_ids))


def _around_everywhere(module: Any, name: str, wrapper: Original, *parameters: str) -> None:
    """Also in the modules that have imported the function by name."""
    original = require(module, name, *parameters)
    around(module, name, wrapper)
    for path, other in list(sys.modules.items()):
        if path.startswith("sglang.") and vars(other).get(name) is original:
            setattr(other, name, getattr(module, name))
