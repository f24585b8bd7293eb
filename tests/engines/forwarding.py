"""A small proxy that shows each request's body to a function, which may change it."""

from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer as Server


@asynccontextmanager
async def forwarding(upstream, on_body):
    """Yield the proxy's URL. `on_body` gets the body, and the headers, which are not sent on."""

    async def forward(request):
        body = await request.json() if request.can_read_body else None
        if body is not None:
            on_body(body, request.headers)
        async with session.request(request.method, upstream + request.path, json=body) as reply:
            content = await reply.read()
            return web.Response(body=content, status=reply.status, content_type=reply.content_type)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", forward)
    async with aiohttp.ClientSession() as session, Server(app) as server:
        yield f"http://{server.host}:{server.port}"
