import shutil

import pytest

from kvfence.audit.history import read_history
from kvfence.audit.judge import judge
from kvfence.sim import Fault
from kvfence.watch.archive import Archive
from kvfence.watch.state import RunOutcome

URL = "http://127.0.0.1:1"


@pytest.fixture
def history(request):
    return read_history(request.config.rootpath / "tests/fixtures/formats/history-short-1.jsonl")


def outcomes(folder):
    return [path.name.split("-")[2] for path in sorted(folder.iterdir())]


def test_the_latest_failure_is_kept_across_restarts(tmp_path, history):
    for now, outcome in enumerate(["fail", "fail", "pass", "pass", "inconclusive", "pass"]):
        Archive(tmp_path, 2, URL).add(history, RunOutcome(outcome), now)
    assert outcomes(tmp_path) == ["fail", "inconclusive", "pass"]
    assert min(tmp_path.iterdir()).name.startswith("watch-19700101T000001")


def test_only_its_own_files_are_deleted(tmp_path, history):
    Archive(tmp_path, 1, "http://127.0.0.1:2").add(history, RunOutcome.PASS, 0)
    archive = Archive(tmp_path, 1, URL)
    archive.add(history, RunOutcome.PASS, 1)
    own = max(tmp_path.iterdir())
    shutil.copy(own, own.with_name(own.name.replace("1970", "1969")))
    own.write_text("edited")
    (tmp_path / "notes.jsonl").write_text("mine")
    others = set(tmp_path.iterdir())
    archive.add(history, RunOutcome.PASS, 2)
    Archive(tmp_path, 1, URL).add(history, RunOutcome.PASS, 3)
    assert len(others) == 4
    assert others < set(tmp_path.iterdir())
    assert len(list(tmp_path.iterdir())) == 5


async def test_a_kept_failure_can_be_judged_again(watch, tmp_path):
    sim = {"context_length": 1024, "prefill_pool": 500}
    await watch(Fault.STALE_PAGES, sim=sim, history_dir=tmp_path, runs=2)
    assert outcomes(tmp_path) == ["fail"]
    assert judge(read_history(min(tmp_path.iterdir()))).exit_status == 1


async def test_a_lost_folder_does_not_cost_the_verdicts(watch, tmp_path):
    async def remove(run, request):
        shutil.rmtree(tmp_path / "kept", ignore_errors=True)

    watched = await watch(proxy=remove, history_dir=tmp_path / "kept", runs=1)
    assert watched.outcomes == ["pass"]
    assert "cannot keep histories" in watched.runs[0].line


def test_a_file_that_the_first_release_named_is_still_its_own(tmp_path, history, request):
    old = tmp_path / "watch-19700101T000000.000000Z-pass-ab2c9421375e1238.jsonl"
    shutil.copy(request.config.rootpath / "tests/fixtures/formats/history-short-1.jsonl", old)
    Archive(tmp_path, 1, URL).add(history, RunOutcome.PASS, 1)
    assert not old.exists()
