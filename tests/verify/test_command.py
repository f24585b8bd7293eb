import os
import shlex
import subprocess
import sys
from dataclasses import replace
from functools import partial
from xml.etree import ElementTree

import pytest

from kvfence.findings import Verdict
from kvfence.protocol.designs import DESIGNS, FAULTY, SOUND
from kvfence.verify import claims, proof, run, trace
from kvfence.verify.claims import Claim
from kvfence.verify.model import ACTIONS
from kvfence.verify.moves import every_move
from kvfence.verify.scenarios import EXPOSED_IN, OVER_DECODE, OVER_PREFILL
from kvfence.verify.world import System
from tests.cli.conftest import kvfence  # noqa: F401

QUICK = DESIGNS["rejected-goes-on"]


@pytest.fixture
def verify(kvfence):  # noqa: F811
    return partial(kvfence, "verify")


@pytest.fixture
def small(monkeypatch):
    """One scenario and one variant, in this process, so that a test can change what they meet."""
    monkeypatch.setattr(run, "SCENARIOS", (OVER_DECODE,))
    monkeypatch.setattr(run, "GUARD_SCENARIOS", run.GUARD_SCENARIOS[-1:])
    monkeypatch.setattr(run, "FAULTY", (QUICK,))
    monkeypatch.setattr(run, "run_all", lambda jobs: ((i, job()) for i, job in enumerate(jobs)))


def verdicts(result):
    return {finding["id"]: finding["verdict"] for finding in result.json["findings"]}


def test_a_faulty_design_fails_with_its_steps(verify):
    result = verify("--design", "release-on-timeout", "--format", "json")
    (finding,) = result.json["findings"]
    trace = finding["evidence"]["trace"]
    assert (result.status, finding["remedy"]) == (1, DESIGNS["release-on-timeout"].remedy)
    assert all(step.keys() >= {"text", "source", "target", "label"} for step in trace)
    assert [step["label"] for step in trace if step["faulty"]] == ["time out A"]
    assert finding["evidence"]["diagram"].startswith("sequenceDiagram")
    assert "release-on-timeout: fail" in result.err


@pytest.mark.parametrize("design", FAULTY, ids=lambda design: design.name)
def test_every_trace_marks_its_fault(design):
    finding = claims.refutation(Claim(claims.REFUTED, design.name), design)
    assert finding.verdict is Verdict.PASS
    assert any("The fault: " in step["text"] for step in finding.evidence["trace"])


def test_no_sound_step_is_marked():
    system = System(SOUND, OVER_PREFILL)
    worlds = [system.start()]
    for world in worlds:
        for move in list(every_move(system, world)):
            assert not trace.describe(system, world, [move])[0].faulty
            if (after := system.apply(world, move)) not in worlds:
                worlds.append(after)
    assert len(worlds) > 1


def test_the_steps_reach_every_format(verify, small, tmp_path):
    design, step = ("--design", QUICK.name), "1. Decode gets request A"
    assert step in verify(*design).out
    (run_,) = verify(*design, "--format", "sarif").json["runs"]
    assert step in run_["results"][0]["message"]["text"]
    assert verify(*design, "--format", "junit", "--output", tmp_path / "out.xml").status == 1
    assert step in ElementTree.parse(tmp_path / "out.xml").find(".//failure").text


def test_too_few_scenarios_fail_coverage_alone(verify, small):
    result = verify("--format", "json")
    assert result.json["target"]["command"] == "verify"
    assert verdicts(result) == {
        "protocol-proof": "pass",
        "protocol-completes": "pass",
        "protocol-search": "pass",
        "guard-search": "pass",
        "protocol-coverage": "fail",
        "variant-refuted": "pass",
    }
    assert result.status == 1


def test_coverage_needs_every_action():
    def judged(verdict, actions):
        searched = Claim(claims.SEARCH, "any").found(verdict, "", actions=actions)
        return claims.coverage(Claim(claims.COVERAGE, "model"), [searched]).verdict

    assert judged(Verdict.PASS, list(ACTIONS)) is Verdict.PASS
    assert judged(Verdict.PASS, list(ACTIONS)[1:]) is Verdict.FAIL
    assert judged(Verdict.INCONCLUSIVE, []) is Verdict.INCONCLUSIVE


@pytest.mark.parametrize("verdict", [Verdict.FAIL, Verdict.INCONCLUSIVE])
def test_an_unmet_obligation_is_no_pass(verify, small, monkeypatch, verdict):
    met, unmet = proof.Obligation("one", Verdict.PASS), proof.Obligation("two", verdict, "why")
    monkeypatch.setattr(proof, "prove", lambda seconds: [met, unmet])
    monkeypatch.setattr(proof, "completes", lambda seconds: unmet)
    found = verdicts(verify("--design", "sound", "--format", "json"))
    assert found["protocol-proof"] == found["protocol-completes"] == verdict
    assert "variant-refuted" not in found


def test_a_fault_in_the_sound_design_fails_its_search(monkeypatch):
    monkeypatch.setattr(claims, "SOUND", QUICK)
    finding = claims.sound_search(Claim(claims.SEARCH, "any"), EXPOSED_IN[QUICK.name])
    assert finding.verdict is Verdict.FAIL
    assert finding.evidence["trace"]


def test_a_variant_that_is_not_refuted_is_no_pass():
    hidden, claim = replace(SOUND, name=QUICK.name), Claim(claims.REFUTED, QUICK.name)
    assert claims.refutation(claim, hidden).verdict is Verdict.FAIL
    assert claims.faulty_search(claim, hidden).verdict is Verdict.INCONCLUSIVE


def test_a_crashed_worker_is_inconclusive(verify, monkeypatch):
    real = run.run_all
    monkeypatch.setattr(run, "run_all", lambda jobs: real([partial(os._exit, 9)]))
    result = verify("--design", QUICK.name)
    assert result.status == 3
    assert "did not finish" in result.out


def test_a_stress_failure_replays(verify, small):
    passed = verify("--stress", 300, "--format", "json")
    assert passed.status == 0
    assert verdicts(passed) == {"protocol-stress": "pass", "guard-stress": "pass"}
    failed = verify("--design", QUICK.name, "--stress", 5000, "--seed", 3, "--format", "json")
    assert (failed.status, verdicts(failed)) == (1, {"protocol-stress": "fail"})
    (finding,) = failed.json["findings"]
    replay = finding["evidence"]["replay"]
    assert replay in finding["summary"]
    assert verify(*shlex.split(replay)[2:], "--format", "json").json == failed.json


def test_a_stress_run_that_misses_a_known_fault_is_inconclusive(verify, small):
    assert verify("--design", "unscoped-prefix", "--stress", 1).status == 3


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["--design", "nope"], ", ".join(DESIGNS)),
        (["--design", ""], "no design is called ''"),
        (["--timeout", "nan"], "--timeout"),
        (["--stress", "0"], "--stress"),
        (["--seed", "1"], "--seed needs --stress"),
        (["--output", "."], "folder"),
    ],
)
def test_bad_input_is_named(verify, arguments, says):
    result = verify(*arguments)
    assert (result.status, result.out) == (2, "")
    assert says in result.err


@pytest.mark.parametrize(
    ("arguments", "status", "says"),
    [
        (["--help"], 0, "verify"),
        (["verify"], 2, "`verify` extra"),
        (["verify", "--design", QUICK.name], 1, "The fault"),
    ],
)
def test_only_the_proof_needs_z3(tmp_path, arguments, status, says):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['z3'] = None\n")
    done = subprocess.run(
        [sys.executable, "-m", "kvfence", *arguments],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == status
    assert says in done.stdout + done.stderr
