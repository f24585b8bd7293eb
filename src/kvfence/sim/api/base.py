"""What the server needs from an API, and what the APIs have in common."""

import time
from abc import ABC, abstractmethod
from typing import Annotated, Any, TypeVar

import msgspec

from kvfence.sim.config import SimConfig
from kvfence.sim.request import ChatMessage, Prompt, RequestError, Route, Sequence, SimRequest

MODEL_NAME = "kvfence-simulator"

Json = dict[str, object]
TokenLimit = Annotated[int, msgspec.Meta(ge=1, lt=1 << 62)]
Temperature = Annotated[float, msgspec.Meta(ge=0, le=2)]
Stop = Annotated[str, msgspec.Meta(min_length=1, max_length=1024)]
Stops = Annotated[list[Stop], msgspec.Meta(max_length=32)]

_Body = TypeVar("_Body")


class TextBody(msgspec.Struct, kw_only=True):
    """The request fields of every API that generates text. Others, such as `top_p`, are ignored."""

    model: str | None = None
    temperature: Temperature | None = None
    stream: bool | None = None
    cache_salt: str | None = None

    def to_request(self, route: Route, prompt: Prompt, limit: int | None, **own: Any) -> SimRequest:
        salt, temperature = self.cache_salt, self.temperature or 0
        return SimRequest(route, prompt, limit, cache_salt=salt, temperature=temperature, **own)


class Api(ABC):
    """One exchange in one API's terms."""

    request: SimRequest
    model: str | None

    @abstractmethod
    def __init__(self, body: bytes, config: SimConfig) -> None:
        """Parse `body`, or raise RequestError."""

    @abstractmethod
    def reply(self, text: str, sequence: Sequence) -> bytes:
        """The body of a reply that is not streamed."""


class TextApi(Api):
    """An API that generates text, and so can stream it."""

    def __init__(self, body: bytes, config: SimConfig) -> None:
        fields, self.request = self._parse(body)
        self.model = fields.model
        self.stream = bool(fields.stream)
        self._report_cached = config.report_cached_tokens
        self._created = int(time.time())

    @abstractmethod
    def _parse(self, body: bytes) -> tuple[TextBody, SimRequest]: ...

    @abstractmethod
    def opening_events(self, sequence: Sequence) -> bytes:
        """The server-sent events that go before the first piece of text."""

    @abstractmethod
    def event(self, text: str, sequence: Sequence) -> bytes:
        """The server-sent events for one piece of text."""

    @abstractmethod
    def closing_events(self, text: str, sequence: Sequence) -> bytes:
        """The server-sent events that end a stream, whose whole text was `text`."""


def parse(body: bytes, shape: type[_Body]) -> _Body:
    try:
        return msgspec.json.decode(body, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(f"Invalid request body: {error}") from None


def as_text(value: object) -> str:
    try:
        return msgspec.json.encode(value).decode()
    except RecursionError:
        raise RequestError("Invalid request body: it is nested too deeply.") from None


def preamble(tools: list[Json] | None, system: str | None = None) -> tuple[ChatMessage, ...]:
    """The system messages that describe the tools and give the instructions."""
    return tuple(ChatMessage("system", text) for text in (tools and as_text(tools), system) if text)


def named_event(kind: str, **fields: object) -> bytes:
    data = msgspec.json.encode({"type": kind, **fields})
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), data)
