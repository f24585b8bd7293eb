import subprocess
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvfence.guard import counters
from kvfence.guard.checks import Check
from kvfence.guard.metrics import exposition
from kvfence.guard.settings import Mode


def samples(figures):
    families = text_string_to_metric_families(exposition(Mode.ENFORCE, figures))
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_figures_are_summed_over_processes():
    counters.SharedCounters()["verified"] = 2
    code = "from kvfence.guard.counters import SharedCounters; SharedCounters()['verified'] = 3"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert counters.totals() == dict.fromkeys(counters.NAMES, 0) | {"verified": 5}


def test_a_board_that_is_still_being_made_is_passed_over(board_folder):
    (board_folder / "starting").touch()
    assert not any(counters.totals().values())


def test_only_the_process_that_made_the_folder_removes_it(monkeypatch):
    monkeypatch.delenv("_KVFENCE_COUNTERS")
    code = """
import os, sys
from kvfence.guard.counters import folder
path = folder()
if not os.fork():
    sys.exit()
os.wait()
print(path.exists(), path)
"""
    kept, path = subprocess.check_output([sys.executable, "-c", code], text=True).split(maxsplit=1)
    assert kept == "True"
    assert not Path(path.strip()).exists()


def test_prometheus_reads_every_figure_once():
    figures = {name: 10 + index for index, name in enumerate(counters.NAMES)}
    found = samples(figures)
    del found["kvfence_guard_active", "enforce"]
    for check in Check:
        del found["kvfence_guard_check", check], figures[f"check_{check}"]
    assert sorted(found.values()) == [
        v for n, v in figures.items() if n not in ("active", "failed")
    ]


@pytest.mark.parametrize(("failed", "in_force"), [(0, ["admission"]), (1, [])])
def test_a_check_is_in_force_only_on_every_rank_of_a_working_guard(failed, in_force):
    figures = dict.fromkeys(counters.NAMES, 0)
    found = samples(
        figures | {"active": 2, "failed": failed, "check_admission": 2, "check_tags": 1}
    )
    assert [check for check in Check if found["kvfence_guard_check", check]] == in_force
    assert found["kvfence_guard_requests_total", "refused"] == figures["refused"]
    assert found["kvfence_guard_violations_total", "bad_seal"] == figures["bad_seal"]
    assert found["kvfence_guard_rejections_total", "too_long"] == figures["too_long"]


@pytest.mark.parametrize(("active", "failed", "shown"), [(0, 0, 0), (2, 0, 1), (2, 1, 0)])
def test_active_needs_a_scheduler_and_no_failure(active, failed, shown):
    figures = counters.totals() | {"active": active, "failed": failed}
    assert samples(figures)["kvfence_guard_active", "enforce"] == shown
