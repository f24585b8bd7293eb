import itertools
import os
import subprocess
import sys

import pytest

from kvfence.guard.errors import Reason
from kvfence.guard.monitor import EXIT_STATUS, Monitor
from kvfence.guard.settings import Mode, Settings

# Loads the plugin twice, as an engine may, with an adapter whose `install` has the given body.
ENGINE = """
import sys, types
from kvfence.guard import plugin
from kvfence.guard.errors import GuardError
def install(monitor):
    {body}
sys.modules["kvfence.guard.sglang"] = types.SimpleNamespace(install=install)
for _ in range(2):
    try:
        plugin.sglang()
    except Exception:
        pass
print("serving")
"""


def run(code, **variables):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.parametrize("variables", [{}, {"KVFENCE_GUARD": "off", "KVFENCE_GUARD_TYPO": "1"}])
def test_a_plugin_that_is_off_loads_only_the_standard_library(variables, board_folder):
    code = """
import sys
before = set(sys.modules)
import kvfence.guard, kvfence.guard.plugin as plugin
plugin.sglang(), plugin.vllm()
print(*{name.partition(".")[0] for name in sys.modules.keys() - before} - sys.stdlib_module_names)
"""
    result = run(code, **variables)
    assert (result.stdout, result.stderr) == ("kvfence\n", "")
    assert not list(board_folder.iterdir())


def test_an_adapter_is_installed_once():
    result = run(ENGINE.format(body="monitor.activate({'ranks': 1})"), KVFENCE_GUARD="enforce")
    assert result.stdout == "serving\n"
    assert result.stderr == (
        "kvfence guard active: mode=enforce ranks=1 admission=1 tags=1 seals=1 quarantine=1 "
        "sweep=1 strict=0 wipe=0 require_salt=0 prefill_hosts=0 salt_header=0 tier_salt=1\n"
    )


@pytest.mark.parametrize(("mode", "status"), [("enforce", EXIT_STATUS), ("observe", 0)])
@pytest.mark.parametrize(
    ("body", "variables", "message"),
    [
        ("raise GuardError('not covered')", {}, "failed: not covered"),
        ("monitor.hook(lambda: {}['a secret salt'])()", {}, "failed: KeyError at"),
        ("pass", {"KVFENCE_GUARD_KEY": "secret"}, "KVFENCE_GUARD_KEY must"),
        ("pass", {"_KVFENCE_COUNTERS": f"{os.devnull}/counters"}, "failed: NotADirectoryError"),
        ("sys.stderr.close(); raise GuardError", {}, ""),
    ],
)
def test_a_failure_stops_the_engine_only_in_enforce(mode, status, body, variables, message):
    result = run(ENGINE.format(body=body), KVFENCE_GUARD=mode, **variables)
    assert (result.returncode, result.stdout) == (status, "" if status else "serving\n")
    assert message in result.stderr
    assert "secret" not in result.stderr


def test_a_misspelt_mode_stops_the_engine():
    assert run(ENGINE.format(body="pass"), KVFENCE_GUARD="observ").returncode == EXIT_STATUS


def test_a_broken_observer_runs_no_more_hooks_and_never_says_active():
    monitor = Monitor(Settings(Mode.OBSERVE))
    inverse = monitor.hook(lambda number: 1 / number)
    assert [inverse(2), inverse(0), inverse(2)] == [0.5, None, None]
    monitor.activate({})
    assert (monitor.counters["active"], monitor.counters["failed"]) == (0, 1)


@pytest.mark.parametrize("mode", [Mode.ENFORCE, Mode.OBSERVE])
def test_a_refusal_is_counted_and_its_id_stays_one_short_line(mode, capsys):
    monitor, enforcing = Monitor(Settings(mode)), mode is Mode.ENFORCE
    assert monitor.refuses("a\n\x1b[2J" + "b" * 999, Reason.BAD_SEAL) is enforcing
    assert (monitor.counters["bad_seal"], monitor.counters["refused"]) == (1, enforcing)
    line = capsys.readouterr().err.removesuffix("\n")
    assert line.isprintable()
    assert len(line) < 150


def test_other_ranks_refuse_without_counting():
    monitor = Monitor(Settings(Mode.ENFORCE))
    monitor.counts = False
    assert monitor.refuses("request", Reason.STALE_TAG)
    assert monitor.counters["refused"] == 0


def test_a_hook_inside_another_is_timed_once(monkeypatch):
    monkeypatch.setattr("kvfence.guard.monitor.perf_counter", itertools.count().__next__)
    monitor = Monitor(Settings(Mode.OBSERVE))
    monitor.hook(monitor.hook(lambda: None))()
    assert monitor.counters["hook_seconds"] == 2  # the outer hook's two readings, and one between
