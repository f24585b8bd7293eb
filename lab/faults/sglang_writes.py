"""Faults in prefill's writes, over Mooncake and NIXL. They run on its transfer threads."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from .mailbox import Mailbox

LONGEST_DELAY = 120  # seconds, in case the test has died

Original = Callable[..., Any]


class WriteFaults:
    """Mooncake's writes return a status once they have ended, and NIXL's return handles at once."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox

    def pages(self, original: Original, manager: Any, *args: Any, **kwargs: Any) -> Any:
        write = partial(original, manager, *args, **kwargs)
        return write() if self._mailbox.take("delay") is None else self._late(manager, write)

    def state(self, original: Original, manager: Any, *args: Any, **kwargs: Any) -> Any:
        write = partial(original, manager, *args, **kwargs)
        if self._mailbox.take("delay-state") is not None:
            return self._late(manager, write)
        if (order := self._mailbox.take("fail-state")) is None:
            return write()
        if order.get("lands"):  # as a write does that has only timed out
            threading.Thread(target=self._late, args=(manager, write), daemon=True).start()
        self._mailbox.put("failed")
        if _is_nixl(manager):
            from sglang.srt.disaggregation.nixl.conn import _NixlPostError

            raise _NixlPostError("the lab failed this write of state")
        return -1

    def _late(self, manager: Any, write: Callable[[], Any]) -> Any:
        self._mailbox.put("delayed")
        with suppress(TimeoutError):
            self._mailbox.wait("resume", LONGEST_DELAY)
        status = result = write()
        if _is_nixl(manager):
            _, failed = manager._await_handles(result, failure_seen=False)
            status = -failed
        self._mailbox.put("landed", status=status)
        return result


def _is_nixl(manager: Any) -> bool:
    return type(manager).__name__.startswith("Nixl")
