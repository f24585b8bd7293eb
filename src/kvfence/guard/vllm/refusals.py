"""Gives a refusal its 400 on every route, also where the reply would have been a stream."""

import json
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass

from kvfence.guard.middleware import App, Event, Send


@dataclass
class RequestState:
    """What has become of one HTTP request in the engine."""

    scope: str | None = None
    submitted: bool = False
    answered: bool = False
    refusal: str | None = None


current: ContextVar[RequestState | None] = ContextVar("kvfence_request", default=None)
over_http = False  # whether this process runs vLLM's own API server


class RefusalStatus:
    """vLLM sends a stream's 200 before the engine has the request. This waits for its answer."""

    def __init__(self, app: App) -> None:
        self._app = app

    async def __call__(
        self, scope: Event, receive: Callable[[], Awaitable[Event]], send: Send
    ) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        state = RequestState()
        held: list[Event] = []
        started = refused = False

        async def relay(event: Event) -> None:
            nonlocal started, refused
            if started:
                if not refused:
                    await send(event)
                return
            held.append(event)
            if not (state.answered or _cannot_wait(event)):
                return
            started = True
            if state.refusal and not 400 <= held[0]["status"] < 500:
                refused, held[:] = True, _bad_request(state.refusal)
            for each in held:
                await send(each)

        token = current.set(state)
        try:
            await self._app(scope, receive, relay)
        except Exception:
            # The stream of /v1/responses lets the engine's error out.
            if started or not state.refusal:
                raise
            for each in _bad_request(state.refusal):
                await send(each)
        finally:
            current.reset(token)


def _cannot_wait(event: Event) -> bool:
    """The reply's end, or a comment that is sent to keep a stream open."""
    return event["type"] != "http.response.start" and (
        not event.get("more_body") or event.get("body", b"")[:1] == b":"
    )


def _bad_request(message: str) -> list[Event]:
    error = {"message": message, "type": "BadRequestError", "param": None, "code": 400}
    body = json.dumps({"error": error}).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    return [
        {"type": "http.response.start", "status": 400, "headers": headers},
        {"type": "http.response.body", "body": body},
    ]
