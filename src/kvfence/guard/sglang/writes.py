"""Follows a prefill rank's transfer threads: when a chunk begins, when it ends, and if it failed.

The engine's own acknowledgement is sent at once when deferred release is off, and 0.5.19 can lose
it when on.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeAlias

from sglang.srt.disaggregation.base import KVPoll
from sglang.srt.disaggregation.common.conn import CommonKVManager

from kvfence.guard.patching import Original, around
from kvfence.guard.sglang.transports import is_followed

End: TypeAlias = Callable[[bool], object]  # with whether every write of the chunk has landed

# Mooncake's writes, each of which returns a status. A release may lack the newer ones.
_SENDERS = ("send_kvcache", "send_kvcache_slice", "maybe_send_extra", "send_aux")
_NEWER_SENDERS = ("send_kvcache_page_row_slice", "send_kvcache_dcp", "send_kvcache_staged")


class Writes:
    """A chunk lasts from when a thread takes it until the thread asks for the next.

    So one that kills its thread never ends.
    """

    def __init__(self) -> None:
        self.begin: Callable[[Any], End | None] | None = None  # None for a chunk that must not go
        self.follows = False
        self._thread = threading.local()
        around(CommonKVManager, "__init__", self._construct)

    def take(self, manager: Any, queue: Any) -> Any:
        """On a transfer thread, in place of `queue.get`."""
        thread = self._thread
        if end := vars(thread).pop("end", None):
            end(thread.landed)
        chunk = queue.get()
        if chunk is not None and self.begin:
            thread.end, thread.landed = self.begin(chunk), True
            if thread.end is None:  # the engine skips a failed room's chunk
                manager.update_status(chunk.room, KVPoll.Failed)
        return chunk

    def attach(self, manager: Any) -> None:
        """Call before the manager starts its threads."""
        if not is_followed(manager):
            return
        if type(manager).__name__ == "MooncakeKVManager":
            for name in (*_SENDERS, *(each for each in _NEWER_SENDERS if hasattr(manager, each))):
                around(manager, name, self._send)
        else:
            around(manager, "_await_handles", self._await, "handles", "failure_seen")
        if hasattr(manager, "poison_deferred_ack_room"):
            around(manager, "poison_deferred_ack_room", self._poison)

        def work(original: Original, queue: Any, *args: Any, **kwargs: Any) -> Any:
            return original(_Queue(queue, manager, self), *args, **kwargs)

        around(manager, "transfer_worker", work, "queue")
        self.follows = True

    def _construct(self, original: Original, manager: Any, *args: Any, **kwargs: Any) -> None:
        original(manager, *args, **kwargs)
        self.attach(manager)

    def _send(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        status = original(*args, **kwargs)
        if status:
            self._thread.landed = False
        return status

    def _await(self, original: Original, handles: Any, *, failure_seen: bool) -> Any:
        """NIXL's worker comes here after any exception too."""
        settled, failed = original(handles, failure_seen=failure_seen)
        if failure_seen or failed or not settled:
            self._thread.landed = False
        return settled, failed

    def _poison(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._thread.landed = False
        return original(*args, **kwargs)


class _Queue:
    def __init__(self, queue: Any, manager: Any, writes: Writes) -> None:
        self._queue, self._manager, self._writes = queue, manager, writes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def get(self) -> Any:
        return self._writes.take(self._manager, self._queue)
