"""The guard on a real NIXL pair. Each fault is also run without it. Use -s for the figures."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from kvfence.guard.errors import Reason
from kvfence.guard.vllm.seals import FIELD
from lab import vllm
from lab.workload import greedy, mixed
from tests.engines.calls import call, until
from tests.engines.vllm_rig import (
    BLOCK,
    changed_while_decoding,
    complete,
    generated,
    hook_share,
    tiny,
    words,
)

pytestmark = pytest.mark.engine

LENGTH = 2 * BLOCK + 6
RESTART_STATUS = 75


def prefill(rig, prompt, salt):
    """The first half of what a router does. Returns the fields that it would hand to decode."""
    fields = {"do_remote_decode": True, "do_remote_prefill": False}
    answer = complete(rig.nodes["prefill"], prompt, salt, 1, kv_transfer_params=fields)
    return answer.json["kv_transfer_params"]


def decode(rig, prompt, salt, fields=None, **more):
    return complete(rig.nodes["decode"], prompt, salt, kv_transfer_params=fields, **more)


def swapped(rig):
    """Decode gets b's prompt with a's transfer. Then b asks again, and a asks at last."""
    of_a, of_b = words("a", LENGTH), words("b", LENGTH)
    true_a, true_b = (generated(decode(rig, prompt, "reference")) for prompt in (of_a, of_b))
    fields = prefill(rig, of_a, "a")
    answer = decode(rig, of_b, "b", fields)
    time.sleep(1)  # for a notice to reach prefill, if one was sent
    pinned = rig.in_use("prefill") > 0
    again = decode(rig, of_b, "b")
    return SimpleNamespace(
        answer=answer,
        pinned=pinned,
        again=again,
        own=decode(rig, of_a, "a", fields),
        true_a=true_a,
        true_b=true_b,
    )


def flipped(rig):
    prompt = words("flipped", LENGTH)
    rig.mailbox.put("flip")
    answer = complete(rig.url, prompt, "a")
    rig.mailbox.wait("flipped")
    return answer, decode(rig, prompt, "a")


def abort_a_stalled_pull(rig, seed, length):
    prompt = words(seed, length)
    fields = prefill(rig, prompt, "a")
    rig.mailbox.put("stall")
    with pytest.raises(TimeoutError):
        decode(rig, prompt, "a", fields, timeout=1)
    rig.mailbox.wait("stalled")


def is_close(answer, truth):
    reply = generated(answer)
    return reply[0] == truth[0] and reply[1] == pytest.approx(truth[1], abs=1e-3)


@pytest.fixture(scope="module")
def unguarded(tmp_path_factory):
    with tiny(vllm.pair, tmp_path_factory, None) as rig:
        return SimpleNamespace(greedy=greedy(rig.url), swapped=swapped(rig), flipped=flipped(rig))


class TestUnguarded:
    def test_decode_answers_from_another_requests_transfer_and_caches_it(self, unguarded):
        run = unguarded.swapped
        print(f"\nunguarded: {run.answer.status}, then {run.again.cached} tokens of it cached")
        assert run.answer.status == 200
        assert not is_close(run.answer, run.true_b)
        assert run.again.cached == 2 * BLOCK
        assert not is_close(run.again, run.true_b)
        assert not run.pinned

    def test_a_flipped_byte_is_served_and_cached(self, unguarded):
        answer, again = unguarded.flipped
        assert (answer.status, again.cached) == (200, 2 * BLOCK)


class TestGuarded:
    @pytest.fixture(scope="class")
    @classmethod
    def rig(cls, tmp_path_factory):
        settings = {"hold_seconds": 1, "quarantine_budget": 0.25}
        with tiny(vllm.pair, tmp_path_factory, "enforce", **settings) as rig:
            yield rig

    @pytest.fixture(autouse=True)
    def _no_block_is_lost(self, rig):
        rig.wait_empty("decode")

    @pytest.mark.parametrize("length", [1, BLOCK - 1, BLOCK, BLOCK + 1, 5 * BLOCK])
    def test_a_sound_transfer_is_verified(self, rig, length):
        prompt, before = words("sound", length), rig.guard("decode", 'requests_total{outcome="ver')
        assert complete(rig.url, prompt, "a").status == 200
        assert complete(rig.url, prompt, "a", stream=True).status == 200  # after a local prefix
        assert rig.guard("decode", 'requests_total{outcome="ver') == before + 2
        assert rig.guard("decode", "violations_total") == 0

    def test_another_requests_transfer_is_refused_and_nothing_of_it_is_cached(self, rig):
        run = swapped(rig)
        print(f"\nguarded: {run.answer.status}, then {run.again.cached} tokens of it cached")
        assert run.answer.refused(Reason.BAD_SEAL)
        assert run.again.cached == 0
        assert is_close(run.again, run.true_b)
        assert run.pinned
        assert is_close(run.own, run.true_a)
        rig.wait_empty("prefill", 5)

    @pytest.mark.parametrize("stream", [False, True])
    def test_bad_fields_are_refused_and_free_nothing(self, rig, stream):
        prompt = words(f"fields {stream}", LENGTH)
        fields = prefill(rig, prompt, "a")
        seal, blocks = fields[FIELD], fields["remote_block_ids"]
        for reason, salt, text, changes in [
            (Reason.NO_SEAL, "a", prompt, {FIELD: None}),
            (Reason.NO_SEAL, "a", prompt, {FIELD: 7}),
            (Reason.NO_SEAL, "a", prompt, {FIELD: seal[:-4]}),
            (Reason.NO_SEAL, "a", prompt, {FIELD: "2.é"}),
            (Reason.MIXED_PAIR, "a", prompt, {FIELD: "1" + seal[1:]}),
            (Reason.BAD_SEAL, "b", prompt, {}),
            (Reason.BAD_SEAL, None, prompt, {}),
            (Reason.BAD_SEAL, "a", words("else", LENGTH), {}),
            (Reason.BAD_SEAL, "a", prompt, {"remote_block_ids": [blocks[0][::-1]]}),
            (Reason.BAD_SEAL, "a", prompt, {"remote_block_ids": None}),
            (Reason.TRANSFER_FIELDS, "a", prompt, {"do_remote_decode": True}),
        ]:
            answer = decode(rig, text, salt, fields | changes, stream=stream)
            assert answer.refused(reason), (changes, answer)
        assert decode(rig, prompt, "b", fields, tokens=600).status == 400  # by vLLM itself
        time.sleep(1)
        assert rig.in_use("prefill") > 0
        assert decode(rig, prompt, "a", fields, stream=stream).status == 200

    def test_a_request_that_decode_rejects_ends_on_prefill_too(self, rig):
        prompt = words("rejected", LENGTH)
        assert decode(rig, prompt, "a", prefill(rig, prompt, "a"), tokens=600).status == 400
        rig.wait_empty("prefill", 5)

    def test_a_flipped_byte_is_refused(self, rig):
        answer, again = flipped(rig)
        print(f"\nguarded: {answer.status} from the router, then {again.cached} tokens cached")
        assert answer.refused(Reason.BAD_SEAL)
        assert again.cached == 0
        rig.wait_empty("prefill", 5)
        assert complete(rig.url, words("flipped", LENGTH), "a").status == 200

    def test_a_failed_pull_is_neither_verified_nor_cached(self, rig):
        prompt, before = words("failed", LENGTH), rig.guard("decode", "requests_total")
        fields = prefill(rig, prompt, "a")
        rig.mailbox.put("fail")
        assert decode(rig, prompt, "a", fields).status == 500  # vLLM's own answer
        assert rig.guard("decode", "requests_total") == before
        assert decode(rig, prompt, "a").cached == 0

    def test_a_transfer_whose_blocks_went_to_others_is_refused(self, rig):
        prompt = words("late", BLOCK - 2)  # under a block, so prefill gives it out again at once
        fields = prefill(rig, prompt, "a")
        assert decode(rig, prompt, "a", fields).status == 200
        rig.wait_empty("prefill", 5)
        assert complete(rig.nodes["prefill"], words("next", BLOCK - 2), "b", 1).status == 200
        assert decode(rig, prompt, "a", fields, stream=True).refused(Reason.BAD_SEAL)

    def test_the_sweep_finds_a_byte_that_changes_after_the_seal(self, rig):
        answer, _, again = changed_while_decoding(rig, "a")
        assert answer.refused(Reason.OVERWRITTEN)
        assert again.status == 200

    def test_greedy_replies_equal_the_unguarded(self, rig, unguarded):
        assert greedy(rig.url) == unguarded.greedy

    def test_a_mixed_load_raises_no_alarm(self, rig):
        before = [rig.guard(node, "violations_total") for node in rig.nodes]
        result = mixed(rig.url, prefix=BLOCK, concurrency=16)
        print(f"\n{dict(result.outcomes)} in {result.seconds:.0f} s, {result.cached_tokens} cached")
        print(f"{rig.figure('decode', 'vllm:num_preemptions_total'):.0f} preemptions on decode")
        print(*(hook_share(rig, node) for node in rig.nodes), sep="\n")
        assert result.outcomes.keys() == {"ok", "aborted"}, result.errors
        assert result.outcomes.total() == 500
        assert [rig.guard(node, "violations_total") for node in rig.nodes] == before

    def test_an_aborted_pulls_blocks_come_back_when_its_read_ends(self, rig):
        abort_a_stalled_pull(rig, "held", LENGTH)
        until(lambda: rig.guard("decode", "quarantined_slots") == 3 * BLOCK, "the quarantine", 20)
        call(rig.nodes["decode"] + "/reset_prefix_cache", {})
        assert decode(rig, words("meanwhile", 8), "b").status == 200
        until(
            lambda: rig.in_use("decode") == pytest.approx(3 / 19),
            "all but the held blocks to be free",
            20,
        )
        assert call(rig.nodes["decode"] + "/health").status == 200
        rig.mailbox.put("resume")
        until(lambda: rig.guard("decode", "held_slots") == 0, "the hold to end", 20)
        rig.wait_empty("decode")

    def test_past_the_budget_decode_drains_and_ends(self, rig):
        url = rig.nodes["decode"]
        with ThreadPoolExecutor() as pool:
            running = pool.submit(decode, rig, words("running", 8), "b", tokens=400)
            abort_a_stalled_pull(rig, "lost", 5 * BLOCK)
            until(lambda: call(url + "/health").status == 503, "the budget to trip", 20)
            assert decode(rig, words("turned away", 8), "b").refused(Reason.DRAINING)
            assert running.result().status == 200
        peek = os.WEXITED | os.WNOHANG | os.WNOWAIT  # the rig's supervisor reaps it
        end = until(lambda: os.waitid(os.P_ALL, 0, peek), "decode to end", 40)
        assert end.si_status == RESTART_STATUS


def test_two_ranks_under_the_asynchronous_scheduler(tmp_path_factory):
    setup = {"flags": ["--tensor-parallel-size=2"], "env": {"LAB_ASYNC": "1"}}
    with tiny(vllm.pair, tmp_path_factory, "enforce", **setup) as rig:
        assert "ranks=2 scheduler=async" in rig.log("decode")
        assert complete(rig.url, words("sound", BLOCK + 1), "a", 1, timeout=300).status == 200
        assert rig.guard("decode", 'requests_total{outcome="verified"}') == 1
        rig.mailbox.put("flip")  # on the one rank that takes the order
        answer = complete(rig.url, words("flipped", BLOCK + 1), "a", 1, timeout=300)
        assert answer.refused(Reason.BAD_SEAL)
        assert rig.guard("decode", "violations_total") == 1


def test_an_observer_counts_and_changes_nothing(tmp_path_factory):
    with tiny(vllm.pair, tmp_path_factory, "observe") as rig:
        assert complete(rig.url, words("sound", LENGTH), "a").status == 200
        assert rig.guard("decode", 'requests_total{outcome="verified"}') == 1
        answer, again = flipped(rig)
        assert (answer.status, again.cached) == (200, 2 * BLOCK)
        assert swapped(rig).answer.status == 200
        assert rig.guard("decode", 'violations_total{reason="bad_seal"}') >= 2
        assert rig.guard("decode", 'requests_total{outcome="refused"}') == 0
