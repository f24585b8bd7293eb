"""Keep-alive connections to one upstream."""

import asyncio
import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from contextvars import ContextVar
from typing import NamedTuple

from kvfence.errors import InputError
from kvfence.gateway.http.dialer import OUR_SHORTAGES, Dialer, reason
from kvfence.gateway.http.heads import Headers, header_line, request_line
from kvfence.gateway.http.pooled import Connections
from kvfence.gateway.http.relay import Relay, Relayed, Rewriter
from kvfence.gateway.http.request import HttpRequest
from kvfence.gateway.http.resolver import Resolver
from kvfence.gateway.http.upstream import (
    HttpOutcome,
    UpstreamConnection,
    UpstreamRequest,
)
from kvfence.gateway.urls import parse_url

# Whose prompt the present task works on. Its fetches, such as token counts, keep to that scope.
FETCH_SCOPE: ContextVar[Hashable] = ContextVar("FETCH_SCOPE", default="the gateway")

RECONNECT_SECONDS = 0.5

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
    once. `on_new_peer` is called when its name gains an address, or one that failed is back,
    before that address is used. `address` stands in for a look-up of the URL's host.
    """

    def __init__(
        self,
        url: str,
        *,
        key: str | None = None,
        ca_file: str | None = None,
        address: str | None = None,
        on_outage: Callable[[], None] = lambda: None,
        on_new_peer: Callable[[], None] = lambda: None,
    ) -> None:
        self.on_outage, self.on_new_peer = on_outage, on_new_peer
        parts = parse_url("an upstream's URL", url)
        self._base = parts.raw_path.rstrip("/").removesuffix("/v1")
        self._lines = header_line("host", parts.raw_authority)
        try:
            self._lines += header_line("authorization", f"Bearer {key}") if key else b""
        except ValueError:
            raise InputError("an upstream's key has a character that no header can hold") from None
        self.down = False  # the last connect failed; it is tried again until one succeeds
        self._changes = 0  # outages and new peers so far
        self._pooled: Connections[UpstreamConnection] = Connections(self._all_lost)
        self._check: asyncio.Task[None] | None = None
        self._resolver = Resolver(address or str(parts.raw_host), self._new_peer)
        self._dialer = Dialer(parts, self._resolver, ca_file)
        self._timer: asyncio.TimerHandle | None = None
        self._period = 1.0

    @property
    def addresses(self) -> list[str]:
        return self._resolver.known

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
                await self._run(fetch, FETCH_SCOPE.get(), repeatable=True)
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
        scope: Hashable = None,
        rewrite: Rewriter | None = None,
        safe_to_cancel: Callable[[bytes], bool] | None = None,
    ) -> Relayed:
        """POST `body`, and stream the reply to the client. It is never sent twice.

        Only requests of one `scope` share a connection. With none, the connection is not kept.
        If the client leaves, the upstream is read on until `safe_to_cancel` has been true of some
        piece of the reply. This returns only once the upstream has been let go.
        """
        message = self._encode("POST", path, headers, body)
        relay = request.producer = Relay(message, idle_seconds, request, rewrite, safe_to_cancel)
        del message, body  # a long stream should not keep its prompt in memory
        try:
            await self._run(relay, scope, repeatable=False)
        finally:
            request.producer = None
            if request.started:
                request.cut()  # unless it ended
        return relay.result()

    def has_idle(self, scope: Hashable) -> bool:
        return scope in self._pooled.by_scope

    async def connect(self, scope: Hashable) -> bool:
        """Open a connection for a `relay` that follows at once, or say that none can be had."""
        try:
            self._pooled.put(await self._open(scope))
        except OSError:
            return False
        self._watch(math.inf)
        return True

    def renew(self) -> None:
        """Send no more on today's connections, which may lead to a replica that was taken out."""
        self._resolver.expire()
        for connection in self._pooled.open:
            connection.last_use = True
        for connection in list(self._pooled.idle):
            connection.close()

    def retire(self) -> None:
        """Close idle connections now, and busy ones as their replies end."""
        self._pooled.retired = True
        if self._check:
            self._check.cancel()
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

    async def _run(self, request: UpstreamRequest, scope: Hashable, *, repeatable: bool) -> None:
        changes = self._changes
        try:
            if not request.left and (connection := self._pooled.take(scope)):
                self._watch(request.idle_seconds)
                await connection.send(request)
                # Engines drop idle connections unannounced; only that earns a second try.
                if request.outcome is not HttpOutcome.BROKEN or request.message is None:
                    return
                if request.may_have_run and not repeatable:
                    return
            if request.left:
                request.end(HttpOutcome.CANCELLED)
                return
            try:
                fresh = await self._open(scope)
            except OSError as error:
                request.end(HttpOutcome.UNREACHABLE, f"cannot be reached: {reason(error)}")
                return
            if request.left:
                fresh.close()
                request.end(HttpOutcome.CANCELLED)
            elif self._changes != changes and not repeatable:  # its proof may no longer hold
                fresh.close()
                request.end(HttpOutcome.UNREACHABLE, "changed while it was being reached")
            else:
                self._watch(request.idle_seconds)
                await fresh.send(request)
        finally:
            if request.connection:  # our task was cancelled
                request.end(HttpOutcome.CANCELLED)

    async def _open(self, scope: Hashable) -> UpstreamConnection:
        try:
            connection, back = await self._dialer.dial(
                lambda: UpstreamConnection(self._pooled, scope)
            )
        except OSError as error:
            if error.errno not in OUR_SHORTAGES and not (self.down or self._pooled.retired):
                self.down = True
                self._outage()
            raise
        if back and not self.down:
            self._new_peer()
        self.down = False
        return connection

    def _new_peer(self) -> None:
        self._changes += 1
        self.on_new_peer()

    def _outage(self) -> None:
        self._changes += 1
        self.on_outage()
        self._start_check()

    def _all_lost(self, several: bool) -> None:
        if several:
            self._outage()
        else:  # a timeout or a crash: a new connection tells them apart
            self._start_check()

    def _start_check(self) -> None:
        if self._check is None or self._check.done():
            self._check = asyncio.create_task(self._check_listening())

    async def _check_listening(self) -> None:
        while True:
            with suppress(OSError):
                (await self._open(None)).close()
            if not self.down:
                return
            await asyncio.sleep(RECONNECT_SECONDS)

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
