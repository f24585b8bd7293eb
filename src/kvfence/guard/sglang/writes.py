"""Knows when a prefill rank can no longer write for a room, which is what an acknowledgement means.

The engine's own is sent at once when deferred release is off, and 0.5.19 can lose it when on.
"""

import threading
from collections import Counter, OrderedDict, defaultdict
from typing import Any

from sglang.srt.disaggregation.base import KVPoll
from sglang.srt.disaggregation.mooncake.conn import MooncakeKVManager

from kvfence.guard.errors import Reason
from kvfence.guard.patching import Original, around
from kvfence.guard.sglang.channel import Channel, Kind, Message

REMEMBERED = 1 << 16  # rooms
_SENDERS = ("send_kvcache", "send_kvcache_slice", "send_aux")
_NEWER_SENDERS = ("send_kvcache_page_row_slice", "send_kvcache_dcp")


class Writes:
    """A transfer thread is busy with a room from taking its chunk until it asks for the next."""

    def __init__(self, channel: Channel) -> None:
        self.lock = threading.RLock()
        self.closed: OrderedDict[int, Reason | None] = OrderedDict()
        self._channel = channel
        self._manager: Any = None
        self._busy: Counter[int] = Counter()
        self._unsettled: set[int] = set()
        self._askers: defaultdict[int, set[Message]] = defaultdict(set)
        self._thread = threading.local()
        around(MooncakeKVManager, "transfer_worker", self._work, "queue")
        newer = [name for name in _NEWER_SENDERS if hasattr(MooncakeKVManager, name)]
        for name in (*_SENDERS, *newer):
            around(MooncakeKVManager, name, self._write)

    def close(self, room: int, reason: Reason | None) -> None:
        """Begin no more writes for the room, also if its request or reservation is yet to come."""
        with self.lock:
            self.closed[room] = self.closed.get(room) or reason
            if len(self.closed) > REMEMBERED:
                oldest, _ = self.closed.popitem(last=False)
                if oldest not in self._busy:
                    self._manager.transfer_infos.pop(oldest, None)

    def abort(self, message: Message) -> None:
        with self.lock:
            self.close(message.room, message.reason)
            self._askers[message.room].add(message)
            self._answer(message.room)

    def take(self, queue: Any) -> Any:
        """On a transfer thread, in place of `queue.get`."""
        with self.lock:
            if (room := vars(self._thread).pop("room", None)) is not None:
                self._busy -= Counter([room])
                self._answer(room)
        chunk = queue.get()
        if chunk is not None:
            with self.lock:
                self._thread.room = chunk.room
                self._busy[chunk.room] += 1
                if chunk.room in self.closed:  # the engine skips a failed room's chunk
                    self._manager.update_status(chunk.room, KVPoll.Failed)
        return chunk

    def _answer(self, room: int) -> None:
        if room in self._busy or not (askers := self._askers.pop(room, None)):
            return
        if room in self._manager.transfer_infos:
            self._manager.transfer_infos[room] = {}  # it forgets where to write
        if room not in self._unsettled:
            for message in askers:
                self._channel.send(message.answer(Kind.DRAINED))

    def _work(self, original: Original, manager: Any, queue: Any, *args: Any) -> Any:
        self._manager = manager
        return original(manager, _Queue(queue, self), *args)

    def _write(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """A write that fails or times out may still land, so its room is never acknowledged."""
        status = original(*args, **kwargs)
        if status != 0:
            with self.lock:
                self._unsettled.add(self._thread.room)
        return status


class _Queue:
    def __init__(self, queue: Any, writes: Writes) -> None:
        self._queue, self._writes = queue, writes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def get(self) -> Any:
        return self._writes.take(self._queue)
