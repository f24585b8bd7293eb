"""The guard on SGLang pairs whose prefill pool is too small. A class is one set-up.

test_sglang_lengths.py shows the leak, the hang and the truncation without it.
"""

import time

import pytest

from kvfence.guard.errors import Reason
from lab import models, plugins, sglang
from tests.engines import sglang_trials as trials
from tests.engines.calls import call
from tests.engines.setups import needs_copying
from tests.engines.sglang_rig import TINY, assert_refused, rigged

pytestmark = pytest.mark.engine


SMALL_PREFILL = {"context": 2048, "prefill_pool": 512, "decode_pool": 2048}


class Admission:
    rig = rigged(sglang.pair, guard="enforce", **SMALL_PREFILL)

    def test_both_halves_end(self, rig):
        start, sent = time.monotonic(), rig.send(600)
        replies = [half.result() for half in sent.halves.values()]
        print(f"\n  600 tokens: {replies} in {time.monotonic() - start:.2f} s")
        assert [reply.status for reply in replies] == [400, 400]
        assert rig.seen(sent) is None
        rig.assert_serves(prompt=500)

    def test_refusals_leave_the_breaker_closed(self, rig):
        def complete(tokens):
            body = {"model": TINY, "prompt": " a" * tokens, "max_tokens": 2}
            return call(f"{rig.cluster.url}/v1/completions", body).status

        assert [complete(600) for _ in range(12)] == [400] * 12
        assert complete(8) == 200


@needs_copying
class Audited:
    rig = rigged(sglang.pair, guard="enforce", model=models.default(), **SMALL_PREFILL)

    def test_audit_passes(self, rig, kvfence_audit):
        probes = ("--probe", "cross-canary", "--probe", "length-boundary")
        status, report = kvfence_audit(
            rig.cluster.url, "--salted", *probes, "--route", "completions", "--disruptive"
        )
        assert (status, [f["verdict"] for f in report["findings"]]) == (0, ["pass"] * 2)


class TestAdmission19(Admission):
    version = "0.5.19"


class TestAdmission23(Admission):
    version = "0.5.23"


class TestAudited19(Audited):
    version = "0.5.19"


class TestAudited23(Audited):
    version = "0.5.23"


class SealAlone:
    """Strict mode and wiping share these starts. Neither acts before a transfer is accepted."""

    def test_seal_refuses_the_long_prompt(self, rig):
        result = trials.outcome(rig, rig.send(150), "150 tokens through a pool of 128")
        assert result.reply.status in range(400, 500)
        assert result.seen is None
        assert rig.violations(Reason.NO_SEAL) + rig.violations(Reason.BAD_SEAL) == 1
        assert rig.rejections(Reason.TOO_LONG) == 0
        rig.assert_serves()

    def test_strict_mode_sends_no_token_from_a_changed_page(self, rig):
        reply, tokens = trials.tokens_after_change(rig)
        assert tokens <= 0
        assert Reason.OVERWRITTEN.message in reply.text
        assert_refused(trials.changed_byte(rig).reply, Reason.OVERWRITTEN)

    def test_freed_pages_are_wiped(self, rig):
        assert trials.dirty_slots(rig, 256) == 0


def no_admission(version, *flags):
    settings = {"admission": 0, "strict": 1, "wipe": 1}
    pools = {"context": 256, "prefill_pool": 128, "decode_pool": 256}
    options = {"flags": flags, "decode_flags": ["--num-reserved-decode-tokens=16"], **pools}
    return rigged(sglang.pair, version, "enforce", settings, **options)


class TestSealAlone19(SealAlone):
    rig = no_admission("0.5.19")


class TestSealAloneTruncated23(SealAlone):
    rig = no_admission("0.5.23", "--allow-auto-truncate")


@pytest.mark.parametrize("guard", ["enforce", None])
def test_prefill_keeps_a_page_spare(guard):
    """GLM-5's pages hold 64 tokens. A pool of 1,024 accepts 1,017, and never schedules 1,000."""
    sizes = {"prefill_pool": 1024, "decode_pool": 4096}
    model, env = "tiny-glm5-copy", plugins.environment(guard)
    with sglang.pair("0.5.19", model=model, fork=True, env=env, **sizes) as pair:

        def complete(tokens):
            body = {"model": model, "prompt": " a" * tokens, "max_tokens": 1}
            return call(f"{pair.url}/v1/completions", body, timeout=15).status

        assert complete(896) == 200
        assert call(f"{pair.nodes['prefill']}/flush_cache", {}).status == 200
        if guard:
            assert [complete(tokens) for tokens in (897, 1000, 8)] == [400, 400, 200]
        else:
            with pytest.raises(TimeoutError):
                complete(1000)
