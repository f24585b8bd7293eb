"""A route, with what discovery learnt about how to speak to it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kvfence.wire.messages import Route

FIRST_REPLY_TOKENS = 16
# A wordy model, and then one that reasons first, needs room to get to the marker.
_WORDY_TOKENS = (64, 1024)
_REASONING_TOKENS = (2048, 4096, 8192, 16_384, 32_768)
_LEAST_PROMPT_TOKENS = 512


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
    own_models: Mapping[str, str] = field(default_factory=dict)  # by account, where not `model`
    fields: dict[str, Any] = field(default_factory=dict)

    def longer_replies(self) -> list[int]:
        """The values of `reply_tokens` to try, ascending, while replies are cut too soon."""
        context = self.context_length or 2**20
        sizes = {min(n, context // 4) for n in _WORDY_TOKENS}
        sizes |= {min(n, context - _LEAST_PROMPT_TOKENS) for n in _REASONING_TOKENS}
        return sorted(n for n in sizes if n > self.reply_tokens)
