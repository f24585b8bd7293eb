"""A pool of KV pages that is never wiped."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain

from kvfence.sim.tokenizer import WIDTH

Pages = tuple[range, ...]  # runs of page numbers, so that a long prompt costs a few slices


def to_numbers(pages: Pages) -> tuple[int, ...]:
    """The protocol names each page."""
    return tuple(chain.from_iterable(pages))


def to_runs(numbers: tuple[int, ...]) -> Pages:
    runs, start = [], 0
    for end in range(1, len(numbers) + 1):
        if end == len(numbers) or numbers[end] != numbers[end - 1] + 1:
            runs.append(range(numbers[start], numbers[end - 1] + 1))
            start = end
    return tuple(runs)


class PagePool:
    """KV pages, handed out in the order in which they were freed, to callers in turn."""

    def __init__(self, capacity: int, page_size: int) -> None:
        self.page_size = page_size
        self.total_pages = self.free_pages = self.pages_for(capacity)
        self._memory = memoryview(bytearray(self.total_pages * page_size * WIDTH))
        self._free = deque([range(self.total_pages)])
        self._turn = asyncio.Lock()  # fair, so short requests cannot starve a long one
        self._changed = asyncio.Event()

    async def allocate(self, tokens: int, evict: Callable[[], bool] = lambda: False) -> Pages:
        """Wait for room for `tokens`, calling `evict` for as long as it can free something.

        A caller gets all of its pages at once, so two callers cannot deadlock.
        """
        needed = self.pages_for(tokens)
        if needed > self.total_pages:
            raise ValueError(f"{tokens} tokens can never fit in this pool")
        async with self._turn:
            while self.free_pages < needed:
                if not evict():
                    self._changed.clear()
                    await self._changed.wait()
            return self._take(needed)

    def free(self, pages: Pages) -> None:
        for run in pages:
            self.free_pages += len(run)
            if self._free and self._free[-1].stop == run.start:
                self._free[-1] = range(self._free[-1].start, run.stop)
            else:
                self._free.append(run)
        self.wake()

    def wake(self) -> None:
        """Tell a waiting caller that there may be something to take or to evict."""
        self._changed.set()

    def write(self, pages: Pages, tokens: bytes, at: int = 0) -> None:
        """Write from slot `at`. Like a one-sided transfer, it never asks who owns the pages."""
        done = 0
        for span in self._spans(pages, at * WIDTH, len(tokens)):
            span[:] = tokens[done : done + len(span)]
            done += len(span)

    def read(self, pages: Pages, tokens: int) -> bytes:
        return b"".join(self._spans(pages, 0, tokens * WIDTH))

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def _take(self, needed: int) -> Pages:
        self.free_pages -= needed
        taken = []
        while needed:
            run = self._free.popleft()
            if len(run) > needed:
                self._free.appendleft(run[needed:])
                run = run[:needed]
            taken.append(run)
            needed -= len(run)
        return tuple(taken)

    def _spans(self, pages: Pages, skip: int, size: int) -> Iterator[memoryview]:
        page_bytes = self.page_size * WIDTH
        for run in pages:
            whole = self._memory[run.start * page_bytes : run.stop * page_bytes]
            span = whole[skip : skip + size]
            yield span
            skip = max(0, skip - len(whole))
            size -= len(span)
        if size:
            raise ValueError("access past the end of the reserved pages")
