"""The decode half: reads a transfer only if its seals match, and holds the pages of any other."""

import time
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any

from kvfence.guard.checks import Check
from kvfence.guard.errors import GuardError, Reason
from kvfence.guard.handover import Action, Envelope, Quiet, Room, Stop
from kvfence.guard.patching import Original, around
from kvfence.guard.sglang.admission import prompt_length, room_of
from kvfence.guard.sglang.channel import Channel, party_of
from kvfence.guard.sglang.node import Node
from kvfence.guard.sglang.notices import Notices
from kvfence.guard.sglang.transports import is_staged, manager_of, receiver_class
from kvfence.guard.transfers import Transfers
from kvfence.protocol import Abort
from kvfence.protocol.messages import Party

if TYPE_CHECKING:
    from kvfence.guard.sglang.gate import Gate
    from kvfence.guard.sglang.holds import Holds

_PATIENCE = 30  # seconds that a request may wait for quarantined pages


@dataclass
class _Room:
    req: Any
    serial: int = -1  # of its transfer, the same on every rank
    receiver: Any = None
    opened: bool = False  # prefill's ranks have been found, and told
    writers: list[Party] = field(default_factory=list)
    index: int = -1  # of its metadata
    start: int = 0  # the first position that prefill writes
    arrived: bool = False
    waited: float = 0  # seconds, counted in timeouts since the ranks agree on those


class Decode:
    """What one rank hears from prefill it announces, so that all ranks act in the same turn."""

    def __init__(self, node: Node, limit: int | None, channel: Channel) -> None:
        self._node, self._channel, self._notices = node, channel, Notices(channel)
        scheduler, hook, ranks = node.scheduler, node.monitor.hook, node.ranks
        self._enforcing, slots = node.monitor.enforcing, scheduler.max_total_num_tokens
        self._transfers = Transfers(
            node.monitor, slots, limit or 1 << 62, time.monotonic, channel.name, self._act
        )
        self._rooms: dict[Room, _Room] = {}
        self._serials, self._due = count(), set[Room]()
        self._connected, self._reserves = hook(self._open), hook(self._reserve)
        self._refuses = hook(self._arrive)
        self._gate: Gate | None = None
        self._holds: Holds | None = None
        receiver = receiver_class(scheduler)
        if Check.SEALS in node.monitor.checks:
            from kvfence.guard.sglang import gate

            self._gate = gate.Gate(node, self._transfers, self._refuse)
            around(receiver, "send_metadata", self._publish, "kv_indices", "aux_index")
        if Check.QUARANTINE in node.monitor.checks:
            from kvfence.guard.sglang import holds

            self._holds = holds.Holds(node, self._transfers)
            node.before_release = self._hold
        for kind, handler in (
            ("stop", self._stop),
            ("refuse", self._mark),
            ("quiet", self._quiet),
            ("time out", self._time_out),
        ):
            ranks.subscribe(kind, self._for_room(handler))
        node.aborts.on_end, channel.receive = hook(self._ended), self._receive
        prealloc = scheduler.disagg_decode_prealloc_queue
        around(prealloc, "_create_receiver_and_enqueue", self._enqueue, "req")
        around(receiver, "init", self._init, "prefill_dp_rank")
        around(scheduler.disagg_decode_transfer_queue, "_commit_transfer_to_req", self._commit)
        around(scheduler, "process_input_requests", self._keep_time, "recv_reqs")

    def has(self, room: int) -> bool:
        return room in self._rooms

    def rejection(self, req: Any) -> Reason | None:
        return self._transfers.rejection(prompt_length(req))

    def admitted(self, req: Any) -> None:
        self._rooms[req.bootstrap_room] = _Room(req)

    def _receive(self, envelope: Envelope) -> None:
        if self._gate:
            self._gate.guarded.add(envelope.sender)
        self._transfers.receive(envelope)

    def _act(self, action: Action) -> None:
        match action:
            case Envelope() if self._enforcing or not isinstance(action.message, Abort):
                self._channel.send(action)
            case Stop() if self._enforcing:
                self._announce("stop", action.room, action.reason)
            case Quiet() if self._enforcing:
                self._announce("quiet", action.room, str(self._node.ranks.rank))

    def _announce(self, kind: str, number: Room, *payload: Any) -> None:
        if room := self._rooms.get(number):
            self._node.ranks.announce(kind, number, room.serial, *payload)

    def _for_room(self, handler: Any) -> Any:
        def handle(number: Room, serial: int, *payload: Any) -> None:
            if (room := self._rooms.get(number)) and room.serial == serial and not room.arrived:
                handler(room, *payload)

        return handle

    def _keep_time(self, original: Original, recv_reqs: list[Any]) -> None:
        """Every event loop calls this once a turn."""
        original(recv_reqs)
        if self._holds and self._node.ranks.rank == 0:
            for number in set(self._transfers.overdue()) - self._due:
                self._due.add(number)
                self._announce("time out", number)

    def _refuse(self, number: Room, reason: Reason, may_write: bool) -> None:
        """The gate's verdict on this rank. Pages are held only if prefill may yet write."""
        self._announce("stop" if may_write else "refuse", number, reason)

    def _mark(self, room: _Room, reason: Reason) -> None:
        if not self._transfers.is_held(room.req.bootstrap_room):
            self._node.aborts.refuse(room.req, reason)

    def _stop(self, room: _Room, reason: Reason | None) -> None:
        if self._transfers.is_held(number := room.req.bootstrap_room):
            return
        if reason:
            self._node.aborts.refuse(room.req, reason)
        if number not in self._transfers:
            self._transfers.abort(
                number, reason
            )  # ahead of the engine's own, which gives no reason
        if room.receiver is not None:
            room.receiver.abort()

    def _quiet(self, room: _Room, rank: Party) -> None:
        number = room.req.bootstrap_room
        was_held = self._transfers.is_held(number)
        self._transfers.confirm(number, rank)
        if self._holds and was_held and number not in self._transfers:
            self._holds.end(number)
            self._due.discard(number)
            del self._rooms[number]

    def _time_out(self, held: _Room) -> None:
        """Also give up on the requests that wait for pages which may never come back."""
        self._due.discard(number := held.req.bootstrap_room)
        if not (self._holds and self._transfers.is_held(number)):
            return
        self._holds.time_out(number)
        for number, room in self._rooms.items():
            if room.arrived or number in self._transfers:
                continue
            if not self._transfers.healthy:
                self._stop(room, Reason.DRAINING)
            elif not self._holds.leaves_room(room.req):
                room.waited += max(1.0, self._node.monitor.settings.hold_seconds)
                if room.waited > _PATIENCE:
                    self._stop(room, Reason.TOO_LONG)

    def _room(self, req: Any) -> _Room | None:
        room = self._rooms.get(room_of(req) or 0)
        return room if room and room.req is req else None

    def _enqueue(self, original: Original, req: Any, *args: Any, **kwargs: Any) -> Any:
        entry = original(req, *args, **kwargs)
        if room := self._room(req):
            room.serial, room.receiver = next(self._serials), entry.kv_receiver
            room.arrived = room.opened = False
        return entry

    def _init(self, original: Original, receiver: Any, prefill_dp_rank: int) -> None:
        original(receiver, prefill_dp_rank)
        self._connected(receiver)

    def _open(self, receiver: Any) -> None:
        room = self._rooms.get(number := receiver.bootstrap_room)
        infos = getattr(receiver, "bootstrap_infos", None)
        if not (room and room.receiver is receiver and infos):
            return
        reason = None
        try:
            ranks = [party_of(info) for info in infos]
            room.writers = [party_of(info) for info in infos if not info["is_dummy"]]
        except (KeyError, TypeError, ValueError):  # the caller chose who describes them
            reason = Reason.TRANSFER_FIELDS
        else:
            room.opened = True
            self._transfers.open(number, prompt_length(room.req), ranks)
            if self._gate and is_staged(manager_of(self._node.scheduler), receiver):
                reason = Reason.NOT_COVERED
        if reason and self._enforcing:
            self._stop(room, reason)

    def _publish(
        self, original: Original, receiver: Any, pages: Any, index: int, *args: Any, **kwargs: Any
    ) -> None:
        states, start = args[0] if args else kwargs.get("state_indices"), "decode_prefix_len"
        if self._reserves(receiver, pages, states, index, kwargs.get(start) or 0) is not False:
            original(receiver, pages, index, *args, **kwargs)

    def _reserve(self, receiver: Any, pages: Any, states: Any, index: int, start: int) -> bool:
        """Whether prefill may be told where to write."""
        number, node, gate = receiver.bootstrap_room, self._node, self._gate
        room = self._rooms.get(number)
        if not (gate and node.ownership and room and room.receiver is receiver):
            if not self._enforcing:
                return True
            raise GuardError("the engine began a transfer for a request that was not admitted")
        room.index, room.start = index, start
        node.ownership.follow(room.req)
        slots, group = room.req.kv.kv_allocated_len - start, map(str, range(node.ranks.size))
        if self._transfers.reserve(number, slots, group, room.writers, gate.layout):
            gate.expect(room.req, room.writers, pages, states)
        elif self._enforcing:
            self._stop(room, Reason.DRAINING)
            return False
        return True

    def _commit(self, original: Original, entry: Any) -> None:
        if not self._refuses(entry.req):
            original(entry)
            return
        # As the engine does for bad metadata. It then answers the caller and frees the pages.
        entry.req.finished_reason = self._node.aborts.abort(entry.req)
        entry.kv_receiver.clear()
        entry.kv_receiver = None

    def _arrive(self, req: Any) -> bool:
        """Every rank has had its writes and passed its gate. True if the request is refused."""
        node, room, number = self._node, self._room(req), req.bootstrap_room
        if node.is_own(req):  # nothing was written, and it is not to read what is there
            if self._enforcing and self._gate and node.ownership:
                node.ownership.wipe_unwritten(req)
            return False
        if room:
            room.arrived = True
        if self._gate:
            sealed = self._gate.passed(req) and req not in node.aborts
            if room and number in self._transfers and self._transfers.arrived(number, sealed):
                node.monitor.count("verified")
            else:
                node.aborts.refuse(req, self._gate.failure(req))
        if room:
            self._transfers.abandon(number)
        return self._enforcing and req in node.aborts

    def _ended(self, req: Any, aborted: bool) -> None:
        if (number := room_of(req)) is None:
            return
        room, reason = self._room(req), self._node.aborts.to_relay(req)
        if room and self._holds and number in self._transfers:
            self._hold(req)
            return
        known = self._rooms.pop(number) if room else self._rooms.get(number)
        # A refused second use of a room must not end the first one's transfer.
        pending = not known.arrived if room and known else not known or known.arrived
        if aborted and pending and self._enforcing:
            if room and room.opened:
                self._transfers.abort(number, reason)
            elif self._node.ranks.rank == 0 and self._may_contact(req):
                self._notices.send(req, reason)
        if room:
            self._transfers.abandon(number)

    def _may_contact(self, req: Any) -> bool:
        hosts = self._node.monitor.settings.prefill_hosts
        return hosts is None or hosts.allow(req.bootstrap_host, req.bootstrap_port)

    def _hold(self, req: Any) -> None:
        """The request ends, or loses its pages, while prefill may be writing to them."""
        room, number = self._room(req), req.bootstrap_room
        ownership = self._node.ownership
        if not (room and ownership and self._holds and number in self._transfers):
            return
        if not self._transfers.is_held(number):
            self._transfers.abort(number, self._node.aborts.to_relay(req))
            req.skip_radix_cache_insert = True
            self._holds.begin(number, ownership.hold(req, room.start), room.index)
