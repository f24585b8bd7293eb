import gzip
import json
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest
import yaml

from kvfence.findings import Finding, Report, Severity, Verdict
from kvfence.report.diff.changes import ChangeKind, compare
from kvfence.report.json import render
from kvfence.report.saved import Run
from kvfence.sim import Fault
from tests.audit.harness import sim

CAPTURES = Path(__file__).parents[1] / "fixtures/captures"
NEW, LOST, FIXED, STILL = ChangeKind
OLD_PODS = [f"decode-7d9f8b6c5d-{end}" for end in ("x2k4p", "b7qzn", "m5w9t")]
NEW_PODS = [f"decode-5c6b7f9d84-{end}" for end in ("h8j2l", "r4s6v", "c9d5f")]


def finding(state, *names, id="rule", **evidence):
    """`state` is a verdict, the severity of a failure, or "waived"."""
    severity = Severity(state) if state in list(Severity) else Severity.HIGH
    verdict = Verdict(state) if state in list(Verdict) else Verdict.FAIL
    if state == "waived":
        verdict, evidence["waiver"] = Verdict.SKIPPED, {"verdict": "fail"}
    evidence["nodes"] = [{"name": name} for name in names]
    return Finding(id, verdict, severity, ", ".join(names[:3]), "Said.", evidence)


def check(*findings, also=(), role="decode"):
    names = [*dict.fromkeys(name for f in findings for name in f.names), *also]
    target = {"command": "check", "nodes": [{"name": name, "role": role} for name in names]}
    return Report((*findings, finding("pass", *names, id="other")), target=target)


def audit_of(state):
    findings = [finding(state, "/v1/completions")] if state else []
    return Report((*findings, finding("pass", "/v1/completions", id="other")))


def changes(old, new):
    diff = compare(Run("old", old), Run("new", new))
    return [(kind, c.reason, *c.places) for kind, group in diff.changes.items() for c in group]


@pytest.fixture(autouse=True)
def _in_a_new_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def diff(kvfence):
    def run(old, new, *options):
        Path("old.json").write_text(render(old))
        Path("new.json").write_text(render(new))
        result = kvfence("diff", "old.json", "new.json", *options)
        return result.status, result.out + result.err

    return run


@pytest.mark.parametrize(
    ("old", "new", "expected", "status"),
    [
        *((old, "high", (NEW, "new"), 1) for old in ("pass", "skipped", "inconclusive", None)),
        ("waived", "high", (NEW, "no-longer-waived"), 1),
        ("low", "high", (NEW, "more-severe"), 1),
        ("high", "low", (STILL, "less-severe"), 0),
        ("high", "high", (STILL, "same"), 0),
        ("high", "pass", (FIXED, "passes"), 0),
        ("waived", "pass", (FIXED, "passes"), 0),
        *(
            (old, new, (LOST, new or "gone"), 3)
            for old in ("pass", "high")
            for new in ("skipped", "inconclusive", "waived", None)
        ),
        *(
            (old, new, (LOST, new or "gone"), 3)
            for old in ("inconclusive", "waived")
            for new in ("skipped", None)
        ),
        (None, "inconclusive", (LOST, "inconclusive"), 3),
        (None, "waived", (LOST, "waived"), 3),
        *((same, same, None, 0) for same in ("pass", "skipped", "inconclusive", "waived")),
        *((old, "pass", None, 0) for old in ("skipped", "inconclusive", None)),
        ("skipped", None, None, 0),
        (None, "skipped", None, 0),
    ],
)
def test_each_change_of_verdict(diff, old, new, expected, status):
    old, new = audit_of(old), audit_of(new)
    assert changes(old, new) == ([(*expected, "/v1/completions")] if expected else [])
    assert diff(old, new)[0] == status


def test_a_failure_spreads_past_the_nodes_that_the_subject_names():
    old, new = check(finding("high", *"abcd"), also="e"), check(finding("high", *"abcde"))
    assert changes(old, new) == [(NEW, "spread", "e"), (STILL, "same", *"abcd")]


def test_findings_that_split_or_merge_are_no_change():
    split = check(finding("high", "a"), finding("high", "b"))
    assert changes(check(finding("high", "a", "b")), split) == [(STILL, "same", "a", "b")]


def test_a_failure_that_moves_is_new_and_not_fixed():
    old, new = check(finding("high", "a"), also="b"), check(finding("high", "b"), also="a")
    assert changes(old, new) == [(NEW, "spread", "b"), (LOST, "gone", "a")]


def test_a_failure_that_is_fixed_on_some_nodes_is_fixed_there(kvfence):
    for name, versions in {"old": ("0.5.19", "0.5.19"), "new": ("0.5.19", "1.0.1")}.items():
        command = "python -m sglang.launch_server --model-path m --disaggregation-mode decode"
        services = {
            node: {"image": f"lmsysorg/sglang:v{version}", "command": command}
            for node, version in zip("ab", versions, strict=True)
        }
        Path("compose.yaml").write_text(yaml.safe_dump({"services": services}))
        kvfence("check", "compose.yaml", "--format=json", f"--output={name}.json")
    found = kvfence("diff", "old.json", "new.json", "--format=json").json
    for kind, node in ((FIXED, "b"), (STILL, "a")):
        assert [c["places"] for c in found[kind] if c["id"] == "deferred-release"] == [[node]]


def test_another_advisory_or_finding_on_a_failing_node_is_new():
    one, two = (check(finding("high", "a", advisories=ids)) for ids in (["X"], ["X", "Y"]))
    assert changes(one, two) == [(NEW, "more-faults", "a")]
    assert changes(two, one) == [(STILL, "same", "a")]
    twice = check(finding("high", "a"), finding("low", "a"))
    assert changes(one, twice) == [(NEW, "more-faults", "a")]


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        (OLD_PODS[0], NEW_PODS[0], True),
        (f"pod/{OLD_PODS[0]}/engine", f"pod/{NEW_PODS[0]}/engine", True),
        ("decode-x2k4p", "decode-h8j2l", True),
        ("10.0.0.7:8000", "10.0.3.21:8000", True),
        ("decode (a.yaml:7)", "decode (a.yaml:9)", True),
        ("decode (staging.yaml:7)", "decode (live.yaml:7)", False),
        ("10.0.0.7:8000", "10.0.0.7:8001", False),
        ("decode-north", "decode-south", False),
        ("decode-0", "decode-1", False),
        (OLD_PODS[0], f"big-{NEW_PODS[0]}", False),
    ],
)
def test_only_a_generated_part_of_a_name_may_change(old, new, same):
    found = changes(check(finding("high", old)), check(finding("pass", new)))
    dropped = [(LOST, "node-dropped", old), (LOST, "gone", old)]
    assert found == ([(FIXED, "passes", new)] if same else dropped)


def test_a_pod_with_another_role_is_another_node():
    new = check(finding("high", NEW_PODS[0]), role="prefill")
    assert (NEW, "spread", NEW_PODS[0]) in changes(check(finding("high", OLD_PODS[0])), new)


def test_renamed_pods_are_compared_by_how_many_fail():
    old = check(finding("high", OLD_PODS[0]), also=OLD_PODS[1:])
    same = check(finding("high", NEW_PODS[2]), also=NEW_PODS[:2])
    assert changes(old, same) == [(STILL, "same", NEW_PODS[2])]
    more = check(finding("high", *NEW_PODS[:2]), also=NEW_PODS[2:])
    assert changes(old, more) == [(NEW, "spread", NEW_PODS[1]), (STILL, "same", NEW_PODS[0])]


def test_with_fewer_pods_the_failed_one_may_be_the_one_that_is_gone():
    old = check(finding("high", OLD_PODS[0]), also=OLD_PODS[1:])
    found = changes(old, check(finding("pass", *NEW_PODS[:2])))
    assert found == [(LOST, "node-dropped", *OLD_PODS), (LOST, "gone", OLD_PODS[0])]


def test_renaming_pods_changes_nothing_and_one_more_failure_always_shows():
    random = Random(8)
    states = ["critical", "low", "pass", "skipped", "inconclusive", "waived"]
    for _ in range(200):
        before, after = random.choices(states, k=3), random.choices(states, k=3)
        old = check(*map(finding, before, OLD_PODS))
        shuffled = check(*map(finding, random.sample(before, 3), NEW_PODS))
        assert {kind for kind, *_ in changes(old, shuffled)} <= {STILL}
        kinds = {kind for kind, *_ in changes(old, check(*map(finding, after, NEW_PODS)))}
        worse = any(
            sum(map(after.count, states[:n])) > sum(map(before.count, states[:n])) for n in (1, 2)
        )
        assert NEW in kinds or not worse


@pytest.mark.parametrize("findings", [(), (finding("skipped", "a"),)])
def test_a_result_that_tested_nothing_never_passes(diff, findings):
    status, text = diff(Report(findings), Report(findings))
    assert (status, "nothing tested" in text) == (3, True)


def test_real_audits(audit, diff):
    sound, faulty = audit(sim()).report, audit(sim(Fault.STALE_PAGES)).report
    assert diff(sound, faulty)[0] == 1
    assert diff(faulty, faulty)[0] == 0
    status, text = diff(faulty, sound)
    assert (status, "FIXED" in text, "The runs differ in url" in text) == (0, True, True)


def test_real_checks_of_renamed_pods(kvfence):
    def save(name, pods):
        Path(name).mkdir()
        for role, suffix in pods.items():
            log = gzip.decompress((CAPTURES / f"sglang-0.5.19/{role}.log.gz").read_bytes())
            Path(name, f"{role}-{suffix}.log").write_bytes(log)
        kvfence("check", name, "--format=json", f"--output={name}.json")

    save("old", {"prefill": "7d9f8b6c5d-x2k4p", "decode": "7d9f8b6c5d-b7qzn"})
    save("new", {"prefill": "5c6b7f9d84-h8j2l", "decode": "5c6b7f9d84-r4s6v"})
    save("half", {"decode": "5c6b7f9d84-r4s6v"})
    whole = kvfence("diff", "old.json", "new.json")
    assert (whole.status, "pool-below-context on prefill-5c6b7f9d84-h8j2l" in whole.out) == (
        0,
        True,
    )
    half = kvfence("diff", "old.json", "half.json", "--format=json").json
    assert half["no_longer_tested"][0]["places"] == ["prefill-7d9f8b6c5d-x2k4p"]
    assert (half["exit_status"], half["fixed"]) == (3, [])


def test_the_json(diff):
    old, new = check(finding("low", "a")), check(finding("high", "a"))
    assert diff(old, new, "--format=json", "--output=diff.json") == (1, "")
    change = {"id": "rule", "reason": "more-severe", "old": "fail", "new": "fail"}
    change |= {"old_severity": "low", "new_severity": "high", "added": [], "places": ["a"]}
    assert json.loads(Path("diff.json").read_text()) == {
        "kind": "kvfence-diff",
        "schema": 1,
        "command": "check",
        "exit_status": 1,
        "settings": {},
        "newly_failing": [{**change, "summary": "Said.", "remedy": ""}],
        "no_longer_tested": [],
        "fixed": [],
        "still_failing": [],
    }


def test_bad_input_exits_with_2(diff, kvfence):
    status, text = diff(audit_of("pass"), check())
    assert (status, "old.json is from audit and new.json is from check" in text) == (2, True)
    assert kvfence("diff", "old.json", "none.json").status == 2
    assert diff(check(), check(), "--output=old.json")[0] == 2
    assert Path("old.json").read_text() == render(check())


@pytest.mark.parametrize("odd", [None, 7, "x", {"a": 1}, [None, [], {}, {"name": []}]])
def test_odd_evidence_hides_no_failure(diff, odd):
    evidence = dict.fromkeys(("nodes", "waiver", "advisories"), odd)
    findings = tuple(replace(finding(s, "a"), evidence=evidence) for s in ("high", "skipped"))
    new = Report(findings, target={"command": "check", "nodes": odd, "url": odd})
    assert diff(check(finding("pass", "a")), new)[0] == 1


def test_text_cannot_steer_the_terminal(diff):
    odd = "[red]\x1b[2J\ud800"
    found = Finding(odd, Verdict.FAIL, Severity.HIGH, odd, odd, remedy=odd)
    status, text = diff(audit_of("pass"), Report((found,), target={"model": odd}))
    assert (status, text.count(r"[red]\x1b[2J\ud800"), "\x1b" in text) == (1, 5, False)


@pytest.mark.parametrize(("salted", "status"), [(False, 0), (True, 3)])
def test_a_pass_with_the_testers_own_salts_clears_no_gate(salted, status):
    old = replace(audit_of("high"), target={"salted": False})
    new = replace(audit_of("pass"), target={"salted": salted})
    assert compare(Run("old", old), Run("new", new)).exit_status == status
