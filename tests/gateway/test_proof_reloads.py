"""What a reload and several worker processes do to the proofs."""

import asyncio
import json
import signal

import pytest
from aiohttp import web

from kvfence.sim import SimConfig, running
from kvfence.sim.api.base import MODEL_NAME
from tests.gateway import rig
from tests.gateway.running import call, gateway_process, wait_for

UPSTREAM = 'routes = ["completions"]\nmax_input_tokens = 1500'


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv("KVFENCE_SECRET", rig.SECRET)


@pytest.mark.parametrize(
    "change",
    [
        ("", ""),
        ("1500", "1400"),
        ('["completions"]', '["chat", "completions"]'),
        ("1500", '1500\nname = "renamed"\nproof_seconds = 300\ntopology = "single"'),
    ],
)
async def test_a_reload_proves_again_and_closes_nothing(tmp_path, change):
    async with rig.gateway(tmp_path, ({}, UPSTREAM)) as g:
        reload = asyncio.create_task(g.reload(lambda text: text.replace(*change)))
        proved = asyncio.create_task(g.log("proof", 2))
        while not (reload.done() and proved.done()):
            assert (await g.ask())[0] == 200
        assert await g.log("reloaded")
        assert (await g.ask())[0] == 200
        assert {entry["kind"] for entry in proved.result()} <= {"opened", "held"}


@pytest.mark.parametrize("setting", ['isolation = "marker"', 'salt_header = "x-tenant-id"'])
async def test_a_change_of_isolation_is_closed_until_it_is_proved(tmp_path, setting):
    async with rig.gateway(tmp_path, ({}, UPSTREAM)) as g:
        await g.reload(lambda text: text.replace("1500", f"1500\n{setting}"))
        assert not g.worker.pipeline.snapshot.fleet.backends[0].prover.any_open


async def test_a_reload_finds_a_leak_that_gave_no_sign_and_the_operator_reads_why(tmp_path):
    leaks = []

    @web.middleware
    async def lose_salt(request, handler):
        if leaks and request.method == "POST":
            request._read_bytes = json.dumps(await request.json() | {"cache_salt": "x"}).encode()
        return await handler(request)

    async with rig.gateway(tmp_path, ({}, UPSTREAM), middlewares=[lose_salt]) as g:
        leaks.append(True)
        await g.reload(str)
        assert "loses the salt" in (await g.log("proof", 2))[1]["detail"]
        assert "loses the salt" in (await g.get(f"{g.metrics_url}/routes"))[1]
        assert (await g.ask())[0] == 403


async def test_worker_processes_share_one_proof(tmp_path):
    path, body = tmp_path / "kvfence.toml", {"model": MODEL_NAME, "prompt": "Hi", "max_tokens": 1}

    def kinds():
        entries = map(json.loads, path.with_suffix(".log").read_text().splitlines())
        return [entry["kind"] for entry in entries if entry["event"] == "proof"]

    def operate():
        with gateway_process(path) as (process, url):
            wait_for(lambda: {call(url + rig.COMPLETIONS, body)[0] for _ in range(20)} == {200})
            process.send_signal(signal.SIGHUP)
            assert {call(url + rig.COMPLETIONS, body)[0] for _ in range(20)} == {200}
            wait_for(lambda: len(kinds()) > 1)

    async with running(SimConfig()) as engine:
        path.write_text(rig.configuration({engine.url: UPSTREAM}, "workers = 3"))
        await asyncio.to_thread(operate)
    assert kinds() == ["opened", "held"]
