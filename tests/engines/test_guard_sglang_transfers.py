"""Seals and holds on SGLang 1.0.1, over each transport and between unlike halves."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from kvfence.guard.errors import Reason
from lab import sglang
from tests.engines.calls import call, until
from tests.engines.sglang_rig import Rig, assert_refused, rigged

pytestmark = pytest.mark.engine

PREFILL_POOL, PROMPT, CHUNK = 512, 200, 128
ADMIN_KEY = "only-for-this-test"


def pair(
    model="tiny-llama", modes=(), prefill=(), decode=(), settings=None, guard="enforce", **options
):
    return rigged(
        sglang.pair,
        "1.0.1",
        guard,
        settings,
        model=model,
        fork=True,
        modes=modes,
        prefill_modes=prefill,
        decode_modes=decode,
        prefill_pool=PREFILL_POOL,
        prefill_flags=[f"--chunked-prefill-size={CHUNK}"],
        **options,
    )


class Admitted:
    def test_a_prompt_past_prefills_pool_ends_both_halves(self, rig):
        for half in rig.send(PREFILL_POOL + 100).halves.values():
            assert_refused(half.result(), Reason.TOO_LONG)
        assert rig.send(PROMPT).reply.status == 200


class Sealed(Admitted):
    buffers = ("kv",)
    first_rank = ()  # the fields that send a request there

    def test_sound_transfers_are_verified(self, rig):
        verified = rig.requests("verified")
        sent = [rig.send(prompt) for prompt in (1, 24, CHUNK, PROMPT)]
        assert [each.reply.status for each in sent] == 4 * [200]
        assert rig.requests("verified") == verified + 4
        assert rig.figure("violations_total") == 0

    def test_a_flipped_bit_in_each_kind_of_buffer_is_refused(self, rig):
        for kind in self.buffers:
            rig.mailbox.put("flip", kind=kind)
            assert_refused(rig.send(PROMPT, **dict(self.first_rank)).reply, Reason.BAD_SEAL)
            rig.mailbox.wait("flipped")
        assert rig.send(PROMPT).reply.status == 200

    def test_an_aborted_transfer_is_held_until_its_write_has_landed(self, rig):
        rig.abort(rig.send_delayed(PROMPT))
        until(lambda: rig.figure("held_slots") >= PROMPT, "the hold", 20)
        rig.land()
        until(lambda: rig.figure("held_slots") == 0, "the acknowledgement", 20)
        assert rig.send(PROMPT).reply.status == 200


class TestLlamaMooncake(Sealed):
    rig = pair()


class TestRetraction:
    rig = pair(decode_flags=[f"--admin-api-key={ADMIN_KEY}"])

    def test_a_retracted_request_is_sealed_again(self, rig):
        verified, sent = rig.requests("verified"), rig.send(24, 400)
        until(lambda: rig.requests("verified") > verified, "the first transfer", 20)
        for path, body in ("/pause_generation", {"mode": "retract"}), ("/continue_generation", {}):
            assert call(rig.cluster.nodes["decode"] + path, body, key=ADMIN_KEY).status == 200
        assert (sent.reply.status, rig.requests("verified")) == (200, verified + 2)


class TestLlamaNixl(Sealed):
    rig = pair(modes=["nixl"])


class TestLlamaOneToTwo(Sealed):
    rig = pair(decode=["tp2"])

    def test_a_flipped_bit_on_the_second_rank_is_refused(self, rig):
        rig.mailbox.put("flip@1")
        assert_refused(rig.send(PROMPT).reply, Reason.BAD_SEAL)


class TestLlamaTwoToOne(Sealed):
    rig = pair(prefill=["tp2"])


class TestLlamaNixlTwoToOne(Sealed):
    rig = pair(modes=["nixl"], prefill=["tp2"])


class TestGptOssOneToTwo(Sealed):
    buffers, rig = ("kv", "window"), pair("tiny-gpt-oss", decode=["tp2"])


class TestQwen3NextTwoToOne(Sealed):
    buffers, rig = ("kv", "state"), pair("tiny-qwen3-next", prefill=["tp2"])


class TestMlaTwoToOne(Sealed):
    rig = pair("tiny-mla", prefill=["tp2"])


class TestMlaDataParallelDecode(Sealed):
    first_rank = (("routed_dp_rank", 0),)
    # A CPU has no all-to-all.
    rig = pair("tiny-mla", decode=["dp2"], decode_flags=["--no-enable-tp-lm-head-all-to-all"])


class TestLlamaPipelinedPrefill(Sealed):
    rig = pair(prefill=["pp2"])


class TestGlm5DraftOnDecodeOnly(Sealed):
    buffers, rig = ("kv",), pair("tiny-glm5", decode=["mtp"])


class TestAdmissionAlone(Admitted):
    rig = pair("tiny-gpt-oss", ["nixl"], settings={"checks": "admission"})


class TestHalfGuarded:
    rig, unguarded = pair(modes=["nixl"]), pair(modes=["nixl"], guard=None)

    @pytest.fixture
    def crossed(self):
        def cross(prefill, decode):
            nodes = {**decode.cluster.nodes, "prefill": prefill.cluster.nodes["prefill"]}
            return Rig(replace(decode.cluster, nodes=nodes), decode.mailbox, threads)

        with ThreadPoolExecutor() as threads:
            yield cross

    def test_a_decode_with_no_guard_is_served(self, rig, unguarded, crossed):
        assert crossed(rig, unguarded).send(PROMPT).reply.status == 200

    def test_a_prefill_with_no_guard_is_refused_and_nothing_is_held(self, rig, unguarded, crossed):
        assert_refused(crossed(unguarded, rig).send(PROMPT).reply, Reason.NO_SEAL)
        assert rig.figure("held_slots") == 0
