"""Follows each request's pages through SGLang: what it expects, and what has been sealed."""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from kvfence.guard.errors import Reason
from kvfence.guard.old_sweep import Sweep
from kvfence.guard.readback import Readback, to_device
from kvfence.guard.seal import PageSealer, Reading
from kvfence.guard.settings import Settings
from kvfence.guard.sglang.pages import Pages
from kvfence.guard.sglang.salts import salt_of


def scope(req: Any) -> str:
    """What the radix cache keeps apart."""
    return ascii((salt_of(req), req.extra_key or ""))


class Ownership:
    """Its findings gather in `suspects` when a readback is flushed, on this rank alone."""

    def __init__(self, settings: Settings, table: Any, pages: Pages, sealer: PageSealer) -> None:
        self.pages, self.sealer = pages, sealer
        self.suspects: dict[Any, Reason] = {}
        self.readback = Readback()
        self._strict, self._table, self._tags = settings.strict, table, pages.tags
        self._sweeps = bool(settings.strict or settings.sweep_bytes)
        self._sweep = Sweep(sealer, settings.sweep_bytes)
        self._sealed: WeakKeyDictionary[Any, tuple[int, Reading]] = WeakKeyDictionary()
        self._holders: set[Any] = set()
        self._stale = partial(self._suspect, Reason.STALE_TAG)
        self._changed = partial(self._suspect, Reason.OVERWRITTEN)

    def slots(self, req: Any, start: int, end: int) -> torch.Tensor:
        slots: torch.Tensor = self._table.req_to_token[req.kv.req_pool_idx, start:end]
        return slots

    def follow(self, req: Any) -> None:
        """Expect whatever pages the request has gained, or come back to after a retraction."""
        size, known = self.pages.size, self._tags.length(req)
        gained = self.pages.of(self.slots(req, known * size, req.kv.kv_allocated_len))
        shared = max(0, req.kv.cache_protected_len // size - known)
        self._tags.expect(req, scope(req), gained, shared)
        self._holders.add(req)
        if req in self._sealed and req not in self._sweep:
            start, reading = self._sealed[req]
            self._sweep.watch(req, reading)
            if req in self._sweep:
                self._sweep.moved(req, self.slots(req, start, req.kv.kv_allocated_len))

    def resumed(self, req: Any) -> None:
        """Decode can cache a retracted request's new pages before it runs on them."""
        if req.kv.holds_kv and req.beam_group is None and req not in self._tags:
            self.follow(req)

    def follow_batch(self, batch: Any) -> None:
        """In a decode step, all the requests that begin a new page are recorded at once."""
        size, decoding = self.pages.size, batch.forward_mode.is_decode()
        grown, places = [], []
        for place, req in enumerate(batch.reqs):
            if req.beam_group is not None or not req.kv.holds_kv:
                continue
            known = self._tags.length(req)
            gained = -(-req.kv.kv_allocated_len // size) - known
            if decoding and known and gained == 1:
                grown.append(req)
                places.append(place)
            elif gained > 0:
                self.follow(req)
        if grown:
            slots = batch.out_cache_loc
            if len(grown) < len(slots):
                slots = slots.index_select(0, to_device(places, slots.device))
            self._tags.expect_each(grown, slots if size == 1 else slots // size)

    def watch(self, req: Any, start: int, reading: Reading) -> None:
        if self._sweeps:
            self._sealed[req] = start, reading
            self._sweep.watch(req, reading)

    def seal_prompt(self, req: Any) -> None:
        """From here on, the sweep expects the prompt's pages to stay as they are."""
        if self._sweeps and req in self._tags and req not in self._sweep:
            self.watch(req, 0, self.sealer.read(self.slots(req, 0, len(req.origin_input_ids))))

    def unseal(self, req: Any) -> None:
        """Its prompt is to be computed again."""
        self._sealed.pop(req, None)

    def step(self, reqs: list[Any]) -> Readback:
        """Queue a step's checks, and return the readback that will bring their results."""
        self._tags.check(self.readback, self._stale)
        if self._strict:
            self._sweep.everything(reqs, self.readback, self._changed)
        else:
            self._sweep.step(self.readback, self._changed)
        readback, self.readback = self.readback, Readback()
        readback.start()
        return readback

    def check(self, req: Any, contents: bool = False) -> None:
        """Queue a check of one request, before it takes other pages and the evidence is gone."""
        self.resumed(req)
        if req in self._tags:
            stale = self._tags.stale_pages(req).any()
            self.readback.later(stale, lambda found: found.item() and self._stale(req))
        if contents:
            self._sweep.everything([req], self.readback, self._changed)

    def cached(self, req: Any) -> None:
        """The radix cache may have swapped its pages for copies, which need not be bit for bit."""
        if req in self._tags:
            watched = req in self._sweep
            self.forget(req)
            self.unseal(req)
            self.follow(req)
            if watched:
                self.seal_prompt(req)

    def forget(self, req: Any) -> None:
        self._tags.forget(req)
        self._sweep.forget(req)
        self._holders.discard(req)

    def disown(self, req: Any) -> None:
        if req in self._tags:
            self.pages.disown(self._tags.pages(req)[self._tags.stale_pages(req)])

    def written_over(self, req: Any) -> list[Any]:
        """Who else has the page that a stale request is still filling."""
        if self.pages.size == 1 or req not in self._tags or not self._tags.stale_pages(req)[-1]:
            return []
        last = self._tags.pages(req)[-1]
        return [other for other in self._holders if (self._tags.pages(other) == last).any()]

    def _suspect(self, reason: Reason, req: Any) -> None:
        self.suspects.setdefault(req, reason)
