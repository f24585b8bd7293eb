import json
import os
import subprocess
import sys

import pytest

from lab import models

# The figures in docs/reference/results.md come from KVFENCE_ENGINE_RUNS=5.
RUNS = int(os.environ.get("KVFENCE_ENGINE_RUNS", "1"))


def pytest_generate_tests(metafunc):
    if "run" in metafunc.fixturenames:
        metafunc.parametrize("run", range(RUNS))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    """Whichever fixture or test starts an engine, it skips if the trained model cannot be had."""
    try:
        return (yield)
    except models.NoTrainedModel as missing:
        pytest.skip(str(missing))


pytest_runtest_call = pytest_runtest_setup


@pytest.fixture
def kvfence_audit(tmp_path, capsys):
    """Run the real command, and return its exit status and its report."""

    def audit(url, *flags, env=None):
        command = [sys.executable, "-m", "kvfence", "audit", url, "--format", "json"]
        done = subprocess.run(
            [*command, "--history", tmp_path / "history.jsonl", *flags],
            capture_output=True,
            text=True,
            timeout=1800,
            env={**os.environ, "KVFENCE_CACHE_DELAY": "5", **(env or {})},
        )
        assert done.stdout, done.stderr
        report = json.loads(done.stdout)
        with capsys.disabled():
            print(f"\n  exit {done.returncode}, {report['cost']}")
            for f in report["findings"]:
                print(f"  {f['verdict']} {f['id']} {f['subject']}: {f['summary']}")
        report["by"] = {(f["id"], f["subject"]): f for f in report["findings"]}
        return done.returncode, report

    return audit
