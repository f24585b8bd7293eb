"""A connection to an upstream, which carries one request at a time."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Hashable
from enum import StrEnum
from typing import cast

import httptools

from kvfence.gateway.http.heads import HEAD_BYTES, add_header
from kvfence.gateway.http.pooled import Connections
from kvfence.gateway.http.sockets import reset, unacknowledged

IDLE_SECONDS = 2.5  # a sweep can add 1.5, and uvicorn closes a connection after 5
# llama.cpp closes a connection after a stream, unannounced. A request written just then could
# not be sent again, so such a connection waits before it is reused.
SETTLE_SECONDS = 0.05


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
    may_have_run = False  # the upstream may have read all of it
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
        self._ended = connection.loop.create_future()
        return self._ended

    def end(self, outcome: HttpOutcome, why: str = "") -> None:
        """Closes the connection, unless that has read the whole reply and let go."""
        self.outcome, self.why = outcome, why
        if self.connection:
            self.connection.close()
        if self._ended and not self._ended.done():
            self._ended.set_result(None)


class _Unusable(Exception):
    """Stops the parser."""


class UpstreamConnection(asyncio.Protocol):
    _transport: asyncio.Transport
    _request: UpstreamRequest | None = None
    _since: float | None = None  # when a sweep first saw the present silence
    last_use = False
    _paused = False
    _whole = False
    _reusable = False
    _until_close = False
    _streamed = False
    _settling = False
    _framing = 0  # bytes read since the last that were body

    def __init__(self, pooled: Connections[UpstreamConnection], scope: Hashable) -> None:
        self.scope = scope
        self.loop = asyncio.get_running_loop()  # each such look-up is a system call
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
            return ended
        request.may_have_run = True
        if request.message[1]:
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
        self._pooled.forget(self)
        self._transport.abort()

    def evict(self) -> None:
        """Connections that turn over this fast would use up the ports in TIME_WAIT."""
        reset(self._transport)
        self.close()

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
        if request and request.message and unacknowledged(self._transport):
            request.may_have_run = False  # it closed an idle connection as we were writing
        self.close()
        if request and self._until_close:
            request.receive(b"", True)
        elif request:
            request.end(HttpOutcome.BROKEN, "closed the connection")

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost()
        request = self._detach()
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
        request.status, self._streamed = status, chunked
        # A server that refuses may leave our body unread, and answer it as the next request.
        self._reusable = status < 300 and self._parser.should_keep_alive()
        self._until_close = not chunked and "content-length" not in headers

    def on_message_complete(self) -> None:
        self._whole = bool(self._request and self._request.status)

    def _lost(self) -> None:
        just_used = self._since is None and not self._settling
        self._pooled.lost(self, cut=bool(self._request) or just_used)

    def _release(self) -> None:
        # An upstream that answered early would read the next request as this one's body.
        kept = self._reusable and self.scope is not None and not self._pooled.retired
        if not kept or self.last_use or self._transport.get_write_buffer_size():
            self.close()
            return
        self._detach()
        self.set_paused(False)
        if self._streamed:
            self._settling = True
            self.loop.call_later(SETTLE_SECONDS, self._settled)
        else:
            self._pooled.put(self)

    def _settled(self) -> None:
        self._settling = False
        if self._pooled.retired or self.last_use:
            self.close()
        elif self in self._pooled.open:
            self._pooled.put(self)

    def _detach(self) -> UpstreamRequest | None:
        request, self._request = self._request, None
        if request:
            request.connection = None
        return request
