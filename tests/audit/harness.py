"""Runs an audit against simulators in one process, on a virtual clock."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from itertools import cycle
from random import Random
from typing import Any
from unittest.mock import patch

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from kvfence.audit.accounts import load_accounts
from kvfence.audit.history import History
from kvfence.audit.judge import judge
from kvfence.audit.options import AuditOptions
from kvfence.audit.records import Exchange
from kvfence.audit.run import run_audit
from kvfence.findings import Finding, Report, Verdict
from kvfence.sim import Fault, SimConfig, running
from kvfence.sim.engine import Stats
from kvfence.sim.tokenizer import Tokenizer, count
from kvfence.wire.account import Account
from kvfence.wire.endpoint import Endpoint
from kvfence.wire.messages import Route
from tests.audit.virtual_loop import MemoryConnector, VirtualLoop

PROBES = ("cross-canary", "length-boundary")
ROUTES = (Route.COMPLETIONS, Route.CHAT)
KEYS = {"key-of-a": "A", "key-of-b": "B"}
# Seconds of prefill a token: one that latency can measure, and one that it cannot.
SLOW, INSTANT = 1e-3, 0.0
MAX_REQUESTS = 5000
# Most tests need no more. Those of rare faults ask for the audit's own defaults.
SHALLOW = {"workers": 2, "in_flight": 4, "mixup_rate": 0.9}
DEFAULT_DEPTH = {name: getattr(AuditOptions, name) for name in SHALLOW}


def sim(*faults: Fault, **settings: Any) -> SimConfig:
    return SimConfig(faults=frozenset(faults), **{"prefill_seconds_per_token": SLOW, **settings})


@dataclass(frozen=True)
class Result:
    history: History
    report: Report
    stats: Stats  # of the first simulator

    def finding(self, probe: str) -> Finding:
        (finding,) = (f for f in self.report.findings if f.id == probe)
        return finding

    @property
    def canary(self) -> Finding:
        return self.finding("cross-canary")

    @property
    def boundary(self) -> Finding:
        return self.finding("length-boundary")

    @property
    def verdicts(self) -> set[Verdict]:
        return {finding.verdict for finding in self.report.findings}

    @property
    def exchanges(self) -> list[Exchange]:
        return [record for record in self.history.records if isinstance(record, Exchange)]


Audit = Callable[..., Result]


def run(
    *workers: SimConfig,
    middlewares: Iterable[Middleware] = (),
    turns: Iterator[int] | None = None,
    route: Route = Route.COMPLETIONS,
    **settings: Any,
) -> Result:
    """Audit one route with the simulator's keys, or else two salted accounts.

    `settings` are fields of `AuditOptions`.

    Several workers stand behind a balancer, which follows `turns` or else goes round.
    """

    if workers[0].keys:
        keys = list(workers[0].keys.items())
        settings.setdefault("accounts", tuple(Account(name, key) for key, name in keys))

    async def main() -> Result:
        async with AsyncExitStack() as stack:
            layers = list(middlewares)
            if others := workers[1:]:
                urls = [(await stack.enter_async_context(running(w))).url for w in others]
                session = aiohttp.ClientSession(connector=MemoryConnector())
                await stack.enter_async_context(session)
                layers.append(_balancer(session, urls, turns or cycle(range(len(workers)))))
            first = await stack.enter_async_context(running(workers[0], middlewares=layers))
            defaults = {
                "accounts": load_accounts(salted=True),
                "salted": "accounts" not in settings,
                "probes": PROBES,
                "routes": (route,),
                "seed": workers[0].seed,
                **SHALLOW,
            }
            options = AuditOptions(Endpoint.parse(first.url), **defaults | settings)
            history = await run_audit(options, _bound)
            return Result(history, judge(history), first.engine.stats)

    with (
        patch.object(aiohttp, "TCPConnector", MemoryConnector),
        asyncio.Runner(loop_factory=VirtualLoop) as runner,
    ):
        return runner.run(main())


def _bound(history: History) -> None:
    assert history.cost.requests < MAX_REQUESTS, "the audit does not end"


def _balancer(
    session: aiohttp.ClientSession, urls: Sequence[str], turns: Iterator[int]
) -> Middleware:
    @web.middleware
    async def balance(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method != "POST" or not (turn := next(turns)):
            return await handler(request)
        async with session.post(
            urls[turn - 1] + request.path, data=await request.read(), headers=_keys(request)
        ) as reply:
            body = await reply.read()
            return web.Response(body=body, status=reply.status, content_type=reply.content_type)

    return balance


def _keys(request: web.Request) -> dict[str, str]:
    return {k: v for k, v in request.headers.items() if k.lower() == "authorization"}


async def prompt_tokens(request: web.Request) -> int:
    """The length of a completions request's prompt, and 0 for any other request."""
    if request.path != Route.COMPLETIONS.path:
        return 0
    return count(Tokenizer().encode((await request.json())["prompt"], None))


def errors_above(tokens: int, status: int, after: float = 0.0) -> Middleware:
    """A proxy that answers longer prompts with an error, `after` so many seconds."""

    @web.middleware
    async def limit(request: web.Request, handler: Handler) -> web.StreamResponse:
        if await prompt_tokens(request) <= tokens:
            return await handler(request)
        await asyncio.sleep(after)
        return web.json_response({"error": {"message": "Not this one."}}, status=status)

    return limit


def counts(change: Callable[[int], int | None]) -> Middleware:
    """A proxy that changes `usage.prompt_tokens` in unstreamed replies."""

    @web.middleware
    async def recount(request: web.Request, handler: Handler) -> web.StreamResponse:
        response = await handler(request)
        if request.method != "POST":
            return response
        reply = json.loads(response.body)
        reply["usage"]["prompt_tokens"] = change(reply["usage"]["prompt_tokens"])
        return web.json_response(reply)

    return recount


def as_account_a(when: Callable[[web.Request], Awaitable[bool]]) -> Middleware:
    """A proxy that passes some requests on under the first account's key, whoever sent them."""

    @web.middleware
    async def rekey(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method != "POST":
            return await handler(request)
        copy = request.clone(headers={"Authorization": "Bearer key-of-a"})
        copy._read_bytes = await request.read()
        return await handler(copy if await when(request) else request)

    return rekey


def jitter(seconds: float, seed: int = 0) -> Middleware:
    """A network that delays each request by so many seconds on average, with a long tail."""
    random = Random(seed)

    @web.middleware
    async def delay(request: web.Request, handler: Handler) -> web.StreamResponse:
        await asyncio.sleep(seconds * random.lognormvariate(-0.25, 0.7))
        return await handler(request)

    return delay
