"""When a prefill rank's chunk has landed, and which messages a node believes."""

import queue
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

pytest.importorskip("sglang", reason="needs SGLang's Python: make test-guard")

from sglang.srt.disaggregation.base import KVPoll

from kvfence.guard.handover import Envelope
from kvfence.guard.monitor import Monitor
from kvfence.guard.settings import Mode, Settings
from kvfence.guard.sglang import channel, writes
from kvfence.guard.sglang.channel import Channel
from kvfence.protocol import Abort

PREFILL, DECODE, ROOM, CLOSED = "::1:1", "decode:2", 7, 8
ABORT = Envelope(Abort(0, PREFILL), ROOM, "attempt", PREFILL, DECODE)


class Manager:
    """A transfer manager whose thread is the test's."""

    def __init__(self):
        self.status, self.ends = {}, []
        self.update_status = self.status.__setitem__
        followed = writes.Writes()
        followed.attach(self)
        followed.begin = lambda chunk: None if chunk.room == CLOSED else self.ends.append
        self.chunks = self.transfer_worker(queue.Queue())

    def transfer_worker(self, queue):
        return queue

    def send_kvcache(self, status):
        return status

    send_kvcache_slice = maybe_send_extra = send_aux = poison_deferred_ack_room = send_kvcache

    def _await_handles(self, handles, *, failure_seen):
        return handles == "settled", failure_seen

    def take(self, room):
        self.chunks.put(SimpleNamespace(room=room))
        self.chunks.get()


def manager(monkeypatch, transport):
    monkeypatch.setattr(writes, "CommonKVManager", type("Common", (), {}))
    return type(f"{transport}KVManager", (Manager,), {})()


def test_a_closed_rooms_chunk_is_failed_before_the_engine_sees_it(monkeypatch):
    rank = manager(monkeypatch, "Mooncake")
    rank.take(CLOSED)
    rank.take(ROOM)
    assert (rank.status, rank.ends) == ({CLOSED: KVPoll.Failed}, [])


@pytest.mark.parametrize(
    ("transport", "write", "landed"),
    [
        ("Mooncake", lambda rank: rank.send_kvcache(0), True),
        ("Mooncake", lambda rank: rank.send_kvcache(-1), False),
        ("Mooncake", lambda rank: rank.maybe_send_extra(-1), False),
        ("Mooncake", lambda rank: rank.send_aux(-1), False),
        ("Nixl", lambda rank: rank._await_handles("settled", failure_seen=False), True),
        ("Nixl", lambda rank: rank._await_handles("settled", failure_seen=True), False),
        ("Nixl", lambda rank: rank._await_handles("running", failure_seen=False), False),
        ("Nixl", lambda rank: rank.poison_deferred_ack_room(ROOM), False),
    ],
)
def test_a_chunk_ends_when_its_thread_takes_the_next(monkeypatch, transport, write, landed):
    rank = manager(monkeypatch, transport)
    rank.take(ROOM)
    write(rank)
    assert rank.ends == []
    rank.take(ROOM)
    rank.take(ROOM)
    assert rank.ends == [landed, True]


@pytest.mark.parametrize(
    ("key", "name", "believed"),
    [(b"key", PREFILL, [ABORT]), (b"other", PREFILL, []), (b"key", "::1:3", [])],
)
def test_a_message_needs_the_key_and_the_right_rank(monkeypatch, key, name, believed):
    wire, received = [], []
    socket = SimpleNamespace(send_multipart=lambda frames, flags: wire.append(frames))
    receiver = SimpleNamespace(
        _connect_to_bootstrap_server=lambda bootstrap_info: (socket, nullcontext())
    )
    monkeypatch.setattr(channel, "CommonKVReceiver", receiver)
    monkeypatch.setattr(channel, "around", lambda *hook: None)
    decode, prefill = (Channel(Monitor(Settings(Mode.ENFORCE, each))) for each in (b"key", key))
    prefill.name, prefill.receive = name, received.append
    decode.send(ABORT)
    assert prefill.takes(wire[0])
    assert received == believed
    assert not prefill.takes([b"ABORT", b"7", b"decode", b"2"])
