"""A client's request and its reply, as a handler sees them."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from kvfence.gateway.http.encodings import ENCODINGS, unpack
from kvfence.gateway.http.heads import Headers, header_line, status_line
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.settings import Limits

UNASKED_BYTES = 16 * 1024  # past this, the socket is not read until the handler wants the body
SLOWEST_UPLOAD = 8 * 1024  # bytes a second, on average, after one idle period of grace
_SMALL_PART = 512


class ClientLeft(Exception):
    """The client went before its request was whole: there is nobody to answer."""


class Producer(Protocol):
    """Whatever feeds a reply, told of the client's pace."""

    def set_paused(self, paused: bool) -> None: ...
    def client_left(self) -> None: ...


class ClientSide(Protocol):
    """What a request needs of the connection that it came on."""

    transport: asyncio.Transport
    peer: str
    keep_alive: bool
    limits: Callable[[], Limits]

    def identify(self, tenant: str) -> None: ...
    def set_reading(self, reading: bool) -> None: ...
    def replied(self) -> None: ...
    def cut(self, *, reset: bool) -> None: ...


class HttpRequest:
    """One request. Once its reply has ended, it no longer touches the connection."""

    left = False
    started = False  # a reply's head was written
    ended = False
    whole = False  # the request was read to its end
    producer: Producer | None = None
    id_lines = b""  # header lines that name the request, in whichever reply it gets
    counted = 0  # the body's bytes: those stated, or else those read or unpacked so far
    on_growth: Callable[[int], None] | None = None  # told of each rise in that; it may refuse
    _asked = False
    _size = 0
    _chunked = False
    _bodiless = False
    _until_close = False
    _refusal: Refusal | None = None
    _waiter: asyncio.Future[None] | None = None
    _asked_at = 0.0
    _progress = (0, 0.0)

    def __init__(
        self, connection: ClientSide, method: str, path: str, headers: dict[str, str], http10: bool
    ) -> None:
        self.method = method
        self.path = path
        self.headers = headers
        self.peer = connection.peer
        self._connection = connection
        self._transport = connection.transport
        self._http10 = http10
        self._parts: list[bytes | bytearray] = []
        self._limit = connection.limits().body_bytes
        stated = headers.get("content-length")
        self.length = None if stated is None else int(stated.lstrip("0") or 0)
        if self.length and self.length > self._limit:
            self.refuse(self._too_large())
        elif self.length:
            self.counted = self.length

    def identify(self, tenant: str) -> None:
        """Spare this connection when those with no key are closed."""
        self._connection.identify(tenant)

    async def read(self) -> bytes:
        """The body, unpacked, once: it is not kept."""
        encoding = self.headers.get("content-encoding")
        if encoding and (encoding := encoding.lower()) == "identity":
            encoding = None
        if encoding and encoding not in ENCODINGS:
            raise Refusal(415, "body_encoded", "Send the body plain, or with gzip or deflate.")
        if self._asked or self.started:
            raise RuntimeError("a body is read once, before the reply")
        self._asked = True
        if not (self.whole or self.left or self._refusal):
            if "expect" in self.headers and not (self._http10 or self._transport.is_closing()):
                self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            loop = asyncio.get_running_loop()
            self._asked_at = loop.time()
            self._progress = (self._size, self._asked_at)
            self._waiter = loop.create_future()
            self._connection.set_reading(True)
            await self._waiter
        if self._refusal:
            raise self._refusal
        if not self.whole:
            raise ClientLeft
        self._connection.set_reading(True)  # or the client's leaving would go unseen
        parts, self._parts = self._parts, []
        body = b"".join(parts)
        del parts
        return await unpack(encoding, body, self._count_unpacked) if encoding else body

    def respond(
        self,
        status: int,
        body: bytes,
        headers: Headers = (),
        content_type: str = "application/json",
    ) -> None:
        lines = header_line("content-type", content_type)
        for name, value in headers:
            lines += header_line(name, value)
        self.send(body, True, self.start(status, lines, len(body)))

    # A reply in pieces.

    def start(self, status: int, lines: bytes, length: int | None) -> bytes:
        """Returns the head, for `send` to write together with the first piece."""
        if self.started:
            raise RuntimeError("a request is answered once")
        self.started = True
        self._parts = []
        lines += self.id_lines
        self._bodiless = self.method == "HEAD"
        if status in (204, 304):
            self._bodiless = True
        elif length is not None:
            lines += b"content-length: %d\r\n" % length
        elif self._http10:
            self._until_close = True
        elif not self._bodiless:
            self._chunked = True
            lines += b"transfer-encoding: chunked\r\n"
        connection = self._connection
        if self._until_close or not self.whole:
            connection.keep_alive = False
        if not connection.keep_alive:
            lines += b"connection: close\r\n"
        elif self._http10:
            lines += b"connection: keep-alive\r\n"
        return b"%b%b\r\n" % (status_line(status), lines)

    def send(self, piece: bytes, last: bool, head: bytes = b"") -> None:
        if self.ended or self.left:
            return
        if self._chunked:
            piece = b"%b%x\r\n%b\r\n" % (head, len(piece), piece) if piece else head
            if last:
                piece += b"0\r\n\r\n"
        else:
            piece = head if self._bodiless else head + piece
        if piece and not self._transport.is_closing():
            self._transport.write(piece)
        if last:
            self.ended = True
            self._connection.replied()

    def cut(self) -> None:
        """End a started reply so that the client cannot take it for a whole one."""
        if not (self.ended or self.left):
            self.ended = True
            self._connection.cut(reset=self._until_close)

    # What the connection reports.

    def on_body(self, part: bytes) -> None:
        if self._refusal or self.started:
            return
        self._size += len(part)
        if self._size > self.counted:
            try:
                self._count(self._size)
            except Refusal as refusal:
                self.refuse(refusal.with_traceback(None))
                return
        parts = self._parts
        if len(part) >= _SMALL_PART or not parts:
            parts.append(part)
        elif isinstance(parts[-1], bytearray):  # an object for each tiny chunk would dwarf it
            parts[-1].extend(part)
        else:
            parts.append(bytearray(part))
        if not self._asked and self._size > UNASKED_BYTES:
            self._connection.set_reading(False)

    def on_whole(self) -> None:
        self.whole = True
        self._wake()

    def on_left(self) -> None:
        self.left = True
        self._wake()
        if self.producer:
            self.producer.client_left()

    def refuse(self, refusal: Refusal) -> None:
        """Make `read` raise. The handler answers, as it knows the API's error format."""
        self._refusal = self._refusal or refusal
        self._parts = []
        self._connection.keep_alive = False
        self._wake()

    def sweep(self, now: float, idle_seconds: float) -> None:
        if self._waiter is None:
            return
        if self._size != self._progress[0]:
            self._progress = (self._size, now)
        since = min(self._progress[1], self._asked_at + self._size / SLOWEST_UPLOAD)
        if now - since > idle_seconds:
            self.refuse(Refusal(408, "request_timeout", "The request's body came too slowly."))

    def _count(self, size: int) -> None:
        if size > self._limit:
            raise self._too_large()
        if size > self.counted:
            if self.on_growth:
                self.on_growth(size - self.counted)
            self.counted = size

    def _count_unpacked(self, size: int) -> None:
        if self.left:
            raise ClientLeft
        self._count(size)

    def _too_large(self) -> Refusal:
        message = f"The request's body is over the limit of {self._limit:,} bytes."
        return Refusal(413, "body_too_large", message)

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)
