"""Passes an upstream's reply to a client from within the read that brought it."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from kvfence.gateway.http.call import Call
from kvfence.gateway.http.heads import header_line
from kvfence.gateway.http.link import Exchange, Outcome

PASSED_HEADERS = ("content-type", "cache-control", "retry-after")


class Rewriter(Protocol):
    def feed(self, chunk: bytes, /) -> bytes: ...
    def end(self) -> bytes: ...


class Relayed(NamedTuple):
    """With no status, or when denied, nothing was written and the caller has yet to answer."""

    status: int | None
    outcome: Outcome
    left: bool


class Relay(Exchange):
    def __init__(
        self,
        request: tuple[bytes, bytes],
        idle_seconds: float,
        call: Call,
        rewrite: Rewriter | None,
        safe_to_cancel: Callable[[bytes], bool] | None,
    ) -> None:
        super().__init__(request, idle_seconds)
        self.left = call.left
        self._call = call
        self._rewrite = rewrite
        self._awaited = safe_to_cancel  # None once the upstream may be let go

    def result(self) -> Relayed:
        told = self._call.started or self.left or self.outcome is Outcome.DENIED
        return Relayed(self.status if told and self.status else None, self.outcome, self.left)

    def receive(self, piece: bytes, last: bool) -> None:
        call = self._call
        if not call.started and self.status in (401, 403):  # its body may quote our key
            self.end(Outcome.DENIED)
            return
        try:
            if self._awaited and piece and self._awaited(piece):
                self._awaited = None
            if self.left:
                if last or not self._awaited:
                    self.end(Outcome.DRAINED)
                return
            if rewrite := self._rewrite:
                piece = rewrite.feed(piece) if piece else piece
                if last:
                    piece += rewrite.end()
            head = b"" if call.started else self._head(len(piece) if last else None)
        except Exception:  # what could not be rewritten must not pass as it came
            self.end(Outcome.BROKEN, "sent a reply that could not be passed on")
            return
        call.send(piece, last, head)
        if last:
            self.end(Outcome.DONE)

    def pause(self) -> None:
        if self.link:
            self.link.set_paused(True)

    def resume(self) -> None:
        if self.link:
            self.link.set_paused(False)

    def client_left(self) -> None:
        self.left = True
        if self._awaited:
            self.resume()
        elif self.link:
            self.end(Outcome.CANCELLED)

    def _head(self, length: int | None) -> bytes:
        headers = self.headers
        lines = b""
        for name in PASSED_HEADERS:
            if name in headers:
                lines += header_line(name, headers[name])
        if length is None and not self._rewrite and "content-length" in headers:
            length = int(headers["content-length"])
        return self._call.start(self.status, lines, length)
