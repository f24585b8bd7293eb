"""A request and its reply, in no API's dialect."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from kvfence.wire.strings import Strings


class Route(StrEnum):
    COMPLETIONS = "completions"
    CHAT = "chat"
    RESPONSES = "responses"
    MESSAGES = "messages"
    EMBEDDINGS = "embeddings"

    @property
    def path(self) -> str:
        return "/v1/chat/completions" if self is Route.CHAT else f"/v1/{self}"

    @property
    def generates(self) -> bool:
        return self is not Route.EMBEDDINGS

    @property
    def converses(self) -> bool:
        return self in (Route.CHAT, Route.RESPONSES, Route.MESSAGES)


class Ending(StrEnum):
    """How an exchange ended. Only `OK` is a whole, well-formed answer."""

    OK = "ok"
    REFUSED = "refused"  # the API declined this request: 400, 413, 422, or 429 for its size
    DENIED = "denied"  # 401, 402 or 403
    ABSENT = "absent"  # 404, 405 or 501
    THROTTLED = "throttled"  # still 429 after every retry
    SERVER_ERROR = "server-error"
    TIMEOUT = "timeout"  # not one token in time
    BROKEN = "broken"  # cut, endless, or not this API's format
    UNREACHABLE = "unreachable"
    CANCELLED = "cancelled"  # we left


class Turn(StrEnum):
    """Where in a conversation the prompt stands."""

    PLAIN = "plain"
    LATER_TURN = "later-turn"  # the user's second turn, after a short fixed exchange
    TOOL_RESULT = "tool-result"  # the result of a short fixed tool call


@dataclass(frozen=True)
class Image:
    uuid: str
    data_url: str | None  # None asks for what the engine has stored under the uuid


@dataclass(frozen=True, repr=False)
class Extras:
    """What sets a request apart from a plain greedy one."""

    shape: Turn = Turn.PLAIN
    temperature: float = 0
    # So many of the prompt's first characters are marked, where caching must be asked for.
    cache_through: int = 0
    affinity: str | None = None  # sent wherever the provider takes a routing key
    headers: Mapping[str, str] = field(default_factory=dict)
    # JSON members as they go on the wire, before and after the body's own.
    first_member: str = ""
    last_member: str = ""
    store: bool = False  # responses only, as is the next
    previous_response_id: str | None = None
    image: Image | None = None  # chat only


@dataclass(frozen=True)
class Request:
    route: Route
    model: str
    prompt: str = field(repr=False)
    max_tokens: int
    stream: bool = False
    # Laid over the dialect's own fields. None takes a field out.
    fields: Mapping[str, Any] = field(default_factory=dict, repr=False)
    max_tokens_field: str = "max_tokens"
    extras: Extras = field(default_factory=Extras)


@dataclass
class Reply:
    """An answer, filled in as it arrives, so that a cut one keeps what was read."""

    ending: Ending = Ending.CANCELLED
    status: int | None = None
    error: str = ""
    text: str = field(default="", repr=False)
    strings: Strings = field(default_factory=Strings, repr=False, compare=False)
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    seconds: float = 0.0
    first_token_seconds: float | None = None
    server_seconds: float | None = None  # as the endpoint reports it
    response_id: str | None = field(default=None, repr=False)
    attempts: int = 0
    # Earlier attempts that failed, and may have run and warmed a cache. HTTP 429 runs nothing.
    lost_attempts: int = 0
    # Messages counts a prompt in parts, which a stream spreads over its events.
    prompt_parts: dict[str, int] = field(default_factory=dict, repr=False)

    def start_again(self) -> None:
        """Forget a failed attempt, but for counting it."""
        lost = self.lost_attempts + (self.status != 429)
        vars(self).update(vars(Reply(attempts=self.attempts, lost_attempts=lost)))
