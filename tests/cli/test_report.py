import pytest

from kvfence.report import json
from tests.report.pages import finding, run


@pytest.fixture
def save(tmp_path):
    def write(name, verdict, **more):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.render(run(finding(verdict, **more)).report))
        return path

    return write


@pytest.mark.parametrize(("other", "status"), [("pass", 0), ("inconclusive", 3), ("fail", 1)])
def test_it_exits_as_its_worst_input(kvfence, save, tmp_path, other, status):
    page = tmp_path / "report.html"
    result = kvfence("report", save("a.json", other), save("b.json", "pass"), "--output", page)
    assert (result.status, result.out) == (status, "")
    assert f'<header class="{other}">' in page.read_text()


def test_json_keeps_each_file_once_and_tells_namesakes_apart(kvfence, save):
    old, new = save("old/audit.json", "fail", remedy="Salt it."), save("new/audit.json", "pass")
    merged = kvfence("report", old, new, old, "--format=json").json
    assert (merged["schema"], merged["verdict"], merged["exit_status"]) == (1, "fail", 1)
    assert [run["name"] for run in merged["runs"]] == [str(old), str(new)]
    assert merged["actions"][0]["remedy"] == "Salt it."
    assert {control["verdict"] for control in merged["controls"]} == {"fail", None}
    assert [gap["what"] for gap in merged["untested"][:2]] == ["kvfence check", "kvfence verify"]


def test_markdown_goes_to_standard_output(kvfence, save):
    result = kvfence("report", save("a.json", "pass"), "--format=markdown")
    assert result.out.startswith("# kvfence report: What was tested passed")


def test_bad_input_is_named_and_no_input_is_overwritten(kvfence, save, tmp_path):
    good, bad = save("a.json", "pass"), tmp_path / "notes.txt"
    bad.write_text("notes")
    before = good.read_text()
    odd = save("nan.json", "pass", evidence={"p": float("nan")})
    for arguments, cause in [
        ((good, bad), "notes.txt is not JSON"),
        ((tmp_path / "absent.json",), "cannot read"),
        ((good, "--output", good), "named twice"),
        ((odd, "--format=json"), "NaN"),
    ]:
        result = kvfence("report", *arguments)
        assert (result.status, result.out) == (2, "")
        assert cause in result.err
    assert good.read_text() == before


def test_audit_and_judge_write_html(audit, kvfence, serve, tmp_path):
    history = tmp_path / "history.jsonl"
    only = ("--probe=length-boundary", "--route=completions")
    live = audit(serve(), *only, "--format=html", "--history", history)
    assert "Outcome and latency by prompt length" in live.out
    assert kvfence("judge", history, "--format=html") == type(live)(live.status, live.out, "")


def test_check_and_verify_write_html(kvfence, request):
    logs = request.config.rootpath / "tests/fixtures/captures/sglang-0.5.19"
    check = kvfence("check", *logs.glob("*.log.gz"), "--format=html")
    verify = kvfence("verify", "--design=free-on-abort", "--format=html")
    assert (check.status, verify.status) == (1, 1)
    assert "prefill: a pool of 512 tokens for a context of 2,048, too small" in check.out
    assert "<b>Faulty step.</b> Decode gives up on A." in verify.out


@pytest.mark.parametrize("command", ["report", "draft", "diff"])
def test_links_neither_overwrite_an_input_nor_crash(kvfence, save, tmp_path, command):
    good, hard, loop = save("a.json", "pass"), tmp_path / "hard", tmp_path / "loop"
    hard.hardlink_to(good)
    loop.symlink_to(loop)
    before = good.read_text()
    first = "controls" if command == "draft" else good
    assert "named twice" in kvfence(command, first, good, "--output", hard).err
    assert good.read_text() == before
    assert "cannot read" in kvfence(command, first, loop).err
    assert "cannot write" in kvfence(command, first, good, "--output", loop).err


def test_a_draft_tells_namesakes_apart(kvfence, save):
    old, new = save("old/audit.json", "fail"), save("new/audit.json", "pass")
    text = kvfence("draft", "controls", old, new, old).out
    assert text.count("- From ") == 2
    assert "old/audit.json). About" in text
