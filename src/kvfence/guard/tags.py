"""Ownership tags: `PageLedger.stale` for a whole pool at once, in arrays on the host."""

import hashlib
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import numpy as np

from kvfence.protocol import PUBLIC
from kvfence.protocol.messages import Scope

Ids: TypeAlias = Any  # an array of integers: pages, rows, places or labels

# Any other label is a scope's number plus the page's place in its request.
FREE = 0
FRESH = 1  # allocated, and in no request yet
UNKNOWN = 2  # filled from outside the node, so that its first reader's label is taken on trust
_ONE = np.int32(1)  # `ufunc.at` is fast only if nothing has to be cast


def scope_number(scope: Scope) -> int:
    digest = hashlib.blake2b(ascii(scope).encode(), digest_size=7).digest()
    return (1 << 60) + int.from_bytes(digest)


_PUBLIC = scope_number(PUBLIC)


class Rows(dict[Hashable, int]):
    """Gives each request the number of a row of `PageTags`, and uses the rows again."""

    def __init__(self) -> None:
        super().__init__()
        self._spare: list[int] = []

    def take(self, request: Hashable) -> int:
        row = self[request] = self._spare.pop() if self._spare else len(self)
        return row

    def give_back(self, request: Hashable) -> int:
        self._spare.append(row := self.pop(request))
        return row


class PageTags:
    """For each page, its label and how many requests expect it; for each request, a row of pages.

    A page that is freed or allocated while it is expected is stale for those requests. So a step
    costs what it touches, whatever the requests' lengths, and only a violation leads to a search.
    `stale` is called with each row that gains a stale page. Page 0 is the engines' padding.

    `places` is how many pages a row is likely to reach. Without `ordered`, a label has no place.
    """

    def __init__(
        self, pages: int, stale: Callable[[int], object], places: int = 0, ordered: bool = True
    ) -> None:
        self.labels = np.zeros(pages, np.int64)
        self._readers = np.zeros(pages, np.int32)
        self._stale, self._ordered = stale, ordered
        self._table = np.zeros((0, places), np.int32)  # 0 for no page, negated for a stale one
        self._scopes, self._lengths = np.zeros(0, np.int64), np.zeros(0, np.int64)

    def open(self, row: int, scope: int) -> None:
        """Give an empty row to a request of the scope with this number."""
        self._make_room(row + 1, 0)
        self._scopes[row] = scope

    def allocated(self, pages: Ids, label: Ids = FRESH) -> None:
        self._revoke(pages)
        self.labels[pages] = label

    def freed(self, pages: Ids, still_cached: bool = False) -> None:
        """With `still_cached`, a later request may take the pages as a prefix."""
        self._revoke(pages)
        if not still_cached:
            self.labels[pages] = FREE

    def expect(
        self,
        row: int,
        start: int,
        pages: Ids,
        shared: int = 0,
        public: int = 0,
        ordered: bool = True,
    ) -> None:
        """Record a request's pages from the place `start` on.

        The first `shared` of them are a cached prefix, and the first `public` are of the public
        scope. One that is free, or was written for another scope or place, is stale at once.
        """
        end = start + len(pages)
        self._make_room(0, end)
        ordered &= self._ordered
        labels = np.arange(start, end) if ordered else np.zeros(len(pages), np.int64)
        labels[:public] += _PUBLIC
        labels[public:] += self._scopes[row]
        before = self.labels[pages]
        np.add.at(self._readers, pages, _ONE)
        new = (before == FRESH) & (self._readers[pages] == 1)
        new[:shared] = False
        rightful = new | (before == labels) | (before == UNKNOWN)
        self._table[row, start:end] = kept = self._admit(pages, labels, rightful)
        self._lengths[row] = end
        if kept is not pages:
            self._stale(row)

    def expect_each(self, rows: Ids, places: Ids, pages: Ids) -> None:
        """Record newly allocated pages of many requests. A row's places must ascend."""
        self._make_room(0, places[places.argmax()] + 1)
        np.add.at(self._readers, pages, _ONE)
        new = (self.labels[pages] == FRESH) & (self._readers[pages] == 1)
        self._table[rows, places] = kept = self._admit(pages, self._scopes[rows] + places, new)
        self._lengths[rows] = places + 1
        if kept is not pages:
            self._report(rows[~new])

    def drop_each(self, rows: Ids, places: Ids) -> None:
        """These requests no longer read these pages, which have left their window."""
        self._let_go(self._table[rows, places])
        self._table[rows, places] = 0

    def forget(self, row: int, start: int = 0) -> None:
        """The request no longer expects its pages from the place `start` on."""
        pages = self._table[row, start : self._lengths[row]]
        self._let_go(pages)
        pages[:] = 0
        self._lengths[row] = min(start, self._lengths[row])

    def publish(self, pages: Ids) -> None:
        """Give these pages of a pool with no places to the public scope, unless they are free."""
        self.labels[pages[self.labels[pages] != FREE]] = _PUBLIC

    def copied(self, sources: Ids, targets: Ids) -> None:
        """Whoever expects a target reads its source too, which must be public or have its label."""
        labels = self.labels[sources]
        wrong = (labels != self.labels[targets]) & (labels != UNKNOWN) & (labels != _PUBLIC)
        if wrong.any():
            self._report(self.readers(targets[wrong]))

    def pages(self, row: int, end: int | None = None) -> Ids:
        """Those that are rightly the request's, before the place `end`."""
        pages = self._table[row, : self._lengths[row]][:end]
        return pages[pages > 0].astype(np.int64)

    def stale_pages(self, row: int, start: int = 0) -> Ids:
        pages = self._table[row, start : self._lengths[row]]
        return -pages[pages < 0].astype(np.int64)

    def readers(self, pages: Ids) -> Ids:
        """The rows that expect any of these pages."""
        return np.unique(self._search(pages)[0])

    def _admit(self, pages: Ids, labels: Ids, rightful: Ids) -> Ids:
        """Label the rightful pages, and return all as a row keeps them: `pages`, if all are."""
        if np.count_nonzero(rightful) == len(pages):
            self.labels[pages] = labels
            return pages
        self.labels[pages[rightful]] = labels[rightful]
        np.subtract.at(self._readers, pages[~rightful], _ONE)
        return np.where(rightful, pages, -pages)

    def _let_go(self, pages: Ids) -> None:
        np.subtract.at(self._readers, pages[pages > 0].astype(np.int64), _ONE)

    def _revoke(self, pages: Ids) -> None:
        if np.count_nonzero(self._readers[pages]):
            rows, places = self._search(pages)
            self._table[rows, places] *= -1
            self._readers[pages] = 0
            self._report(rows)

    def _search(self, pages: Ids) -> tuple[Ids, Ids]:
        wanted = np.zeros(len(self.labels), bool)
        wanted[pages], wanted[0] = True, False
        found: tuple[Ids, Ids] = np.nonzero(
            wanted[self._table[:, : self._lengths.max(initial=0)].clip(0)]
        )
        return found

    def _report(self, rows: Ids) -> None:
        for row in np.unique(rows).tolist():
            self._stale(row)

    def _make_room(self, rows: int, places: int) -> None:
        """A new table takes memory only where it is written, so only what is in use is copied."""
        old, (height, width) = self._table, self._table.shape
        if rows <= height and places <= width:
            return
        more = max(rows, 2 * height, 64) - height if rows > height else 0
        # An odd width keeps a column from falling into a few sets of the processor's cache.
        width = max(places, 2 * width if places > width else width) | 1
        self._table = np.zeros((height + more, width), np.int32)
        for row, length in enumerate(self._lengths.tolist()):
            self._table[row, :length] = old[row, :length]
        self._scopes, self._lengths = (np.pad(a, (0, more)) for a in (self._scopes, self._lengths))
