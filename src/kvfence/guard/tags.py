"""Ownership tags: `PageLedger.stale` for a whole pool at once, on the pool's own device."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import torch

from kvfence.guard.readback import Readback, own_copy, to_device
from kvfence.protocol import PUBLIC
from kvfence.protocol.messages import Scope

_FREE, _FRESH = 0, 1  # any other label is a scope's number plus the page's place in its request
_LOW = (1 << 32) - 1
_TAIL = 256  # generated pages that a request gathers before they join its other tags
_BACKLOG = 4096  # tensors of touched pages that may wait for a check


@dataclass
class _Holder:
    scope: int
    row: int  # of the table of tails
    length: int = 0
    in_tail: int = 0
    tags: list[torch.Tensor] = field(default_factory=list)  # page << 32 | expected generation


class PageTags:
    """A page's generation changes whenever the allocator hands it out or takes it back.

    Each page also keeps how many requests expect it, and the sum of the generations that they
    expect. None can expect more than the present one, so the sum is right only if all are. A step
    compares that for the pages touched since the last, so its cost does not grow with the requests'
    lengths. Only a mismatch leads to a search for whose it is.
    """

    def __init__(self, pages: int, device: torch.device) -> None:
        self._pages, self._device = pages, device
        # A tensor made in inference mode could not be changed by a hook that runs outside it.
        with torch.inference_mode(False):
            self._generation = torch.ones(pages, dtype=torch.int64, device=device)
            self._label = torch.zeros_like(self._generation)
            self._readers = torch.zeros_like(self._generation)
            self._expected = torch.zeros_like(self._generation)
            self._tails = self._generation.new_zeros((0, _TAIL))
        self._spare_rows: list[int] = []
        self._holders: dict[Hashable, _Holder] = {}
        self._touched: list[torch.Tensor] = []
        self._touches = 0  # pages in `_touched`
        self._public = _number(PUBLIC)

    def __contains__(self, request: Hashable) -> bool:
        return request in self._holders

    def length(self, request: Hashable) -> int:
        """How many pages the request expects."""
        holder = self._holders.get(request)
        return holder.length if holder else 0

    def allocated(self, pages: torch.Tensor) -> None:
        self._label.index_fill_(0, self._renew(pages), _FRESH)

    def freed(self, pages: torch.Tensor, still_cached: bool = False) -> None:
        """With `still_cached`, a later request may take the pages as a prefix."""
        pages = self._renew(pages)
        if not still_cached:
            self._label.index_fill_(0, pages, _FREE)

    def expect(
        self, request: Hashable, scope: Scope, pages: torch.Tensor, shared: int = 0, public: int = 0
    ) -> None:
        """Record the request's next pages.

        The first `shared` of them are a cached prefix, and the first `public` are of the public
        scope. One that is free, or was written for another scope or place, is stale at once.
        """
        holder = self._holder(request, scope)
        self._close_tail(holder)
        labels = torch.arange(holder.length, holder.length + len(pages), device=self._device)
        labels[:public] += self._public
        labels[public:] += holder.scope
        holder.tags.append(self._tag(pages, labels, shared))
        holder.length += len(pages)

    def expect_each(self, requests: Sequence[Hashable], pages: torch.Tensor) -> None:
        """Record one newly allocated page for each of these requests, which `expect` has seen."""
        labels, places = [], []
        for request in requests:
            holder = self._holders[request]
            if holder.in_tail == _TAIL:
                self._close_tail(holder)
            labels.append(holder.scope + holder.length)
            places.append(holder.row * _TAIL + holder.in_tail)
            holder.length += 1
            holder.in_tail += 1
        both = to_device(labels + places, self._device).view(2, -1)
        self._tails.view(-1).index_copy_(0, both[1], self._tag(pages, both[0], 0, only_fresh=True))

    def forget(self, request: Hashable) -> None:
        if (holder := self._holders.pop(request, None)) is None:
            return
        tags = self._all_tags(holder)
        pages = tags >> 32
        self._readers.index_add_(0, pages, torch.full_like(pages, -1))
        self._expected.index_add_(0, pages, -(tags & _LOW))
        self._spare_rows.append(holder.row)

    def pages(self, request: Hashable) -> torch.Tensor:
        return self._all_tags(self._holders[request]) >> 32

    def stale_pages(self, request: Hashable) -> torch.Tensor:
        """For each of the request's pages, in order, whether it is no longer the request's."""
        tags = self._all_tags(self._holders[request])
        return self._generation[tags >> 32] != tags & _LOW

    def check(self, readback: Readback, stale: Callable[[Hashable], object]) -> None:
        """When `readback` is flushed, `stale` is called with each request that has a stale tag."""
        if not self._touched:
            return
        pages, self._touched = torch.cat(self._touched), []
        self._touches = 0
        due = self._readers.index_select(0, pages) * self._generation.index_select(0, pages)
        mismatch = (self._expected.index_select(0, pages) != due).any()
        readback.later(mismatch, lambda found: self._search(stale) if found.item() else None)

    def _search(self, stale: Callable[[Hashable], object]) -> None:
        requests = list(self._holders)
        found = [self.stale_pages(request).any() for request in requests]
        for request, bad in zip(
            requests, torch.stack(found).tolist() if found else (), strict=True
        ):
            if bad:
                stale(request)

    def _touch(self, pages: torch.Tensor) -> None:
        """With no check for a long time, the list gives way to one of the whole pool."""
        self._touched.append(pages)
        self._touches += pages.numel()
        if len(self._touched) > _BACKLOG or self._touches > 4 * self._pages + _BACKLOG:
            self._touches = self._pages
            self._touched = [torch.arange(self._touches, device=self._device)]

    def _renew(self, pages: torch.Tensor) -> torch.Tensor:
        pages = own_copy(pages, self._device)
        # It wraps before the 32 bits of a tag do, and skips 0, which marks a tag as bad.
        following = self._generation.index_select(0, pages).remainder_(_LOW).add_(1)
        self._generation.index_put_((pages,), following)
        self._touch(pages)
        return pages

    def _tag(
        self, pages: torch.Tensor, labels: torch.Tensor, shared: int, only_fresh: bool = False
    ) -> torch.Tensor:
        pages = own_copy(pages, self._device)
        before = self._label.index_select(0, pages)
        if_alone = self._readers.index_select(0, pages).add_(1)
        self._readers.index_add_(0, pages, torch.ones_like(pages))
        # A page that is here twice goes to neither: which write won would differ between ranks.
        fresh = (before == _FRESH) & (self._readers.index_select(0, pages) == if_alone)
        if shared:
            fresh[:shared].zero_()
        after = torch.where(fresh, labels, before)
        self._label.index_put_((pages,), after)
        rightful = fresh if only_fresh else after == labels
        generations = self._generation.index_select(0, pages).mul_(rightful)
        self._expected.index_add_(0, pages, generations)
        self._touch(pages)
        return generations.add_(pages, alpha=1 << 32)

    def _holder(self, request: Hashable, scope: Scope) -> _Holder:
        if request not in self._holders:
            if not self._spare_rows:
                rows = len(self._tails)
                with torch.inference_mode(False):
                    self._tails = torch.cat([self._tails, self._tails.new_zeros((rows + 8, _TAIL))])
                self._spare_rows += range(rows, len(self._tails))
            self._holders[request] = _Holder(_number(scope), self._spare_rows.pop())
        return self._holders[request]

    def _close_tail(self, holder: _Holder) -> None:
        if holder.in_tail:
            holder.tags.append(self._tails[holder.row, : holder.in_tail].clone())
            holder.in_tail = 0

    def _all_tags(self, holder: _Holder) -> torch.Tensor:
        return torch.cat([*holder.tags, self._tails[holder.row, : holder.in_tail]])


def _number(scope: Scope) -> int:
    digest = hashlib.blake2b(ascii(scope).encode(), digest_size=7).digest()
    return (1 << 60) + int.from_bytes(digest)
