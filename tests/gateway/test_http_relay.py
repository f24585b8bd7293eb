import asyncio
import random
from contextlib import asynccontextmanager

import pytest

from kvfence.gateway.http import HttpOutcome, HttpPool
from tests.gateway.sockets import (
    CHUNKED,
    LAST,
    chunk,
    ok,
    on_each_loop,
    post,
    serving,
    until,
    upstream,
)


@asynccontextmanager
async def gateway(script, client_idle=60, idle_seconds=60, **options):
    results = asyncio.Queue()

    async def handler(call):
        body = await call.read()
        relayed = await pool.relay(
            call,
            "/",
            (),
            body,
            idle_seconds=idle_seconds,
            scope=call.headers.get("scope", ""),
            **options,
        )
        results.put_nowait(relayed)
        if relayed.status is None or relayed.outcome is HttpOutcome.DENIED:
            call.respond(502, b"ours")

    async with (
        upstream(script) as (url, peers),
        serving(handler, client_idle_seconds=client_idle) as front,
    ):
        pool = HttpPool(url)
        front.results, front.upstreams = results, peers
        yield front


def says(data, *, stay=True):
    async def script(peer):
        await peer.message()
        peer.send(data)
        if stay:
            await peer.closed()

    return script


@on_each_loop
async def test_only_listed_headers_pass():
    lines = b"Content-Type: a/b\r\nset-cookie: c\r\nlocation: /w\r\nx-worker: 3\r\n"
    async with gateway(says(ok(b"a", lines + b"retry-after: 2\r\n", 307))) as front:
        head, body = await (await front.connect(post())).message()
        assert await front.results.get() == (307, HttpOutcome.DONE, False)
    assert head.split(b"\r\n", 1)[1] + body == (
        b"content-type: a/b\r\nretry-after: 2\r\ncontent-length: 1\r\n\r\na"
    )


class Doubler:
    def feed(self, piece):
        if b"!" in piece:
            raise ValueError
        return b"".join(bytes([byte]) * 2 for byte in piece if byte != ord("-"))

    def end(self):
        return b"."


@pytest.mark.parametrize("reply", [ok(b"a-b"), CHUNKED + chunk(b"a-b") + b"0\r\nx: y\r\n\r\n"])
@on_each_loop
async def test_a_rewritten_reply_is_framed_anew(reply):
    async def script(peer):
        await says(reply, stay=False)(peer)
        await peer.message()
        await peer.dribble(reply)

    async with gateway(script, rewrite=Doubler()) as front:
        peer = await front.connect()
        for _ in range(2):
            peer.send(post())
            assert await peer.reply() == (200, b"aabb.")


@pytest.mark.parametrize(
    ("reply", "stay", "status", "outcome"),
    [
        (b"HTTP/1.1 200", False, None, HttpOutcome.BROKEN),
        (b"", True, None, HttpOutcome.TIMEOUT),
        (ok(b"!"), True, None, HttpOutcome.BROKEN),
        (ok(b"bad key k", status=401), True, 401, HttpOutcome.DENIED),
        (ok(b"bad key k", status=403)[:-1], True, 403, HttpOutcome.DENIED),
    ],
)
@on_each_loop
async def test_early_failures_are_left_to_the_caller(reply, stay, status, outcome):
    async with gateway(says(reply, stay=stay), idle_seconds=0.1, rewrite=Doubler()) as front:
        assert await (await front.connect(post())).reply() == (502, b"ours")
        assert await front.results.get() == (status, outcome, False)


@pytest.mark.parametrize("outcome", [HttpOutcome.BROKEN, HttpOutcome.TIMEOUT])
@on_each_loop
async def test_a_failure_mid_reply_cannot_look_whole(outcome):
    script = says(CHUNKED + chunk(b"a"), stay=outcome is HttpOutcome.TIMEOUT)
    async with gateway(script, idle_seconds=0.1) as front:
        new, old = await front.connect(post()), await front.connect(post(version=b"1.0"))
        with pytest.raises(asyncio.IncompleteReadError):
            await new.reply()
        with pytest.raises(ConnectionResetError):
            await old.reader.read()
        assert await front.results.get() == (200, outcome, False)


@on_each_loop
async def test_a_steady_stream_outlasts_both_idle_limits_and_reaches_http_1_0():
    async def script(peer):
        await says(CHUNKED, stay=False)(peer)
        for _ in range(40):
            peer.send(chunk(b"a"))
            await asyncio.sleep(0.01)
        peer.send(LAST)

    async with gateway(script, client_idle=0.2, idle_seconds=0.2) as front:
        peer = await front.connect(post(version=b"1.0"))
        assert (await peer.reader.read()).endswith(b"connection: close\r\n\r\n" + b"a" * 40)


@pytest.mark.parametrize("guarded", [False, True])
@on_each_loop
async def test_leaving_cancels_at_once_when_that_is_safe(guarded):
    asked = []
    safe = (lambda piece: not asked.append(piece)) if guarded else None
    async with gateway(says(CHUNKED + chunk(b"one")), safe_to_cancel=safe) as front:
        peer = await front.connect(post())
        await peer.reader.readuntil(b"one")
        front.upstreams[0].send(chunk(b"two"))
        await peer.reader.readuntil(b"two")
        peer.writer.close()
        assert await front.results.get() == (200, HttpOutcome.CANCELLED, True)
        await until(front.upstreams[0].reader.at_eof)
    assert asked == [b"one"] * guarded


@pytest.mark.parametrize("then", [chunk(b"token"), LAST, b""])
@on_each_loop
async def test_leaving_holds_the_upstream_until_it_is_safe(then):
    received = asyncio.Event()

    async def script(peer):
        await peer.message()
        received.set()
        await peer.closed()

    options = {"idle_seconds": 60 if then else 0.3, "safe_to_cancel": lambda p: b"token" in p}
    async with gateway(script, **options) as front:
        peer = await front.connect(post())
        await received.wait()
        peer.writer.close()
        await until(lambda: not front.server.connections)
        engine = front.upstreams[0]
        engine.send(CHUNKED + chunk(b"role"))
        await asyncio.sleep(0.03)
        assert front.results.empty()
        assert not engine.reader.at_eof()
        engine.send(then)
        outcome = HttpOutcome.DRAINED if then else HttpOutcome.TIMEOUT
        assert await front.results.get() == (200, outcome, True)


def flood(sent):
    async def script(peer):
        await says(CHUNKED, stay=False)(peer)
        for _ in range(40):
            peer.send(chunk(b"a" * 2**20))
            await peer.writer.drain()
            sent.append(1)
        peer.send(chunk(b"!"))
        await asyncio.sleep(0.02)
        peer.send(LAST)

    return script


@on_each_loop
async def test_a_slow_client_pauses_the_upstream_which_is_not_then_idle():
    sent = []
    async with gateway(flood(sent), idle_seconds=0.25) as front:
        peer = await front.connect(post())
        await asyncio.sleep(0.5)
        assert len(sent) < 40
        (connection,) = front.server.connections
        assert connection.transport.get_write_buffer_size() < 2**20
        assert len((await peer.reply())[1]) == 40 * 2**20 + 1


@pytest.mark.parametrize("safe", [None, lambda piece: b"!" in piece])
@on_each_loop
async def test_a_stalled_client_is_dropped_as_if_it_left(safe):
    sent = []
    async with gateway(flood(sent), client_idle=0.1, safe_to_cancel=safe) as front:
        await front.connect(post())
        outcome = HttpOutcome.DRAINED if safe else HttpOutcome.CANCELLED
        assert await front.results.get() == (200, outcome, True)
        assert (len(sent) == 40) == bool(safe)


@on_each_loop
async def test_interleaved_streams_never_mix_while_others_leave():
    rng = random.Random(1)

    async def script(peer):
        while True:
            _, name = await peer.message()
            reply = CHUNKED + chunk(name) * 10 + LAST
            while reply:
                await asyncio.sleep(rng.random() / 500)
                cut = rng.randint(1, 60)
                if peer.writer.is_closing():
                    return
                peer.send(reply[:cut])
                reply = reply[cut:]
            if rng.random() < 0.2:  # as llama.cpp does
                return

    async def client(number):
        peer = await front.connect()
        for turn in range(5):
            name = b"<%d.%d>" % (number, turn)
            peer.send(post(name))
            if (number + turn) % 7:
                assert await peer.reply() == (200, name * 10)
            else:
                await peer.reader.read(1)
                peer.writer.close()
                peer = await front.connect()

    async with gateway(script) as front:
        await asyncio.gather(*map(client, range(100)))
        assert len(front.upstreams) < 500
