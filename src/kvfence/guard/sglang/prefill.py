"""The prefill half: seals what it sends, and ends a request together with decode."""

from collections import OrderedDict, deque
from typing import Any

from kvfence.guard.errors import Reason
from kvfence.guard.patching import Original, around
from kvfence.guard.sglang.channel import Channel, Kind, Message
from kvfence.guard.sglang.node import Node
from kvfence.guard.sglang.rooms import NO_SEAL, Seals, room_of
from kvfence.guard.sglang.writes import REMEMBERED, Writes


class Prefill:
    def __init__(self, node: Node, limit: int | None, channel: Channel, writes: Writes) -> None:
        self._node, self._channel, self._writes = node, channel, writes
        self._limit = limit if node.monitor.enforcing else None
        self._seals = Seals(node)
        self._live: dict[int, Any] = {}
        self._opened: OrderedDict[int, set[Message]] = OrderedDict()  # under the writes' lock
        self._aborted: deque[tuple[int, Reason | None]] = deque()
        self._seal, self._stop = node.monitor.hook(self._put_seal), node.monitor.hook(self._abort)
        node.aborts.on_end = node.monitor.hook(self._ended)
        channel.receive = self._receive
        around(node.scheduler.disagg_metadata_buffers, "set_buf", self._set_buf, "req")

    def has(self, room: int) -> bool:
        return room in self._live

    def rejection(self, req: Any) -> Reason | None:
        return None

    def admitted(self, req: Any) -> None:
        """A closed room is refused at the next tick, since ranks learn of it at different times."""
        room = req.bootstrap_room
        with self._writes.lock:
            self._live[room] = req
            if room in self._writes.closed:
                self._aborted.append((room, self._writes.closed[room] or Reason.TRANSFER_FIELDS))

    def tick(self) -> None:
        if self._live:
            mine = [self._aborted.popleft() for _ in range(len(self._aborted))]
            for room, reason in self._node.ranks.gather(mine):
                self._stop(room, reason)

    def _abort(self, room: int, reason: Reason | None) -> None:
        if (req := self._live.get(room)) is None:
            return
        if reason:
            self._node.aborts.refuse(req, reason)
        if self._node.monitor.enforcing and req.disagg_kv_sender is not None:
            req.disagg_kv_sender.abort()

    def _receive(self, message: Message) -> None:
        room, writes = message.room, self._writes
        with writes.lock:
            if message.kind is Kind.ABORT:
                writes.abort(message)
                self._opened.pop(room, None)
                if room in self._live:
                    self._aborted.append((room, message.reason))
            elif room in writes.closed:
                reason = writes.closed[room] or Reason.TRANSFER_FIELDS
                self._channel.send(message.answer(Kind.REFUSED, reason))
            elif self._limit and message.tokens > self._limit:
                self._channel.send(message.answer(Kind.REFUSED, Reason.TOO_LONG))
            else:
                self._opened.setdefault(room, set()).add(message)
                if len(self._opened) > REMEMBERED:
                    self._opened.popitem(last=False)

    def _ended(self, req: Any, aborted: bool) -> None:
        if (room := room_of(req)) is None or self._live.get(room, req) is not req:
            return  # the room is another's
        node = self._node
        tells = node.monitor.enforcing and (node.monitor.settings.admission or req in node.aborts)
        with self._writes.lock:
            self._live.pop(room, None)
            if aborted and tells:
                self._tell_decode(room, node.aborts.to_relay(req))
            self._opened.pop(room, None)

    def _tell_decode(self, room: int, reason: Reason | None) -> None:
        with self._writes.lock:
            self._writes.close(room, reason)
            for message in self._opened.pop(room, ()):
                self._channel.send(message.answer(Kind.REFUSED, reason))

    def _set_buf(self, original: Original, req: Any, *args: Any, **kwargs: Any) -> None:
        original(req, *args, **kwargs)
        self._seal(req)

    def _put_seal(self, req: Any) -> None:
        """Before the last chunk is posted. Earlier chunks' pages are read here too, so if they
        have changed since they were sent, or change before they are, the seal will not match.
        """
        node, index = self._node, req.metadata_buffer_index
        seal = NO_SEAL
        if room_of(req) is not None:
            if not req.output_ids:  # sent ahead of its result, so the forward pass may be running
                node.after_forward()
            span = req.disagg_decode_prefix_len, len(req.origin_input_ids)
            seal, _ = self._seals.compute(req, index, *span)
        in_doubt = req in node.aborts or node.ownership.in_doubt(req)
        self._seals.put(index, NO_SEAL if in_doubt and node.monitor.enforcing else seal)
