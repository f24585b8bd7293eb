from dataclasses import replace

import pytest

from kvfence.demo import gateway, page, stages
from kvfence.errors import OutageError
from kvfence.findings import Finding, Report, Severity, Verdict
from kvfence.report.saved import Run
from kvfence.sim import SimConfig, running


@pytest.fixture
def report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "kvfence-demo.html"


def test_the_demo_runs_and_replaces_its_earlier_report(kvfence, report):
    report.write_bytes(page.MARK + b"an earlier run")
    result = kvfence("demo")
    assert result.status == 0, result.out
    told = " ".join(result.out.split())
    steps = [
        "FAIL (critical) cross-canary",
        "critical[pool-below-context]",
        "/server_info:1",
        "not the engine plugin",
        "PASS cross-canary",
        "PASS length-boundary",
        report.name,
    ]
    places = [told.index(step) for step in steps]
    assert places == sorted(places)
    html = report.read_text(encoding="utf-8")
    assert "an earlier run" not in html
    assert all(word in html for word in ("pool-below-context", "Before: ", "After: "))
    assert "pool and context" in html
    assert "kvf-" not in html + told  # the tenants' keys
    assert list(report.parent.iterdir()) == [report]


def test_a_simulator_that_does_not_leak_fails_the_demo(kvfence, report, monkeypatch):
    monkeypatch.setattr(stages, "LEAKING", SimConfig(context_length=512))
    result = kvfence("demo", "--output", "other.html")
    assert result.status == 1
    assert "did not show that one account's text reaches the other, or that the pool" in result.out
    assert [path.name for path in report.parent.iterdir()] == ["other.html"]


@pytest.mark.parametrize(
    ("verdicts", "as_expected"),
    [
        ({"a": "pass", "b": "pass"}, True),
        ({}, False),
        ({"a": "pass"}, False),
        ({"a": "pass", "b": "skipped"}, False),
        ({"a": "pass", "b": "inconclusive"}, False),
        ({"a": "pass", "b": "pass", "c": "fail"}, False),
    ],
)
def test_a_clean_stage_needs_every_probe_to_pass(verdicts, as_expected):
    findings = tuple(Finding(i, Verdict(v), Severity.HIGH, "", "") for i, v in verdicts.items())
    stage = stages.DemoStage("", "", Verdict.PASS, ("a", "b"), "", Run("", Report(findings)))
    assert stage.as_expected is as_expected
    assert not replace(stage, verdict=Verdict.FAIL).as_expected


def test_a_failure_on_one_node_is_told_beside_a_pass_on_another():
    findings = tuple(Finding("a", Verdict(v), Severity.HIGH, "", "") for v in ("pass", "fail"))
    assert stages.DemoStage("", "", Verdict.FAIL, ("a",), "", Run("", Report(findings))).as_expected


@pytest.mark.parametrize("content", [b"", b"<!doctype html>mine", b"\xff\xfe"])
def test_another_file_is_left_alone(kvfence, report, content):
    report.write_bytes(content)
    result = kvfence("demo")
    assert (result.status, result.out) == (2, "")
    assert "is not an earlier demo's report" in result.err
    assert report.read_bytes() == content


def test_a_link_is_not_followed(kvfence, report):
    report.symlink_to("elsewhere.html")
    assert kvfence("demo").status == 2
    assert not (report.parent / "elsewhere.html").exists()


def test_a_folder_that_cannot_be_written_fails_before_the_demo(kvfence, report):
    result = kvfence("demo", "--output", "missing/demo.html")
    assert (result.status, result.out) == (2, "")
    assert "cannot write missing/demo.html" in result.err


async def test_a_gateway_that_is_never_ready_says_why():
    async with running(SimConfig(server_info=False)) as simulator:
        with pytest.raises(OutageError, match=r"did not get ready: \S"):
            async with gateway.gateway_before(simulator.url, stages.ROUTES, seconds=0.2):
                pass
