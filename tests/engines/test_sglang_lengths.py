"""The length probes on real SGLang pairs behind sglang-router. A class is one set-up."""

import pytest

from lab import sglang
from tests.engines.setups import needs_copying, running

pytestmark = [pytest.mark.engine, needs_copying]

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
FLAGS = ("--salted", "--probe", "cross-canary", "--probe", "length-boundary")
# One worker on a CPU, which takes a second for each short prompt.
FLAGS += ("--workers", "1", "--in-flight", "4", "--mixup-rate", "0.5")
BOTH_ROUTES = ("--route", "completions", "--route", "chat")


def assert_leak_found(report, route, pool):
    canary, boundary = report["by"]["cross-canary", route], report["by"]["length-boundary", route]
    assert (canary["verdict"], boundary["verdict"]) == ("fail", "fail")
    leak = canary["evidence"]["leaks"][0]
    assert (leak["owner"], leak["reader"], leak["status"]) == ("A", "B", 200)
    assert boundary["evidence"]["outcome"] == "no-content"
    # SGLang's prefill rejects from six tokens under its pool.
    for end in ("last_good_tokens", "first_bad_tokens"):
        assert boundary["evidence"][end] == pytest.approx(pool - 6, rel=0.02)
    assert report["cost"]["requests"] <= 150


class TestMismatch:
    pair = running(sglang.pair, "0.5.19", context=2048, prefill_pool=512, decode_pool=2048)

    def test_stale_page_leak_without_disruptive(self, pair, kvfence_audit):
        status, report = kvfence_audit(pair.url, *FLAGS, *BOTH_ROUTES)
        assert status == 1
        assert report["by"]["cross-canary", COMPLETIONS]["verdict"] == "fail"
        assert report["by"]["length-boundary", COMPLETIONS]["verdict"] == "fail"

    def test_stale_page_leak(self, pair, kvfence_audit, run):
        status, report = kvfence_audit(pair.url, *FLAGS, *BOTH_ROUTES, "--disruptive")
        assert status == 1
        assert_leak_found(report, COMPLETIONS, 512)
        assert_leak_found(report, CHAT, 512)
        assert report["target"]["context_length"] == 2048  # which the router does not list


class TestOtherPools:
    pair = running(sglang.pair, "0.5.19", context=1536, prefill_pool=330, decode_pool=4096)

    def test_leak_at_another_boundary(self, pair, kvfence_audit):
        status, report = kvfence_audit(pair.url, *FLAGS, *BOTH_ROUTES, "--disruptive")
        assert status == 1
        assert_leak_found(report, COMPLETIONS, 330)


class TestRoomyPools:
    pair = running(sglang.pair, "0.5.19", context=768, prefill_pool=2048, decode_pool=2048)

    def test_no_alarm(self, pair, kvfence_audit, run):
        status, report = kvfence_audit(pair.url, *FLAGS, *BOTH_ROUTES, "--disruptive")
        assert [f["verdict"] for f in report["findings"]] == ["pass"] * 4
        assert status == 0


class TestPatchedMismatch:
    pair = running(sglang.pair, "0.5.23", context=2048, prefill_pool=512, decode_pool=2048)

    def test_hang_is_not_called_a_leak(self, pair, kvfence_audit):
        status, report = kvfence_audit(
            pair.url, *FLAGS, *BOTH_ROUTES, "--disruptive", "--timeout", "25"
        )
        assert status == 1
        assert report["by"]["length-boundary", COMPLETIONS]["evidence"]["outcome"] == "hung"
        assert report["by"]["cross-canary", COMPLETIONS]["verdict"] == "inconclusive"


class TestAutoTruncate:
    pair = running(
        sglang.pair, "0.5.23", prefill_pool=512, decode_pool=4096, flags=("--allow-auto-truncate",)
    )

    def test_silent_truncation_fails(self, pair, kvfence_audit):
        status, report = kvfence_audit(pair.url, *FLAGS, "--route", "completions", "--disruptive")
        boundary = report["by"]["length-boundary", COMPLETIONS]
        assert (status, boundary["verdict"]) == (1, "fail")
        assert "truncated" in {row["outcome"] for row in boundary["evidence"]["lengths"]}
        assert report["by"]["cross-canary", COMPLETIONS]["verdict"] != "pass"
