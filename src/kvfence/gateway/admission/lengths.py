"""What a request's fields tell of its length, before anything counts its tokens. Pure."""

from dataclasses import dataclass

import msgspec

from kvfence.gateway.admission import sizes
from kvfence.gateway.admission.prompts import (
    ChatPrompt,
    Prompt,
    UncountableError,
    is_only_messages,
    prompts_of,
)
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.stamp import Bound
from kvfence.wire.messages import Route

UNBOUNDED = 2**40
_LONGEST_TOKEN = 64  # characters, on average over a prompt: real text has about four
_MOST_COUNTED = 2048  # prompts of one batch
_COMPLETION_TOKENS = 16  # the default of max_tokens on completions
_SUFFIX_MARKS = 16


class SetupError(UncountableError):
    """The cause lies with the operator or the upstream, so the caller is not told it."""


@dataclass(frozen=True)
class Estimator:
    """Bounds prompts with one upstream's allowances, in tokens."""

    media_tokens: int | None
    template: int = sizes.TEMPLATE

    def size(self, bound: Bound) -> int:
        """The most tokens that any one prompt can have, or UNBOUNDED."""
        size = sizes.of_kept(bound.texts) if bound.texts else 0
        usual = bound.history_tokens == 0 and is_only_messages(bound.route, bound.fields)
        if usual and (turns := sizes.of_plain_turns(bound.fields["messages"])):
            return size + self.template + turns
        try:
            prompts = _prompts(bound)
            size += max([sizes.of_prompt(prompt, self.template) for prompt in prompts])
            return size + self._extra_tokens(bound, prompts[0], lenient=False)
        except UncountableError:
            return UNBOUNDED

    def sort(
        self, bound: Bound, limit: int, *, lenient: bool
    ) -> tuple[int, int, list[str | ChatPrompt]]:
        """The longest prompt that needs no count, the tokens outside the text, and the others."""
        prompts = _prompts(bound)
        extra = self._extra_tokens(bound, prompts[0], lenient=lenient)
        longest = 0
        unsure: list[str | ChatPrompt] = []
        for prompt in prompts:
            if isinstance(prompt, int):
                longest = max(longest, prompt)
            elif _characters(prompt) > _LONGEST_TOKEN * limit:
                raise too_long(bound.route, limit, "is far longer")
            elif prompt == "" or (
                len(prompts) > 1 and sizes.of_prompt(prompt, self.template) + extra <= limit
            ):
                longest = max(longest, sizes.of_prompt(prompt, self.template))
            else:
                unsure.append(prompt)
        if len(unsure) > _MOST_COUNTED:
            raise UncountableError(f"the batch has over {_MOST_COUNTED} long prompts")
        return longest, extra, unsure

    def _extra_tokens(self, bound: Bound, prompt: Prompt, *, lenient: bool) -> int:
        """Tokens outside the text. `lenient` leaves those that are unknown to the engine."""
        tokens = bound.history_tokens
        if tokens is None and not lenient:
            raise UncountableError("the length of the previous response is unknown")
        tokens = tokens or 0
        if isinstance(prompt, ChatPrompt):
            if prompt.media and self.media_tokens is None and not lenient:
                raise SetupError("it has media, and the gateway has no `media_tokens`")
            return tokens + prompt.media * (self.media_tokens or 0)
        suffix = bound.fields.get("suffix")
        if suffix and isinstance(suffix, str):
            tokens += sizes.of_text(suffix) + _SUFFIX_MARKS
        return tokens


def _prompts(bound: Bound) -> list[Prompt]:
    return [bound.longest_ids] if bound.longest_ids else prompts_of(bound.route, bound.fields)


def _characters(prompt: str | ChatPrompt) -> int:
    if isinstance(prompt, str):
        return len(prompt)
    total = len(msgspec.json.encode(prompt.tools))
    for message in prompt.messages:
        for value in message.values():
            total += len(value if isinstance(value, str) else msgspec.json.encode(value))
    return total


def reply_tokens(bound: Bound) -> int:
    """As SGLang reads them. On responses it shortens the reply itself."""
    asked = (bound.fields.get(name) for name in ("max_completion_tokens", "max_tokens"))
    default = _COMPLETION_TOKENS if bound.route is Route.COMPLETIONS else 0
    return max((tokens for tokens in asked if isinstance(tokens, int)), default=default)


def prompt_field(route: Route) -> str:
    if route is Route.COMPLETIONS:
        return "prompt"
    return "messages" if route in (Route.CHAT, Route.MESSAGES) else "input"


def too_long(route: Route, limit: int, length: str) -> Refusal:
    return Refusal(
        400,
        "context_length_exceeded",
        f"This model's maximum context length is {limit} tokens. However, your prompt {length}. "
        "Please shorten it.",
        prompt_field(route),
    )
