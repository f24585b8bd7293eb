import codecs
import json
from pathlib import Path

import pytest

from kvfence.audit.history import read_history
from kvfence.audit.judge import judge
from kvfence.check import run as check
from kvfence.errors import InputError
from kvfence.findings import Finding, Location, Report, Severity, Verdict
from kvfence.report import html, saved
from kvfence.report.diff.changes import ChangeKind, compare
from kvfence.report.json import render
from kvfence.report.merged import Merged
from kvfence.verify import run as verify

FIXTURES = Path(__file__).parents[1] / "fixtures"
HISTORY = FIXTURES / "formats/history-short-1.jsonl"
FINDING = Finding(
    "a", Verdict.FAIL, Severity.HIGH, "模 é", "x\n\ud800", locations=(Location("é.log", 7),)
)
REPORT = Report((FINDING,), fail_on=Severity.HIGH)
TEXT = render(REPORT).replace("\\u6a21", "模")
REAL = {
    "audit": lambda: judge(read_history(HISTORY)),
    "check": lambda: check.run_check(
        check.CheckOptions([str(FIXTURES / "captures/sglang-0.5.19")])
    ),
    "verify": lambda: verify.run_verify(verify.VerifyOptions("free-on-abort"), lambda *_: None),
}


@pytest.fixture
def load(tmp_path):
    def read(content):
        path = tmp_path / "result.json"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return saved.load(path)

    return read


@pytest.mark.parametrize("command", REAL)
def test_a_real_result_survives_the_round_trip(load, command):
    report = REAL[command]()
    run = load(render(report))
    assert (run.name, run.command) == ("result.json", command)
    assert render(run.report) == render(report)
    assert run.report.exit_status is report.exit_status
    assert [f.names for f in run.report.findings] == [f.names for f in report.findings] != []


@pytest.mark.parametrize(("command", "failed"), [("audit", 2), ("check", 1)])
def test_a_result_of_the_first_release_opens_whole(command, failed):
    path = FIXTURES / f"formats/{command}-result-1.json"
    run = saved.load(path)
    assert json.loads(render(run.report)) == json.loads(path.read_text())
    assert (run.command, Merged([run]).counts["fail"]) == (command, failed)
    assert len(compare(run, run).changes[ChangeKind.STILL_FAILING]) == failed
    assert ("<svg" in html.page([run]), "Waived until" in html.page([run])) == (True, failed == 1)


def test_a_trace_of_the_first_release_opens_whole():
    path = FIXTURES / "formats/verify-result-1.json"
    run = saved.load(path)
    assert json.loads(render(run.report)) == json.loads(path.read_text())
    assert "Faulty step." in html.page([run])


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_any_encoding_and_line_end_is_read(load, encoding, ending):
    assert load(TEXT.replace("\n", ending).encode(encoding)).report == REPORT


def test_fields_of_a_later_release_are_ignored(load):
    document = json.loads(TEXT)
    document["later"] = document["findings"][0]["later"] = 1
    assert load(json.dumps(document)).report == REPORT


def test_a_result_that_only_mentions_a_history_is_read(load):
    report = Report((FINDING,), target={"format": "kvfence-history"})
    assert load(json.dumps(json.loads(render(report)))).report == report


BAD = {
    "empty": (codecs.BOM_UTF8 + b"\n", "is empty"),
    "truncated": (TEXT[: len(TEXT) // 2], "is not JSON"),
    "half a character": (TEXT.encode("utf-16")[:-1], "not UTF-8 or UTF-16"),
    "appended": (TEXT + TEXT, "is not JSON"),
    "terminal": ("FAIL (high) cross-canary", "--format json"),
    "binary": (b"\x1f\x8b\x08\xff", "not UTF-8 or UTF-16"),
    "later schema": (TEXT.replace('"schema": 1', '"schema": 2'), "only results with schema 1"),
    "later shape": ('{"schema": 2, "results": []}', "only results with schema 1"),
    "no schema": ('{"findings": []}', "only results with schema 1"),
    "list": ("[]", "not a kvfence result"),
    "sarif": ('{"version": "2.1.0", "runs": []}', "not a kvfence result"),
    "verdict": (TEXT.replace('"fail"', '"ok"'), r"findings\[0\].verdict"),
    "null": ('{"schema": 1, "findings": null}', "not a kvfence result"),
    "deep": ("[" * 200_000, "nested too deeply"),
    "history": (HISTORY.read_bytes(), "kvfence judge"),
    "history's first line": (HISTORY.read_bytes().splitlines()[0], "kvfence judge"),
}


@pytest.mark.parametrize(("content", "message"), BAD.values(), ids=BAD)
def test_a_bad_file_is_named_with_its_fault(load, content, message):
    with pytest.raises(InputError, match=rf"result\.json.*{message}"):
        load(content)


def test_a_missing_file_a_folder_and_a_huge_file_are_refused(load, tmp_path, monkeypatch):
    for path in (tmp_path / "none.json", tmp_path):
        with pytest.raises(InputError, match="cannot read"):
            saved.load(path)
    monkeypatch.setattr(saved, "MAX_CHARACTERS", len(TEXT) - 1)
    with pytest.raises(InputError, match="is over"):
        load(TEXT)
