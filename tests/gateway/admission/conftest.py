"""Mock nodes, simulators, and the admission that learns from them."""

from contextlib import AsyncExitStack

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from kvfence.gateway.admission import Admitter
from kvfence.gateway.http import HttpPool
from kvfence.gateway.settings import Upstream
from kvfence.sim import SimConfig, running


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def mock(stack):
    """Serves a dict of paths, which a test may change. A number is a status."""

    async def start(routes, **where):
        async def answer(request):
            reply = routes.get(request.path, 404)
            if callable(reply):
                reply = reply(await request.json())
            if type(reply) is bytes:
                return web.Response(body=reply)
            return web.Response(status=reply) if type(reply) is int else web.json_response(reply)

        app = web.Application()
        app.router.add_route("*", "/{path:.*}", answer)
        server = await stack.enter_async_context(Server(app, **where))
        return str(server.make_url("")).rstrip("/")

    return start


@pytest.fixture
def learn(stack):
    async def start(url, **upstream):
        pool = HttpPool(url)
        admission = Admitter(Upstream(url=url, **upstream), pool, None)
        stack.callback(pool.retire)
        stack.callback(admission.close)
        await admission.refresh()
        return admission

    return start


@pytest.fixture
def sim(stack):
    async def start(**config):
        return (await stack.enter_async_context(running(SimConfig(**config)))).url

    return start
