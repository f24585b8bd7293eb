import asyncio
import signal
import socket
import sys
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web

from kvfence.audit.accounts import load_accounts
from kvfence.audit.options import AuditOptions
from kvfence.audit.probes import PROBES
from kvfence.cli import main
from kvfence.sim import SimConfig, running
from kvfence.watch.safety import safe_probes
from kvfence.wire.endpoint import Endpoint

SCOPE = ["--route=completions", "--probe=cross-canary", "--probe=length-boundary"]


@pytest.fixture
def closed():
    """A port of our own on which nothing listens."""
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        yield own


@pytest.fixture
def command(monkeypatch, capsys, closed):
    def run(*more):
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        argv = ["kvfence", "watch", url, "--listen=127.0.0.1:0", "--runs=1", *more]
        monkeypatch.setattr(sys, "argv", argv)
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr().err

    return run


@asynccontextmanager
async def started(url, *more):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "kvfence", "watch", url, "--salted", "--listen=127.0.0.1:0"),
        *SCOPE,
        *more,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        async with asyncio.timeout(60):
            base = (await process.stdout.readline()).decode().removesuffix("metrics\n")
            async with aiohttp.ClientSession(base) as http:
                yield process, http
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--probe=abort-race", "a watch never runs it"),
        ("--probe=nonesuch", "there is no probe"),
        ("--every=60", "such as 90s"),
        ("--every=0s", "from 1s to 30d"),
        ("--hold=-1h", "such as 90s"),
        ("--listen=9464", "HOST:PORT"),
        ("--listen=127.0.0.1:65536", "HOST:PORT"),
        ("--runs=0", "--runs must be"),
        ("--keep=0", "--keep must be"),
        ("--daily-budget=0", "--daily-budget must be"),
        ("--budget=6000000", "raise --daily-budget"),
        (f"--history-dir={__file__}", "not a folder"),
    ],
    ids=lambda value: value.partition("=")[0],
)
def test_bad_usage_is_refused(command, argument, message):
    status, err = command("--salted", argument)
    assert status == 2
    assert message in err


def test_one_account_is_refused_unless_it_suffices(command):
    assert "accounts" in command()[1]
    assert "run 1 " in command("--probe=length-boundary")[1]


def test_a_port_in_use_is_refused(command, closed):
    status, err = command("--salted", f"--listen=127.0.0.1:{closed.getsockname()[1]}")
    assert status == 2
    assert "cannot listen" in err


def test_an_endpoint_that_is_down_at_first_is_a_run_like_any_other(command):
    status, err = command("--salted")
    assert status == 2
    assert "run 1 error" in err
    assert "cannot reach" in err


def test_the_default_is_every_probe_but_the_disruptive_one():
    options = AuditOptions(Endpoint.parse("http://127.0.0.1:1"), load_accounts(salted=True))
    assert set(safe_probes(options)) == PROBES.keys() - {"abort-race"}


async def test_it_serves_until_it_is_told_to_stop():
    async with running(SimConfig(context_length=512)) as sim, started(sim.url) as (process, http):
        assert b" run 1 pass: 2 pass;" in await process.stderr.readline()
        metrics = await (await http.get("/metrics")).text()
        assert 'verdict{probe="cross-canary",route="completions",verdict="pass"} 1.0' in metrics
        assert (await http.get("/healthz")).status == 200
        report = await (await http.get("/report")).json()
        assert [finding["verdict"] for finding in report["findings"]] == ["pass", "pass"]
        process.send_signal(signal.SIGTERM)
        assert await process.communicate() == (b"", b"")
        assert process.returncode == 0


async def test_an_interrupted_run_is_kept_and_does_not_pass(tmp_path):
    busy = asyncio.Event()

    @web.middleware
    async def stall(request, handler):
        if (request.content_length or 0) > 1000:
            busy.set()
            await asyncio.Event().wait()
        return await handler(request)

    async with (
        running(SimConfig(context_length=512), middlewares=[stall]) as sim,
        started(sim.url, "--runs=2", f"--history-dir={tmp_path}") as (process, http),
    ):
        await busy.wait()
        assert (await http.get("/report")).status == 503
        process.send_signal(signal.SIGINT)
        (line,) = (await process.communicate())[1].splitlines()
    assert b"run 1 inconclusive" in line
    assert process.returncode == 3
    assert len(list(tmp_path.iterdir())) == 1
