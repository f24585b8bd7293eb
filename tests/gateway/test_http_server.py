import asyncio
import http.client

import pytest

from kvfence.gateway.http import ClientLeft
from tests.gateway.sockets import LAST, chunk, on_each_loop, post, serving, until

CHUNKED = b"POST /p HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n"


async def echo(call):
    call.respond(200, await call.read())


async def refuse(call):
    call.respond(401, b"no")


@on_each_loop
async def test_split_reads_keep_alive_and_trailers():
    calls = []

    async def handler(call):
        calls.append(call)
        await echo(call)

    async with serving(handler) as front:
        peer = await front.connect()
        await peer.dribble(b"GET /a?b=c HTTP/1.1\r\nX-A: 1 \r\nEmpty:\r\nx-a: 2\r\n\r\n")
        assert await peer.reply() == (200, b"")
        await peer.dribble(CHUNKED + chunk(b"ab") + chunk(b"cd") + b"0\r\nx-tenant: b\r\n\r\n")
        assert await peer.reply() == (200, b"abcd")
        large = bytes(range(256)) * 8192
        peer.send(post(large))
        assert await peer.reply() == (200, large)
    assert (calls[0].method, calls[0].path, calls[0].peer) == ("GET", "/a", "127.0.0.1")
    assert calls[0].headers == {"x-a": "1,2", "empty": ""}
    assert calls[1].headers == {"transfer-encoding": "chunked"}
    assert list(calls[2].headers) == ["content-length"]


@on_each_loop
async def test_http_1_0_closes_unless_asked_and_head_has_no_body():
    async with serving(echo) as front:
        peer = await front.connect(post(b"a", b"connection: keep-alive\r\n", b"1.0"))
        assert await peer.reply() == (200, b"a")
        peer.send(post(b"b", version=b"1.0").replace(b"POST", b"HEAD"))
        assert (await peer.reader.read()).endswith(b"length: 1\r\nconnection: close\r\n\r\n")


BAD = {
    "length and chunks": (400, post(LAST, b"transfer-encoding: chunked\r\n")),
    "two lengths": (400, post(b"ab", b"content-length: 1\r\n")),
    "signed length": (400, b"POST / HTTP/1.1\r\ncontent-length: +1\r\n\r\na"),
    "folded": (400, post(lines=b"x: a\r\n b\r\n")),
    "space in name": (400, post(lines=b"transfer-encoding : chunked\r\n")),
    "bare newline": (400, post(lines=b"x: a\ny: b\r\n")),
    "coding": (400, CHUNKED.replace(b"chunked", b"gzip, chunked") + LAST),
    "chunks in 1.0": (400, CHUNKED.replace(b"1.1", b"1.0") + LAST),
    "chunk size": (400, CHUNKED + b"zz\r\n"),
    "upgrade with both": (
        400,
        post(LAST, b"connection: upgrade\r\nupgrade: h2c\r\ntransfer-encoding: chunked\r\n"),
    ),
    "connect": (400, b"CONNECT localhost:1 HTTP/1.1\r\n\r\n"),
    "version": (505, b"GET / HTTP/2.0\r\n\r\n"),
    "expectation": (417, post(lines=b"expect: more\r\n")),
    "many headers": (431, post(lines=b"x: a\r\n" * 128)),
    "long header": (431, post(lines=b"x: " + b"a" * 66_000 + b"\r\n")),
    "endless header": (431, b"GET / HTTP/1.1\r\nx: " + b"a" * 66_000),
    "endless trailer": (431, CHUNKED + b"0\r\nx: " + b"a" * 600_000),
    "stated size": (413, post(b"a" * 101, b"expect: 100-continue\r\n")[:-101]),
    "true size": (413, CHUNKED + chunk(b"a" * 60) * 2 + LAST),
}


@pytest.mark.parametrize("case", BAD)
@on_each_loop
async def test_bad_requests_are_refused_and_nothing_after_them_is_answered(case):
    status, request = BAD[case]
    async with serving(echo, body_bytes=100) as front:
        peer = await front.connect(request + (b"" if "endless" in case else post()))
        assert (await peer.reply())[0] == status
        assert await peer.closed()


@on_each_loop
async def test_a_request_at_every_limit_passes():
    async with serving(echo, body_bytes=100) as front:
        lines = b"x: a\r\n" * 126 + b"y: " + b"a" * 60_000 + b"\r\n"
        assert await (await front.connect(post(b"a" * 100, lines))).reply() == (200, b"a" * 100)


@on_each_loop
async def test_pipelining_answers_the_first_and_closes():
    async with serving(echo) as front:
        peer = await front.connect(post(b"one") + post(b"two"))
        head, body = await peer.message()
        assert (body, b"connection: close" in head) == (b"one", True)
        assert await peer.closed()


@on_each_loop
async def test_continue_is_sent_only_by_read():
    head = post(b"ab", b"expect: 100-continue\r\n")[:-2]
    async with serving(echo) as front:
        peer = await front.connect(head)
        assert await peer.reply() == (100, b"")
        peer.send(b"ab")
        assert await peer.reply() == (200, b"ab")
    async with serving(refuse) as front:
        assert await (await front.connect(head)).reply() == (401, b"no")


@on_each_loop
async def test_an_unasked_body_is_not_held_and_its_sender_gets_the_refusal():
    held = []

    async def handler(call):
        await asyncio.sleep(0.1)
        held.append(sum(map(len, call._parts)))
        await refuse(call)

    def upload(port):
        client = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
        client.request("POST", "/", b"a" * 20_000_000)
        with client.getresponse() as reply:
            return reply.status, reply.read()

    async with serving(handler) as front:
        assert await asyncio.to_thread(upload, front.port) == (401, b"no")
    assert held[0] < 300_000


@on_each_loop
async def test_lingering_is_bounded(monkeypatch):
    async with serving(refuse, client_idle_seconds=0.05) as front:
        await (await front.connect(post(b"abc")[:-1])).reply()
        await until(lambda: not front.server.connections)
    monkeypatch.setattr("kvfence.gateway.http.connection.LINGER_BYTES", 1000)
    async with serving(refuse) as front:
        peer = await front.connect(post(b"abc")[:-1])
        await peer.reply()
        assert front.server.connections
        peer.send(b"a" * 1001)
        await until(lambda: not front.server.connections, 5)


@on_each_loop
async def test_deadlines_hold_against_a_trickle_but_not_a_slow_handler():
    async def handler(call):
        body = await call.read()
        await asyncio.sleep(0.3)
        call.respond(200, body)

    async with serving(handler, client_idle_seconds=0.1) as front:
        silent, served = await front.connect(), await front.connect(post())
        head = await front.connect(b"GET / HTTP/1.1\r\nx: ")
        body = await front.connect(post(b"a" * 9999)[:-9999])
        trickles = [asyncio.create_task(peer.dribble(b"a" * 9998)) for peer in (head, body)]
        assert [(await peer.reply())[0] for peer in (head, body)] == [408, 408]
        assert all(trickle.cancel() for trickle in trickles)
        assert await served.reply() == (200, b"{}")
        assert await silent.closed()
        assert await served.closed()


@on_each_loop
async def test_read_tells_of_a_client_that_left():
    seen = []

    async def handler(call):
        try:
            await call.read()
        except ClientLeft:
            seen.append(call.left)

    async with serving(handler) as front:
        (await front.connect(post()[:-1])).writer.close()
        await until(lambda: seen)
    assert seen == [True]


@pytest.mark.parametrize("fault", ["raises", "silent", "header"])
@on_each_loop
async def test_a_faulty_handler_gives_a_bare_500(fault, caplog):
    async def handler(call):
        if fault == "raises":
            raise KeyError("secret")
        if fault == "header":
            call.respond(200, b"", [("x", "a\r\nsecret: b")])

    async with serving(handler) as front:
        head, body = await (await front.connect(post())).message()
    assert head.startswith(b"HTTP/1.1 500")
    assert "secret" not in f"{head}{body}{caplog.text}"
    assert "Traceback" not in caplog.text


@on_each_loop
async def test_shutdown_lets_calls_finish_then_cuts_them():
    begun = []

    async def handler(call):
        begun.append(call)
        await asyncio.sleep(float(await call.read()))
        call.respond(200, b"done")

    async with serving(handler) as front:
        idle, short, long = [await front.connect(r) for r in (b"", post(b"0.1"), post(b"99"))]
        await until(lambda: len(begun) == 2)
        await front.server.shutdown(0.3)
        assert await short.reply() == (200, b"done")
        assert await idle.closed()
        assert await long.closed()
