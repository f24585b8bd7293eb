"""When a prefill rank acknowledges an abort, and which messages a node believes."""

import queue
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

pytest.importorskip("sglang", reason="needs SGLang's Python: make test-guard")

from sglang.srt.disaggregation.base import KVPoll

from kvfence.guard.monitor import Monitor
from kvfence.guard.settings import Mode, Settings
from kvfence.guard.sglang import channel, writes
from kvfence.guard.sglang.channel import Channel, Kind, Message

PREFILL, DECODE, ROOM = ("prefill", 1), ("decode", 2), 7
ABORT = Message(Kind.ABORT, ROOM, "attempt", PREFILL, DECODE)
DRAINED = ABORT.answer(Kind.DRAINED)


@pytest.fixture
def rank(monkeypatch):
    """A transfer manager whose thread is the test's."""

    class Manager:
        def __init__(self):
            self.transfer_infos, self.status, self.sent = {ROOM: {"session": "pages"}}, {}, []
            self.update_status = self.status.__setitem__
            self.writes = writes.Writes(SimpleNamespace(send=self.sent.append))
            self.chunks = self.transfer_worker(queue.Queue())

        def transfer_worker(self, queue):
            return queue

        def send_kvcache(self, status):
            return status

        send_kvcache_slice = send_aux = send_kvcache

        def take(self, room):
            self.chunks.put(SimpleNamespace(room=room))
            self.chunks.get()

    monkeypatch.setattr(writes, "MooncakeKVManager", Manager)
    return Manager()


def test_an_abort_that_comes_first_is_answered_and_remembered(rank):
    rank.writes.abort(ABORT)
    assert (rank.sent, rank.transfer_infos[ROOM]) == ([DRAINED], {})
    rank.take(ROOM)
    rank.take(ROOM + 1)
    assert rank.status == {ROOM: KVPoll.Failed}


@pytest.mark.parametrize(("status", "answers"), [(0, [DRAINED]), (-1, [])])
def test_the_answer_waits_for_a_write_and_never_follows_a_failed_one(rank, status, answers):
    rank.take(ROOM)
    rank.writes.abort(ABORT)
    rank.send_kvcache(status)
    assert rank.sent == []
    rank.take(ROOM + 1)
    assert rank.sent == answers
    rank.writes.abort(ABORT)
    assert rank.sent == 2 * answers


@pytest.mark.parametrize(
    ("key", "address", "believed"),
    [(b"key", PREFILL, [ABORT]), (b"other", PREFILL, []), (b"key", ("prefill", 3), [])],
)
def test_a_message_needs_the_key_and_the_right_rank(monkeypatch, key, address, believed):
    wire, received = [], []
    socket = SimpleNamespace(send_multipart=lambda frames, flags: wire.append(frames))
    receiver = SimpleNamespace(
        _connect_to_bootstrap_server=lambda bootstrap_info: (socket, nullcontext())
    )
    monkeypatch.setattr(channel, "CommonKVReceiver", receiver)
    monkeypatch.setattr(channel, "around", lambda *hook: None)
    decode, prefill = (Channel(Monitor(Settings(Mode.ENFORCE, each))) for each in (b"key", key))
    prefill.address, prefill.receive = address, received.append
    decode.send(ABORT)
    assert prefill.takes(wire[0])
    assert received == believed
    assert not prefill.takes([b"ABORT", b"7", b"decode", b"2"])
