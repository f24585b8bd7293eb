"""The layouts and the command line, over a stand-in for the engine's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from lab import LabError, cli, sglang, system
from lab.loopback import answers


@pytest.mark.usefixtures("stand_in")
def test_pair_wires_its_nodes_to_the_router(tmp_path: Path) -> None:
    with sglang.pair("0.5.19", prefill_pool=300, flags=["--extra"], logs=tmp_path) as pair:
        assert answers(int(pair.url.rpartition(":")[2]), "/")
    prefill, decode, router = (
        (pair.logs / f"{name}.log").read_text() for name in ("prefill", "decode", "router")
    )
    assert "--max-total-tokens 300 " in prefill
    assert "--max-total-tokens 2048 " in decode
    assert "--extra" in prefill
    assert "--extra" in decode
    assert f"--prefill {pair.nodes['prefill']} " in router
    assert f"--decode {pair.nodes['decode']}" in router


@pytest.mark.usefixtures("stand_in")
def test_routed_serves_through_the_router_and_direct(tmp_path: Path) -> None:
    with sglang.routed("0.5.23", flags=["--extra"], env={"MARK": "x"}, logs=tmp_path) as routed:
        direct = routed.nodes["engine"]
        assert direct != routed.url
        assert all(answers(int(url.rpartition(":")[2]), "/") for url in (routed.url, direct))
    engine, router = ((tmp_path / f"{name}.log").read_text() for name in ("engine", "router"))
    assert "--extra" in engine
    assert "MARK=x" in engine
    assert f"--worker-urls {direct}" in router
    assert "disaggregation" not in engine + router


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize("report", [True, False])
def test_single_reports_cache_hits_on_request(tmp_path: Path, report: bool) -> None:
    with sglang.single("0.5.23", cache_report=report, logs=tmp_path) as single:
        assert ("--enable-cache-report" in (single.logs / "engine.log").read_text()) is report


@pytest.mark.usefixtures("stand_in")
def test_run_gives_the_url_and_returns_the_status(tmp_path: Path) -> None:
    command = ["sh", "-c", 'test "$0" = "$KVFENCE_LAB_URL/v1" && exit 7', "{url}/v1"]
    argv = ["run", "sglang", "0.5.19", "single", "--logs", str(tmp_path), "--", *command]
    assert cli.main(argv) == 7


@pytest.mark.usefixtures("stand_in")
def test_run_shows_why_a_node_died(tmp_path: Path, capsys: pytest.CaptureFixture[str]) -> None:
    argv = ["run", "sglang", "0.5.19", "pair", "--flag=--crash", f"--logs={tmp_path}", "--", "true"]
    assert cli.main(argv) == cli.LAB_FAILED
    assert "| unrecognized arguments" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("install sglang 9.9", "invalid choice"),
        ("install vllm llamacpp", "vllm needs a version"),
        ("run llamacpp single --no-cache-report -- true", "unrecognized arguments"),
        ("run vllm 0.33.0 single --env NAME -- true", "expected NAME=VALUE"),
        ("run vllm 0.33.0 pair --key a -- true", "unrecognized arguments"),
        ("isolated", "give a command"),
        ("run sglang 0.5.19 pair -- no-such-program", "cannot run no-such-program"),
        ("run sglang 0.5.19 pair --context 0 -- true", "not a positive"),
        ("run sglang 0.5.19 single --prefill-pool 512 -- true", "unrecognized arguments"),
        ("run sglang 0.5.19 single --logs pyproject.toml -- true", "cannot keep logs"),
    ],
)
def test_bad_usage(line: str, message: str) -> None:
    argv = [sys.executable, "-m", "lab", *line.split()]
    result = subprocess.run(argv, capture_output=True, text=True)
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_unknown_version() -> None:
    with pytest.raises(LabError, match=r"no recipe for SGLang 9\.9"):
        sglang.install("9.9")


def test_missing_libraries_are_named(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(LabError, match="apt-get install libabsent1"):
        system.install_packages(system.missing_packages({"libabsent.so.1": "libabsent1"}))


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize("fork", [True, False])
def test_sglangs_own_launcher_is_the_default(tmp_path: Path, fork: bool) -> None:
    options = [f"--logs={tmp_path}", *(["--fork"] if fork else [])]
    assert cli.main(["run", "sglang", "0.5.19", "single", *options, "--", "true"]) == 0
    log = (tmp_path / "engine.log").read_text()
    assert ("forking/script.py" in log, "-m sglang.launch_server" in log) == (fork, not fork)
