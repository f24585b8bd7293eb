"""Decode's prefix cache. Its keys hold no scope, so that only the ledger keeps scopes apart."""

from dataclasses import dataclass

from kvfence.protocol import PageLedger, Prefix
from kvfence.protocol.messages import Page, Pages
from kvfence.verify.stress.clients import TOPICS, FakeRequest
from kvfence.verify.stress.loop import SeededLoop, Violation
from kvfence.verify.stress.pool import FakePool, Stamp

_DEPTH = 2  # pages in the longest prefix
_COPY = 30  # ticks for the slowest copy to host memory


@dataclass(slots=True)
class _Copy:
    name: tuple[Page, Prefix]
    shards: list[Stamp | None]


@dataclass(slots=True)
class _Block:
    stamp: Stamp  # what it is meant to hold
    page: Page | None
    copy: _Copy | None = None
    copying: bool = False


class FakeCache:
    def __init__(self, loop: SeededLoop, pool: FakePool, ledger: PageLedger) -> None:
        self._loop = loop
        self._pool = pool
        self._ledger = ledger
        self._blocks: dict[tuple[int, int], _Block] = {}  # by topic and position

    @property
    def copying(self) -> bool:
        return any(block.copying for block in self._blocks.values())

    def match(self, request: FakeRequest) -> tuple[Pages, list[Stamp]]:
        """The longest prefix that the ledger will lend, and what it is meant to hold."""
        pages, stamps = [], []
        for position in range(_DEPTH):
            if (block := self._blocks.get((request.topic, position))) is None:
                break
            if block.page is None:
                self._restore(block)
            if block.page is None or not self._ledger.may_borrow(block.page, request.scope):
                break
            pages.append(block.page)
            stamps.append(block.stamp)
        return tuple(pages), stamps

    def adopt(self, request: FakeRequest, pages: Pages) -> Pages:
        """Index those of a prompt's first pages that the cache lacks, and return them."""
        adopted = []
        for position, page in enumerate(pages[:_DEPTH]):
            if (request.topic, position) not in self._blocks:
                self._blocks[request.topic, position] = _Block(request.prompt[position], page)
                adopted.append(page)
        return tuple(adopted)

    def churn(self) -> None:
        """Offload or evict one block, as memory pressure would."""
        loop = self._loop
        key = loop.below(TOPICS), loop.below(_DEPTH)
        if (block := self._blocks.get(key)) is None:
            return
        if block.page is None:
            self._discard(block)
        else:
            if not block.copy and loop.below(2) and self._ledger.begin_offload(block.page):
                block.copying = True
                name = block.page, self._ledger.cached[block.page]
                loop.within(_COPY, self._offloaded, block, name)
            self._evict(block)
        if block.page is None and not block.copy and not block.copying:
            del self._blocks[key]

    def clear(self) -> None:
        """Give back every page, at a time when nothing should be reading any."""
        for block in self._blocks.values():
            self._discard(block)
            self._evict(block)
            if block.page is not None:
                raise Violation(f"Cached page {block.page} is still lent, with no request left.")
        self._blocks.clear()

    def _evict(self, block: _Block) -> None:
        if block.page is not None and self._ledger.evict(block.page):
            self._pool.give((block.page,))
            block.page = None
            self._loop.counts["prefix pages evicted"] += 1

    def _offloaded(self, block: _Block, name: tuple[Page, Prefix]) -> None:
        block.copy = _Copy(name, [shard[name[0]] for shard in self._pool.shards])
        block.copying = False
        self._ledger.end_offload(name[0])
        self._loop.counts["prefix pages offloaded"] += 1

    def _restore(self, block: _Block) -> None:
        if block.copy and (pages := self._pool.take(1)):
            block.page = pages[0]
            for shard, stamp in zip(self._pool.shards, block.copy.shards, strict=True):
                shard[block.page] = stamp
            self._ledger.restore(block.copy.name, block.page)
            self._discard(block)
            self._loop.counts["prefix pages restored"] += 1

    def _discard(self, block: _Block) -> None:
        if block.copy:
            self._ledger.discard(block.copy.name)
            block.copy = None
