import asyncio
from base64 import b64encode
from contextlib import asynccontextmanager

import pytest

from kvfence.cli.target import Target
from kvfence.errors import InputError
from kvfence.sim import MODEL_NAME, SimConfig, running
from kvfence.wire.client import connect
from kvfence.wire.endpoint import Endpoint
from kvfence.wire.messages import Ending, Reply, Request, Route
from kvfence.wire.proxy import Proxy
from tests.wire.helpers import ACCOUNT, PROMPT

LOGIN = "mallory:open-sesame-42"
TOKEN = b64encode(LOGIN.encode())


@asynccontextmanager
async def proxying(url, refusal=b"407 Login"):
    """A loopback proxy to one server. Yields its URL and the head of each connection."""
    heads, origin = [], Endpoint.parse(url).base

    async def pipe(reader, writer):
        while data := await reader.read(2**16):
            writer.write(data)
        writer.close()

    async def serve(reader, writer):
        heads.append(head := await reader.readuntil(b"\r\n\r\n"))
        if head.startswith(b"CONNECT") or TOKEN not in head or refusal.startswith(b"403"):
            writer.write(b"HTTP/1.1 %b\r\nConnection: close\r\n\r\n%b" % (refusal, head[-200:]))
            writer.close()
            return
        answers, questions = await asyncio.open_connection(origin.host, origin.port)
        questions.write(head)
        await asyncio.gather(pipe(reader, questions), pipe(answers, writer))

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", heads


async def ask(url, proxy):
    reply = Reply()
    async with connect(Endpoint.parse(url), [ACCOUNT], proxy) as client:
        await client.send(ACCOUNT, Request(Route.CHAT, MODEL_NAME, PROMPT, 8, True), 30, reply)
    return reply


async def test_only_the_named_proxy_is_used(monkeypatch):
    async with running(SimConfig()) as sim, proxying(sim.url) as (url, heads):
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert ((await ask(sim.url, None)).ending, heads) == (Ending.OK, [])
        assert (await ask(sim.url, Proxy.parse(url, LOGIN))).ending is Ending.OK
    assert [head.split()[1].decode() for head in heads] == [sim.url + Route.CHAT.path]


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_refused_login_is_named(scheme):
    async with running(SimConfig()) as sim, proxying(sim.url) as (url, heads):
        reply = await ask(sim.url.replace("http", scheme), Proxy.parse(url, "mallory:wrong"))
    assert (reply.ending, len(heads)) == (Ending.UNREACHABLE, 1)
    assert "--proxy-auth-env" in reply.error
    assert b64encode(b"mallory:wrong") in heads[0]
    assert (ACCOUNT.key.encode() in heads[0]) is (scheme == "http")


async def test_an_echo_of_the_login_is_hidden():
    async with running(SimConfig()) as sim, proxying(sim.url, b"403 No") as (url, _):
        proxy = Proxy.parse(url, LOGIN)
        reply = await ask(sim.url, proxy)
    assert "Proxy-Authorization: Basic [hidden]" in reply.error
    assert "sesame" not in repr(proxy)


@pytest.mark.parametrize(
    ("given", "says"),
    [
        ({"proxy": f"http://{LOGIN}@127.0.0.1:1"}, "--proxy-auth-env"),
        ({"proxy": f"{LOGIN}@127.0.0.1:1"}, "must look like"),
        ({"proxy": "socks5://127.0.0.1:1"}, "must look like"),
        ({"proxy": "http://127.0.0.1:1", "proxy_auth_env": "PASSWORD"}, "USER:PASSWORD"),
        ({"proxy_auth_env": "PASSWORD"}, "needs --proxy"),
    ],
)
def test_a_bad_proxy_is_named_and_not_quoted(given, says, monkeypatch):
    monkeypatch.setenv("PASSWORD", "open-sesame-42")
    with pytest.raises(InputError, match=says) as caught:
        Target("http://127.0.0.1:1", **given).options()
    assert "sesame" not in str(caught.value)
