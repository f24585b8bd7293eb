"""A connection to an upstream, which carries one request at a time."""

from __future__ import annotations

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import StrEnum
from typing import cast

import httptools

from kvfence.gateway.http.heads import HEAD_BYTES, add_header

IDLE_SECONDS = 2.5  # a sweep can add 1.5, and uvicorn closes a connection after 5
_AT_ONCE_SECONDS = 0.25


class HttpOutcome(StrEnum):
    DONE = "done"
    CANCELLED = "cancelled"  # the client left, and the upstream was let go at once
    DRAINED = "drained"  # the client left, and the upstream was read on until it was safe
    UNREACHABLE = "unreachable"
    BROKEN = "broken"
    TIMEOUT = "timeout"
    DENIED = "denied"  # the upstream refused our key


class UpstreamRequest(ABC):
    """A request, and what to do with its reply."""

    connection: UpstreamConnection | None = None
    outcome = HttpOutcome.BROKEN
    why = ""
    status = 0  # until the final head is read
    left = False  # nobody waits for the reply
    _ended: asyncio.Future[None] | None = None

    def __init__(self, message: tuple[bytes, bytes], idle_seconds: float) -> None:
        # Dropped at the reply's first byte, after which it must never be sent again.
        self.message: tuple[bytes, bytes] | None = message
        self.idle_seconds = idle_seconds
        self.headers: dict[str, str] = {}

    @abstractmethod
    def receive(self, piece: bytes, last: bool) -> None:
        """Called once for each read, from the head on. It must call `end` by the last."""

    def begin(self, connection: UpstreamConnection) -> asyncio.Future[None]:
        self.connection = connection
        self._ended = asyncio.get_running_loop().create_future()
        return self._ended

    def end(self, outcome: HttpOutcome, why: str = "") -> None:
        """Closes the connection, unless that has read the whole reply and let go."""
        self.outcome, self.why = outcome, why
        if self.connection:
            self.connection.close()
        if self._ended and not self._ended.done():
            self._ended.set_result(None)


class Connections:
    """A pool's open connections."""

    def __init__(self, on_all_lost: Callable[[bool], None]) -> None:
        self._on_all_lost = on_all_lost  # told whether several were cut at once
        self._cut_at = -math.inf
        self.open: set[UpstreamConnection] = set()
        self.idle: dict[UpstreamConnection, None] = {}  # the latest to be used comes last
        self.retired = False

    def lost(self, connection: UpstreamConnection, *, cut: bool) -> None:
        """The upstream closed `connection`. `cut`: sooner than a keep-alive timeout explains."""
        self.open.discard(connection)
        now = time.monotonic()
        several = now - self._cut_at < _AT_ONCE_SECONDS
        if cut:
            self._cut_at = now
        if not (self.open or self.retired):
            self._on_all_lost(several)


class _Unusable(Exception):
    """Stops the parser."""


class UpstreamConnection(asyncio.Protocol):
    _transport: asyncio.Transport
    _request: UpstreamRequest | None = None
    _since: float | None = None  # when a sweep first saw the present silence
    _paused = False
    _whole = False
    _reusable = False
    _until_close = False
    _framing = 0  # bytes read since the last that were body

    def __init__(self, pooled: Connections) -> None:
        self._pooled = pooled
        self._parts: list[bytes] = []
        self.on_body = self._parts.append  # the parser's busiest callback needs no Python frame
        self._parser = httptools.HttpResponseParser(self)

    def send(self, request: UpstreamRequest) -> asyncio.Future[None]:
        ended = request.begin(self)
        self._request = request
        self._whole = self._reusable = self._until_close = False
        self._framing = 0
        self._since = None
        if self._transport.is_closing() or request.message is None:
            request.end(HttpOutcome.BROKEN, "closed the connection")
        elif request.message[1]:
            self._transport.writelines(request.message)
        else:  # some versions of asyncio spin on an empty last buffer
            self._transport.write(request.message[0])
        return ended

    def set_paused(self, paused: bool) -> None:
        if paused != self._paused and not self._transport.is_closing():
            self._paused = paused
            self._since = None
            if paused:
                self._transport.pause_reading()
            else:
                self._transport.resume_reading()

    def close(self) -> None:
        self._detach()
        self._pooled.open.discard(self)
        self._pooled.idle.pop(self, None)
        self._transport.abort()

    def sweep(self, now: float) -> None:
        if self._since is None or self._paused:
            self._since = now
        elif self._request:
            if now - self._since > self._request.idle_seconds:
                self._request.end(HttpOutcome.TIMEOUT, "went silent")
        elif now - self._since > IDLE_SECONDS:
            self.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._pooled.open.add(self)

    def data_received(self, data: bytes) -> None:
        request = self._request
        if request is None:  # nobody asked, and the next to ask must not get it
            self.close()
            return
        self._since = request.message = None
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._reusable = False
            if not self._whole:
                request.end(HttpOutcome.BROKEN, "sent a reply that is not plain HTTP/1.1")
                return
        piece = b"".join(self._parts)
        self._parts.clear()
        if self._whole:
            self._release()
            request.receive(piece, True)
            return
        self._framing = 0 if piece else self._framing + len(data)
        if self._framing > HEAD_BYTES:
            request.end(HttpOutcome.BROKEN, f"sent over {HEAD_BYTES:,} bytes of headers")
        elif request.status:
            request.receive(piece, False)

    def eof_received(self) -> None:
        request = self._request
        if not (request and self._until_close):
            self._lost()
        self.close()
        if request and self._until_close:
            request.receive(b"", True)
        elif request:
            request.end(HttpOutcome.BROKEN, "closed the connection")

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost()
        request = self._detach()
        self._pooled.idle.pop(self, None)
        del self._parser  # it refers back to us
        if request:
            request.end(HttpOutcome.BROKEN, "closed the connection")

    # The parser's callbacks.

    def on_message_begin(self) -> None:
        if self._whole:
            raise _Unusable

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._request and not self._request.status:  # not a trailer
            add_header(self._request.headers, name, value)

    def on_headers_complete(self) -> None:
        request, status = self._request, self._parser.get_status_code()
        if request is None or not 100 <= status <= 599 or status == 101:
            raise _Unusable
        headers = request.headers
        chunked = "transfer-encoding" in headers
        if status < 200:
            if chunked or headers.get("content-length", "0") != "0":
                raise _Unusable
            headers.clear()
            return
        # We asked for no encoding, and could neither read one nor label it.
        if chunked and headers["transfer-encoding"].lower() != "chunked":
            raise _Unusable
        if headers.get("content-encoding", "identity").lower() != "identity":
            raise _Unusable
        request.status = status
        # A server that refuses may leave our body unread, and answer it as the next request.
        self._reusable = status < 300 and self._parser.should_keep_alive()
        self._until_close = not chunked and "content-length" not in headers

    def on_message_complete(self) -> None:
        self._whole = bool(self._request and self._request.status)

    def _lost(self) -> None:
        if self in self._pooled.open:  # or it was we who closed it
            self._pooled.lost(self, cut=bool(self._request) or self._since is None)

    def _release(self) -> None:
        # An upstream that answered early would read the next request as this one's body.
        if not self._reusable or self._pooled.retired or self._transport.get_write_buffer_size():
            self.close()
            return
        self._detach()
        self.set_paused(False)
        self._pooled.idle[self] = None

    def _detach(self) -> UpstreamRequest | None:
        request, self._request = self._request, None
        if request:
            request.connection = None
        return request
