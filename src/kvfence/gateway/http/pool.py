"""Keep-alive connections to one upstream."""

import asyncio
import errno
import math
import os
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from kvfence.errors import InputError
from kvfence.gateway.http.heads import Headers, header_line, request_line
from kvfence.gateway.http.relay import Relay, Relayed, Rewriter
from kvfence.gateway.http.request import HttpRequest
from kvfence.gateway.http.resolver import Resolver
from kvfence.gateway.http.upstream import (
    Connections,
    HttpOutcome,
    UpstreamConnection,
    UpstreamRequest,
)
from kvfence.gateway.urls import parse_url

CONNECT_SECONDS = 10
_OUR_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)

# Framing, encoding and credentials are the pool's to set, whatever a caller passes.
_OURS = frozenset(
    {"host", "authorization", "content-length", "transfer-encoding", "accept-encoding"}
    | {"connection", "keep-alive", "expect", "upgrade", "te", "trailer"}
)


class UpstreamError(Exception):
    """No whole reply came. The message is in our own words and holds no key."""

    def __init__(self, message: str, outcome: HttpOutcome) -> None:
        super().__init__(message)
        self.outcome = outcome


class Fetched(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


class _Fetch(UpstreamRequest):
    def __init__(self, message: tuple[bytes, bytes], limit: int) -> None:
        super().__init__(message, math.inf)
        self.body = bytearray()
        self._limit = limit

    def receive(self, piece: bytes, last: bool) -> None:
        self.body += piece
        if len(self.body) > self._limit:
            self.end(HttpOutcome.BROKEN, f"sent a reply of over {self._limit:,} bytes")
        elif last:
            self.end(HttpOutcome.DONE)


class HttpPool:
    """A connection pool. Paths are whole (`/v1/models`), even if the URL ends in `/v1`.

    `on_outage` is called when a connect fails, or when the upstream drops every connection at
    once. `on_new_peer` is called when its name gains an address, before that address is used.
    """

    def __init__(
        self,
        url: str,
        *,
        key: str | None = None,
        ca_file: str | None = None,
        on_outage: Callable[[], None] = lambda: None,
        on_new_peer: Callable[[], None] = lambda: None,
    ) -> None:
        self.on_outage, self.on_new_peer = on_outage, on_new_peer
        parts = parse_url("an upstream's URL", url)
        self._host, self._port = str(parts.raw_host), parts.port or 0
        self._base = parts.raw_path.rstrip("/").removesuffix("/v1")
        self._lines = header_line("host", parts.raw_authority)
        try:
            self._lines += header_line("authorization", f"Bearer {key}") if key else b""
        except ValueError:
            raise InputError("an upstream's key has a character that no header can hold") from None
        self._ssl = _verifying(ca_file) if parts.scheme == "https" else None
        self._pooled = Connections(self._all_lost)
        self._check: asyncio.Task[None] | None = None
        self._resolver = Resolver(self._host, lambda: self.on_new_peer())
        self._timer: asyncio.TimerHandle | None = None
        self._period = 1.0

    async def fetch(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        *,
        headers: Headers = (),
        timeout: float,
        limit: int = 16 * 2**20,
    ) -> Fetched:
        """A whole reply of any status, within `timeout` seconds in all."""
        fetch = _Fetch(self._encode(method, path, headers, body), limit)
        try:
            async with asyncio.timeout(timeout):
                await self._run(fetch)
        except TimeoutError:
            fetch.end(HttpOutcome.TIMEOUT, f"did not answer within {timeout:g} s")
        if fetch.outcome is not HttpOutcome.DONE:
            raise UpstreamError(f"the upstream {fetch.why}", fetch.outcome)
        return Fetched(fetch.status, fetch.headers, bytes(fetch.body))

    async def relay(
        self,
        request: HttpRequest,
        path: str,
        headers: Headers,
        body: bytes,
        *,
        idle_seconds: float,
        rewrite: Rewriter | None = None,
        safe_to_cancel: Callable[[bytes], bool] | None = None,
    ) -> Relayed:
        """POST `body`, and stream the reply to the client.

        If the client leaves, the upstream is read on until `safe_to_cancel` has been true of some
        piece of the reply. This returns only once the upstream has been let go.
        """
        message = self._encode("POST", path, headers, body)
        relay = request.producer = Relay(message, idle_seconds, request, rewrite, safe_to_cancel)
        del message, body  # a long stream should not keep its prompt in memory
        try:
            await self._run(relay)
        finally:
            request.producer = None
            if request.started:
                request.cut()  # unless it ended
        return relay.result()

    def retire(self) -> None:
        """Close idle connections now, and busy ones as their replies end."""
        self._pooled.retired = True
        for connection in list(self._pooled.idle):
            connection.close()

    def _encode(
        self, method: str, path: str, headers: Headers, body: bytes | None
    ) -> tuple[bytes, bytes]:
        head = request_line(method, self._base + path) + self._lines
        typed = False
        for name, value in headers:
            name = name.lower()
            if name not in _OURS:
                head += header_line(name, value)
                typed = typed or name == "content-type"
        if body and not typed:
            head += b"content-type: application/json\r\n"
        if body or method != "GET":
            head += b"content-length: %d\r\n" % len(body or b"")
        return head + b"\r\n", body or b""

    async def _run(self, request: UpstreamRequest) -> None:
        try:
            if self._pooled.idle and not request.left:
                connection, _ = self._pooled.idle.popitem()
                self._watch(request.idle_seconds)
                await connection.send(request)
                # Engines drop idle connections unannounced; only that earns a second try.
                if request.outcome is not HttpOutcome.BROKEN or request.message is None:
                    return
            if request.left:
                request.end(HttpOutcome.CANCELLED)
            elif fresh := await self._connect(request):
                self._watch(request.idle_seconds)
                await fresh.send(request)
        finally:
            if request.connection:  # our task was cancelled
                request.end(HttpOutcome.CANCELLED)

    async def _connect(self, request: UpstreamRequest) -> UpstreamConnection | None:
        try:
            async with asyncio.timeout(min(CONNECT_SECONDS, request.idle_seconds)):
                connection = await self._open()
        except OSError as error:
            self._failed(error)
            request.end(HttpOutcome.UNREACHABLE, f"cannot be reached: {_reason(error)}")
            return None
        if request.left:
            connection.close()
            request.end(HttpOutcome.CANCELLED)
            return None
        return connection

    def _failed(self, error: OSError) -> None:
        if error.errno not in _OUR_SHORTAGES and not self._pooled.retired:
            self.on_outage()

    def _all_lost(self, several: bool) -> None:
        if several:
            self.on_outage()
        elif self._check is None or self._check.done():
            self._check = asyncio.create_task(self._check_listening())

    async def _check_listening(self) -> None:
        """One closed connection may be a timeout or a crash. A new one tells them apart."""
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                (await self._open()).close()
        except OSError as error:
            self._failed(error)

    async def _open(self) -> UpstreamConnection:
        *first, last = await self._resolver.addresses()
        for address in first:
            with suppress(OSError):
                return await self._open_at(address)
        return await self._open_at(last)

    async def _open_at(self, address: str) -> UpstreamConnection:
        _, connection = await asyncio.get_running_loop().create_connection(
            lambda: UpstreamConnection(self._pooled),
            address,
            self._port,
            ssl=self._ssl,
            server_hostname=self._host if self._ssl else None,
        )
        return connection

    def _watch(self, idle_seconds: float) -> None:
        """One timer for the pool stands in for a timer reset on every read."""
        period = max(0.01, idle_seconds / 4)
        if self._timer is None or period < self._period:
            self._period = min(self._period, period)
            if self._timer:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_later(self._period, self._sweep)

    def _sweep(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(self._period, self._sweep) if self._pooled.open else None
        self._resolver.refresh()
        now = loop.time()
        for connection in list(self._pooled.open):
            connection.sweep(now)


def _verifying(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read certificates from ca_file {ca_file!r}") from error


def _reason(error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message})"
    if isinstance(error, ssl.SSLError):
        return "the TLS handshake failed"
    if error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return error.strerror or "no connection was made"
