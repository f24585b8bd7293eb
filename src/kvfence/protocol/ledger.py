"""Who owns each page of a decode pool, and who may read it."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from kvfence.protocol.messages import PUBLIC, Page, Pages, Scope, Ticket


class OwnershipError(Exception):
    """The engine asked for something that would give a page to the wrong request."""


class Prefix(NamedTuple):
    """What a cached page holds: part of the prompt of `author`, a request of `scope`."""

    author: Ticket
    scope: Scope


def may_read(reader: Scope, written: Scope) -> bool:
    return written is PUBLIC or reader == written


class PageLedger:
    """The engine's allocator picks pages, and the ledger refuses a wrong pick, changing nothing.

    A page is free, owned by one ticket, or cached. A cached page is read-only and can be lent.
    """

    def __init__(self) -> None:
        self.owners: dict[Page, Ticket] = {}
        self.cached: dict[Page, Prefix] = {}
        self.copying: dict[Page, Prefix] = {}  # on their way to host memory
        self.saved: set[tuple[Page, Prefix]] = set()  # in host memory
        self._generations: Counter[Page] = Counter()
        self._tags: dict[Ticket, dict[Page, int]] = {}  # the generations that a ticket expects
        self._readers: Counter[Page] = Counter()
        self._spoiled: set[Page] = set()  # handed out while in use, and not rightly since

    def is_free(self, page: Page) -> bool:
        return page not in self.owners and page not in self.cached

    def pages(self, ticket: Ticket) -> Pages:
        """Every page that the ticket owns or has borrowed."""
        return tuple(self._tags.get(ticket, ()))

    def claim(self, ticket: Ticket, pages: Pages, scope: Scope, prefix: Pages = ()) -> None:
        """Make the ticket the owner of `pages`, and a reader of the cached pages in `prefix`."""
        self._require_free(pages)
        for page in prefix:
            if not self.may_borrow(page, scope):
                raise OwnershipError(f"page {page} is not a prefix that this scope may read")
        tags = self._tags.setdefault(ticket, {})
        self._readers.update(set(prefix).difference(tags))
        self._issue(pages)
        self.owners.update(dict.fromkeys(pages, ticket))
        tags.update({page: self._generations[page] for page in (*prefix, *pages)})

    def may_borrow(self, page: Page, scope: Scope) -> bool:
        return self._is_intact_prefix(page) and may_read(scope, self.cached[page].scope)

    def release(self, ticket: Ticket) -> Pages:
        """End the ticket's loans, and return the pages that it owned, which are now free."""
        freed = []
        for page in self._tags.pop(ticket, ()):
            if self.owners.get(page) == ticket:
                del self.owners[page]
                freed.append(page)
            elif self._readers[page] > 1:
                self._readers[page] -= 1
            else:
                del self._readers[page]
        return tuple(freed)

    def reallocated(self, pages: Iterable[Page]) -> None:
        """The allocator handed these pages out, rightly or not: older tags on them are stale."""
        for page in pages:
            self._generations[page] += 1
            if not self.is_free(page):
                self._spoiled.add(page)

    def stale(self, ticket: Ticket) -> Pages:
        """The ticket's pages that were handed out again since it got them."""
        tags = self._tags.get(ticket, {})
        # This runs before every token, so it must not walk all the pages of a long prompt.
        suspects = sorted(tags.keys() & self._spoiled)
        return tuple(page for page in suspects if self._generations[page] != tags[page])

    def publish(self, ticket: Ticket, pages: Pages, scope: Scope) -> None:
        """Pass the ticket's pages to the cache. It goes on reading them, as a borrower."""
        if any(self.owners.get(page) != ticket for page in pages):
            raise OwnershipError("only a page's owner can publish it")
        for page in set(pages):
            del self.owners[page]
            self.cached[page] = Prefix(ticket, scope)
            self._readers[page] += 1

    def evict(self, page: Page) -> bool:
        """Free a cached page, unless a request or a copy is still reading it."""
        if page not in self.cached or self._in_use(page):
            return False
        del self.cached[page]
        return True

    def begin_offload(self, page: Page) -> bool:
        if not self._is_intact_prefix(page) or page in self.copying:
            return False
        if (page, self.cached[page]) in self.saved:  # two copies would share one name
            return False
        self.copying[page] = self.cached[page]
        return True

    def end_offload(self, page: Page) -> None:
        """The copy has read its last byte. It is not kept if the page was handed out meanwhile."""
        if (prefix := self.copying.pop(page, None)) is None:
            raise OwnershipError(f"page {page} is not being copied")
        if page not in self._spoiled:
            self.saved.add((page, prefix))
        else:
            self.discard((page, prefix))

    def discard(self, copy: tuple[Page, Prefix]) -> None:
        self.saved.discard(copy)

    def restore(self, copy: tuple[Page, Prefix], page: Page) -> None:
        """A host copy has been written whole into the free `page`."""
        if copy not in self.saved:
            raise OwnershipError("host memory holds no such copy")
        self._require_free((page,))
        self._issue((page,))
        self.cached[page] = copy[1]

    def _issue(self, pages: Pages) -> None:
        self._generations.update(pages)
        self._spoiled.difference_update(pages)

    def _is_intact_prefix(self, page: Page) -> bool:
        return page in self.cached and page not in self._spoiled

    def _in_use(self, page: Page) -> bool:
        return page in self._readers or page in self.copying

    def _require_free(self, pages: Collection[Page]) -> None:
        wanted = set(pages)
        if len(wanted) < len(pages):
            raise OwnershipError("a page was handed out twice")
        if not (self.owners.keys().isdisjoint(wanted) and self.cached.keys().isdisjoint(wanted)):
            taken = min(page for page in wanted if not self.is_free(page))
            raise OwnershipError(f"page {taken} is not free")
