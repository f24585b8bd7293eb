"""A guarded SGLang pair on the tiny model, which needs no download. CI runs it on 0.5.19."""

import pytest

from kvfence.guard.errors import Reason
from lab import sglang
from tests.engines import sglang_trials as trials
from tests.engines.calls import call
from tests.engines.sglang_rig import TINY, assert_refused, rigged

pytestmark = pytest.mark.engine


class GuardedPair:
    def test_serves_through_the_router(self, rig):
        verified = rig.requests("verified")
        body = {"model": TINY, "max_tokens": 4, "messages": [{"role": "user", "content": "Hi"}]}
        reply = call(f"{rig.cluster.url}/v1/chat/completions", {**body, "temperature": 0})
        assert reply.status == 200, reply
        assert len(reply.json["choices"][0]["message"]["content"].split()) == 4
        assert (rig.requests("verified") - verified, rig.requests("refused")) == (1, 0)

    def test_replies_depend_on_the_cache(self, rig):
        """The prompts end alike, so only their earlier tokens' KV can set the replies apart."""
        prompts = [[first] * 16 + [40] for first in (41, 42, 41)]
        one, other, again = (rig.send(new=12, input_ids=ids).reply.json["text"] for ids in prompts)
        assert one == again != other

    def test_damaged_transfer_is_refused(self, rig):
        result = trials.flipped_byte(rig)
        assert_refused(result.reply, Reason.BAD_SEAL)
        assert (result.seen, rig.violations(Reason.BAD_SEAL)) == (None, 1)
        (line,) = (line for line in rig.log("decode").splitlines() if "guard refused" in line)
        print(f"  decode.log: {line}")
        assert Reason.BAD_SEAL in line
        rig.assert_serves()


def guarded_pair(version, fork):
    return rigged(sglang.pair, version, "enforce", fork=fork, prefill_pool=2048)


class TestSpawned19(GuardedPair):
    """With SGLang's own launcher, under which each process loads the guard for itself."""

    rig = guarded_pair("0.5.19", fork=False)


class TestForked19(GuardedPair):
    rig = guarded_pair("0.5.19", fork=True)


class TestForked23(GuardedPair):
    rig = guarded_pair("0.5.23", fork=True)


class TestForkedNewest(GuardedPair):
    rig = guarded_pair("1.0.1", fork=True)
