"""Follows each request's pages through every pool of SGLang, and finds whose are wrong."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from kvfence.guard.checks import Check
from kvfence.guard.digest import Digester
from kvfence.guard.errors import GuardError, Reason
from kvfence.guard.monitor import Monitor
from kvfence.guard.sglang import pools
from kvfence.guard.sglang.expectations import Expectations, scope
from kvfence.guard.sglang.host_tier import HostTier
from kvfence.guard.sglang.page_log import PageLog
from kvfence.guard.sglang.pages import Pages
from kvfence.guard.sglang.pools import Kind
from kvfence.guard.sglang.watch import Watch
from kvfence.guard.sweep import Sweep
from kvfence.guard.tags import FREE, FRESH, Ids, PageTags


@dataclass(frozen=True)
class Hold:
    """The pages that a transfer writes, in each pool."""

    pages: dict[Kind, Ids]
    slots: int  # in the main pool


class Ownership:
    """Its findings gather in `suspects` as the log is replayed, on this rank alone.

    `after_forward` orders the device's next work after any forward pass that is under way.
    """

    def __init__(
        self,
        monitor: Monitor,
        scheduler: Any,
        digester: Digester | None,
        after_forward: Callable[[], None],
    ) -> None:
        self.suspects: WeakKeyDictionary[Any, Reason] = WeakKeyDictionary()
        self.on_prefilled: Callable[[Any], None] | None = None
        self.log, self.pools = PageLog(), dict[Kind, Pages]()
        self._digester, self._after_forward = digester, after_forward
        self._found = pools.find(scheduler)
        self._stale: list[tuple[int, Any]] = []  # with the step at which the ranks act on it
        for kind, pool in self._found.items():
            self.pools[kind] = self._hook(monitor, scheduler, kind, pool)
        self.main = self.pools[Kind.MAIN]
        self.main.peer = self.pools.get(Kind.WINDOW)
        self.expectations = Expectations(scheduler, self.log, self.pools)
        if controller := pools.host_tier(scheduler):
            HostTier(monitor, controller, self.log, self.pools)
        self.watching: Watch | None = None
        if digester and Check.SWEEP in monitor.checks:
            buffers = self._found[Kind.MAIN].buffers()
            self.watching = Watch(self.main, Sweep(digester, buffers, monitor.settings.sweep_bytes))
        self.sweep_plan = self.watching.sweep.plan if self.watching else None

    def follow(self, req: Any) -> None:
        """Expect the pages of every pool that the request has now."""
        self.expectations.follow(req)
        self.log.replay_arrived()

    def in_doubt(self, req: Any) -> bool:
        """Whether it has a finding, as of what has reached the host."""
        self.log.replay_arrived()
        return req in self.suspects

    def hold(self, req: Any, start: int) -> Hold:
        """Keep back what a transfer from the token `start` writes. It waits for the device."""
        if not req.kv.holds_kv:
            raise GuardError("the engine freed a transfer's pages before they could be held")
        held = {kind: ids.cpu().numpy() for kind, ids in self._written(req, start).items()}
        held = {kind: np.unique(ids[ids > 0]).astype(np.int64) for kind, ids in held.items()}
        for kind, ids in held.items():
            self.pools[kind].hold(ids)
        return Hold(held, len(held[Kind.MAIN]) * self.main.size)

    def release(self, hold: Hold) -> None:
        for kind, ids in hold.pages.items():
            self.pools[kind].let_go(ids)

    def watch(self, req: Any, pages: Ids, digests: Ids | None) -> None:
        """Sweep a verified transfer's pages, but for the last."""
        if self.watching:
            # Their last owner's free, which ends a watch, comes before that in the log.
            row, requests = self.expectations.rows[req], self.expectations.requests
            self.log.replay_until(lambda: requests.get(row) is req)
            self.watching.sweep.watch(pages[:-1], None if digests is None else digests[:-1])

    def wipe_unwritten(self, req: Any) -> None:
        """Nothing was written to its own pages, and it is not to read what is there."""
        for kind, ids in self._written(req, req.kv.cache_protected_len).items():
            self._wipe(self._found[kind].buffers(), ids.long())

    @contextmanager
    def caching(self, req: Any) -> Iterator[None]:
        """A slot of state that is allocated meanwhile is for a checkpoint of this request."""
        if state := self.pools.get(Kind.STATE):
            state.label = scope(req)
        try:
            yield
        finally:
            if state:
                state.label = FRESH

    def stale(self, step: int) -> list[Any]:
        """The requests that have a stale tag as of this step's launch. Each is returned once."""
        self.log.replay(step)
        if not self._stale:
            return []
        due = [req for at, req in self._stale if at <= step]
        self._stale = [each for each in self._stale if each[0] > step]
        return list(dict.fromkeys(due))

    def written_over(self, req: Any) -> list[Any]:
        """Who else has a page that a stale request is still writing."""
        self.log.replay_all()
        if (row := self.expectations.rows.get(req)) is None:
            return []
        size, rows = self.main.size, set[int]()
        filling = max(0, req.kv.kv_committed_len - (size > 1)) // size
        for kind, pages in self.pools.items():
            stale = pages.tags.stale_pages(row, 0 if kind is Kind.STATE else filling)
            rows.update(pages.tags.readers(stale).tolist())
        return [self.expectations.requests[each] for each in sorted(rows)]

    def condemn(self, pages: Ids) -> list[Any]:
        """No later request may take these changed pages as a prefix. Returns who has them."""
        self.log.replay_all()
        tags = self.main.tags
        tags.labels[pages[tags.labels[pages] != FRESH]] = FREE
        return self.readers(pages)

    def readers(self, pages: Ids) -> list[Any]:
        return [self.expectations.requests[row] for row in self.main.tags.readers(pages).tolist()]

    def disown(self, req: Any) -> None:
        """Keep the end of a refused request from freeing pages that are no longer its own."""
        self.log.replay_all()
        if (row := self.expectations.rows.get(req)) is not None:
            for pages in self.pools.values():
                pages.disown(pages.tags.stale_pages(row))
            if window := self.pools.get(Kind.WINDOW):
                # Those behind its window are not expected, but the engine has yet to free some.
                mapped = self._written(req, 0)[Kind.WINDOW].cpu().numpy()
                window.disown(mapped[window.tags.labels[mapped] == FREE])

    def _hook(self, monitor: Monitor, scheduler: Any, kind: Kind, pool: pools.Pool) -> Pages:
        tokens = scheduler.req_to_token_pool.req_to_token.shape[1]
        places = 0 if kind is Kind.STATE else min(pool.pages, tokens // scheduler.page_size + 1)
        tags = PageTags(pool.pages, self._suspect, places, ordered=kind is not Kind.STATE)
        pages = Pages(monitor, pool.allocator, self.log, tags)
        if Check.WIPE in monitor.checks:
            pages.wipe = partial(self._wipe, pool.buffers())
        return pages

    def _written(self, req: Any, start: int) -> dict[Kind, torch.Tensor]:
        slots = self.expectations.slots(req, start - start % self.main.size)
        return {kind: each // self.pools[kind].size for kind, each in slots.items()}

    def _wipe(self, buffers: list[Any], pages: torch.Tensor) -> None:
        if self._digester is None:
            raise GuardError("pages cannot be wiped without a digester")
        self._after_forward()
        self._digester.wipe(buffers, pages)

    def _suspect(self, row: int) -> None:
        req = self.expectations.requests[row]
        self.suspects.setdefault(req, Reason.STALE_TAG)
        self._stale.append((self.log.replaying, req))
