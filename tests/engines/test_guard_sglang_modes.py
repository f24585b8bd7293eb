"""The guard on SGLang in other modes than the lab's own, and on refusals by one half alone."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest

from kvfence.guard.errors import Reason
from lab import sglang, workload
from lab.sglang import nodes
from tests.engines import sglang_trials as trials
from tests.engines.calls import call, until
from tests.engines.sglang_rig import TINY, assert_refused, rigged

pytestmark = pytest.mark.engine

POOL, REQUESTS = 256, 60
CHUNKED = ["--chunked-prefill-size=64"]
PAIR = {"context": 512, "prefill_pool": 512, "decode_pool": POOL, "prefill_flags": CHUNKED}
RESERVED = "--num-reserved-decode-tokens=16"
SALTED = {"require_salt": 1}
# With overlap scheduling, an early send needs CUDA.
NO_EARLY_SEND = {"SGLANG_DISAGG_PREFILL_EARLY_SEND_CACHED_PREFIX": "0"}


def overlapped(layout):
    @contextmanager
    def run(*args, **options):
        flags = [flag for flag in nodes.ON_A_CPU if flag != "--disable-overlap-schedule"]
        with patch.object(nodes, "ON_A_CPU", flags), layout(*args, **options) as cluster:
            yield cluster

    return run


class AnyMode:
    def test_says_what_it_covers(self, rig):
        for node in rig.cluster.nodes:
            assert self.covers in rig.log(node)

    def test_no_false_alarm(self, rig):
        result = workload.mixed(rig.cluster.url, REQUESTS, longest_prompt=160, seconds=300)
        retractions = rig.log(rig.decoder).count("Retract requests")
        print(f"\n  {dict(result.outcomes)}, {retractions} retractions")
        assert set(result.outcomes) <= {"ok", "aborted"}, result.errors[:3]
        assert not any(rig.figure("violations_total", node) for node in rig.cluster.nodes)
        until(lambda: rig.figure("held_slots") == 0, "the aborted transfers' pages")

    def test_use_after_free_is_refused(self, rig):
        victim = rig.send_harmed("free", trials.PROMPT, 40)
        rig.mailbox.wait("freed")
        assert_refused(victim.reply, Reason.STALE_TAG)
        assert rig.call(rig.decoder, "/health").status == 200
        assert [rig.send(200).reply.status for _ in range(2)] == [200, 200]


class AnyPair(AnyMode):
    def test_flipped_byte_is_refused(self, rig):
        assert_refused(trials.flipped_byte(rig).reply, Reason.BAD_SEAL)

    def test_prompt_too_long_for_decode_ends_both_halves(self, rig):
        for half in rig.send(POOL - 10).halves.values():
            assert_refused(half.result(), Reason.TOO_LONG)

    def test_refused_stream_gets_its_status_through_the_router(self, rig):
        body = {"model": TINY, "prompt": "Hi", "max_tokens": 2, "stream": True}
        url = f"{rig.cluster.url}/v1/completions"
        assert call(url, body).status == 400
        assert call(url, {**body, "cache_salt": "tenant"}).status == 200

    def test_held_room_cannot_be_used_again(self, rig):
        first = rig.send_delayed(48, bootstrap_room=7)
        rig.abort(first)
        until(lambda: rig.figure("held_slots"), "the hold")
        for half in rig.send(bootstrap_room=7).halves.values():
            assert_refused(half.result(), Reason.TRANSFER_FIELDS)
        assert rig.call("decode", "/flush_cache", {}).status == 200
        assert rig.figure("held_slots") == 48
        rig.land()
        until(lambda: rig.figure("held_slots") == 0, "the acknowledgement")
        assert rig.send(200).reply.status == 200


class TestOverlappedPagedPair(AnyPair):
    covers = "page_size=16 ranks=1 overlap=1"
    rig = rigged(
        overlapped(sglang.pair),
        "0.5.23",
        "enforce",
        SALTED,
        NO_EARLY_SEND,
        flags=["--page-size=16"],
        decode_flags=[RESERVED, "--disaggregation-decode-enable-radix-cache"],
        **PAIR,
    )


class TestOverlappedNode(AnyMode):
    covers = "page_size=1 ranks=1 overlap=1"
    rig = rigged(
        overlapped(sglang.single),
        "0.5.19",
        "enforce",
        {"strict": 1, "wipe": 1},
        context=POOL,
        pool=POOL,
        flags=CHUNKED,
    )


class TestNewestPair(AnyPair):
    covers = "version=1.0.1 "
    rig = rigged(sglang.pair, "1.0.1", "enforce", SALTED, decode_flags=[RESERVED], **PAIR)


class TestNewestPairWithASmallPrefill:
    rig = rigged(sglang.pair, "1.0.1", "enforce", context=512, prefill_pool=128, decode_pool=1024)

    def test_a_reply_need_not_fit_in_prefills_pool(self, rig):
        assert [half.result().status for half in rig.send(120, 16).halves.values()] == [200, 200]

    @pytest.mark.parametrize(("prompt", "new"), [(200, 16), (120, 500)])
    def test_what_does_not_fit_ends_both_halves(self, rig, prompt, new):
        halves = rig.send(prompt, new).halves.values()
        assert [half.result().status for half in halves] == [400, 400]
