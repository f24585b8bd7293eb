"""A route, with what discovery learnt about how to speak to it."""

from dataclasses import dataclass, field
from typing import Any

from kvfence.wire.messages import Route

FIRST_REPLY_TOKENS = 16


@dataclass
class RouteProfile:
    route: Route
    model: str
    stream: bool
    context_length: int | None = None
    reply_tokens: int = FIRST_REPLY_TOKENS
    least_reply_tokens: int = 1  # the route refuses to be asked for fewer
    smallest_prefix: int = 0  # the provider caches no shorter prompt
    takes_affinity: bool = True
    max_tokens_field: str = "max_tokens"
    fields: dict[str, Any] = field(default_factory=dict)
