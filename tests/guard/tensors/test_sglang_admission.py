"""Which requests decode lets in, and whom it contacts. The scheduler and sockets are mocks."""

from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

pytest.importorskip("sglang", reason="needs SGLang's Python: make test-guard")

import torch
from sglang.srt.disaggregation.utils import FAKE_BOOTSTRAP_HOST

from kvfence.guard.digest import Digester
from kvfence.guard.errors import GuardError, Reason
from kvfence.guard.monitor import Monitor
from kvfence.guard.settings import read_settings
from kvfence.guard.sglang import aborts, admission, decode, gate, holds, seals
from kvfence.guard.sglang.node import Node
from kvfence.protocol import Open

OWN_SALT, ROOM, LISTED, OTHER = "the warm-up's salt", 7, "prefill.test", "other.test"
SOUND = {"rank_ip": LISTED, "rank_port": 1, "is_dummy": False}


class Half:
    """A decode node's admission, its half of the pair and its aborts, as they are wired."""

    def __init__(self, mode, **variables):
        variables = {f"KVFENCE_GUARD_{name.upper()}": value for name, value in variables.items()}
        self.monitor = Monitor(read_settings({"KVFENCE_GUARD": mode, **variables}))
        self.monitor.fail = Mock(side_effect=AssertionError("a hook broke"))  # and not exit
        self.channel, self.queued, ends = Mock(), [], aborts.Aborts(self.monitor)
        self.channel.name = "decode.test:1"
        node = Mock(monitor=self.monitor, aborts=ends, _own_salt=OWN_SALT)
        node.is_own = partial(Node.is_own, node)
        node.ranks.rank, node.scheduler.max_total_num_tokens = 0, 100
        node.scheduler.request_retirer = None  # as before 1.0
        node.scheduler.output_streamer.stream_output = partial(ends._stream, Mock(), None)
        self.decode = decode.Decode(node, 50, self.channel)
        self.notices = self.decode._notices.send
        self._admission = admission.Admission(node, 50, self.decode, [])

    def add(self, host, salt="a tenant's", tokens=8):
        req = Mock(rid="request", cache_salt=salt, _user_cache_salt=salt, finished_output=False)
        req.bootstrap_host, req.bootstrap_port, req.bootstrap_room = host, 8998, ROOM
        req.origin_input_ids = req.origin_input_ids_unpadded = [1] * tokens
        req.finished_reason = req.to_finish = req.beam_group = None
        self._admission._add(lambda req, is_retracted: self.queued.append(req), req)
        return req

    def reasons(self):
        return [reason for reason in Reason if self.monitor.counters[reason]]


@pytest.fixture(autouse=True)
def no_engine(monkeypatch):
    for module in (admission, decode, aborts):
        monkeypatch.setattr(module, "around", Mock())
    for module, part in ((gate, "Gate"), (holds, "Holds"), (decode, "Notices")):
        monkeypatch.setattr(module, part, Mock())
    monkeypatch.setattr(decode, "receiver_class", Mock())
    monkeypatch.setattr(decode, "is_staged", lambda *_: False)


@pytest.mark.parametrize(("hosts", "host"), [("", OTHER), (LISTED, LISTED)])
def test_an_allowed_host_is_queued_or_told_of_a_refusal(hosts, host):
    half = Half("enforce", prefill_hosts=hosts)
    too_long = half.add(host, tokens=51)
    half.notices.assert_called_once_with(too_long, Reason.TOO_LONG)
    assert [half.add(host)] == half.queued


@pytest.mark.parametrize(("tokens", "reason"), [(8, Reason.PREFILL_HOST), (51, Reason.TOO_LONG)])
def test_another_host_gets_no_pages_and_hears_nothing(tokens, reason):
    half = Half("enforce", prefill_hosts=LISTED)
    finish = half.add(OTHER, tokens=tokens).finished_reason
    assert (finish.status_code, finish.message) == (400, reason.message)
    assert (half.queued, half.decode.has(ROOM)) == ([], False)
    assert half.notices.call_count == half.channel.send.call_count == 0


def test_a_refused_request_is_retired_by_an_engine_that_can():
    half = Half("enforce")
    retirer = half.decode._node.scheduler.request_retirer = Mock()
    too_long = half.add(LISTED, tokens=51)
    assert [half.add(LISTED)] == half.queued
    retirer.retire_unadmitted.assert_called_once_with(too_long)


def test_an_observer_counts_another_host_and_follows_its_transfer():
    half = Half("observe", prefill_hosts=LISTED)
    assert [half.add(OTHER)] == half.queued
    assert (half.reasons(), half.decode.has(ROOM)) == ([Reason.PREFILL_HOST], True)


@pytest.mark.parametrize(
    ("host", "salt", "reasons"),
    [
        (FAKE_BOOTSTRAP_HOST, OWN_SALT, []),
        (None, OWN_SALT, []),
        (FAKE_BOOTSTRAP_HOST, "a tenant's", [Reason.TRANSFER_FIELDS]),
        (OTHER, OWN_SALT, [Reason.PREFILL_HOST]),
    ],
)
def test_only_the_engines_own_requests_skip_admission(host, salt, reasons):
    half = Half("enforce", prefill_hosts=LISTED)
    half.add(host, salt)
    assert (half.reasons(), bool(half.queued)) == (reasons, not reasons)


@pytest.mark.parametrize(("host", "reasons"), [(FAKE_BOOTSTRAP_HOST, []), (LISTED, ["no_seal"])])
def test_the_warm_ups_salt_excuses_no_real_transfer_from_its_seal(host, reasons):
    half = Half("enforce")
    half.decode._gate.passed.return_value = False
    half.decode._gate.failure.return_value = Reason.NO_SEAL
    assert half.decode._arrive(half.add(host, OWN_SALT)) is bool(reasons)
    assert half.reasons() == reasons


def test_the_self_test_finds_a_seal_that_is_not_bound_to_the_salt(monkeypatch):
    digester = Digester(b"key", torch.device("cpu"))
    seals.check_itself(digester)
    monkeypatch.setattr(seals, "salt_of", lambda req: "")
    with pytest.raises(GuardError, match="self-test of the seal's binding"):
        seals.check_itself(digester)


def connected(*ranks):
    half, receiver = Half("enforce"), Mock(bootstrap_room=ROOM, bootstrap_infos=ranks)
    half.decode._enqueue(lambda req: SimpleNamespace(kv_receiver=receiver), half.add(LISTED))
    half.decode._init(Mock(), receiver, 0)
    sent = [(type(call.args[0].message), call.args[0].to) for call in half.channel.send.mock_calls]
    return half.reasons(), receiver.abort.called, sent


def test_a_rank_is_told_that_its_room_is_open():
    assert connected(SOUND) == ([], False, [(Open, f"{LISTED}:1")])


@pytest.mark.parametrize(
    "rank",
    [
        None,
        {"rank_ip": LISTED},
        *(SOUND | {"rank_ip": host} for host in ([], 5, None, "", "\ud800")),
        *(SOUND | {"rank_port": port} for port in (None, "x", 1e999, -1, 1 << 16)),
    ],
    ids=ascii,
)
def test_a_malformed_rank_ends_the_request_and_not_the_engine(rank):
    assert connected(SOUND, rank) == ([Reason.TRANSFER_FIELDS], True, [])
