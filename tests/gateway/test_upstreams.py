"""The whole gateway, in front of upstreams that misbehave, die and come back."""

import asyncio
import gzip
import json
import socket
import tracemalloc
import zlib
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import pytest

from kvfence.gateway import stamp
from kvfence.gateway.access_log import AccessLog
from kvfence.gateway.config import load
from kvfence.gateway.worker import Worker
from tests.gateway.rig import KEYS, SECRET, configuration
from tests.gateway.sockets import CHUNKED, LAST, Front, Peer, chunk, ok, until

SETTINGS = 'verify_salt = false\nmodels = ["m"]\nmax_input_tokens = %d\ntopology = "single"'
ROOMY = 10**8


class Engine:
    """Echoes each prompt, unless `answer` is replaced. It can die, and return on the same port."""

    def __init__(self, limit=ROOMY):
        self.settings, self.port, self.prompts, self.peers = SETTINGS % limit, 0, [], []
        self.models = ok(b'{"data": [{"id": "m"}]}')
        self.counted = {}  # the bodies to count, by connection
        self.count = ok(b'{"count": 50}')

    async def answer(self, peer, prompt):
        peer.send(ok(json.dumps(prompt).encode()))

    async def start(self):
        self.server = await asyncio.start_server(self._play, "127.0.0.1", self.port)
        self.port = self.server.sockets[0].getsockname()[1]

    def die(self):
        self.server.close()
        for peer in self.peers:
            peer.writer.close()

    async def _play(self, reader, writer):
        self.peers.append(peer := Peer(reader, writer))
        with suppress(ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while True:
                head, body = await peer.message()
                if b"/completions " in head:
                    self.prompts.append(json.loads(body)["prompt"][:99])
                    del body
                    await self.answer(peer, self.prompts[-1])
                elif b"/tokenize " in head:
                    self.counted.setdefault(peer, []).append(body)
                    peer.send(self.count) if self.count else self.die()
                else:
                    peer.send(self.models if b"/v1/models " in head else ok(b"", status=404))
        writer.close()


def head(tenant="acme", lines=""):
    key = f"authorization: Bearer {KEYS[tenant]}"
    return f"POST /v1/completions HTTP/1.1\r\n{key}\r\n{lines}".encode()


def fields(prompt, **more):
    return json.dumps({"model": "m", "prompt": prompt, **more}).encode()


def request(body, tenant="acme", lines=""):
    return head(tenant, lines) + b"content-length: %d\r\n\r\n%b" % (len(body), body)


class Gateway(Front):
    async def send(self, data):
        status, body = await (await self.connect(data)).reply()
        reply = json.loads(body)
        return status, reply if status == 200 else reply["error"]["code"]

    def ask(self, prompt, tenant="acme", **more):
        return self.send(request(fields(prompt, **more), tenant))

    async def get(self, path):
        return await (await self.connect(b"GET %b HTTP/1.1\r\n\r\n" % path)).reply()


@pytest.fixture
def gateway(tmp_path, monkeypatch):
    monkeypatch.setenv("KVFENCE_SECRET", SECRET)

    @asynccontextmanager
    async def start(*engines, limits=""):
        async with AsyncExitStack() as stack:
            for engine in engines:
                await engine.start()
                stack.callback(engine.die)
            urls = {f"http://127.0.0.1:{e.port}": e.settings for e in engines}
            path = tmp_path / "kvfence.toml"
            path.write_text(configuration(urls, f"[limits]\nshutdown_seconds = 0.01\n{limits}"))
            log = AccessLog(stack.enter_context((tmp_path / "log").open("w")).fileno())
            stack.callback(log.close)
            worker = Worker(path, load(path), log)
            sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
            g, metrics = (Gateway(None, each.getsockname()[1]) for each in sockets)
            await stack.enter_async_context(worker.serving(*sockets))
            stack.callback(lambda: [peer.writer.close() for peer in g.peers + metrics.peers])
            g.metrics, g.pipeline = metrics, worker.pipeline
            g.backends = worker.pipeline.snapshot.fleet.backends
            await until(lambda: not any(b.not_ready for b in g.backends if b.upstream.models))
            await stack.enter_async_context(asyncio.timeout(30))
            yield g

    return start


@pytest.mark.parametrize("other", [{"tenant": "globex"}, {"cache_salt": "another user"}])
async def test_a_reply_that_is_one_behind_never_reaches_another_scope(gateway, other):
    """The surplus comes only once the next request is written, so nothing can show it up."""
    engine, last = Engine(), {}

    async def behind(peer, prompt):
        peer.send(ok(json.dumps(last.get(peer, prompt)).encode()))
        last[peer] = prompt

    engine.answer = behind
    async with gateway(engine) as g:
        for turn in range(20):
            assert (await g.ask(f"mine {turn}"))[1].startswith("mine")
            assert (await g.ask(f"theirs {turn}", **other))[1].startswith("theirs")
    assert len(last) < 10  # each scope did reuse its connection


async def test_the_counts_of_two_tenants_share_no_connection(gateway):
    engine = Engine(limit=100)
    async with gateway(engine) as g:
        for tenant in [*KEYS] * 3:
            assert (await g.ask(f"{tenant} " * 50, tenant))[0] == 200
    owners = [{t for t in KEYS if t.encode() in b"".join(c)} for c in engine.counted.values()]
    assert {frozenset(each) for each in owners if each} == {frozenset({t}) for t in KEYS}


async def test_a_dead_upstream_is_passed_over_and_taken_back(gateway):
    first, second = Engine(), Engine()
    async with gateway(first, second) as g:
        assert await g.ask("a") == (200, "a")
        first.die()
        await asyncio.sleep(0)
        assert await asyncio.gather(g.ask("b"), g.ask("b", "globex")) == [(200, "b")] * 2
        assert (await g.get(b"/readyz"))[0] == 200
        second.die()
        await until(lambda: g.pipeline.not_ready)
        assert await g.ask("c") == (503, "upstream_not_ready")
        assert await g.ask("c", model="other") == (404, "model_not_found")
        assert (await g.get(b"/readyz"))[0] == 503
        _, metrics = await g.metrics.get(b"/metrics")
        assert b'upstream_up{upstream="127.0.0.1:%d"} 0.0' % first.port in metrics
        await first.start()
        await until(lambda: not g.pipeline.not_ready, 5)
        assert await g.ask("d") == (200, "d")
    assert (first.prompts, second.prompts) == (["a", "d"], ["b", "b"])


async def test_an_upstream_that_refuses_new_connections_is_passed_over_unwarned(gateway):
    first, second = Engine(), Engine()
    async with gateway(first, second) as g:
        first.server.close()
        assert await g.ask("a") == (200, "a")
    assert (first.prompts, second.prompts) == ([], ["a"])


@pytest.mark.parametrize("reused", [False, True])
async def test_a_request_that_may_have_run_is_not_sent_again(gateway, reused):
    async def hang_up(peer, _):
        peer.writer.close()

    first, second = Engine(), Engine()
    async with gateway(first, second) as g:
        if reused:
            await g.ask("before")
        first.answer = hang_up
        assert await g.ask("once") == (502, "upstream_broken")
    assert (first.prompts.count("once"), second.prompts) == (1, [])


@pytest.mark.parametrize("count", [None, ok(b"", status=503)])
@pytest.mark.parametrize("spare", [None, 100, 10])
async def test_an_engine_that_dies_while_counting_is_never_a_400(gateway, count, spare):
    engines = [Engine(limit) for limit in (100, spare) if limit]
    async with gateway(*engines) as g:
        engines[0].count = count
        status, _ = await g.ask("a " * 200)
    assert status == (200 if spare == 100 else 503)


async def test_an_upstream_that_never_came_up_hides_no_permanent_refusal(gateway):
    never = Engine()
    never.settings, never.models = "", ok(b"", status=503)
    async with gateway(never, Engine(limit=10)) as g:
        assert await g.ask("a " * 200) == (400, "context_length_exceeded")
        assert await g.ask("a", model="other") == (503, "upstream_not_ready")


async def test_a_proxy_with_nothing_behind_it_is_not_ready(gateway):
    engine = Engine()
    async with gateway(engine) as g:
        refresh, models = g.backends[0].admission.refresh, engine.models
        engine.models = ok(b"", status=502)
        await refresh()
        await refresh()
        assert (await g.get(b"/readyz"))[0] == 503
        engine.models = models
        await refresh()
        await until(lambda: not g.pipeline.not_ready, 5)


PACKINGS = {
    "gzip": ("gzip", gzip.compress),
    "members": ("GZIP", lambda body: gzip.compress(body[:9]) + gzip.compress(body[9:])),
    "zlib": ("deflate", zlib.compress),
    "raw": ("deflate", lambda body: zlib.compress(body, wbits=-15)),
}


@pytest.mark.parametrize("packing", PACKINGS)
async def test_a_packed_body_is_held_to_the_limits_at_its_unpacked_size(gateway, packing):
    encoding, pack = PACKINGS[packing]

    def send(packed):
        return g.send(request(packed, lines=f"content-encoding: {encoding}\r\n"))

    limits = "body_bytes = 1000000\nbytes_in_flight = 500000"
    async with gateway(Engine(), limits=limits) as g:
        large = pack(fields("a" * 900_000))
        assert await send(large) == (200, "a" * 99)
        assert await send(pack(fields("a" * 5_000_000))) == (413, "body_too_large")
        for broken in (large[:-3], large + b"x", b"", fields("a")):
            assert await send(broken) == (400, "body_encoded")
        await g.connect(request(fields("unfinished"))[:-1])
        await until(lambda: g.pipeline.quotas.active)
        assert await send(large) == (429, "too_many_bytes")
        assert await send(pack(fields("a"))) == (200, "a")


async def test_chunked_requests_count_the_bytes_that_have_come(gateway):
    start = head(lines="transfer-encoding: chunked\r\n\r\n")
    async with gateway(Engine(), limits="bytes_in_flight = 100000") as g:
        peers = [await g.connect(start + chunk(fields("a"))) for _ in range(100)]
        await until(lambda: g.pipeline.quotas.active == {"acme": 100})
        large = start + chunk(fields("a" * 200_000)) + LAST
        assert await g.send(large) == (429, "too_many_bytes")
        for peer in peers:
            peer.send(LAST)
            assert await peer.reply() == (200, b'"a"')
        assert await g.send(large) == (200, "a" * 99)


async def test_a_chunked_body_that_began_with_its_head_is_counted_to_its_end(gateway):
    start = head(lines="transfer-encoding: chunked\r\n\r\n") + chunk(b" ")
    async with gateway(Engine(), limits="bytes_in_flight = 100000") as g:
        first, second = [await g.connect(start) for _ in range(2)]
        await until(lambda: g.pipeline.quotas.active == {"acme": 2})
        second.send(chunk(fields("a" * 200_000)) + LAST)
        status, body = await second.reply()
        assert (status, b"too_many_bytes" in body) == (429, True)
        first.send(chunk(fields("a")) + LAST)
        assert await first.reply() == (200, b'"a"')


@pytest.mark.parametrize("framing", ["length", "chunks", "apart"])
async def test_an_offer_of_http_2_is_answered_in_http_1(gateway, framing):
    offer = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
    data = request(fields("a"), lines=offer)
    if framing == "chunks":
        data = head(lines=f"{offer}transfer-encoding: chunked\r\n\r\n") + chunk(fields("a")) + LAST
    async with gateway(Engine()) as g:
        peer = await g.connect()
        for _ in range(2):
            await peer.dribble(data) if framing == "apart" else peer.send(data)
            assert await peer.reply() == (200, b'"a"')


async def test_connections_with_no_key_push_out_only_each_other(gateway):
    async with gateway(Engine(), limits="connections = 32") as g:
        known = await g.connect(request(fields("a")))
        await known.reply()
        idle = [await g.connect(b"GET /" * (n % 2)) for n in range(100)]
        assert all([await peer.closed() for peer in idle[:68]])
        known.send(request(fields("b")))
        assert await known.reply() == (200, b'"b"')
        assert await g.ask("c", "globex") == (200, "c")
        assert not idle[-1].reader.at_eof()


async def test_a_tenant_with_too_many_connections_loses_its_own(gateway):
    async with gateway(Engine(), limits="connections = 16") as g:
        await g.ask("a", "globex")
        for _ in range(40):
            assert await g.ask("a") == (200, "a")
        assert await g.peers[1].closed()
        g.peers[0].send(request(fields("b"), "globex"))
        assert await g.peers[0].reply() == (200, b'"b"')


LONG = b'{"response": "%b", "type": "response.completed"}' % (b"a" * 500)
ENDINGS = [
    (b"data: [DONE]\n\n", True),
    (b'event: message_stop\r\ndata: {"type": "message_stop"}\r\n\r\n', True),
    (b"event: response.completed\ndata: %b\n\n" % LONG, True),
    (b'data: {"type":"response.incomplete","response":%b}\n\n' % LONG, True),
    (b'data: {"text": "\\ndata: [DONE]"}\n\n', False),
    (b"event: response.created\ndata: %b\n\n" % LONG, False),
]


@pytest.mark.parametrize(("ending", "whole"), ENDINGS, ids=range(len(ENDINGS)))
async def test_closing_at_the_last_event_is_no_abort(gateway, ending, whole):
    async def stream(peer, _):
        peer.send(CHUNKED + chunk(b"data: {}\n\n"))
        for part in (ending[:3], ending[3:100], ending[100:]):
            await asyncio.sleep(0.002)
            peer.send(chunk(part) if part else b"")
        peer.send(chunk(b": all\n\n"))

    engine = Engine()
    async with gateway(engine, limits="aborts_per_minute = 1") as g:
        answer, engine.answer = engine.answer, stream
        for _ in range(2):
            peer = await g.connect(request(fields("a", stream=True)))
            await peer.reader.readuntil(b": all")
            peer.writer.close()
            await until(lambda: not g.pipeline.quotas.active)
        engine.answer = answer
        assert await g.ask("a") == ((200, "a") if whole else (429, "too_many_aborts"))


async def test_a_stream_keeps_no_copy_of_its_prompt(gateway):
    async def stream(peer, _):
        peer.send(CHUNKED + chunk(b"data: {}\n\n"))

    engine, size = Engine(), 2_000_000
    engine.answer = stream
    data = request(fields("a" * size, stream=True))
    async with gateway(engine) as g:
        tracemalloc.start()
        try:
            for _ in range(5):
                await (await g.connect(data)).reader.readuntil(b"data:")
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert g.pipeline.quotas.active == {"acme": 5}
    assert held < size


async def test_an_upstream_that_never_listed_a_model_turns_no_refusal_into_a_retry(gateway):
    silent = Engine()
    silent.settings, silent.models = "verify_salt = false", ok(b"", status=503)
    async with gateway(Engine(), silent) as g:
        await until(lambda: g.backends[1].admission.down)
        for model, expected in ("m", (403, "route_closed")), ("x", (503, "upstream_not_ready")):
            body = json.dumps({"model": model, "query": "a", "items": ["b"]}).encode()
            assert await g.send(request(body).replace(b"completions", b"score", 1)) == expected


async def test_a_body_is_parsed_once_for_all_upstreams(gateway, monkeypatch):
    calls, parse = [], stamp.parse
    monkeypatch.setattr(stamp, "parse", lambda *a, **k: calls.append(a) or parse(*a, **k))
    async with gateway(Engine(), Engine(), Engine()) as g:
        calls.clear()
        assert await g.ask("a", model="other") == (404, "model_not_found")
    assert len(calls) == 1
