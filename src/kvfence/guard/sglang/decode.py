"""The decode half: reads a transfer only if its seal matches, and holds the pages of any other."""

import hmac
import secrets
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from sglang.srt.disaggregation.mooncake.conn import MooncakeKVReceiver

from kvfence.guard.errors import GuardError, Reason
from kvfence.guard.patching import Original, around
from kvfence.guard.sglang.admission import prompt_length
from kvfence.guard.sglang.channel import Address, Channel, Kind, Message, address_of
from kvfence.guard.sglang.holds import Holds
from kvfence.guard.sglang.node import Node
from kvfence.guard.sglang.notices import Notices
from kvfence.guard.sglang.rooms import NO_SEAL, Seals, room_of
from kvfence.guard.transfers import Transfers

_PATIENCE = 30  # seconds that a request may wait for quarantined pages

Event = tuple[Kind, Any, int, Reason | None]  # with the room, and the rank that it came to


@dataclass
class _Room:
    req: Any
    attempt: str = field(default_factory=lambda: secrets.token_hex(8))
    receiver: Any = None
    writers: set[Address] = field(default_factory=set)  # prefill's ranks that have not drained
    index: int = -1  # of its metadata
    start: int = 0  # the first position that prefill writes
    arrived: bool = False
    reason: Reason | None = None
    waited: float = 0  # seconds, counted in timeouts since the ranks agree on those


class Decode:
    def __init__(self, node: Node, limit: int | None, channel: Channel) -> None:
        self._node, self._channel = node, channel
        scheduler, hook = node.scheduler, node.monitor.hook
        self._enforcing = node.monitor.enforcing
        self._transfers = Transfers(node.monitor, scheduler.max_total_num_tokens, limit or 1 << 62)
        self._seals, self._notices = Seals(node), Notices(channel)
        self._rooms: dict[int, _Room] = {}
        self._events: deque[Event] = deque()
        self._connected, self._reserves = hook(self._open), hook(self._reserve)
        self._refuses, self._handle = hook(self._verify), hook(self._apply)
        node.aborts.on_end = hook(self._ended)
        if self._enforcing:
            self._holds = Holds(node, self._transfers)
            node.before_release = self._hold
            channel.receive = self._receive
        prealloc = scheduler.disagg_decode_prealloc_queue
        around(prealloc, "_create_receiver_and_enqueue", self._enqueue, "req")
        around(MooncakeKVReceiver, "init", self._init, "prefill_dp_rank")
        around(MooncakeKVReceiver, "send_metadata", self._publish, "kv_indices", "aux_index")
        around(scheduler.disagg_decode_transfer_queue, "_commit_transfer_to_req", self._commit)

    def has(self, room: int) -> bool:
        return room in self._rooms

    def rejection(self, req: Any) -> Reason | None:
        if not self._may_contact(req):
            return Reason.PREFILL_HOST
        return self._transfers.rejection(prompt_length(req))

    def admitted(self, req: Any) -> None:
        self._rooms[req.bootstrap_room] = _Room(req)

    def tick(self) -> None:
        if self._rooms and self._enforcing:
            mine = [self._events.popleft() for _ in range(len(self._events))]
            if self._node.ranks.rank == 0:
                mine += [(Kind.ABORT, room, 0, None) for room in self._transfers.overdue()]
            for event in self._node.ranks.gather(mine):
                self._handle(*event)

    def _may_contact(self, req: Any) -> bool:
        hosts = self._node.monitor.settings.prefill_hosts
        return hosts is None or hosts.allow(req.bootstrap_host, req.bootstrap_port)

    def _receive(self, message: Message) -> None:
        room, rank = self._rooms.get(message.room), self._node.ranks.rank
        if room is None or room.attempt != message.attempt or message.sender not in room.writers:
            return
        if message.kind is Kind.DRAINED:
            room.writers = room.writers - {message.sender}
        if message.kind is Kind.REFUSED or not room.writers:
            self._events.append((message.kind, message.room, rank, message.reason))

    def _apply(self, kind: Kind, number: int, rank: int, reason: Reason | None) -> None:
        if (room := self._rooms.get(number)) is None or room.arrived:
            return
        if not self._transfers.is_held(number):
            if kind is Kind.REFUSED:
                self._stop(room, reason)
        elif kind is Kind.DRAINED:
            if self._transfers.acknowledged(number, str(rank)):
                self._holds.end(number)
                del self._rooms[number]
        elif kind is Kind.ABORT:
            self._holds.time_out(number)
            self._tell(room, Kind.ABORT)
            self._review_queue()

    def _review_queue(self) -> None:
        """Give up on the requests that wait for pages which may never come back."""
        for number, room in self._rooms.items():
            if room.arrived or number in self._transfers:
                continue
            if not self._transfers.healthy:
                self._stop(room, Reason.DRAINING)
            elif not self._holds.leaves_room(room.req):
                room.waited += max(1.0, self._node.monitor.settings.hold_seconds)
                if room.waited > _PATIENCE:
                    self._stop(room, Reason.TOO_LONG)

    def _stop(self, room: _Room, reason: Reason | None) -> None:
        if reason:
            self._node.aborts.refuse(room.req, reason)
        if room.req.bootstrap_room not in self._transfers:
            room.reason = reason
            self._tell(room, Kind.ABORT)  # ahead of the engine's own, which gives no reason
        if room.receiver is not None:
            room.receiver.abort()

    def _tell(self, room: _Room, kind: Kind) -> None:
        number, tokens, me = room.req.bootstrap_room, prompt_length(room.req), self._channel.address
        for rank in room.writers:
            self._channel.send(Message(kind, number, room.attempt, rank, me, tokens, room.reason))

    def _room(self, req: Any) -> _Room | None:
        room = self._rooms.get(room_of(req) or 0)
        return room if room and room.req is req else None

    def _enqueue(self, original: Original, req: Any, *args: Any, **kwargs: Any) -> Any:
        entry = original(req, *args, **kwargs)
        if room := self._room(req):
            room.receiver, room.arrived = entry.kv_receiver, False
        return entry

    def _init(self, original: Original, receiver: Any, prefill_dp_rank: int) -> None:
        original(receiver, prefill_dp_rank)
        self._connected(receiver)

    def _open(self, receiver: Any) -> None:
        room = self._rooms.get(receiver.bootstrap_room)
        if room and room.receiver is receiver and self._enforcing:
            ranks = getattr(receiver, "bootstrap_infos", None) or ()
            try:
                room.writers = set(map(address_of, ranks))
            except (KeyError, TypeError, ValueError):  # the caller chose who describes them
                self._stop(room, Reason.TRANSFER_FIELDS)
            self._tell(room, Kind.OPEN)

    def _publish(
        self, original: Original, receiver: Any, pages: Any, index: int, *args: Any, **kwargs: Any
    ) -> None:
        if self._reserves(receiver, index, kwargs.get("decode_prefix_len") or 0) is not False:
            original(receiver, pages, index, *args, **kwargs)

    def _reserve(self, receiver: Any, index: int, start: int) -> bool:
        """Whether prefill may be told where to write."""
        self._seals.put(index, NO_SEAL)
        number, node = receiver.bootstrap_room, self._node
        if (room := self._rooms.get(number)) is None or room.receiver is not receiver:
            if not self._enforcing:
                return True
            raise GuardError("the engine began a transfer for a request that was not admitted")
        room.index, room.start = index, start
        node.ownership.follow(room.req)
        slots, ranks = room.req.kv.kv_allocated_len - start, map(str, range(node.ranks.size))
        if not self._enforcing or self._transfers.reserve(number, slots, ranks):
            return True
        self._stop(room, Reason.DRAINING)
        return False

    def _commit(self, original: Original, entry: Any) -> None:
        if not self._refuses(entry.req, entry.metadata_buffer_index):
            original(entry)
            return
        # As the engine does for bad metadata. It then answers the caller and frees the pages.
        entry.req.finished_reason = self._node.aborts.abort(entry.req)
        entry.kv_receiver.clear()
        entry.kv_receiver = None

    def _verify(self, req: Any, index: int) -> bool:
        node, room, end = self._node, self._room(req), req.kv.kv_allocated_len
        if node.is_own(req):  # nothing was written, and it is not to read what is there
            if self._enforcing:
                node.ownership.wipe_unwritten(req)
            return False
        reason: Reason | None = Reason.NO_SEAL
        if room and (seal := self._seals.get(index)) != NO_SEAL:
            expected, _ = self._seals.compute(req, index, room.start, end)
            slots = node.ownership.expectations.slots(req, room.start)["kv"]
            node.ownership.watch(req, slots.cpu().numpy() // node.scheduler.page_size, None)
            matches = hmac.compare_digest(seal, expected)
            reason = node.ownership.suspects.get(req, None if matches else Reason.BAD_SEAL)
        for each in node.ranks.gather([reason] if reason else []):
            node.refuse_running(req, each)
        if room:
            room.arrived = True
            if req.bootstrap_room in self._transfers:
                self._transfers.arrived(req.bootstrap_room, req not in node.aborts)
        if req not in node.aborts:
            node.monitor.count("verified")
        return self._enforcing and req in node.aborts

    def _ended(self, req: Any, aborted: bool) -> None:
        if (number := room_of(req)) is None:
            return
        room, reason = self._room(req), self._node.aborts.to_relay(req)
        if room and number in self._transfers:
            self._hold(req)
            return
        known = self._rooms.pop(number) if room else self._rooms.get(number)
        # A refused second use of a room must not end the first one's transfer.
        pending = not known.arrived if room and known else not known or known.arrived
        if aborted and pending and self._enforcing:
            if room and room.writers:
                room.reason = reason
                self._tell(room, Kind.ABORT)
            elif self._node.ranks.rank == 0 and self._may_contact(req):
                self._notices.send(req, reason)

    def _hold(self, req: Any) -> None:
        """The request ends, or loses its pages, while prefill may be writing to them."""
        node, number = self._node, req.bootstrap_room
        if (room := self._room(req)) is None or self._transfers.is_held(number):
            return
        if self._transfers.abort(number):
            req.skip_radix_cache_insert = True
            self._holds.begin(number, node.ownership.hold(req, room.start), room.index)
            room.reason = node.aborts.to_relay(req)
            self._tell(room, Kind.ABORT)
