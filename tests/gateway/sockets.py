"""Both ends of the gateway's HTTP layer on loopback, with the far ends written byte by byte."""

import asyncio
import inspect
import socket
from contextlib import asynccontextmanager, suppress

import pytest

from kvfence.gateway.http import serve
from kvfence.gateway.settings import Limits

LOOPS = {"asyncio": asyncio.new_event_loop}
with suppress(ImportError):
    import uvloop

    LOOPS["uvloop"] = uvloop.new_event_loop

CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
LAST = b"0\r\n\r\n"


def on_each_loop(test):
    """Also fails a test in which a protocol's callback raised."""

    def run(loop, **arguments):
        errors = []
        with asyncio.Runner(loop_factory=LOOPS[loop]) as runner:
            runner.get_loop().set_exception_handler(lambda _, context: errors.append(context))
            runner.run(asyncio.wait_for(test(**arguments), 20))
        assert not errors

    loop = inspect.Parameter("loop", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    run.__signature__ = inspect.Signature([loop, *inspect.signature(test).parameters.values()])
    return pytest.mark.parametrize("loop", LOOPS)(run)


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def ok(body, lines=b"", status=200):
    return b"HTTP/1.1 %d X\r\n%bcontent-length: %d\r\n\r\n%b" % (status, lines, len(body), body)


def post(body=b"{}", lines=b"", version=b"1.1"):
    return b"POST /p HTTP/%b\r\n%bcontent-length: %d\r\n\r\n%b" % (version, lines, len(body), body)


async def until(condition, seconds=30):
    async with asyncio.timeout(seconds):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


class Peer:
    def __init__(self, reader, writer):
        self.reader, self.writer, self.send = reader, writer, writer.write

    async def message(self):
        """The head and body of the next message. Raises IncompleteReadError if it is cut."""
        head = await self.reader.readuntil(b"\r\n\r\n")
        if b"content-length: " in head:
            length = int(head.split(b"content-length: ")[1].split()[0])
            return head, await self.reader.readexactly(length)
        body = bytearray()
        while b"chunked" in head:
            size = int(await self.reader.readuntil(b"\r\n"), 16)
            body += (await self.reader.readexactly(size + 2))[:-2]
            if not size:
                break
        return head, bytes(body)

    async def reply(self):
        head, body = await self.message()
        return int(head.split()[1]), body

    async def dribble(self, data):
        for byte in data:
            self.send(bytes([byte]))
            await asyncio.sleep(0.001)

    async def closed(self):
        """Whether the other end closes without another byte."""
        try:
            return await self.reader.read() == b""
        except ConnectionError:
            return True


class Front:
    def __init__(self, server, port):
        self.server, self.port, self.peers = server, port, []

    async def connect(self, data=b"", **options):
        peer = Peer(*await asyncio.open_connection("127.0.0.1", self.port, **options))
        self.peers.append(peer)
        peer.send(data)
        return peer


@asynccontextmanager
async def serving(handler, ssl=None, **limits):
    sock = socket.create_server(("127.0.0.1", 0))
    port = sock.getsockname()[1]
    front = Front(await serve(handler, sock, ssl=ssl, limits=lambda: Limits(**limits)), port)
    try:
        yield front
    finally:
        await front.server.shutdown(0)
        for peer in front.peers:
            peer.writer.close()


@asynccontextmanager
async def upstream(script):
    """Yields a URL, and the list of the connections to it. `script` plays each of them."""
    peers, tasks = [], []

    async def play(peer):
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            await script(peer)
        peer.writer.close()

    def accept(reader, writer):
        peers.append(Peer(reader, writer))
        tasks.append(asyncio.create_task(play(peers[-1])))

    server = await asyncio.start_server(accept, "127.0.0.1", 0, backlog=512)
    try:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", peers
    finally:
        server.close()
        for task, peer in zip(tasks, peers, strict=True):
            task.cancel()
            peer.writer.close()
        await asyncio.sleep(0.001)
