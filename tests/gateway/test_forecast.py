"""What `gateway init` says of the routes, against a mock of a router and its node."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from kvfence.gateway import forecast as module
from kvfence.gateway.forecast import forecast
from tests.cli.conftest import kvfence  # noqa: F401


def mock(version="1.0.1", routed=True, check=0, owner="local", more=()):
    pages = {
        "/server_info": {
            "version": version,
            "max_req_input_len": 500,
            "disaggregation_mode": "null",
        },
        "/v1/models": {"data": [{"id": "m", "owned_by": owner}]},
        "/metrics": f'kvfence_guard_check{{check="salt_header"}} {check}\n',
        **({"/workers": {"workers": []}} if routed else {}),
    }

    async def get(request):
        page = pages[request.path]
        return web.Response(text=page) if isinstance(page, str) else web.json_response(page)

    app = web.Application()
    app.add_routes([web.get(path, get) for path in pages])
    served = ["completions", "chat/completions", "responses", *(() if routed else ["messages"])]
    app.add_routes([web.post(f"/v1/{path}", get) for path in (*served, *more)])
    return Server(app)


@pytest.mark.parametrize(
    ("upstream", "opening", "needs_check"),
    [
        ({}, "completions", True),
        ({"check": 1}, "completions, chat, responses", False),
        ({"owner": "self_hosted", "more": ["messages"]}, "completions, chat, messages", False),
        ({"owner": "self_hosted", "check": 1}, "completions, chat", False),
        ({"routed": False}, "completions, chat, responses, messages", False),
        ({"routed": False, "version": "0.5.23"}, "completions, chat, responses", True),
    ],
)
async def test_it_names_the_routes_and_what_opens_the_rest(upstream, opening, needs_check):
    async with mock(**upstream) as server:
        first, *rest = await asyncio.to_thread(forecast, str(server.make_url("")))
    assert first.endswith(f": {opening}.")
    assert ("salt_header" in "".join(rest)) is needs_check
    assert "media_tokens" in rest[-1]


@pytest.mark.parametrize("on_node", [True, False])
async def test_a_routers_route_opens_only_if_a_node_has_it(on_node):
    async with (
        mock(check=1, more=["messages"]) as router,
        mock(check=1, more=["messages"] * on_node) as node,
    ):
        url, nodes = str(router.make_url("")), [str(node.make_url(""))]
        first, *_ = await asyncio.to_thread(forecast, url, nodes)
    assert ("messages" in first) is on_node


async def test_a_server_that_is_no_engine_gets_general_advice():
    async with Server(web.Application()) as server:
        said = " ".join(await asyncio.to_thread(forecast, str(server.make_url(""))))
    assert "unknown" in said
    assert "salt_header" in said
    assert "should open" not in said
    assert "Dynamo" not in said


async def test_dynamos_front_end_gets_its_own_advice():
    async def metrics(_):
        return web.Response(text='dynamo_frontend_model_ready{model="m"} 1\n')

    app = web.Application()
    app.router.add_get("/metrics", metrics)
    async with Server(app) as server:
        said = " ".join(await asyncio.to_thread(forecast, str(server.make_url(""))))
    assert all(word in said for word in ("max_input_tokens", "tokenizer", "x-tenant-id"))
    assert "sglang" not in said.lower()


def test_init_asks_nothing_of_the_default_address(kvfence, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(module, "_ask", None)
    done = kvfence("gateway", "init", "--config", tmp_path / "a.toml")
    assert done.status == 0
    assert "salt_header" in done.err
    assert "media_tokens" in done.err
    assert "media_tokens" in (tmp_path / "a.toml").read_text()
