"""The guard on a real NIXL pair. Each fault is also run without it. Use -s for the figures."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from kvfence.guard.errors import Reason
from kvfence.guard.vllm.seals import FIELD
from lab import vllm
from lab.workload import greedy, mixed
from tests.engines.guard_vllm import (
    BLOCK,
    changed_while_decoding,
    complete,
    eventually,
    hook_share,
    send,
    started,
    words,
)

pytestmark = pytest.mark.engine

LENGTH = 2 * BLOCK + 6
RESTART_STATUS = 75


def prefill(lab, prompt, salt):
    """The first half of what a router does. Returns the fields that it would hand to decode."""
    fields = {"do_remote_decode": True, "do_remote_prefill": False}
    answer = complete(lab.nodes["prefill"], prompt, salt, 1, kv_transfer_params=fields)
    return answer.json["kv_transfer_params"]


def decode(lab, prompt, salt, fields=None, **more):
    return complete(lab.nodes["decode"], prompt, salt, kv_transfer_params=fields, **more)


def in_use(lab, node):
    return lab.figure(node, "vllm:kv_cache_usage_perc")


def swapped(lab):
    """Decode gets b's prompt with a's transfer. Then b asks again, and a asks at last."""
    of_a, of_b = words("a", LENGTH), words("b", LENGTH)
    true_a, true_b = (decode(lab, prompt, "reference").reply for prompt in (of_a, of_b))
    fields = prefill(lab, of_a, "a")
    answer = decode(lab, of_b, "b", fields)
    time.sleep(1)  # for a notice to reach prefill, if one was sent
    pinned = in_use(lab, "prefill") > 0
    again = decode(lab, of_b, "b")
    return SimpleNamespace(
        answer=answer,
        pinned=pinned,
        again=again,
        own=decode(lab, of_a, "a", fields),
        true_a=true_a,
        true_b=true_b,
    )


def flipped(lab):
    prompt = words("flipped", LENGTH)
    lab.mailbox.put("flip")
    answer = complete(lab.url, prompt, "a")
    lab.mailbox.wait("flipped")
    return answer, decode(lab, prompt, "a")


def abort_a_stalled_pull(lab, seed, length):
    prompt = words(seed, length)
    fields = prefill(lab, prompt, "a")
    lab.mailbox.put("stall")
    with pytest.raises(TimeoutError):
        decode(lab, prompt, "a", fields, timeout=1)
    lab.mailbox.wait("stalled")


def is_close(reply, truth):
    return reply[0] == truth[0] and reply[1] == pytest.approx(truth[1], abs=1e-3)


@pytest.fixture(scope="module")
def unguarded(tmp_path_factory):
    with started(vllm.pair, tmp_path_factory, None) as lab:
        return SimpleNamespace(greedy=greedy(lab.url), swapped=swapped(lab), flipped=flipped(lab))


class TestUnguarded:
    def test_decode_answers_from_another_requests_transfer_and_caches_it(self, unguarded):
        run = unguarded.swapped
        print(f"\nunguarded: {run.answer.status}, then {run.again.cached} tokens of it cached")
        assert run.answer.status == 200
        assert not is_close(run.answer.reply, run.true_b)
        assert run.again.cached == 2 * BLOCK
        assert not is_close(run.again.reply, run.true_b)
        assert not run.pinned

    def test_a_flipped_byte_is_served_and_cached(self, unguarded):
        answer, again = unguarded.flipped
        assert (answer.status, again.cached) == (200, 2 * BLOCK)


class TestGuarded:
    @pytest.fixture(scope="class")
    @classmethod
    def lab(cls, tmp_path_factory):
        settings = {"hold_seconds": 1, "quarantine_budget": 0.25}
        with started(vllm.pair, tmp_path_factory, "enforce", **settings) as lab:
            yield lab

    @pytest.fixture(autouse=True)
    def _no_block_is_lost(self, lab):
        assert eventually(lambda: in_use(lab, "decode") == 0)

    @pytest.mark.parametrize("length", [1, BLOCK - 1, BLOCK, BLOCK + 1, 5 * BLOCK])
    def test_a_sound_transfer_is_verified(self, lab, length):
        prompt, before = words("sound", length), lab.guard("decode", 'requests_total{outcome="ver')
        assert complete(lab.url, prompt, "a").status == 200
        assert complete(lab.url, prompt, "a", stream=True).status == 200  # after a local prefix
        assert lab.guard("decode", 'requests_total{outcome="ver') == before + 2
        assert lab.guard("decode", "violations_total") == 0

    def test_another_requests_transfer_is_refused_and_nothing_of_it_is_cached(self, lab):
        run = swapped(lab)
        print(f"\nguarded: {run.answer.status}, then {run.again.cached} tokens of it cached")
        assert run.answer.refused(Reason.BAD_SEAL)
        assert run.again.cached == 0
        assert is_close(run.again.reply, run.true_b)
        assert run.pinned
        assert is_close(run.own.reply, run.true_a)
        assert eventually(lambda: in_use(lab, "prefill") == 0, 5)

    @pytest.mark.parametrize("stream", [False, True])
    def test_bad_fields_are_refused_and_free_nothing(self, lab, stream):
        prompt = words(f"fields {stream}", LENGTH)
        fields = prefill(lab, prompt, "a")
        seal, blocks = fields[FIELD], fields["remote_block_ids"]
        for reason, salt, text, changes in [
            (Reason.NO_SEAL, "a", prompt, {FIELD: None}),
            (Reason.NO_SEAL, "a", prompt, {FIELD: 7}),
            (Reason.NO_SEAL, "a", prompt, {FIELD: seal[:-4]}),
            (Reason.NO_SEAL, "a", prompt, {FIELD: "1.é"}),
            (Reason.BAD_SEAL, "b", prompt, {}),
            (Reason.BAD_SEAL, None, prompt, {}),
            (Reason.BAD_SEAL, "a", words("else", LENGTH), {}),
            (Reason.BAD_SEAL, "a", prompt, {"remote_block_ids": [blocks[0][::-1]]}),
            (Reason.BAD_SEAL, "a", prompt, {"remote_block_ids": None}),
            (Reason.TRANSFER_FIELDS, "a", prompt, {"do_remote_decode": True}),
        ]:
            answer = decode(lab, text, salt, fields | changes, stream=stream)
            assert answer.refused(reason), (changes, answer)
        assert decode(lab, prompt, "b", fields, tokens=600).status == 400  # by vLLM itself
        time.sleep(1)
        assert in_use(lab, "prefill") > 0
        assert decode(lab, prompt, "a", fields, stream=stream).status == 200

    def test_a_request_that_decode_rejects_ends_on_prefill_too(self, lab):
        prompt = words("rejected", LENGTH)
        assert decode(lab, prompt, "a", prefill(lab, prompt, "a"), tokens=600).status == 400
        assert eventually(lambda: in_use(lab, "prefill") == 0, 5)

    def test_a_flipped_byte_is_refused(self, lab):
        answer, again = flipped(lab)
        print(f"\nguarded: {answer.status} from the router, then {again.cached} tokens cached")
        assert answer.refused(Reason.BAD_SEAL)
        assert again.cached == 0
        assert eventually(lambda: in_use(lab, "prefill") == 0, 5)
        assert complete(lab.url, words("flipped", LENGTH), "a").status == 200

    def test_a_failed_pull_is_neither_verified_nor_cached(self, lab):
        prompt, before = words("failed", LENGTH), lab.guard("decode", "requests_total")
        fields = prefill(lab, prompt, "a")
        lab.mailbox.put("fail")
        assert decode(lab, prompt, "a", fields).status == 500  # vLLM's own answer
        assert lab.guard("decode", "requests_total") == before
        assert decode(lab, prompt, "a").cached == 0

    def test_a_transfer_whose_blocks_went_to_others_is_refused(self, lab):
        prompt = words("late", BLOCK - 2)  # under a block, so prefill gives it out again at once
        fields = prefill(lab, prompt, "a")
        assert decode(lab, prompt, "a", fields).status == 200
        assert eventually(lambda: in_use(lab, "prefill") == 0, 5)
        assert complete(lab.nodes["prefill"], words("next", BLOCK - 2), "b", 1).status == 200
        assert decode(lab, prompt, "a", fields, stream=True).refused(Reason.BAD_SEAL)

    def test_the_sweep_finds_a_byte_that_changes_after_the_seal(self, lab):
        answer, _, again = changed_while_decoding(lab, "a")
        assert answer.refused(Reason.OVERWRITTEN)
        assert again.status == 200

    def test_greedy_replies_equal_the_unguarded(self, lab, unguarded):
        assert greedy(lab.url) == unguarded.greedy

    def test_a_mixed_load_raises_no_alarm(self, lab):
        before = [lab.guard(node, "violations_total") for node in lab.nodes]
        result = mixed(lab.url, prefix=BLOCK, concurrency=16)
        print(f"\n{dict(result.outcomes)} in {result.seconds:.0f} s, {result.cached_tokens} cached")
        print(f"{lab.figure('decode', 'vllm:num_preemptions_total'):.0f} preemptions on decode")
        print(*(hook_share(lab, node) for node in lab.nodes), sep="\n")
        assert result.outcomes.keys() == {"ok", "aborted"}, result.errors
        assert result.outcomes.total() == 500
        assert [lab.guard(node, "violations_total") for node in lab.nodes] == before

    def test_an_aborted_pulls_blocks_come_back_when_its_read_ends(self, lab):
        abort_a_stalled_pull(lab, "held", LENGTH)
        assert eventually(lambda: lab.guard("decode", "quarantined_slots") == 3 * BLOCK)
        send(lab.nodes["decode"], "/reset_prefix_cache", {})
        assert decode(lab, words("meanwhile", 8), "b").status == 200
        assert eventually(lambda: in_use(lab, "decode") == pytest.approx(3 / 19))
        assert send(lab.nodes["decode"], "/health").status == 200
        lab.mailbox.put("resume")
        assert eventually(lambda: lab.guard("decode", "held_slots") == 0)
        assert eventually(lambda: in_use(lab, "decode") == 0)

    def test_past_the_budget_decode_drains_and_ends(self, lab):
        url = lab.nodes["decode"]
        with ThreadPoolExecutor() as pool:
            running = pool.submit(decode, lab, words("running", 8), "b", tokens=200)
            abort_a_stalled_pull(lab, "lost", 5 * BLOCK)
            assert eventually(lambda: send(url, "/health").status == 503)
            assert decode(lab, words("turned away", 8), "b").refused(Reason.DRAINING)
            assert running.result().status == 200
        pid = int(re.search(r"Started server process \[(\d+)\]", lab.log("decode"))[1])
        peek = os.WEXITED | os.WNOHANG | os.WNOWAIT  # the lab's supervisor reaps it
        assert eventually(lambda: os.waitid(os.P_PID, pid, peek), 40)
        assert os.waitid(os.P_PID, pid, peek).si_status == RESTART_STATUS


def test_three_ranks_under_the_asynchronous_scheduler(tmp_path_factory):
    setup = {"flags": ["--tensor-parallel-size=3"], "env": {"LAB_ASYNC": "1"}}
    with started(vllm.pair, tmp_path_factory, "enforce", **setup) as lab:
        assert "ranks=3 scheduler=async" in lab.log("decode")
        # Six ranks that spin on two cores take half a minute over a step.
        assert complete(lab.url, words("sound", BLOCK + 1), "a", 1, timeout=300).status == 200
        assert lab.guard("decode", 'requests_total{outcome="verified"}') == 1
        lab.mailbox.put("flip")  # on the one rank that takes the order
        answer = complete(lab.url, words("flipped", BLOCK + 1), "a", 1, timeout=300)
        assert answer.refused(Reason.BAD_SEAL)
        assert lab.guard("decode", "violations_total") == 1


def test_an_observer_counts_and_changes_nothing(tmp_path_factory):
    with started(vllm.pair, tmp_path_factory, "observe") as lab:
        assert complete(lab.url, words("sound", LENGTH), "a").status == 200
        assert lab.guard("decode", 'requests_total{outcome="verified"}') == 1
        answer, again = flipped(lab)
        assert (answer.status, again.cached) == (200, 2 * BLOCK)
        assert swapped(lab).answer.status == 200
        assert lab.guard("decode", 'violations_total{reason="bad_seal"}') >= 2
        assert lab.guard("decode", 'requests_total{outcome="refused"}') == 0
