"""A standing fault: a slow link, on which an aborted request's write lands in its pages' next use.

It knows nothing of what a prompt says, and the bytes that land are the write's own.
"""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
from sglang.srt.disaggregation.base import KVPoll

from .mailbox import Mailbox
from .sglang_writes import LONGEST_DELAY, Original


class Stalls:
    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox

    def write(self, original: Original, manager: Any, *args: Any, **kwargs: Any) -> Any:
        """On prefill, round Mooncake's `send_kvcache`."""
        order, pages = self._mailbox.peek("stall"), args[3]
        if order is None or len(pages) < order["pages"]:
            return original(manager, *args, **kwargs)
        room = _room(manager, pages)

        def aborted() -> bool:
            return bool(manager.request_status.get(room, KVPoll.Failed) == KVPoll.Failed)

        if not _within(order["seconds"], aborted):
            return original(manager, *args, **kwargs)
        self._mailbox.put("stalled", pages=pages.tolist())
        _within(order["late"], lambda: self._mailbox.peek("stalled") is None)
        reused = self._mailbox.take("stalled") is None
        status = original(manager, *args, **kwargs)
        self._mailbox.put(f"late-{room}", status=status, reused=reused)
        if reused:
            self._mailbox.put("landed", status=status)
        return status

    def before_step(self, pages: Iterable[int]) -> None:
        """On decode: let a stalled write land now, if the step is to read any of its pages."""
        stalled = self._mailbox.peek("stalled")
        reused = stalled and not set(stalled["pages"]).isdisjoint(pages)
        if reused and self._mailbox.take("stalled"):
            with suppress(TimeoutError):
                self._mailbox.wait("landed", LONGEST_DELAY)


def _room(manager: Any, pages: Any) -> int | None:
    """A write is not told its room, but its pages are a slice of that room's."""
    for room, infos in list(manager.transfer_infos.items()):
        if any(np.may_share_memory(info.dst_kv_indices, pages) for info in list(infos.values())):
            return int(room)
    return None


def _within(seconds: float, happened: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + seconds
    while not (result := happened()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return result
