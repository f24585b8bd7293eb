import asyncio
import socket
import ssl

import pytest

from kvfence.errors import InputError
from kvfence.gateway.http import HttpOutcome, HttpPool, UpstreamError
from tests.gateway.certificates import certify
from tests.gateway.sockets import CHUNKED, LAST, chunk, ok, on_each_loop, serving, until, upstream


async def get(pool, **options):
    return (await pool.fetch("GET", "/", timeout=5, **options)).body


@on_each_loop
async def test_requests_carry_our_key_and_framing_on_one_connection():
    heads = []

    async def script(peer):
        while True:
            head, body = await peer.message()
            heads.append(head)
            await peer.dribble(b"HTTP/1.1 103 X\r\nearly: 1\r\n\r\n" + ok(body))

    async with upstream(script) as (url, peers):
        pool = HttpPool(url + "/base/v1/", key="k")
        given = [("Authorization", "x"), ("Accept-Encoding", "gzip"), ("X-A", "1")]
        for body in (b"a", b"b"):
            reply = await pool.fetch("POST", "/v1/p", body, headers=given, timeout=5)
            assert reply == (200, {"content-length": "1"}, body)
        with pytest.raises(ValueError, match="header"):
            await get(pool, headers=[("x", "a\r\nb: c")])
        with pytest.raises(ValueError, match="path"):
            await pool.fetch("GET", "/ HTTP/1.1\r\n", timeout=5)
    assert len(peers) == 1
    assert heads[0].decode().split("\r\n")[:-2] == [
        "POST /base/v1/p HTTP/1.1",
        f"host: {url.removeprefix('http://')}",
        "authorization: Bearer k",
        "x-a: 1",
        "content-type: application/json",
        "content-length: 1",
    ]


@pytest.mark.parametrize("extra", [ok(b"stolen"), b"HTTP/1.1 2", b"x"])
@pytest.mark.parametrize("late", [False, True])
@on_each_loop
async def test_a_connection_with_anything_left_over_is_not_reused(extra, late):
    async def script(peer):
        await peer.message()
        peer.send(ok(b"mine") + (b"" if late else extra))
        await peer.message()

    async with upstream(script) as (url, peers):
        pool = HttpPool(url)
        assert await get(pool) == b"mine"
        if late:
            peers[0].send(extra)
        await until(peers[0].reader.at_eof, 2)
        assert await get(pool) == b"mine"


@on_each_loop
async def test_a_connection_is_not_reused_after_a_refusal():
    async def script(peer):
        while await peer.message():
            peer.send(ok(b"no", status=404))

    async with upstream(script) as (url, peers):
        pool = HttpPool(url)
        assert [await get(pool), await get(pool)] == [b"no", b"no"]
    assert len(peers) == 2


@pytest.mark.parametrize(("said", "sent"), [(b"", 2), (b"H", 1)])
@on_each_loop
async def test_only_a_reused_connection_that_died_silent_is_retried(said, sent):
    seen = []

    async def script(peer):
        await peer.message()
        seen.append(peer)
        peer.send(ok(b"a"))
        await peer.message()
        peer.send(said)

    async with upstream(script) as (url, _):
        pool = HttpPool(url)
        await get(pool)
        (second,) = await asyncio.gather(get(pool), return_exceptions=True)
    assert isinstance(second, UpstreamError) if said else second == b"a"
    assert len(seen) == sent


FAULTS = {
    "nothing": b"",
    "short": ok(b"abc")[:-1],
    "unfinished": CHUNKED + chunk(b"a"),
    "length and chunks": ok(LAST, b"transfer-encoding: chunked\r\n"),
    "folded": ok(b"", b"x: a\r\n b\r\n"),
    "compressed": ok(b"a", b"content-encoding: gzip\r\n"),
    "switching": b"HTTP/1.1 101 X\r\n\r\n" + ok(b"a"),
    "long head": ok(b"", b"x: " + b"a" * 600_000 + b"\r\n"),
    "long body": ok(b"a" * 11),
}


@pytest.mark.parametrize("fault", [*FAULTS, None])
@on_each_loop
async def test_a_faulty_reply_is_an_error_and_one_ended_by_closing_is_not(fault):
    seen = []

    async def script(peer):
        seen.append(await peer.message())
        peer.send(FAULTS.get(fault, b"HTTP/1.0 200 OK\r\n\r\n0123456789"))

    async with upstream(script) as (url, _):
        (got,) = await asyncio.gather(get(HttpPool(url), limit=10), return_exceptions=True)
    assert got.outcome is HttpOutcome.BROKEN if fault else got == b"0123456789"
    assert len(seen) == 1


@on_each_loop
async def test_timeouts_and_retirement_close_connections():
    async def script(peer):
        while b"/never" not in (await peer.message())[0]:
            await asyncio.sleep(0.02)
            peer.send(ok(b"a"))
        await peer.closed()

    async with upstream(script) as (url, peers):
        pool = HttpPool(url)
        with pytest.raises(UpstreamError, match="did not answer"):
            await pool.fetch("GET", "/never", timeout=0.05)
        await asyncio.gather(get(pool), get(pool))
        busy = asyncio.create_task(get(pool))
        await asyncio.sleep(0)
        pool.retire()
        assert await busy == b"a"
        await until(lambda: all(peer.reader.at_eof() for peer in peers), 2)


@on_each_loop
async def test_a_closed_port_is_unreachable():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        with pytest.raises(UpstreamError, match="cannot be reached") as caught:
            await get(HttpPool(f"http://127.0.0.1:{held.getsockname()[1]}"))
    assert caught.value.outcome is HttpOutcome.UNREACHABLE


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("localhost:80", {}),
        ("http://localhost:x", {}),
        ("http://a:secret@localhost", {}),
        ("http://localhost", {"key": "secret\n"}),
        ("https://localhost", {"ca_file": "missing.pem"}),
    ],
)
def test_bad_settings_are_refused_without_quoting_secrets(url, options):
    with pytest.raises(InputError) as caught:
        HttpPool(url, **options)
    assert "secret" not in str(caught.value)


@on_each_loop
async def test_tls_on_both_sides_and_verified(tmp_path):
    async def echo(call):
        call.respond(200, await call.read())

    pem, body = tmp_path / "tls.pem", b"a" * 1_000_000
    certify(pem)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(pem)
    async with serving(echo, ssl=context, body_bytes=len(body)) as front:
        url = f"https://127.0.0.1:{front.port}"
        pool = HttpPool(url, ca_file=str(pem))
        for _ in range(2):
            assert (await pool.fetch("POST", "/", body, timeout=5)).body == body
        assert len(front.server.connections) == 1
        assert (await pool.fetch("POST", "/", body * 2, timeout=5)).status == 413
        for wrong in (
            HttpPool(url),
            HttpPool(url.replace("127.0.0.1", "localhost"), ca_file=str(pem)),
        ):
            with pytest.raises(UpstreamError, match="not trusted"):
                await get(wrong)
