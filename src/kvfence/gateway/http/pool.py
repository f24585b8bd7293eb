"""Keep-alive connections to one upstream."""

import asyncio
import math
import os
import ssl
from collections.abc import Callable
from typing import NamedTuple

from kvfence.errors import InputError
from kvfence.gateway.http.call import Call
from kvfence.gateway.http.heads import Headers, header_line, request_line
from kvfence.gateway.http.link import Exchange, Link, Links, Outcome
from kvfence.gateway.http.relay import Relay, Relayed, Rewriter
from kvfence.gateway.urls import parse_url

CONNECT_SECONDS = 10

# Framing, encoding and credentials are the pool's to set, whatever a caller passes.
_OURS = frozenset(
    {"host", "authorization", "content-length", "transfer-encoding", "accept-encoding"}
    | {"connection", "keep-alive", "expect", "upgrade", "te", "trailer"}
)


class UpstreamError(Exception):
    """No whole reply came. The message is in our own words and holds no key."""

    def __init__(self, message: str, outcome: Outcome = Outcome.BROKEN) -> None:
        super().__init__(message)
        self.outcome = outcome


class Fetched(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


class _Fetch(Exchange):
    def __init__(self, request: tuple[bytes, bytes], limit: int) -> None:
        super().__init__(request, math.inf)
        self.body = bytearray()
        self._limit = limit

    def receive(self, piece: bytes, last: bool) -> None:
        self.body += piece
        if len(self.body) > self._limit:
            self.end(Outcome.BROKEN, f"sent a reply of over {self._limit:,} bytes")
        elif last:
            self.end(Outcome.DONE)


class Pool:
    """Paths are given whole (`/v1/models`), whether or not the URL ends in `/v1`."""

    def __init__(self, url: str, *, key: str | None = None, ca_file: str | None = None) -> None:
        parts = parse_url("an upstream's URL", url)
        self._host, self._port = str(parts.raw_host), parts.port or 0
        self._base = parts.raw_path.rstrip("/").removesuffix("/v1")
        self._lines = header_line("host", parts.raw_authority)
        try:
            self._lines += header_line("authorization", f"Bearer {key}") if key else b""
        except ValueError:
            raise InputError("an upstream's key has a character that no header can hold") from None
        self._ssl = _verifying(ca_file) if parts.scheme == "https" else None
        self._links = Links()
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
        fetch = _Fetch(self._request(method, path, headers, body), limit)
        try:
            async with asyncio.timeout(timeout):
                await self._run(fetch)
        except TimeoutError:
            fetch.end(Outcome.TIMEOUT, f"did not answer within {timeout:g} s")
        if fetch.outcome is not Outcome.DONE:
            raise UpstreamError(f"the upstream {fetch.why}", fetch.outcome)
        return Fetched(fetch.status, fetch.headers, bytes(fetch.body))

    async def relay(
        self,
        call: Call,
        path: str,
        headers: Headers,
        body: bytes,
        *,
        idle_seconds: float,
        rewrite: Rewriter | None = None,
        safe_to_cancel: Callable[[bytes], bool] | None = None,
    ) -> Relayed:
        """POST `body`, and stream the reply to the call's client.

        If the client leaves, the upstream is read on until `safe_to_cancel` has been true of some
        piece of the reply. This returns only once the upstream has been let go.
        """
        request = self._request("POST", path, headers, body)
        relay = call.watcher = Relay(request, idle_seconds, call, rewrite, safe_to_cancel)
        del request, body  # a long stream should not keep its prompt in memory
        try:
            await self._run(relay)
        finally:
            call.watcher = None
            if call.started:
                call.cut()  # unless it ended
        return relay.result()

    def retire(self) -> None:
        """Close resting connections now, and busy ones as their replies end."""
        self._links.retired = True
        for link in list(self._links.resting):
            link.close()

    def _request(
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

    async def _run(self, exchange: Exchange) -> None:
        try:
            if self._links.resting and not exchange.left:
                link, _ = self._links.resting.popitem()
                self._watch(exchange.idle_seconds)
                await link.send(exchange)
                # Engines drop resting connections unannounced; only that earns a second try.
                if exchange.outcome is not Outcome.BROKEN or exchange.request is None:
                    return
            if exchange.left:
                exchange.end(Outcome.CANCELLED)
            elif fresh := await self._connect(exchange):
                self._watch(exchange.idle_seconds)
                await fresh.send(exchange)
        finally:
            if exchange.link:  # our task was cancelled
                exchange.end(Outcome.CANCELLED)

    async def _connect(self, exchange: Exchange) -> Link | None:
        try:
            async with asyncio.timeout(min(CONNECT_SECONDS, exchange.idle_seconds)):
                _, link = await asyncio.get_running_loop().create_connection(
                    lambda: Link(self._links), self._host, self._port, ssl=self._ssl
                )
        except OSError as error:
            exchange.end(Outcome.UNREACHABLE, f"cannot be reached: {_reason(error)}")
            return None
        if exchange.left:
            link.close()
            exchange.end(Outcome.CANCELLED)
            return None
        return link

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
        self._timer = loop.call_later(self._period, self._sweep) if self._links.open else None
        now = loop.time()
        for link in list(self._links.open):
            link.sweep(now)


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
