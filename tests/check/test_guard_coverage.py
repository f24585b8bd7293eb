"""Where an enforcing guard clears a finding on transfers, and where it must not."""

import pytest

from kvfence.check.facts import Event, EventKind, Origin, Position
from tests.check.inventories import AT, fact, findings, router, sglang, vllm, worst

GAUGE = {"kvfence_guard_active{mode=enforce}": fact(1.0)}
REJECTED = Event(EventKind.REJECTED, AT, "2026-01-02 10:00:00", "a", 600, 506)
CUT = Event(EventKind.TRUNCATED, AT, "2026-01-02 10:00:00", None, 700, 506)
LATER = "2026-01-03 00:00:00"


def half(role, line="mode=enforce admission=1", *events, version="0.5.19", **more):
    active = [Event(EventKind.GUARD_ACTIVE, Position("log", 1, line))] if line else []
    more = {"last_seen": LATER, **more, "events": [*active, *events]}
    return sglang(role, version, pool=512, allow_auto_truncate=True, more=more)


def rejecting(line="mode=enforce admission=1", **more):
    return half("prefill", line, REJECTED, CUT, **more)


UNCOVERED = [
    ([half("prefill"), half("decode", None)], "every prefill and decode node"),
    ([half("prefill", None), half("decode")], "every prefill and decode node"),
    ([half("prefill"), half("decode"), half("decode", None)], "every prefill and decode node"),
    ([half("prefill"), half("decode", "mode=observe")], "every prefill and decode node"),
    ([half("prefill")], "every prefill and decode node"),
    ([half("prefill"), half("decode", origins={Origin.LOG, Origin.METRICS})], "every prefill"),
    ([half("prefill"), half("decode", version="0.5.20")], "only on SGLang 0.5.19 and 0.5.23"),
    ([half("prefill"), half("decode", "mode=enforce version=0.5.18(untested)")], "only on"),
]


@pytest.mark.parametrize("rule", ["truncated-transfer", "deferred-release"])
@pytest.mark.parametrize("decode", [half("decode"), half("decode", None, counters=GAUGE)])
def test_a_guard_on_both_roles_clears_a_transfers_faults(rule, decode):
    found = worst(rule, half("prefill"), decode, sglang("single"))
    assert (found.verdict, "guard" in found.summary) == ("pass", True)
    assert "GPU" in str(found.untested)


@pytest.mark.parametrize("rule", ["truncated-transfer", "deferred-release", "engine-advisory"])
@pytest.mark.parametrize(("nodes", "why"), UNCOVERED)
def test_anything_less_gets_no_credit_and_is_told_why(rule, nodes, why):
    found = worst(rule, *nodes)
    assert (found.verdict, why in found.summary) == ("fail", True)
    assert rule != "engine-advisory" or "sglang-30233" in found.evidence["advisories"]


def test_a_guard_clears_only_the_advisories_that_it_stops():
    [found] = findings("engine-advisory", half("prefill"), half("decode"))
    assert (found.verdict, found.severity) == ("fail", "high")
    assert found.evidence["advisories"] == ["CVE-2026-111392", "CVE-2026-112267"]
    assert "The guard stops sglang-30233 and sglang-2026-10-26" in found.summary


def test_a_hold_that_timed_out_is_never_cleared():
    before = half("decode", None, Event(EventKind.RELEASE_TIMEOUT, AT))
    found = worst("release-timeouts", half("prefill"), half("decode", earlier_runs=[before]))
    assert (found.verdict, "cannot undo" in found.summary) == ("fail", True)


@pytest.mark.parametrize(
    ("verdict", "nodes"),
    [
        ("pass", [rejecting(), half("decode")]),
        ("pass", [rejecting("mode=enforce admission=0"), half("decode")]),
        ("pass", [rejecting(), half("decode", None, started=LATER, earlier_runs=[half("decode")])]),
        ("inconclusive", [rejecting()]),
        ("inconclusive", [rejecting(), half("decode", last_seen="2026-01-02 09:59:59")]),
        ("inconclusive", [rejecting(), half("decode", started=LATER)]),
        ("inconclusive", [rejecting(), half("decode"), half("decode", None, counters=GAUGE)]),
        ("fail", [rejecting("mode=enforce admission=0"), half("decode", None)]),
        ("fail", [rejecting("mode=observe admission=1"), half("decode")]),
        ("fail", [rejecting(None, counters=GAUGE), half("decode")]),
        ("fail", [rejecting(version="0.5.18"), half("decode")]),
        ("fail", [half("prefill", earlier_runs=[rejecting(None)]), half("decode")]),
    ],
)
def test_only_a_guard_that_ran_at_the_time_clears_a_rejected_prompt(verdict, nodes):
    assert worst("past-exposure", *nodes).verdict == verdict


@pytest.mark.parametrize(
    "nodes",
    [[half("prefill")], [vllm(role, more={"counters": GAUGE}) for role in ("prefill", "decode")]],
)
def test_only_two_guarded_sglang_halves_end_each_other(nodes):
    assert worst("router-pair-cancel", *nodes, router()).verdict == "fail"


def test_a_seal_that_no_decode_checks_does_not_replace_the_checksum():
    assert worst("kv-checksum", half("prefill")).verdict == "inconclusive"
    assert worst("kv-checksum", half("decode")).verdict == "pass"


def test_a_logged_guard_that_the_metrics_lack_is_in_doubt():
    node = half("decode", origins={Origin.LOG, Origin.METRICS})
    assert worst("guard-inactive", node).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("asked", "guard", "release"),
    [
        ("enforce", "pass", "pass"),
        ("off", "inconclusive", "fail"),
        ("observe", "inconclusive", "fail"),
    ],
)
def test_a_logged_guard_that_the_environment_turns_down_is_in_doubt(asked, guard, release):
    nodes = [half(role, env={"KVFENCE_GUARD": fact(asked)}) for role in ("prefill", "decode")]
    assert worst("guard-inactive", *nodes).verdict == guard
    assert worst("deferred-release", *nodes).verdict == release
