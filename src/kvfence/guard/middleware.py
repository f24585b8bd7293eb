"""ASGI middleware for an engine's HTTP server: the guard's metrics, and its say in health."""

import json
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, TypeAlias

from kvfence.guard import counters
from kvfence.guard.health import Health
from kvfence.guard.metrics import CONTENT_TYPE, exposition
from kvfence.guard.settings import Mode

Event: TypeAlias = MutableMapping[str, Any]
Send: TypeAlias = Callable[[Event], Awaitable[None]]
App: TypeAlias = Callable[[Event, Callable[[], Awaitable[Event]], Send], Awaitable[None]]

_HEALTH = frozenset({"/health", "/health_generate", "/ping"})


class GuardMiddleware:
    def __init__(self, app: App, mode: Mode) -> None:
        self._app = app
        self._mode = mode
        self._health = Health()

    async def __call__(
        self, scope: Event, receive: Callable[[], Awaitable[Event]], send: Send
    ) -> None:
        if scope["type"] == "websocket" and self._mode is Mode.ENFORCE and self._unfit(""):
            return await send({"type": "websocket.close"})
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path = scope["path"].removeprefix(scope.get("root_path", "")).rstrip("/")
        if path == "/metrics" and scope["method"] == "GET":
            return await self._metrics(scope, receive, send)
        if self._mode is Mode.ENFORCE and (why := self._unfit(path)):
            body = json.dumps({"error": {"message": why, "code": 503}}).encode()
            return await _answer(send, 503, b"application/json", body)
        return await self._app(scope, receive, send)

    def _unfit(self, path: str) -> str | None:
        return self._health.unfit(asked=path in _HEALTH)

    async def _metrics(
        self, scope: Event, receive: Callable[[], Awaitable[Event]], send: Send
    ) -> None:
        """Append to the engine's own page, asked for in plain text. Its metrics may be off."""
        headers = [h for h in scope["headers"] if h[0] not in (b"accept", b"accept-encoding")]
        events: list[Event] = []

        async def keep(event: Event) -> None:
            events.append(event)

        await self._app({**scope, "headers": headers}, receive, keep)
        status = events[0]["status"]
        if status not in (200, 404):
            for event in events:
                await send(event)
            return
        own = b"".join(event.get("body", b"") for event in events) if status == 200 else b""
        if own and not own.endswith(b"\n"):
            own += b"\n"
        body = own + exposition(self._mode, counters.totals()).encode()
        await _answer(send, 200, CONTENT_TYPE.encode(), body)


async def _answer(send: Send, status: int, kind: bytes, body: bytes) -> None:
    headers = [(b"content-type", kind), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
