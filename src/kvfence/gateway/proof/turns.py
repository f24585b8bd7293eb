"""Lets one model's proofs run one at a time, so that they neither slow nor evict each other."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Self, TypeVar

_STALL_SECONDS = 3.0
_STALL_FACTOR = 5

T = TypeVar("T")
_in_flight: set[asyncio.Task[Any]] = set()  # the loop holds its tasks only weakly


class Turns:
    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.usual_seconds = 0.0  # a decaying maximum of the replies' times


class Turn:
    """One attempt's hold on the lock. It lets the others pass while a request of its own hangs."""

    def __init__(self, turns: Turns, on_stall: Callable[[], None]) -> None:
        self._turns = turns
        self._on_stall = on_stall
        self._held = False

    async def __aenter__(self) -> Self:
        self._held = await self._turns.lock.acquire()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._release()

    async def timed(self, request: Awaitable[T]) -> tuple[T, float]:
        """The reply and its seconds. Cancelling leaves it running: an abort causes late writes."""
        turns, task = self._turns, asyncio.create_task(_timed(request))
        _in_flight.add(task)
        task.add_done_callback(_forget)
        patience = max(_STALL_SECONDS, _STALL_FACTOR * turns.usual_seconds)
        await asyncio.wait([task], timeout=patience)
        if not task.done():
            self._release()
            self._on_stall()
            await asyncio.wait([task])
            self._held = await turns.lock.acquire()
        reply, seconds = task.result()
        turns.usual_seconds = max(min(seconds, patience), turns.usual_seconds * 0.9)
        return reply, seconds

    def _release(self) -> None:
        if self._held:
            self._held = False
            self._turns.lock.release()


async def _timed(request: Awaitable[T]) -> tuple[T, float]:
    clock = asyncio.get_running_loop().time
    start = clock()
    return await request, clock() - start


def _forget(task: asyncio.Task[Any]) -> None:
    _in_flight.discard(task)
    if not task.cancelled():
        task.exception()  # its attempt may have ended, and nobody else would read it
