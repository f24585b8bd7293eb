"""A gateway in this process, in front of simulators."""

import json
import socket
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import aiohttp
from aiohttp import web

from kvfence.gateway.access_log import AccessLog
from kvfence.gateway.config import load
from kvfence.gateway.worker import Worker
from kvfence.sim import SimConfig, running
from kvfence.sim.api.base import MODEL_NAME
from tests.gateway.sockets import until

KEYS = {"acme": "key-of-acme-7Q2", "globex": "key-of-globex-9Z4"}
SECRET = "an operator's secret, of some length"
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
UNPROVEN = "verify_salt = false"


def configuration(upstreams, head="", tenant=""):
    """`upstreams` maps a URL to its further settings. `tenant` is added to the first tenant's."""
    text = f'listen = "127.0.0.1:0"\nsecret_env = "KVFENCE_SECRET"\n{head}\n'
    text += "".join(f'[[upstream]]\nurl = "{url}"\n{more}\n' for url, more in upstreams.items())
    for (name, key), more in zip(KEYS.items(), (tenant, ""), strict=True):
        text += f'[[tenant]]\nid = "{name}"\nkey_sha256 = ["{sha256(key.encode()).hexdigest()}"]\n'
        text += f"{more}\n"
    return text


@dataclass
class Rig:
    url: str
    metrics_url: str
    worker: Worker
    folder: Path
    http: aiohttp.ClientSession
    sims: list
    seen: list  # for each simulator, the headers and body of each request to generate

    def post(self, path=COMPLETIONS, tenant="acme", headers=None, **fields):
        prompt = fields.pop("prompt", "Hello there.")
        turn = {"messages": [{"role": "user", "content": prompt}]}
        given = {COMPLETIONS: {"prompt": prompt}, "/v1/responses": {"input": prompt}}.get(
            path, turn
        )
        limit = "max_output_tokens" if "input" in given else "max_tokens"
        return self.http.post(
            self.url + path,
            json={"model": MODEL_NAME, **given, limit: 4, **fields},
            headers={"Authorization": f"Bearer {KEYS.get(tenant, tenant)}", **(headers or {})},
        )

    async def ask(self, *arguments, **fields):
        async with self.post(*arguments, **fields) as reply:
            return reply.status, await reply.json()

    async def get(self, url, **how):
        async with self.http.get(url, **how) as reply:
            return reply.status, await reply.text()

    async def reload(self, change):
        path = self.folder / "kvfence.toml"
        path.write_text(change(path.read_text()))
        await self.worker.reload()

    async def log(self, event, count=1):
        def entries():
            lines = (self.folder / "log").read_text().splitlines()
            return [entry for entry in map(json.loads, lines) if entry["event"] == event]

        await until(lambda: len(entries()) >= count)
        return entries()


def _recording(seen):
    @web.middleware
    async def record(request, handler):
        if request.method == "POST" and "tokenize" not in request.path:
            seen.append((request.headers, await request.json()))
        return await handler(request)

    return record


@asynccontextmanager
async def gateway(folder, *upstreams, head="", tenant="", middlewares=(), ready=True):
    """Each upstream is its simulator's settings, and its own lines of the configuration."""
    async with AsyncExitStack() as stack:
        seen = [[] for _ in upstreams]
        sims = [
            await stack.enter_async_context(
                running(SimConfig(**settings), middlewares=[_recording(log), *middlewares])
            )
            for (settings, _), log in zip(upstreams, seen, strict=True)
        ]
        path = folder / "kvfence.toml"
        lines = {sim.url: more for sim, (_, more) in zip(sims, upstreams, strict=True)}
        path.write_text(configuration(lines, head, tenant))
        log = AccessLog(stack.enter_context((folder / "log").open("w")).fileno())
        stack.callback(log.close)
        worker = Worker(path, load(path), log)
        sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
        urls = [f"http://127.0.0.1:{each.getsockname()[1]}" for each in sockets]
        await stack.enter_async_context(worker.serving(*sockets))
        http = await stack.enter_async_context(aiohttp.ClientSession())
        backends = worker.pipeline.snapshot.fleet.backends
        await until(
            lambda: not ready or all(not b.not_ready and b.prover.settled for b in backends)
        )
        yield Rig(*urls, worker, folder, http, sims, seen)
