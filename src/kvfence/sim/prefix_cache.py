"""Prefill's cache of prompts that it has computed."""

from bisect import bisect_left, insort
from collections import OrderedDict

from kvfence.sim.pool import PagePool, Pages
from kvfence.sim.request import CacheScope
from kvfence.sim.tokenizer import WIDTH, count


class PrefixCache:
    """Keeps each prompt's pages until they are needed; the least recently used goes first.

    A hit is copied out of the cached pages, so every page has one owner.
    """

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._pages: OrderedDict[tuple[CacheScope, bytes], Pages] = OrderedDict()
        # In sorted order, the prompt that shares most with a new one is its neighbour.
        self._sorted: dict[CacheScope, list[bytes]] = {}

    @property
    def held_pages(self) -> int:
        return sum(len(run) for pages in self._pages.values() for run in pages)

    @property
    def scopes(self) -> list[CacheScope]:
        return list(self._sorted)

    def holds(self, scope: CacheScope, prompt: bytes) -> bool:
        return (scope, prompt) in self._pages

    def match(self, scope: CacheScope, prompt: bytes) -> bytes:
        """Read the longest cached prefix: whole pages, and never the prompt's last token."""
        prompts = self._sorted.get(scope, [])
        index = bisect_left(prompts, prompt)
        neighbours = prompts[max(0, index - 1) : index + 1]
        shared, best = max(
            ((self._shared_tokens(prompt, other), other) for other in neighbours), default=(0, b"")
        )
        if not shared:
            return b""
        self._pages.move_to_end((scope, best))
        return self._pool.read(self._pages[scope, best], shared)

    def insert(self, scope: CacheScope, prompt: bytes, pages: Pages) -> None:
        """Take over `pages`, which hold `prompt`."""
        if count(prompt) < self._pool.page_size or (scope, prompt) in self._pages:
            self._pool.free(pages)
            return
        self._pages[scope, prompt] = pages
        insort(self._sorted.setdefault(scope, []), prompt)
        self._pool.wake()

    def evict(self) -> bool:
        """Free one prompt's pages. False if the cache is empty."""
        if not self._pages:
            return False
        (scope, prompt), pages = self._pages.popitem(last=False)
        prompts = self._sorted[scope]
        del prompts[bisect_left(prompts, prompt)]
        if not prompts:
            del self._sorted[scope]
        self._pool.free(pages)
        return True

    def _shared_tokens(self, prompt: bytes, other: bytes) -> int:
        page_size = self._pool.page_size
        view = memoryview(prompt)
        lengths = range(page_size, count(prompt), page_size)
        return page_size * bisect_left(
            lengths, True, key=lambda n: not other.startswith(view[: n * WIDTH])
        )
