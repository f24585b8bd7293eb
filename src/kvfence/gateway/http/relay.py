"""Passes an upstream's reply to a client from within the read that brought it."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from kvfence.gateway.http.events import LastEvent
from kvfence.gateway.http.heads import header_line
from kvfence.gateway.http.request import HttpRequest
from kvfence.gateway.http.upstream import HttpOutcome, UpstreamRequest
from kvfence.gateway.refusal import Refusal
from kvfence.wire.messages import Route

PASSED_HEADERS = ("content-type", "cache-control", "retry-after")


class Rewriter(Protocol):
    def feed(self, chunk: bytes, /) -> bytes: ...
    def end(self) -> bytes: ...


class _Withheld:
    """Our words in place of an upstream's 5xx, which can hold addresses and tracebacks."""

    def __init__(self, status: int, path: str) -> None:
        route = Route.MESSAGES if path.startswith(Route.MESSAGES.path) else None
        self._body = Refusal(status, "upstream_error", "The model failed to answer.").body(route)

    def feed(self, _: bytes, /) -> bytes:
        return b""

    def end(self) -> bytes:
        return self._body


class Relayed(NamedTuple):
    """How a relay ended. With no status, or when denied, the client is still unanswered."""

    status: int | None
    outcome: HttpOutcome
    left: bool


class Relay(UpstreamRequest):
    _last_event: LastEvent | None = None

    def __init__(
        self,
        message: tuple[bytes, bytes],
        idle_seconds: float,
        request: HttpRequest,
        rewrite: Rewriter | None,
        safe_to_cancel: Callable[[bytes], bool] | None,
    ) -> None:
        super().__init__(message, idle_seconds)
        self.left = request.left
        self._request = request
        self._rewrite = rewrite
        self._awaited = safe_to_cancel  # None once the upstream may be let go

    def result(self) -> Relayed:
        if self.left and self._last_event and self._last_event.seen:  # as SDKs do; it had it all
            return Relayed(self.status, HttpOutcome.DONE, False)
        told = self._request.started or self.left or self.outcome is HttpOutcome.DENIED
        return Relayed(self.status if told and self.status else None, self.outcome, self.left)

    def receive(self, piece: bytes, last: bool) -> None:
        request = self._request
        if not request.started and self.status in (401, 403):  # its body may quote our key
            self.end(HttpOutcome.DENIED)
            return
        if not request.started and self.status >= 500:
            self._rewrite = _Withheld(self.status, request.path)
            self.headers["content-type"] = "application/json"
        try:
            if self._awaited and piece and self._awaited(piece):
                self._awaited = None
            if self.left:
                if last or not self._awaited:
                    self.end(HttpOutcome.DRAINED)
                return
            if rewrite := self._rewrite:
                piece = rewrite.feed(piece) if piece else piece
                if last:
                    piece += rewrite.end()
            head = b"" if request.started else self._head(len(piece) if last else None)
        except Exception:  # what could not be rewritten must not pass as it came
            self.end(HttpOutcome.BROKEN, "sent a reply that could not be passed on")
            return
        if not last:
            self._last_event = self._last_event or LastEvent()
            self._last_event.feed(piece)
        request.send(piece, last, head)
        if last:
            self.end(HttpOutcome.DONE)

    def set_paused(self, paused: bool) -> None:
        if self.connection:
            self.connection.set_paused(paused)

    def client_left(self) -> None:
        self.left = True
        if self._awaited:
            self.set_paused(False)
        elif self.connection:
            self.end(HttpOutcome.CANCELLED)

    def _head(self, length: int | None) -> bytes:
        headers = self.headers
        lines = b""
        for name in PASSED_HEADERS:
            if name in headers:
                lines += header_line(name, headers[name])
        if length is None and not self._rewrite and "content-length" in headers:
            length = int(headers["content-length"])
        return self._request.start(self.status, lines, length)
