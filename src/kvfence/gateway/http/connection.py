"""A client's connection: one request at a time, and a bound on every wait and buffer."""

import asyncio
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import cast

import httptools

from kvfence.gateway.http import sockets
from kvfence.gateway.http.heads import HEAD_BYTES, HEADER_COUNT, add_header, header_key, header_line
from kvfence.gateway.http.request import HttpRequest
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.settings import Limits

# Closing with input unread sends a reset, which can destroy a refusal on its way to the client.
LINGER_SECONDS = 15
LINGER_BYTES = 256 * 2**20


class _Pipelined(Exception):
    """Stops the parser at a request that came before the last one was answered."""


def _malformed() -> Refusal:
    return Refusal(400, "bad_http", "The request is not valid HTTP/1.1.")


def _oversized() -> Refusal:
    limit = f"{HEADER_COUNT} headers or {HEAD_BYTES:,} bytes"
    return Refusal(431, "head_too_large", f"The request's head is over the limit of {limit}.")


class ClientConnection(asyncio.Protocol):
    transport: asyncio.Transport
    peer = ""
    tenant: str | None = None  # the first that was authenticated on it
    _plain_head = b""  # a head that offered an upgrade, to be parsed again without the offer
    keep_alive = True
    slow = False  # the client has a backlog to read
    _request: HttpRequest | None = None
    _headers: dict[str, str] | None = None  # set while a head is being read
    _target = b""
    _head_bytes = 0
    _header_count = 0
    _framing = 0  # bytes read since the last that were body
    _reading = True
    _discard = False  # input is dropped unparsed
    _dropped = 0
    _closing = False
    _since: float | None = None  # when a sweep first saw the present wait
    _unsent = 0

    def __init__(
        self,
        on_open: Callable[["ClientConnection"], None],
        on_tenant: Callable[["ClientConnection", str], None],
        on_request: Callable[[HttpRequest], None],
        on_close: Callable[["ClientConnection"], None],
        limits: Callable[[], Limits],
    ) -> None:
        self._on_open, self._on_request, self._on_close = on_open, on_request, on_close
        self._on_tenant = on_tenant
        self.limits = limits
        self._parser = httptools.HttpRequestParser(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        address = transport.get_extra_info("peername")
        self.peer = address[0] if isinstance(address, tuple) else ""
        sockets.set_option(transport, socket.IPPROTO_TCP, socket.TCP_NODELAY, struct.pack("i", 1))
        self._on_open(self)

    def data_received(self, data: bytes) -> None:
        if self._discard:
            self._dropped += len(data)
            if self._dropped > LINGER_BYTES:
                self.drop()
            return
        self._framing += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            # The parser takes all that follows such a head, even its body, for another protocol.
            head, self._plain_head, self._framing = self._plain_head, b"", 0
            self._parser = httptools.HttpRequestParser(self)
            self.data_received(head + data[upgrade.args[0] :])
            return
        except httptools.HttpParserError as error:
            cause = error.__context__
            self._reject(cause if isinstance(cause, Refusal) else _malformed())
            return
        # httptools gathers an unfinished header or trailer without any limit of its own.
        if self._framing > HEAD_BYTES:
            self._reject(_oversized())

    def eof_received(self) -> None:
        # A half-close cannot be told from leaving, and engines must not work for nobody.
        if self._request:
            self.drop()

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close(self)
        self._leave()
        del self._parser  # it refers back to us

    def pause_writing(self) -> None:
        self.slow = True
        if self._request and self._request.producer:
            self._request.producer.set_paused(True)

    def resume_writing(self) -> None:
        self.slow = False
        self._since = None
        if self._request and self._request.producer:
            self._request.producer.set_paused(False)

    # The parser's callbacks.

    def on_message_begin(self) -> None:
        if self._request or (self.slow and self.transport.get_write_buffer_size()):
            raise _Pipelined
        self._headers = {}
        self._target = b""
        self._head_bytes = self._header_count = 0
        self._since = None

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if (headers := self._headers) is None:  # a trailer must not pass for a header
            return
        self._head_bytes += len(name) + len(value)
        self._header_count += 1
        if self._header_count > HEADER_COUNT:
            raise _oversized()
        if (key := header_key(name)) in headers:
            add_header(headers, name, value)
        else:
            headers[key] = value.rstrip().decode("latin-1")

    def on_headers_complete(self) -> None:
        parser, headers = self._parser, self._headers or {}
        version = parser.get_http_version()
        http10 = version == "1.0"
        if self._head_bytes + len(self._target) > HEAD_BYTES:
            raise _oversized()
        if version != "1.1" and not http10:
            raise Refusal(505, "bad_http", "The gateway speaks HTTP/1.1 and HTTP/1.0.")
        if parser.should_upgrade():
            if headers.pop("upgrade", None) is None or parser.get_method() == b"CONNECT":
                raise Refusal(400, "bad_http", "CONNECT is refused: use plain HTTP/1.1.")
            lines = b"".join(header_line(*header) for header in headers.items())
            start = parser.get_method(), self._target, version.encode()
            self._plain_head = b"%b %b HTTP/%b\r\n%b\r\n" % (*start, lines)
            return
        coding = headers.get("transfer-encoding")
        if coding is not None and (http10 or coding.lower() != "chunked"):
            raise _malformed()
        if "expect" in headers and headers["expect"].lower() != "100-continue":
            raise Refusal(417, "bad_http", "The only expectation that is met is 100-continue.")
        path = (httptools.parse_url(self._target).path or b"/").decode("latin-1")
        self.keep_alive = self.keep_alive and parser.should_keep_alive()
        self._request = HttpRequest(self, parser.get_method().decode(), path, headers, http10)
        self._headers = self._since = None
        self._framing = 0
        self._on_request(self._request)

    def on_body(self, part: bytes) -> None:
        self._framing = 0
        if self._request:
            self._request.on_body(part)

    def on_message_complete(self) -> None:
        self._framing = 0
        if self._request:
            self._request.on_whole()

    # For the request and the server.

    @property
    def idle(self) -> bool:
        return self._request is None

    def identify(self, tenant: str) -> None:
        if self.tenant is None and not self.transport.is_closing():
            self._on_tenant(self, tenant)

    def set_reading(self, reading: bool) -> None:
        if reading != self._reading and not self.transport.is_closing():
            self._reading = reading
            if reading:
                self.transport.resume_reading()
            else:
                self.transport.pause_reading()

    def replied(self) -> None:
        request, self._request = self._request, None
        self._since = None
        self.set_reading(True)
        if not self.keep_alive:
            self._close(linger=self._discard or not (request and request.whole))

    def cut(self, *, reset: bool) -> None:
        self._request = None
        if reset:  # an orderly close is how such a reply says that it is whole
            self.drop()
        else:
            self._close(linger=False)

    def drop(self) -> None:
        sockets.reset(self.transport)
        self._leave()

    def stop(self) -> None:
        self.keep_alive = False
        if not (self._request or self._closing):
            self._close(linger=False)

    def sweep(self, now: float, idle_seconds: float) -> None:
        if self._request:
            self._request.sweep(now, idle_seconds)
            if not self.slow:
                return
        unsent = self.transport.get_write_buffer_size()
        if self._since is None or unsent != self._unsent:
            self._since, self._unsent = now, unsent
        waited = now - self._since
        if self._request or unsent:
            if waited > idle_seconds:
                self.drop()
        elif self._closing:
            if waited > min(idle_seconds, LINGER_SECONDS):
                self.transport.abort()
        elif waited > idle_seconds:
            if self._headers is None:
                self._close(linger=False)
            else:
                self._reject(Refusal(408, "request_timeout", "The request's head came too slowly."))

    def _reject(self, refusal: Refusal) -> None:
        """Parse no more. A request that is already whole is still answered."""
        self._discard = True
        self.keep_alive = False
        if self._request:
            if not self._request.whole:
                self._request.refuse(refusal)
        elif self.slow:
            self._close(linger=True)
        else:
            self._request = HttpRequest(self, "GET", "", {}, http10=False)
            self._request.respond(refusal.status, refusal.body(None))

    def _close(self, *, linger: bool) -> None:
        self._discard = self._closing = True
        self._since = None
        if self.transport.is_closing():
            return
        if not linger:
            self.transport.close()
        elif self.transport.can_write_eof():
            with suppress(OSError):
                self.transport.write_eof()

    def _leave(self) -> None:
        self._discard = self._closing = True
        request, self._request = self._request, None
        if request:
            request.on_left()
