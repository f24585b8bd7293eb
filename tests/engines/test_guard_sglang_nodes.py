"""Guarded single nodes of today's families and modes, on real SGLang. A class is one set-up."""

import json
import random
import uuid

import pytest

from kvfence.guard.errors import Reason
from lab import sglang
from tests.engines.calls import until
from tests.engines.sglang_rig import TOKEN_IDS, assert_refused, rigged

pytestmark = pytest.mark.engine

REQUESTS, AT_ONCE = 48, 8
CHUNKED = ("--chunked-prefill-size=128",)


def node(model, *modes, flags=(), pool=2048, **options):
    shape = {"model": model, "modes": modes, "flags": (*CHUNKED, *flags), "pool": pool}
    return rigged(sglang.single, "1.0.1", "enforce", fork=True, context=1024, **shape, **options)


def prompt(seed, length):
    words = random.Random(seed)
    return [words.choice(TOKEN_IDS) for _ in range(length)]


def ask(rig, tokens, new=4, salt="a"):
    """With an id that the witness, which reads every page at every step, leaves alone."""
    return rig.send(new=new, rid=uuid.uuid4().hex, input_ids=tokens, cache_salt=salt)


def cached(sent):
    assert sent.reply.status == 200, sent.reply
    return json.loads(sent.reply.text)["meta_info"]["cached_tokens"]


class Node:
    pools = ("main",)

    @pytest.fixture
    def no_alarm(self, rig):
        """An aborted request's refusal would reach no caller."""
        assert "kvfence guard active: mode=enforce" in rig.log("engine")
        refused = rig.requests("refused")
        yield
        assert rig.requests("refused") == refused

    def test_mixed_load_raises_no_alarm(self, rig, no_alarm):
        """Shared prefixes, twins that the cache merges, aborts, and more than the pool holds."""
        draw, hits = random.Random(0), 0
        for wave in range(REQUESTS // AT_ONCE):
            orders = [
                (prompt(wave // 2 + i % 2, draw.choice((5, 140, 140, 300))), draw.randint(1, 70))
                for i in range(AT_ONCE)
            ]
            sent = [ask(rig, *order, salt=draw.choice("aab")) for order in orders]
            rig.abort(sent.pop())
            hits += sum(map(cached, sent))
        assert hits

    def test_a_long_reply_and_its_next_turn_raise_no_alarm(self, rig, no_alarm):
        first = ask(rig, prompt("long", 100), 330)
        reply = json.loads(first.reply.text)["output_ids"]
        assert cached(ask(rig, [*prompt("long", 100), *reply, 30]))

    def test_use_after_free_is_refused_in_each_pool(self, rig):
        for count, pool in enumerate(self.pools, 1):
            rid = f"free-{pool}-{uuid.uuid4().hex}"
            assert_refused(rig.send(140, 60, rid=rid).reply, Reason.STALE_TAG)
            assert rig.violations(Reason.STALE_TAG) == count
            assert cached(ask(rig, prompt(pool, 200), 20)) == 0
            until(lambda n=count: rig.log("engine").count("Cache flushed") >= n, "the flush")
        assert rig.call("engine", "/health").status == 200

    def test_a_changed_page_is_refused(self, rig):
        """On two ranks only one has the change, and tells the other."""
        assert_refused(rig.send_harmed("change", 300, 100).reply, Reason.OVERWRITTEN)
        assert rig.violations(Reason.OVERWRITTEN) == 1
        assert cached(ask(rig, prompt("unchanged", 200))) == 0


class HostTier(Node):
    def load_back(self, rig, seed):
        """The pool cannot hold the first prompt beside the others."""
        for each in (seed, seed, *(f"{seed} {other}" for other in range(3))):
            cached(ask(rig, prompt(each, 400)))
        return ask(rig, prompt(seed, 400))

    def test_a_load_from_the_host_raises_no_alarm(self, rig, no_alarm):
        sent = self.load_back(rig, "sound")
        assert cached(sent)
        assert json.loads(sent.reply.text)["meta_info"]["cached_tokens_details"]["host"]

    def test_a_loaded_page_of_another_salt_is_refused(self, rig):
        rig.mailbox.put("misload")
        cached(ask(rig, prompt("misled", 400), salt="b"))
        assert_refused(self.load_back(rig, "misled").reply, Reason.STALE_TAG)
        assert cached(ask(rig, prompt("after", 200))) == 0


class TestLlama(Node):
    rig = node("tiny-llama")


class TestLlamaStrictAndWiping(Node):
    rig = node("tiny-llama", flags=["--page-size=16"], settings={"strict": 1, "wipe": 1})


class TestGlm5WithMtp(Node):
    rig = node("tiny-glm5", "mtp", settings={"strict": 1, "wipe": 1})


class TestLlamaWithHiCache(HostTier):
    rig = node("tiny-llama", "hicache", flags=["--page-size=16"], pool=1024)


class TestGlm5WithHiCache(HostTier):
    rig = node("tiny-glm5", "mtp", "hicache", pool=1024)


class TestGptOss(Node):
    pools = ("main", "window")
    rig = node("tiny-gpt-oss", flags=["--page-size=16"], settings={"wipe": 1})


class TestGemma3(Node):
    pools = ("main", "window")
    rig = node("tiny-gemma3")


class TestQwen3Next(Node):
    pools = ("main", "state")
    rig = node("tiny-qwen3-next", settings={"wipe": 1})


class TestEagle(Node):
    rig = node("tiny-llama", "eagle", settings={"strict": 1})


class TestStandaloneDraft(Node):
    rig = node("tiny-llama", "standalone", flags=["--page-size=16"], settings={"strict": 1})


class TestNgram(Node):
    rig = node("tiny-llama", "ngram")


class TestTwoRanks(Node):
    rig = node("tiny-llama", "tp2")


class TestTwoStages(Node):
    rig = node("tiny-llama", "pp2")
