"""A loopback endpoint that answers from a table and keeps what it was sent."""

import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

from aiohttp import web
from aiohttp.test_utils import TestServer

from kvfence.audit.discovery import discover_model, discover_routes
from kvfence.audit.history import History
from kvfence.audit.options import AuditOptions
from kvfence.audit.run import _header
from kvfence.audit.runner import Runner
from kvfence.catalog import providers
from kvfence.wire.client import connect
from kvfence.wire.endpoint import Endpoint
from kvfence.wire.messages import Extras, Reply, Request, Route
from tests.wire.helpers import ACCOUNT, SSE, fixed

USAGE = {"prompt_tokens": 2000, "completion_tokens": 1}
CHAT = {"choices": [{"message": {"content": "hi"}, "text": "hi", "finish_reason": "length"}]}
REPLIES = {
    Route.COMPLETIONS: {**CHAT, "usage": USAGE},
    Route.CHAT: {**CHAT, "usage": USAGE},
    Route.RESPONSES: {"output": [], "status": "completed", "usage": {"input_tokens": 2000}},
    Route.MESSAGES: {"content": [], "stop_reason": "end_turn", "usage": {"input_tokens": 2000}},
    Route.EMBEDDINGS: {"data": [{"embedding": [0.5]}], "usage": {"prompt_tokens": 2000}},
}


def events(*documents):
    return fixed("".join(f"data: {json.dumps(d)}\n\n" for d in documents), kind=SSE)


@asynccontextmanager
async def serving(table):
    """Yields the URL and the requests so far. A path that is not in the table gets 404."""
    seen = []

    async def handle(request):
        raw = await request.read()
        body = json.loads(raw) if raw else None
        seen.append(SimpleNamespace(path=request.path, headers=request.headers, raw=raw, body=body))
        return await table.get(request.path, fixed(b"", 404))(request)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle)
    async with TestServer(app, host="127.0.0.1") as server:
        yield f"http://127.0.0.1:{server.port}", seen


async def exchange(
    route, respond=None, *, account=ACCOUNT, provider="generic", fields=(), **extras
):
    """Send "head tail". Returns the request as it arrived, and the reply."""
    reply = Reply()
    request = Request(route, "m", "head tail", 8, True, dict(fields), extras=Extras(**extras))
    async with (
        serving({route.path: respond or fixed(REPLIES[route])}) as (url, seen),
        connect(Endpoint.parse(f"{url}/v1"), [account]) as client,
    ):
        client.preset = providers.named(provider)
        await client.send(account, request, 10, reply)
    return seen[0], reply


@asynccontextmanager
async def discovered(url, accounts=(ACCOUNT,), **settings):
    options = AuditOptions(Endpoint.parse(url), accounts, **settings)
    async with connect(options.endpoint, accounts) as client:
        runner = Runner(options, client, History(_header(options)), None, None)
        model = await discover_model(client, options)
        profiles = {profile.route: profile for profile in await discover_routes(runner, model)}
        yield SimpleNamespace(client=client, model=model, profiles=profiles, history=runner.history)
