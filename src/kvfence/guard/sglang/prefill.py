"""The prefill half: seals what it sends, and ends a request together with decode."""

import threading
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from sglang.srt.disaggregation.base import KVPoll

from kvfence.guard.checks import Check
from kvfence.guard.errors import Reason
from kvfence.guard.handover import Action, Envelope, Forget, PrefillSide, Room, Stop
from kvfence.guard.sglang.admission import room_of
from kvfence.guard.sglang.channel import Channel
from kvfence.guard.sglang.node import Node
from kvfence.guard.sglang.transports import destinations, manager_of
from kvfence.guard.sglang.writes import End, Writes
from kvfence.protocol import Drained
from kvfence.protocol.messages import Party

if TYPE_CHECKING:
    from kvfence.guard.manifest import Written
    from kvfence.guard.sglang.seals import Reading, Sending


@dataclass
class _Transfer:
    req: Any
    judged: bool  # the checks of the step that completed its prompt have been read
    written: dict[Party, "Written"] = field(default_factory=dict)
    token: int | None = None
    seals: dict[Party, str] | None = None  # made, and waiting for it to be judged


class Prefill:
    """Called on the scheduler's thread, the listener's and the transfer threads."""

    def __init__(self, node: Node, limit: int | None, channel: Channel, writes: Writes) -> None:
        self._node, self._channel, self._writes = node, channel, writes
        self._manager, monitor = manager_of(node.scheduler), node.monitor
        self._side = PrefillSide(channel.name, (monitor.enforcing and limit) or 1 << 62)
        self._lock = threading.RLock()
        self._live: dict[Room, _Transfer] = {}
        self._sending: Sending | None = None
        if Check.SEALS in monitor.checks:
            from kvfence.guard.sglang import seals

            self._sending = seals.Sending(node)
        if node.ownership:
            node.ownership.on_prefilled = self._judged
        node.aborts.on_end = monitor.hook(self._ended)
        node.ranks.subscribe("stop", self._stop)
        channel.receive, writes.begin = self._receive, self._begin

    def has(self, room: int) -> bool:
        return room in self._live

    def rejection(self, req: Any) -> Reason | None:
        return None

    def admitted(self, req: Any) -> None:
        """A closed room is refused a turn later, since ranks learn of it at different times."""
        room = req.bootstrap_room
        with self._lock:
            self._live[room] = _Transfer(req, judged=self._sending is None)
            if reason := self._side.refusal(room):
                self._run([Stop(room, reason)])

    def _run(self, actions: list[Action]) -> None:
        for action in actions:
            match action:
                case Envelope() if self._writes.follows or not isinstance(action.message, Drained):
                    self._channel.send(action)
                case Stop() if transfer := self._live.get(action.room):
                    self._node.ranks.announce("stop", action.room, transfer.req.rid, action.reason)
                case Forget() if action.room in self._side.closed:
                    # The engine's listener may be using the entry, so it is emptied, not removed.
                    if action.room in self._manager.transfer_infos:
                        self._manager.transfer_infos[action.room] = {}
                case Forget():
                    self._manager.transfer_infos.pop(action.room, None)

    def _stop(self, room: int, rid: str, reason: Reason | None) -> None:
        if (transfer := self._live.get(room)) is None or (req := transfer.req).rid != rid:
            return
        if reason:
            self._node.aborts.refuse(req, reason)
        if self._node.monitor.enforcing and req.disagg_kv_sender is not None:
            req.disagg_kv_sender.abort()

    def _receive(self, envelope: Envelope) -> None:
        with self._lock:
            self._run(self._side.receive(envelope))
            if envelope.room in self._side.closed and (live := self._live.get(envelope.room)):
                self._deliver(live)

    def _ended(self, req: Any, aborted: bool) -> None:
        node, room = self._node, room_of(req)
        tells = node.monitor.enforcing and (node.monitor.settings.admission or req in node.aborts)
        with self._lock:
            if room is None or ((transfer := self._live.get(room)) and transfer.req is not req):
                return  # the room is another's
            self._live.pop(room, None)
            if aborted and tells:
                self._run(self._side.fail(room, node.aborts.to_relay(req)))
            else:
                self._side.finish(room)
            if transfer:
                transfer.judged = True
                self._deliver(transfer)

    def _judged(self, req: Any) -> None:
        with self._lock:
            if (transfer := self._live.get(req.bootstrap_room)) and transfer.req is req:
                transfer.judged = True
                self._deliver(transfer)

    def _deliver(self, transfer: _Transfer) -> None:
        """End the last chunk, if it has landed. A request that is in doubt gets no seal."""
        node, req, seals = self._node, transfer.req, transfer.seals
        if seals is None:
            return
        transfer.seals = None
        in_doubt = req in node.aborts or (node.ownership and req in node.ownership.suspects)
        if in_doubt and node.monitor.enforcing:
            seals = dict.fromkeys(seals, "")
        self._run(self._side.end_chunk(req.bootstrap_room, seals))

    def _begin(self, chunk: Any) -> End | None:
        room = chunk.room
        with self._lock:
            if not self._side.begin_chunk(room):
                return None
            transfer, reserves = self._live.get(room), self._side.reservations(room)
        targets, reading = {}, None
        if transfer and self._manager.request_status.get(room, KVPoll.Failed) != KVPoll.Failed:
            infos = destinations(self._manager, room)
            targets = {rank: (reserves[rank], infos[rank]) for rank in infos.keys() & reserves}
            try:
                if self._sending and targets:
                    reading = self._sending.read(chunk, targets)
                    transfer.token = self._sending.token(chunk)
            except Exception as error:
                self._node.monitor.fail(error)
        return partial(self._end, chunk, transfer, targets, reading)

    def _end(
        self,
        chunk: Any,
        transfer: _Transfer | None,
        targets: dict[Party, tuple[Envelope, Any]],
        reading: "Reading | None",
        landed: bool,
    ) -> None:
        room, seals = chunk.room, dict.fromkeys(targets, "")
        try:
            if self._sending and transfer and landed:
                if reading:
                    reading.add_to(transfer.written)
                for rank, (reserve, _) in targets.items() if chunk.is_last_chunk else ():
                    written = transfer.written.get(rank)
                    seals[rank] = self._sending.seal(transfer.req, reserve, written, transfer.token)
        except Exception as error:
            self._node.monitor.fail(error)
        with self._lock:
            if not landed:
                self._run(self._side.fail_chunk(room))
            elif not (chunk.is_last_chunk and transfer):
                self._run(self._side.end_chunk(room))
            else:
                transfer.seals = seals
                if transfer.judged or not seals or room in self._side.closed:
                    self._deliver(transfer)
