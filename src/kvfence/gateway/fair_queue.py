"""A limit on work in progress, whose places go to tenants in turn."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

_T = TypeVar("_T")


class FairQueue:
    """`places` in all, of which one tenant holds at most `each`."""

    def __init__(self, places: int, each: int) -> None:
        self._free = places
        self._each = each
        self._held: Counter[str] = Counter()
        self._waiting: dict[str, dict[asyncio.Future[None], None]] = {}  # the next to go is first

    @asynccontextmanager
    async def turn(self, tenant: str) -> AsyncIterator[None]:
        granted = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(tenant, {})[granted] = None
        self._grant()
        try:
            await granted
            yield
        finally:
            granted.cancel()
            if not granted.cancelled():
                self._free += 1
                self._held -= Counter([tenant])
            if (line := self._waiting.get(tenant)) is not None:
                line.pop(granted, None)
                if not granted.cancelled() or not line:
                    del self._waiting[tenant]
                if line:
                    self._waiting[tenant] = line
            self._grant()

    def _grant(self) -> None:
        while self._free:
            tenant = next((name for name in self._waiting if self._held[name] < self._each), None)
            if tenant is None:
                return
            line = self._waiting.pop(tenant)
            del line[first := next(iter(line))]
            if line:
                self._waiting[tenant] = line
            if not first.cancelled():
                first.set_result(None)
                self._free -= 1
                self._held[tenant] += 1


async def to_its_end(work: Awaitable[_T]) -> _T:
    """Await what cannot be stopped. If cancelled, still wait, so that its place stays taken."""
    running = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        with suppress(Exception):
            await running
        raise
