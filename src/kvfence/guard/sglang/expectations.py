"""Reads from SGLang's tables which pages each request has, and logs them for the tags."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from kvfence.guard.patching import Original, around
from kvfence.guard.sglang.page_log import PageLog, upload
from kvfence.guard.sglang.pages import Pages
from kvfence.guard.sglang.pools import Kind
from kvfence.guard.sglang.public_keys import public_pages
from kvfence.guard.sglang.salts import salt_of
from kvfence.guard.tags import Ids, Rows, scope_number


def scope(req: Any) -> int:
    """The number of what the radix cache keeps apart."""
    return scope_number(ascii((salt_of(req), req.extra_key or "")))


class Expectations:
    """The pages come from `req_to_token`, since speculation reserves more than a step writes.

    A request expects a window page only while its next token can read it, so that the engine may
    free it afterwards. `requests` is by row, as of the entries that have been replayed.
    """

    def __init__(self, scheduler: Any, log: PageLog, pools: Mapping[Kind, Pages]) -> None:
        self.rows = Rows()
        self.requests: dict[int, Any] = {}
        self.prompting: set[Any] = set()  # requests that no step has taken past their prompt
        self._log, self._pools, self._main = log, pools, pools[Kind.MAIN]
        self._window, self._state = pools.get(Kind.WINDOW), pools.get(Kind.STATE)
        self._size, self._table = self._main.size, scheduler.req_to_token_pool.req_to_token
        if self._window:
            self._reach: int = scheduler.sliding_window_size
            self._mapping = scheduler.token_to_kv_pool_allocator.full_to_swa_index_mapping
        # By row: where it begins in the flat table, its pages so far, and its first window page.
        self._offsets, self._known, self._first = np.zeros((3, len(self._table)), np.int64)
        self._batch: list[Any] = []  # the last decode step's requests, which seldom change
        self._decoding: list[Any] = []
        self._decoding_rows = np.zeros(0, np.int64)

    def slots(self, req: Any, start: int) -> dict[Kind, torch.Tensor]:
        """In each pool, a slot of each page that the request has from the token `start` on."""
        kv = req.kv
        main = self._table[kv.req_pool_idx, start : kv.kv_allocated_len : self._size]
        found = {Kind.MAIN: main}
        if self._window:
            found[Kind.WINDOW] = self._mapping.index_select(0, main)
        if self._state and kv.mamba_pool_idx is not None:
            found[Kind.STATE] = kv.mamba_pool_idx.view(-1)
        return found

    def follow(self, req: Any, computed: int | None = None) -> None:
        """Expect what the request has gained. Its next step begins after `computed` tokens."""
        kv, size = req.kv, self._size
        if req.beam_group is not None or not kv.holds_kv:
            return
        if (row := self.rows.get(req)) is None:
            row = self.rows.take(req)
            self.prompting.add(req)
            self._offsets[row] = kv.req_pool_idx * self._table.shape[1]
            self._known[row] = 0
            self._log.add(self._open, row, req, scope(req))
            self._follow_state(req, row)
            if self._window:
                begins = kv.kv_allocated_len if computed is None else computed
                self._first[row] = max(0, begins - self._reach) // size
        known, wanted = int(self._known[row]), -(-kv.kv_allocated_len // size)
        if wanted <= known:
            return
        self._known[row], shared = wanted, kv.cache_protected_len // size
        public = public_pages(req)
        slots = self._table[kv.req_pool_idx, known * size : kv.kv_allocated_len : size]
        self._log.add(self._expect, self._main, row, known, shared, public, ids=slots.clone())
        if self._window:
            start = max(known, int(self._first[row]))
            window = self._mapping.index_select(0, slots[start - known :])
            self._log.add(self._expect, self._window, row, start, shared, public, ids=window)
            self._slide(np.array([row]), np.array([kv.kv_allocated_len]))

    def follow_extend(self, batch: Any) -> None:
        if batch.decoding_reqs:
            self.follow_decode(batch.decoding_reqs)
        for req, computed in zip(batch.reqs, batch.prefix_lens, strict=True):
            self.follow(req, computed)
        if self._state and batch.mamba_cow_src_indices is not None:
            both = torch.cat([batch.mamba_cow_src_indices, batch.mamba_cow_dst_indices])
            self._log.add(self._copied, self._state, ids=both)

    def follow_decode(self, reqs: list[Any], tokens: torch.Tensor | None = None) -> None:
        """One gather serves all the requests that begin a page.

        `tokens` is how many each has slots for, where the batch has that on the host.
        """
        if reqs != self._batch:
            self._regroup(reqs)
        rows, size = self._decoding_rows, self._size
        if tokens is not None and len(rows) == len(reqs):
            lengths = tokens.numpy()
        else:
            lengths = np.fromiter([req.kv.kv_allocated_len for req in self._decoding], np.int64)
        grown, places = _advance(self._known, rows, (lengths + (size - 1)) // size)
        if len(grown):
            slots = self._table.take(
                upload(self._offsets[grown] + places * size, self._main.device)
            )
            self._log.add(self._expect_each, self._main, grown, places, ids=slots)
            if self._window:
                window = self._mapping.index_select(0, slots)
                self._log.add(self._expect_each, self._window, grown, places, ids=window)
        if self._window:
            self._slide(rows, lengths)

    def loosen(self, req: Any) -> None:
        """The radix cache is about to swap the request's own pages for its copies of them."""
        row = self.rows[req]
        kept = self._known[row] = min(self._known[row], req.kv.cache_protected_len // self._size)
        for pages in self._pools.values():
            self._log.add(pages.tags.forget, row, 0 if pages is self._state else int(kept))

    def tighten(self, req: Any) -> None:
        """Expect the pages that the radix cache has left the request with."""
        self._follow_state(req, self.rows[req])
        self.follow(req)

    def forget(self, req: Any) -> None:
        if req in self.rows:
            self._log.add(self._close, self.rows.give_back(req))
            self.prompting.discard(req)
            self._batch, self._decoding = [], []

    def share_states(self, cache: Any, is_public: Callable[[Any], bool]) -> None:
        """A checkpoint of state that the cache keeps within a public prefix is every salt's."""
        if not (state := self._state):
            return

        def insert(original: Original, params: Any) -> Any:
            result, slots = original(params), params.mamba_value
            if slots is not None and not result.mamba_exist and is_public(params.key):
                self._log.add(state.tags.publish, ids=slots.view(-1).clone())
            return result

        around(cache, "insert", insert, "params")

    def _regroup(self, reqs: list[Any]) -> None:
        rows = self.rows
        self._batch = self._decoding = list(reqs)
        if None in (found := list(map(rows.get, reqs))):
            for req in [req for req in reqs if req not in rows]:
                self.follow(req, req.kv.kv_committed_len - 1)
            self._decoding = [req for req in reqs if req in rows]
            found = list(map(rows.get, self._decoding))
        self._decoding_rows = np.array(found, np.int64)

    def _follow_state(self, req: Any, row: int) -> None:
        """The live slot, and those into which the request writes checkpoints for the cache."""
        if self._state:
            slots = req.kv.mamba_pool_idx, req.kv.mamba_ping_pong_track_buffer
            ids = torch.cat([each.view(-1) for each in slots if each is not None])
            self._log.add(self._state.tags.expect, row, 0, ids=ids)

    def _slide(self, rows: Ids, lengths: Ids) -> None:
        rows, places = _advance(self._first, rows, (lengths - self._reach) // self._size)
        if len(rows):
            self._log.add(self._pools[Kind.WINDOW].tags.drop_each, rows, places)

    def _open(self, row: int, req: Any, number: int) -> None:
        self.requests[row] = req
        for pages in self._pools.values():
            pages.tags.open(row, number)

    def _close(self, row: int) -> None:
        del self.requests[row]
        for pages in self._pools.values():
            pages.tags.forget(row)

    def _expect(
        self, pages: Pages, row: int, start: int, shared: int, public: int, slots: Ids
    ) -> None:
        counts = max(0, shared - start), max(0, public - start)
        pages.tags.expect(row, start, self._pages(slots), *counts)

    def _expect_each(self, pages: Pages, rows: Ids, places: Ids, slots: Ids) -> None:
        pages.tags.expect_each(rows, places, self._pages(slots))

    def _copied(self, pages: Pages, both: Ids) -> None:
        pages.tags.copied(*both.reshape(2, -1))

    def _pages(self, slots: Ids) -> Ids:
        return slots if self._size == 1 else slots // self._size


def _advance(marks: Ids, rows: Ids, targets: Ids) -> tuple[Ids, Ids]:
    """Move the rows' marks up to their targets. Returns the row and place of each step taken."""
    starts = marks[rows]
    (moved,) = (targets > starts).nonzero()
    if len(moved) < len(rows):
        rows, starts, targets = rows[moved], starts[moved], targets[moved]
    marks[rows] = targets
    counts = targets - starts
    if np.count_nonzero(counts - 1):
        ends = counts.cumsum()
        return rows.repeat(counts), np.arange(ends[-1]) + (targets - ends).repeat(counts)
    return rows, starts
