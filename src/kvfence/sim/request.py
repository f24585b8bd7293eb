"""What passes between an API and the engine, in no API's own terms."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, get_args

Role = Literal["system", "developer", "user", "assistant", "tool"]
ROLES: tuple[Role, ...] = get_args(Role)
RESPONSE_PREFIX = "resp_"


class Route(StrEnum):
    COMPLETIONS = "completions"
    CHAT = "chat"
    RESPONSES = "responses"
    MESSAGES = "messages"
    EMBEDDINGS = "embeddings"

    @property
    def path(self) -> str:
        return "/v1/chat/completions" if self is Route.CHAT else f"/v1/{self}"


class RequestError(Exception):
    """The request is refused, with a message for its sender."""

    def __init__(
        self,
        message: str,
        *,
        status: int = 400,
        param: str | None = None,
        retry_after: int | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.retry_after = retry_after


def too_long(problem: str) -> RequestError:
    return RequestError(f"{problem} Please shorten the prompt.", param="input_tokens")


@dataclass(frozen=True, slots=True)
class ImagePart:
    uuid: str | None
    data: bytes | None  # None asks for what is stored under the uuid


@dataclass(frozen=True, slots=True)
class ChatMessage:
    role: Role
    text: str
    calls: str = ""  # an assistant's tool calls, which follow its text
    parts: tuple[str | ImagePart, ...] = ()  # in place of `text`, if there is an image


Prompt = str | tuple[ChatMessage, ...]


@dataclass(frozen=True, slots=True)
class SimRequest:
    route: Route
    prompt: Prompt
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    cache_salt: str | None = None
    temperature: float = 0
    preamble: tuple[ChatMessage, ...] = ()  # tools and instructions: no follow-up inherits them
    store: bool = False
    previous_response_id: str | None = None
    # As they were sent. Only a fault reads them.
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    body: bytes = field(default=b"", repr=False)


@dataclass(frozen=True, slots=True)
class CacheScope:
    """The requests that may share cached prefixes."""

    account: str = ""
    salt: str = ""
    organisation: str = ""


@dataclass(slots=True)
class Sequence:
    """An admitted request and what has come of it so far."""

    prompt: bytes = field(repr=False)
    prompt_tokens: int
    max_tokens: int
    stop: tuple[str, ...]
    scope: CacheScope
    cached_tokens: int = 0
    completion_tokens: int = 0
    finish_reason: Literal["length", "stop"] = "length"
    stopped_by: str | None = None
    caller: CacheScope = CacheScope()
    serial: int = 0
    ticket: int = 0  # its name in the hand-over
    temperature: float = 0
    conversation: tuple[ChatMessage, ...] | None = field(default=None, repr=False)  # to be stored
    embedding: tuple[float, ...] = ()

    def reply_id(self, prefix: str) -> str:
        return f"{prefix}{self.serial:016x}"
