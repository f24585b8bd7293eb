"""A write that fails costs no earlier file and hides no finding."""

import errno
import json
import os
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from kvfence.files import WriteError, write_file
from tests.wire.helpers import answering

LEAKING = {"faults": {"semantic-replies"}}
QUICK = ("--format=json", "--route=chat", "--probe=response-cache")


@contextmanager
def room_for(size):
    """No file can grow past `size` bytes, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def failing(error):
    def fail(*_):
        raise error

    return fail


@pytest.fixture
def old(tmp_path):
    (path := tmp_path / "old").write_text("earlier")
    return path


@pytest.mark.parametrize("mounted", [False, True])
def test_a_file_is_written_whole_or_not_at_all(old, monkeypatch, mounted):
    if mounted:
        monkeypatch.setattr("kvfence.files._replace", failing(OSError(errno.EBUSY, "busy")))
    with pytest.raises(WriteError, match="too large"), room_for(20):
        write_file(old, b"x" * 50)
    assert (old.read_text(), list(old.parent.iterdir())) == ("earlier", [old])
    write_file(old, b"new")
    assert old.read_text() == "new"


def test_ctrl_c_during_a_write(old, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt):
        write_file(old, b"new")
    assert (old.read_text(), list(old.parent.iterdir())) == ("earlier", [old])


def test_a_link_a_mode_and_a_device_stay(old):
    old.chmod(0o600)
    (link := old.with_name("link")).symlink_to(old)
    write_file(link, b"new")
    assert (link.is_symlink(), old.read_text(), old.stat().st_mode & 0o777) == (True, "new", 0o600)
    write_file(Path(os.devnull), b"new")
    assert Path(os.devnull).is_char_device()


@pytest.mark.parametrize("flag", ["--output", "--history"])
def test_a_full_disk_costs_no_earlier_run_and_no_finding(serve, audit, tmp_path, flag):
    url, path = serve(**LEAKING), tmp_path / "run"
    assert audit(url, *QUICK, flag, path).status == 1
    before = path.read_bytes()
    with room_for(len(before) // 2):
        result = audit(url, *QUICK, flag, path)
    assert (result.status, result.verdicts, path.read_bytes()) == (2, {"fail"}, before)
    assert "cannot write" in result.err


def test_a_whole_run_replaces_the_earlier_history(serve, audit, kvfence, tmp_path):
    path = tmp_path / "run"
    audit(serve(**LEAKING), *QUICK, "--history", path)
    assert audit(serve(), *QUICK, "--history", path, "--budget=500").status == 3
    assert (kvfence("judge", path).status, list(tmp_path.iterdir())) == (3, [path])


def test_an_interrupted_run_keeps_the_earlier_files(serve, audit, kvfence, tmp_path):
    files = ("--history", tmp_path / "run", "--output", tmp_path / "report")
    audit(serve(**LEAKING), *QUICK, *files)
    turns = iter(range(1000))

    def interrupt(request):
        if next(turns) == 5:
            os.kill(os.getpid(), signal.SIGTERM)

    assert audit(serve(answering(None, interrupt)), *QUICK, *files).status == 3
    assert [kvfence("judge", tmp_path / name).status for name in ("run", "run.1")] == [3, 1]
    assert json.loads((tmp_path / "report.1").read_text())["findings"][0]["verdict"] == "fail"


def test_a_baseline_that_cannot_be_saved_hides_no_finding(kvfence, tmp_path):
    (script := tmp_path / "serve.sh").write_text("python -m sglang.launch_server --model-path m\n")
    with room_for(10):
        result = kvfence("check", script, "--format=json", "--save-baseline", tmp_path / "base")
    assert (result.status, list(tmp_path.iterdir())) == (2, [script])
    assert result.json["findings"]
    assert "cannot write" in result.err
