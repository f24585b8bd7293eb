import asyncio
import io
import signal
import subprocess
import sys
import threading

import pytest

from kvfence import __version__
from kvfence.wire.messages import Route
from tests.wire.helpers import answering, fixed

JSON = "--format=json"
LEAKING = {"faults": {"stale-pages"}, "context_length": 1024, "prefill_pool": 400}


def test_version(kvfence):
    result = kvfence("--version")
    assert (result.status, result.out) == (0, f"kvfence {__version__}\n")


def test_help_does_not_load_the_http_client():
    command = [sys.executable, "-X", "importtime", "-m", "kvfence", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "audit" in result.stdout
    assert "kvfence.cli" in result.stderr
    assert "aiohttp" not in result.stderr


@pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
@pytest.mark.parametrize(("settings", "status"), [({}, 0), (LEAKING, 1), ({"forget_above": 1}, 3)])
def test_judge_repeats_the_live_report(serve, audit, kvfence, tmp_path, settings, status, stream):
    history = tmp_path / "history.jsonl"
    probes = [f"--probe={name}" for name in ("cross-canary", "length-boundary", "response-cache")]
    live = audit(serve(**settings), JSON, stream, *probes, "--history", history)
    again = kvfence("judge", history, JSON)
    assert live.status == again.status == status
    assert live.out == again.out
    assert live.json["schema"] == 1
    assert {f["subject"] for f in live.json["findings"]} == {route.path for route in Route}


def test_the_report_can_go_to_a_file(serve, audit, tmp_path):
    result = audit(serve(), "--route=chat", "--probe=cross-canary", "--output", tmp_path / "report")
    assert (result.status, result.out) == (0, "")
    assert "PASS cross-canary /v1/chat/completions" in (tmp_path / "report").read_text()


def test_accounts_from_a_file_on_an_ascii_terminal(serve, keys, kvfence, tmp_path, monkeypatch):
    config = tmp_path / "accounts.toml"
    entries = (f'[[account]]\nname = "Zoë {name}"\nkey_env = "{name}"\n' for name in keys)
    config.write_text("".join(entries), "utf-8")
    screen = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", screen)
    result = kvfence(
        "audit", serve(**LEAKING), "--config", config, "--disruptive", "--probe=cross-canary"
    )
    assert result.status == 1
    assert b"Account Zo? KEY_B's reply" in screen.buffer.getvalue()


def test_a_dry_run_sends_no_prompt(serve, audit, tmp_path):
    methods = []
    url = serve(answering(None, lambda request: methods.append(request.method)))
    assert "Total" in audit(url, "--dry-run").out
    result = audit(url, "--dry-run", JSON, "--history", tmp_path / "history")
    assert result.json["cost"]["prompt_tokens"] > 0
    assert set(methods) == {"GET"}
    assert not (tmp_path / "history").exists()


@pytest.mark.parametrize("budget", [1, 70, 150, 300, 500, 1000, 2500, 5000])
def test_the_budget_holds(serve, audit, budget):
    result = audit(serve(), JSON, "--disruptive", "--budget", budget)
    cost = result.json["cost"]
    assert cost["prompt_tokens"] + cost["completion_tokens"] <= budget
    assert result.status == 3
    assert "budget" in result.json["target"]["stopped"]


def test_the_budget_holds_where_the_endpoint_writes_all_that_it_may(serve, audit):
    async def respond(request):
        usage = {"prompt_tokens": 20, "completion_tokens": (await request.json())["max_tokens"]}
        return await fixed({"choices": [{"text": "la"}], "usage": usage})(request)

    url = serve(answering(respond, lambda r: r.method == "POST"), advertise_context=False)
    cost = audit(url, JSON, "--budget=1000").json["cost"]
    assert 0 < cost["prompt_tokens"] + cost["completion_tokens"] <= 1000


def test_ctrl_c_keeps_the_history_and_reports(serve, keys, kvfence, tmp_path):
    held, turns, history = threading.Event(), iter(range(100)), tmp_path / "history.jsonl"

    async def hold(request):
        held.set()
        await asyncio.Event().wait()

    url = serve(answering(hold, lambda request: request.method == "POST" and next(turns) == 7))
    command = [sys.executable, "-m", "kvfence", "audit", url, JSON, f"--history={history}"]
    command += [f"--key-env={name}" for name in keys]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            assert held.wait(60)
            assert history.read_text().count('"record":"exchange"') == 7  # written as it goes
            run.send_signal(signal.SIGINT)
            out, err = run.communicate(timeout=60)
        finally:
            run.kill()
    again = kvfence("judge", history, JSON)
    assert (run.returncode, out) == (3, again.out)
    assert again.json["target"]["stopped"] == "it was interrupted"
    assert again.verdicts == {"inconclusive"}
    assert "Traceback" not in err


@pytest.mark.parametrize(
    ("settings", "verdict"),
    [({}, "pass"), (LEAKING, "fail"), ({"forget_above": 1}, "inconclusive")],
)
def test_the_verdict_comes_first(serve, audit, settings, verdict):
    result = audit(serve(**settings), "--route=chat", "--probe=length-boundary")
    assert result.out.startswith(f"Verdict: {verdict} (length-boundary)\n")


def test_a_log_shows_progress_before_the_first_reply(serve, audit, monkeypatch):
    monkeypatch.setattr("kvfence.cli.progress.FIRST_LINE_SECONDS", 0)
    result = audit(serve(), "--route=chat", "--probe=length-boundary")
    assert result.err.startswith("Discovering the endpoint (")
    assert "length-boundary: done" in result.err
