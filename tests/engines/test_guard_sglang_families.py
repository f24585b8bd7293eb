"""The guard on pairs of today's families, on SGLang 1.0.1. Each fault also runs without it."""

import functools
import time
from dataclasses import dataclass

import pytest

from kvfence.guard.errors import Reason
from lab import sglang, workload
from tests.engines import sglang_trials as trials
from tests.engines.calls import until
from tests.engines.sglang_rig import assert_refused, rigged
from tests.engines.sglang_trials import LONG_PROMPT, NO_IDLE_CHECK, SHORT_HOLD

pytestmark = pytest.mark.engine

VERSION, PREFILL_POOL, REQUESTS = "1.0.1", 1024, 200
# The tenants' prefixes together outgrow prefill's pool, so HiCache has to bring them back.
PREFIX, TENANTS = 200, 8
# One fork server serves every set-up that has the same variables.
ENV = SHORT_HOLD | NO_IDLE_CHECK


@dataclass(frozen=True)
class Family:
    model: str
    modes: tuple
    buffers: tuple
    pools: tuple

    @property
    def options(self):
        return {
            "model": self.model,
            "modes": self.modes,
            "env": ENV,
            "context": 2048,
            "prefill_pool": PREFILL_POOL,
            "decode_pool": 4096,
            "prefill_flags": ["--chunked-prefill-size=128"],
        }


GLM5 = Family("tiny-glm5", ("mtp", "hicache"), ("kv", "draft", "index"), ("kv",))
GLM5_NIXL = Family(GLM5.model, (*GLM5.modes, "nixl"), GLM5.buffers, GLM5.pools)
GPT_OSS = Family("tiny-gpt-oss", (), ("kv", "window"), ("kv", "window"))
QWEN3_NEXT = Family("tiny-qwen3-next", (), ("kv", "state"), ("kv", "state"))


def pytest_generate_tests(metafunc):
    for argument, field in ("buffer", "buffers"), ("pool", "pools"):
        if argument in metafunc.fixturenames:
            metafunc.parametrize(argument, getattr(metafunc.cls.family, field))


def greedy(url):
    return workload.greedy(url, prefix=PREFIX, tokens=16)


@functools.cache
def unguarded_replies(family):
    with sglang.pair(VERSION, fork=True, **family.options) as pair:
        return greedy(pair.url)


def assert_load_served(rig, family):
    result = workload.mixed(
        rig.cluster.url, REQUESTS, prefix=PREFIX, tenants=TENANTS, longest_prompt=600, seconds=900
    )
    print(f"\n  {dict(result.outcomes)} in {result.seconds:.0f} s, {result.cached_tokens} cached")
    assert set(result.outcomes) == {"ok", "aborted"}, result.errors[:3]
    if "state" in family.pools:
        assert_next_turn_hits(rig)
    else:
        assert result.cached_tokens > 0
    if "hicache" in family.modes:
        assert_prefix_returns_from_the_host(rig)


def assert_next_turn_hits(rig):
    """Recurrent state is cached where a prompt ended, so a shared start alone does not hit."""
    replies = [rig.send(input_ids=[41] * tokens, cache_salt="turns").reply for tokens in (100, 120)]
    assert [reply.status for reply in replies] == [200, 200]
    assert replies[-1].json["meta_info"]["cached_tokens"] > 0


def assert_prefix_returns_from_the_host(rig):
    """The prompts between a prompt's two uses more than fill prefill's pool."""
    ids = [41, 42, 43, 44, 45, 41]
    replies = [rig.send(input_ids=[token] * 400, cache_salt="host").reply for token in ids]
    assert [reply.status for reply in replies] == [200] * len(ids)
    assert replies[-1].json["meta_info"]["cached_tokens"] > 0


class Unguarded:
    def test_the_witness_sees_nothing_without_a_fault(self, rig):
        rig.assert_serves(prompt=LONG_PROMPT, new=12)

    def test_replies_depend_on_the_cache(self, rig):
        """The prompts end alike, so only their earlier tokens can set the replies apart."""
        prompts = [[first] * LONG_PROMPT + [40] for first in (41, 42, 41)]
        one, other, again = (rig.send(new=12, input_ids=ids).reply.json["text"] for ids in prompts)
        assert one == again != other

    def test_the_load_has_no_errors_of_its_own(self, rig):
        assert_load_served(rig, self.family)

    def test_flipped_bit_is_served(self, rig, buffer):
        result = trials.flipped_byte(rig, buffer, LONG_PROMPT)
        assert (result.reply.status, result.seen["wrong_in"]) == (200, [buffer])

    def test_overwritten_page_is_served(self, rig):
        result = trials.overwritten_page(rig)
        assert (result.reply.status, result.seen["changed_in"]) == (200, ["kv"])

    def test_use_after_free_is_served(self, rig):
        """Last, since it leaves the allocators' books wrong.

        A window model's node dies once more slots are free than it has, so a bystander holds some.
        """
        bystander = rig.send_harmed("pause", 3 * LONG_PROMPT, 400, slow=True)
        rig.mailbox.wait(f"paused-{bystander.rid}")
        rig.mailbox.put(f"continue-{bystander.rid}")
        for pool in self.family.pools:
            victim = rig.send_harmed("free", LONG_PROMPT, 8, kind=pool)
            rig.mailbox.wait("freed")
            assert victim.reply.status == 200, pool


class Guarded:
    def test_greedy_replies_are_unchanged(self, rig):
        assert greedy(rig.cluster.url) == unguarded_replies(self.family)

    def test_serves_and_says_so(self, rig):
        verified = rig.requests("verified")
        rig.assert_serves(prompt=LONG_PROMPT, new=12)
        assert rig.requests("verified") == verified + 1
        for node in rig.cluster.nodes:
            assert "kvfence guard active: mode=enforce" in rig.log(node)
            assert rig.call(node, "/health").status == 200

    def test_no_false_alarm(self, rig):
        verified = rig.requests("verified")
        assert_load_served(rig, self.family)
        for node in rig.cluster.nodes:
            assert (rig.figure("violations_total", node), rig.requests("refused", node)) == (0, 0)
        assert rig.requests("verified") - verified >= 0.8 * REQUESTS
        until(lambda: rig.figure("held_slots") == 0, "the aborted transfers' pages", 20)

    def test_flipped_bit_is_refused(self, rig, buffer):
        before = rig.violations(Reason.BAD_SEAL)
        result = trials.flipped_byte(rig, buffer, LONG_PROMPT)
        assert result.reply.refused(Reason.BAD_SEAL), result.reply
        assert (result.seen, rig.violations(Reason.BAD_SEAL)) == (None, before + 1)
        rig.assert_serves(prompt=LONG_PROMPT)

    def test_overwritten_page_is_refused(self, rig):
        assert_refused(trials.overwritten_page(rig).reply, Reason.OVERWRITTEN)
        rig.assert_serves(prompt=LONG_PROMPT)

    def test_prompt_past_the_prefill_pool_is_refused_at_once(self, rig):
        start, sent = time.monotonic(), rig.send(PREFILL_POOL + 100)
        assert [half.result().status for half in sent.halves.values()] == [400, 400]
        assert time.monotonic() - start < 10  # SGLang's own timeouts are minutes
        assert rig.seen(sent) is None
        rig.assert_serves(prompt=LONG_PROMPT)

    def test_use_after_free_is_refused(self, rig, pool):
        victim = rig.send_harmed("free", LONG_PROMPT, 40, kind=pool)
        rig.mailbox.wait("freed")
        assert_refused(victim.reply, Reason.STALE_TAG)
        assert rig.call("decode", "/health").status == 200
        rig.assert_serves(prompt=LONG_PROMPT)


def pair_of(family, guard=None):
    return family, rigged(sglang.pair, VERSION, guard, **family.options)


class TestGlm5MooncakeControl(Unguarded):
    family, rig = pair_of(GLM5)


class TestGlm5MooncakeGuarded(Guarded):
    family, rig = pair_of(GLM5, "enforce")


class TestGlm5NixlControl(Unguarded):
    family, rig = pair_of(GLM5_NIXL)


class TestGlm5NixlGuarded(Guarded):
    family, rig = pair_of(GLM5_NIXL, "enforce")


class TestGptOssControl(Unguarded):
    family, rig = pair_of(GPT_OSS)


class TestGptOssGuarded(Guarded):
    family, rig = pair_of(GPT_OSS, "enforce")


class TestQwen3NextControl(Unguarded):
    family, rig = pair_of(QWEN3_NEXT)


class TestQwen3NextGuarded(Guarded):
    family, rig = pair_of(QWEN3_NEXT, "enforce")
