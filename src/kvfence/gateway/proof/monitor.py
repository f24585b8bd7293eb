"""The watch's own connections to a server. No caller's request is sent on them."""

import asyncio
import random
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import cast

import httptools

from kvfence.gateway.http.dialer import OUR_SHORTAGES
from kvfence.gateway.http.heads import header_line, request_line
from kvfence.gateway.urls import parse_url

PING_SECONDS = 1.5  # servers close an idle connection after 2 s or more
_MOST_IDLE_SECONDS = 3
_CONNECT_SECONDS = 5
_MOST_BYTES = 16 * 2**20


def is_outage(error: OSError) -> bool:
    """Whether the server is gone. A slow one may only be busy."""
    return not isinstance(error, TimeoutError) and error.errno not in OUR_SHORTAGES


class Server:
    """Where a server is, and how to address it."""

    def __init__(self, url: str, key: str | None, ca_file: str | None) -> None:
        parts = parse_url("an upstream's URL", url)
        self.host, self.port = str(parts.raw_host), parts.port or 0
        self.addresses: list[str] = []  # the name's, once it has been looked up
        self.on_return: Callable[[], None] = lambda: None  # one of several is alive again
        self._dead: set[str] = set()
        self._base = parts.raw_path.rstrip("/").removesuffix("/v1")
        self._lines = header_line("host", parts.raw_authority)
        self._lines += header_line("authorization", f"Bearer {key}") if key else b""
        self._ssl = ssl.create_default_context(cafile=ca_file) if parts.scheme == "https" else None

    def head(self, path: str) -> bytes:
        return request_line("GET", self._base + path) + self._lines + b"\r\n"

    async def connect(self) -> "MonitorConnection":
        *first, last = random.sample(self.addresses, len(self.addresses)) or [self.host]
        async with asyncio.timeout(_CONNECT_SECONDS):
            for address in first:
                with suppress(OSError):
                    return await self._connect_to(address)
            return await self._connect_to(last)

    async def _connect_to(self, address: str) -> "MonitorConnection":
        name = self.host if self._ssl else None
        try:
            _, connection = await asyncio.get_running_loop().create_connection(
                MonitorConnection, address, self.port, ssl=self._ssl, server_hostname=name
            )
        except OSError as error:
            if is_outage(error) and len(self.addresses) > 1:
                self._dead = self._dead.intersection(self.addresses) | {address}
            raise
        if address in self._dead:
            self._dead.remove(address)
            self.on_return()
        return connection

    async def get(self, path: str, seconds: float) -> tuple[int, bytes]:
        """The status and body, on a new connection, which a balancer may give to any replica."""
        async with asyncio.timeout(seconds):
            connection = await self.connect()
            try:
                return await connection.ask(self.head(path))
            finally:
                connection.close()

    async def hold(self, on_lost: Callable[[], None]) -> None:
        """Keep a connection open until cancelled. However brief a restart is, it ends that."""
        clock = asyncio.get_running_loop().time
        brief = 0  # connections in a row that were closed after one reply
        while True:
            try:
                connection = await self.connect()
            except OSError:
                await asyncio.sleep(PING_SECONDS)
                continue
            replies, idle = 0, 0.0
            try:
                while idle < _MOST_IDLE_SECONDS:  # past that, we were late and it may time out
                    since = clock()  # the reply may lie unread while this process is busy
                    await connection.ask(self.head("/v1/models"))
                    replies += 1
                    if not connection.reusable:
                        break
                    await asyncio.wait([connection.lost], timeout=PING_SECONDS)
                    idle = clock() - since
            except OSError:
                brief = brief + 1 if replies == 1 else 0 if replies else brief
                # A server that drops every connection shows nothing by dropping another.
                if replies and brief <= 2:
                    on_lost()
            finally:
                connection.close()
            await asyncio.sleep(PING_SECONDS if not replies or brief > 2 else 0)
            if replies == 1 and not connection.reusable:
                await asyncio.sleep(PING_SECONDS)


class MonitorConnection(asyncio.Protocol):
    """A connection for GET requests which, unlike a pool's, tells its holder when it is lost."""

    _transport: asyncio.Transport

    def __init__(self) -> None:
        self.lost: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.reusable = True
        self._reply: asyncio.Future[tuple[int, bytes]] | None = None
        self._parser = httptools.HttpResponseParser(self)
        self._body = bytearray()
        self._until_close = False
        self._framed = False

    async def ask(self, head: bytes) -> tuple[int, bytes]:
        if self.lost.done():
            raise ConnectionResetError
        self._reply = asyncio.get_running_loop().create_future()
        self._body.clear()
        self._framed = self._until_close = False
        self._transport.write(head)
        return await self._reply

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.close()
        if len(self._body) > _MOST_BYTES:
            self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._until_close:
            self.on_message_complete()
        if self._reply and not self._reply.done():
            self._reply.set_exception(ConnectionResetError())
        self.lost.set_result(None)

    def on_header(self, name: bytes, _: bytes) -> None:
        self._framed |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self.reusable = self._parser.should_keep_alive()
        self._until_close = not self._framed

    def on_body(self, piece: bytes) -> None:
        self._body += piece

    def on_message_complete(self) -> None:
        if self._reply and not self._reply.done():
            self._reply.set_result((self._parser.get_status_code(), bytes(self._body)))
