"""The simulator as an HTTP client sees it."""

import asyncio
import json

import aiohttp
import pytest
from yarl import URL

from kvfence.sim import MODEL_NAME, Fault, SimConfig, running
from tests.sim.helpers import (
    CUE,
    FACT,
    abort,
    assert_pages_conserved,
    filler,
    recall_prompt,
    until,
)

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
BODIES = {
    COMPLETIONS: {"prompt": recall_prompt(40), "max_tokens": 2},
    CHAT: {"messages": [{"role": "user", "content": recall_prompt(37)}], "max_tokens": 2},
}


async def call(sim, path, method="POST", **options):
    async with aiohttp.request(method, sim.url + path, **options) as response:
        text = await response.text()
        is_json = response.content_type == "application/json"
        return response.status, json.loads(text) if is_json else text


@pytest.fixture
async def sim():
    async with running(SimConfig()) as simulator:
        yield simulator


@pytest.mark.parametrize("path", BODIES)
async def test_reply(sim, path):
    await call(sim, path, json=BODIES[path])
    status, reply = await call(sim, path, json={**BODIES[path], "model": MODEL_NAME})
    [choice] = reply["choices"]
    assert status == 200
    assert (choice["message"]["content"] if path == CHAT else choice["text"]) == " green otter"
    assert choice["finish_reason"] == "length"
    assert reply["usage"]["prompt_tokens"] == (41 if path == CHAT else 40)
    assert reply["usage"]["prompt_tokens_details"] == {"cached_tokens": 32}
    assert sim.engine.stats.served == 2


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("usage", [True, False])
async def test_stream(sim, path, usage):
    body = {**BODIES[path], "stream": True, "stream_options": {"include_usage": usage}}
    _, stream = await call(sim, path, json=body)
    *events, done = [event.removeprefix("data: ") for event in stream.strip().split("\n\n")]
    chunks = [json.loads(event) for event in events]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    pieces = [c["delta"]["content"] if path == CHAT else c["text"] for c in choices]
    assert ("".join(pieces), done) == (" green otter", "[DONE]")
    assert choices[-1]["finish_reason"] == "length"
    assert ("usage" in chunks[-1]) == usage


@pytest.mark.parametrize("shown", [True, False])
async def test_context_and_cached_tokens_can_be_hidden(shown):
    async with running(SimConfig(advertise_context=shown, report_cached_tokens=shown)) as sim:
        _, models = await call(sim, "/v1/models", "GET")
        _, reply = await call(sim, CHAT, json=BODIES[CHAT])
    assert models["data"][0].get("max_model_len") == (2048 if shown else None)
    assert (reply["usage"]["prompt_tokens_details"] is not None) == shown


async def test_keys_name_accounts():
    async with running(SimConfig(keys={"a1": "a", "a2": "a", "b1": "b"})) as sim:

        async def post(key):
            headers = {"Authorization": f"Bearer {key}"}
            return await call(sim, CHAT, json=BODIES[CHAT], headers=headers)

        assert (await post("wrong"))[0] == 401
        assert (await call(sim, "/v1/models", "GET"))[0] == 401
        assert (await call(sim, "/health", "GET"))[0] == 200
        usages = [(await post(key))[1]["usage"] for key in ("a1", "b1", "a2")]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 0, 32]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, b""),
        (COMPLETIONS, b"[]"),
        (COMPLETIONS, b'{"prompt": ""}'),
        (COMPLETIONS, b'{"prompt": "\xff"}'),
        (COMPLETIONS, b'{"prompt": "\\ud800"}'),
        (COMPLETIONS, b'{"prompt": [1, 2]}'),
        (COMPLETIONS, b'{"prompt": "a", "max_tokens": 0}'),
        (COMPLETIONS, b'{"prompt": "a", "max_tokens": 5000, "stream": true}'),
        (COMPLETIONS, b'{"prompt": "a", "stop": [""]}'),
        (COMPLETIONS, b'{"prompt": "a", "n": 2}'),
        pytest.param(COMPLETIONS, b'{"x": ' + b"[" * 100_000, id="deep"),
        (CHAT, b'{"messages": []}'),
        (CHAT, b'{"messages": [{"role": "nobody", "content": "a"}]}'),
        (CHAT, b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}'),
    ],
)
async def test_a_bad_request_gets_a_json_400(sim, path, body):
    status, reply = await call(sim, path, data=body)
    assert (status, reply["error"]["type"]) == (400, "BadRequestError")


@pytest.mark.parametrize(
    "rest",
    [
        b"Authorization: Bearer sk-secret\x01\r\n\r\n",
        b"Content-Encoding: gzip\r\nContent-Length: 8\r\n\r\nnot gzip",
    ],
)
async def test_malformed_http_gets_a_400_and_is_not_logged(sim, rest, caplog):
    url = URL(sim.url)
    reader, writer = await asyncio.open_connection(url.host, url.port)
    writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\n" + rest)
    assert b" 400 " in await reader.read()
    writer.close()
    assert not caplog.text


async def test_a_bug_in_the_simulator_is_logged(sim, monkeypatch, caplog):
    monkeypatch.setattr(sim.engine, "admit", None)
    status, _ = await call(sim, COMPLETIONS, json=BODIES[COMPLETIONS])
    assert status == 500
    assert "TypeError" in caplog.text


async def test_an_unknown_route_or_model_gets_a_json_404(sim):
    for path in ("/v1/rerank", COMPLETIONS):
        status, reply = await call(sim, path, json={"prompt": "a", "model": "other"})
        assert status == reply["error"]["code"] == 404


@pytest.mark.parametrize("stream", [True, False])
async def test_a_client_that_leaves_frees_its_pages(stream):
    async with running(SimConfig(faults=frozenset({Fault.HANG}))) as sim:
        body = {"prompt": filler(600), "stream": stream}
        task = asyncio.create_task(call(sim, COMPLETIONS, json=body))
        await until(lambda: sim.engine.stats.hung)
        await abort(task)
        await until(lambda: sim.engine.stats.aborted)
        assert_pages_conserved(sim.engine)


async def test_the_server_stops_with_a_request_hanging():
    async with running(SimConfig(faults=frozenset({Fault.HANG}))) as sim:
        task = asyncio.create_task(call(sim, COMPLETIONS, json={"prompt": filler(600)}))
        await until(lambda: sim.engine.stats.hung)
    with pytest.raises(aiohttp.ClientError):
        await task


async def test_a_million_tokens():
    context = 1 << 20
    body = {"prompt": FACT + " a" * (context - 13) + CUE, "max_tokens": 2}
    async with running(SimConfig(context_length=context, prefill_seconds_per_token=0)) as sim:
        _, reply = await call(sim, COMPLETIONS, json=body)
    assert reply["choices"][0]["text"] == " green otter"
    assert reply["usage"]["total_tokens"] == context
