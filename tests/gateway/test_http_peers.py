"""How a pool finds its upstream and notices changes in it. Every name is a stub's."""

import asyncio
import errno
import resource
import socket
import ssl
import sys

import pytest

from kvfence.gateway.http import HttpOutcome, HttpPool, UpstreamError, pooled, resolver
from kvfence.gateway.http.pool import FETCH_SCOPE
from kvfence.gateway.http.upstream import SETTLE_SECONDS
from tests.gateway.certificates import certify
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


@pytest.fixture
def dns(monkeypatch):
    class Dns:
        addresses = ("127.0.0.1",)
        look_ups = 0

    async def look_up(host):
        assert host == "engine.test"
        Dns.look_ups += 1
        await asyncio.sleep(0.02)
        if not Dns.addresses:
            raise socket.gaierror(socket.EAI_AGAIN, "no answer")
        return list(Dns.addresses)

    monkeypatch.setattr(resolver, "look_up", look_up)
    return Dns


async def answer(peer):
    while await peer.message():
        peer.send(ok(b"a"))


async def get(pool, scope=None):
    FETCH_SCOPE.set(scope)
    return (await pool.fetch("GET", "/", timeout=15)).body


def named(url, **options):
    return HttpPool(url.replace("127.0.0.1", "engine.test"), **options)


@pytest.fixture
def files():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    if before[1] < 4200:
        pytest.skip("too few files may be open")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(before[0], 4200), before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


@on_each_loop
async def test_simultaneous_requests_share_one_look_up(dns, files, monkeypatch):
    # Both ends of 2,000 connections share one loop, which a busy machine makes slow.
    monkeypatch.setattr("kvfence.gateway.http.dialer.CONNECT_SECONDS", 15)

    async def handler(call):
        call.respond(200, b"a")

    async with serving(handler, connections=4000) as front:
        pool = named(f"http://127.0.0.1:{front.port}")
        assert await asyncio.gather(*(get(pool) for _ in range(2000))) == [b"a"] * 2000
    assert dns.look_ups <= 2


@on_each_loop
async def test_a_name_outlasts_its_resolver_and_tells_of_a_new_address(dns, monkeypatch):
    monkeypatch.setattr(resolver, "TTL_SECONDS", 0)
    monkeypatch.setattr(resolver, "RETRY_SECONDS", 0)
    events = []
    async with upstream(answer) as (url, _):
        pool = named(url, on_new_peer=lambda: events.append("new"))
        pool.on_outage = lambda: events.append("outage")
        for dns.addresses, expected in [
            (["127.0.0.1"], []),
            ([], []),
            (["127.0.0.2", "127.0.0.1"], ["new"]),  # nothing listens at the first
        ]:
            for _ in range(4):
                assert await get(pool) == b"a"
                await asyncio.sleep(0.03)
            assert events == expected


@on_each_loop
async def test_a_name_with_no_address_is_an_outage(dns):
    dns.addresses, outages = (), []
    pool = named("http://127.0.0.1:1", on_outage=lambda: outages.append(1))
    with pytest.raises(UpstreamError, match="cannot be reached"):
        await get(pool)
    assert (pool.down, outages) == (True, [1])
    pool.retire()


@pytest.mark.parametrize(
    ("open_", "closed", "outage"), [(3, 3, True), (3, 2, False), (1, 1, False)]
)
@on_each_loop
async def test_losing_every_connection_at_once_is_an_outage(open_, closed, outage):
    outages = []
    async with upstream(answer) as (url, peers):
        pool = HttpPool(url, on_outage=lambda: outages.append(1))
        for scope in range(open_):
            await get(pool, scope)
        for peer in peers[:closed]:
            peer.writer.close()
        await asyncio.sleep(0.1)
        assert (bool(outages), pool.down) == (outage, False)


@pytest.mark.parametrize("renew", [False, True])
@on_each_loop
async def test_a_streamed_replys_connection_is_reused_once_it_has_settled(renew):
    async def stream(peer):
        while await peer.message():
            peer.send(CHUNKED + chunk(b"a") + LAST)

    async with upstream(stream) as (url, _):
        pool = HttpPool(url)
        await get(pool, "scope")
        assert not pool.has_idle("scope")
        if renew:
            pool.renew()
        await asyncio.sleep(2 * SETTLE_SECONDS)
        assert pool.has_idle("scope") is not renew


@on_each_loop
async def test_idle_connections_are_bounded_whatever_the_scopes(monkeypatch):
    monkeypatch.setattr(pooled, "MOST_IDLE", 4)
    async with upstream(answer) as (url, peers):
        pool = HttpPool(url)
        for scope in range(20):
            await get(pool, scope)
        await until(lambda: sum(not peer.writer.is_closing() for peer in peers) == 4, 1)
        assert [pool.has_idle(scope) for scope in (15, 16)] == [False, True]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says what was acknowledged")
@on_each_loop
async def test_a_request_written_to_a_closed_connection_is_sent_on_a_new_one():
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setblocking(False)
    pool, loop = (
        HttpPool(f"http://127.0.0.1:{listener.getsockname()[1]}"),
        asyncio.get_running_loop(),
    )

    async def handler(call):
        await pool.connect("spare")  # so that the loss of one is not of all
        await pool.connect("scope")
        accepted.extend(listener.accept()[0] for _ in range(2))
        accepted[1].close()  # the loop has no turn in which to notice
        outcomes.append(await pool.relay(call, "/", (), b"once", idle_seconds=5, scope="scope"))

    accepted, outcomes = [], []
    with listener:
        async with serving(handler) as front:
            client = await front.connect(post())
            await until(lambda: accepted)
            fresh, _ = await asyncio.wait_for(loop.sock_accept(listener), 5)
            with fresh, accepted[0]:
                assert (await loop.sock_recv(fresh, 999)).endswith(b"once")
                fresh.send(ok(b"a"))
                assert await client.reply() == (200, b"a")
    assert outcomes[0].outcome is HttpOutcome.DONE


@on_each_loop
async def test_unfinished_handshakes_count_against_the_cap(tmp_path):
    async def handler(call):
        call.identify("acme")
        call.respond(200, b"a")

    certify(pem := tmp_path / "tls.pem")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(pem)
    async with serving(handler, ssl=context, connections=8) as front:
        silent = [await front.connect() for _ in range(30)]
        assert all([await peer.closed() for peer in silent[:22]])
        peer = await front.connect(post(), ssl=ssl.create_default_context(cafile=pem))
        assert await peer.reply() == (200, b"a")


@pytest.mark.parametrize(
    ("number", "outage"),
    [(errno.EADDRNOTAVAIL, False), (errno.EMFILE, False), (errno.ECONNREFUSED, True)],
)
async def test_our_own_shortage_is_no_outage(monkeypatch, number, outage):
    async def fail(*_, **__):
        raise OSError(number, "no connection")

    signs = []
    async with upstream(answer) as (url, _):
        pool = HttpPool(url, on_outage=lambda: signs.append("outage"))
        monkeypatch.setattr(asyncio.get_running_loop(), "create_connection", fail)
        assert not await pool.connect("acme")
        pool.retire()
    assert (pool.down, bool(signs)) == (outage, outage)
