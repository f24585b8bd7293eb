"""One upstream's models and limit, and the decision on each prompt's length."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, TypeVar

import msgspec

from kvfence.errors import InputError
from kvfence.gateway.admission import sizes
from kvfence.gateway.admission.node import Json
from kvfence.gateway.admission.node_limits import NodeLimits
from kvfence.gateway.admission.prompts import (
    ChatPrompt,
    Prompt,
    UncountableError,
    is_only_messages,
    prompts_of,
)
from kvfence.gateway.admission.remote import SAMPLE, CounterDownError, NoRouteError, RemoteCounter
from kvfence.gateway.fair_queue import FairQueue
from kvfence.gateway.http import HttpPool
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.settings import Upstream
from kvfence.gateway.stamp import Bound, split_adapter
from kvfence.wire.messages import Route

REFRESH_SECONDS = 5.0
RETRY_SECONDS = 1.0
UNBOUNDED = 2**40
_LONGEST_TOKEN = 64  # characters, on average over a prompt: real text has about four
_MOST_COUNTED = 2048  # prompts of one batch
_COMPLETION_TOKENS = 16  # the default of max_tokens on completions
_SUFFIX_MARKS = 16
_MANY_OBJECTS = 512  # walking more would hold up the loop
_T = TypeVar("_T")
_LOADING = "the tokenizer is being loaded"
_SHOWN = ("id", "object", "created", "owned_by")  # others can hold the server's paths


class Counter(Protocol):
    at_once: int

    async def count(self, model: str | None, prompt: str | ChatPrompt) -> int: ...


class _SetupError(UncountableError):
    """The cause lies with the operator or the upstream, so the caller is not told it."""


class Admitter:
    def __init__(self, upstream: Upstream, pool: HttpPool, key: str | None) -> None:
        self._upstream = upstream
        self._known = NodeLimits(upstream, pool, key)
        self._counter: Counter = RemoteCounter(pool, self._known)
        self._queue = _queue_for(self._counter)
        self._unloaded = _LOADING if upstream.tokenizer else None
        self._own_limits = {model.name: model.max_input_tokens for model in upstream.model}
        self._templates: dict[str, int] = {}  # each model's allowance, once it is measured
        self._template = sizes.TEMPLATE
        self.models: dict[str, Json] = {}
        self.adapters: dict[str, str] = {}
        self._publish()

    @property
    def limit(self) -> int | None:
        known, given = self._known, self._upstream.max_input_tokens
        if given is None:
            return known.limit
        ceiling = known.ceiling if known.nodes else known.limit
        return given if ceiling is None else min(given, ceiling)

    def limit_of(self, model: object) -> int | None:
        """The limit for the model that a request names. An adapter has its base model's."""
        limit = self.limit
        if limit is None or (len(self.models) < 2 and not self._own_limits):
            return limit
        if not isinstance(model, str):
            if len(self.models) != 1:
                return limit
            (model,) = self.models
        base = self.adapters.get(model) or split_adapter(model, self.models or self._own_limits)[0]
        given = self._own_limits.get(base, self._upstream.max_input_tokens)
        return min(n for n in (given, self._known.ceiling_of(base)) if n is not None)

    @property
    def misconfigured(self) -> bool:
        """Whether it is not ready, and waiting alone will not change that."""
        if self._known.down:
            return False
        unknown = self.limit is None and self._known.needs_setting
        return unknown or self.limit == 0 or self._unloaded not in (None, _LOADING)

    @property
    def single_node(self) -> bool:
        return self._known.single_node

    @property
    def down(self) -> bool:
        return self._known.down

    @property
    def silent_nodes(self) -> int:
        return self._known.silent

    @property
    def not_ready(self) -> str | None:
        """Why not, for the operator."""
        limit = self.limit
        if self._known.down:
            return "it does not answer"
        if limit is None:
            return (
                f"the longest safe prompt is unknown, as {self._known.problem}: set "
                "`max_input_tokens`, or list every prefill and decode node in `nodes`"
            )
        if limit == 0:
            return "a node can hold no prompt: enlarge its pool past num_reserved_decode_tokens"
        if not (self.models or self._known.lists_nothing):
            return "the upstream has listed no model at /v1/models: start it, or set `models`"
        return self._unloaded

    def serves(self, model: str | None) -> bool:
        """Whether `model` is a base model here. With no list at all, any name is."""
        return model in self.models or (not self.models and self._known.lists_nothing)

    async def run(self) -> None:
        try:
            while True:
                await self.refresh()
                unsure = self.not_ready or self._known.unsure
                await asyncio.sleep(RETRY_SECONDS if unsure else REFRESH_SECONDS)
        finally:
            self.close()

    def close(self) -> None:
        self._known.close()

    async def refresh(self) -> None:
        if self._unloaded and self._upstream.tokenizer:
            try:
                self._counter = await asyncio.to_thread(_load, self._upstream.tokenizer)
                self._queue = _queue_for(self._counter)
                self._unloaded = None
            except InputError as error:
                self._unloaded = str(error)
        await self._known.refresh()
        self._publish()
        await self._measure_templates()

    def upper_bound(self, bound: Bound) -> int:
        """The most tokens that any one prompt can have, or UNBOUNDED."""
        return self._size(bound.decoded())

    async def size_of(self, bound: Bound) -> int:
        """`upper_bound`, off the loop if that takes long."""
        return await _walk(self.upper_bound, bound)

    async def fits(self, bound: Bound) -> bool:
        """`fits_by_size`, likewise."""
        if bound.objects <= _MANY_OBJECTS:
            return self.fits_by_size(bound)
        return await _walk(self.fits_by_size, bound)

    def _size(self, bound: Bound) -> int:
        size = sizes.of_kept(bound.texts) if bound.texts else 0
        usual = bound.history_tokens == 0 and is_only_messages(bound.route, bound.fields)
        if usual and (turns := sizes.of_plain_turns(bound.fields["messages"])):
            return size + self._template + turns
        try:
            prompts = _prompts(bound)
            size += max([sizes.of_prompt(prompt, self._template) for prompt in prompts])
            return size + self._extra_tokens(bound, prompts[0], lenient=False)
        except UncountableError:
            return UNBOUNDED

    def fits_by_size(self, bound: Bound) -> bool:
        limit = self._limit_for(bound)
        if limit is None:
            return False
        return self._size(bound) <= limit or bool(bound.texts and self.upper_bound(bound) <= limit)

    async def admit(self, bound: Bound, tenant: str = "") -> int:
        """The longest prompt's tokens, with any margin, or a Refusal."""
        model = bound.fields.get("model")
        if (limit := self.limit_of(model)) is None or self._unloaded:
            raise Refusal(503, "not_ready", "The gateway cannot check a prompt's length yet.")
        try:
            count = await self._count(bound, limit, tenant)
        except CounterDownError as error:
            message = "The prompt's length cannot be checked just now. Retry shortly."
            raise Refusal(503, "upstream_not_ready", message, detail=str(error)) from None
        except UncountableError as error:
            ours = isinstance(error, _SetupError)
            raise Refusal(
                400,
                "length_unknown",
                f"The prompt may be over this model's limit of {limit} tokens, and cannot be "
                + ("counted. Shorten it, and send only text." if ours else f"counted: {error}."),
                _param(bound.route),
                detail=str(error) if ours else None,
            ) from None
        limit = self.limit_of(model) or 0  # it may have fallen meanwhile
        if count > limit:
            raise _too_long(bound.route, limit, f"counts as {count} tokens")
        if (total := self._total) and count + (reply := _reply_tokens(bound)) > total:
            raise _too_long(
                bound.route, total, f"counts as {count} tokens, and the reply as {reply}"
            )
        return count

    @property
    def _total(self) -> int | None:
        # The guard lifts that bound from prefill.
        return None if self._upstream.topology == "guarded" else self._known.total

    def _limit_for(self, bound: Bound) -> int | None:
        limit, total = self.limit_of(bound.fields.get("model")), self._total
        return min(limit, total - _reply_tokens(bound)) if limit and total else limit

    async def _count(self, bound: Bound, limit: int, tenant: str) -> int:
        # A request that waits holds only its bytes, and none of the work below is done for it.
        async with self._queue.turn(tenant):
            longest, extra, unsure = await _walk(lambda b: self._sort(b.decoded(), limit), bound)
            model = bound.fields.get("model")
            model = self.adapters.get(model, model) if isinstance(model, str) else None
            if unsure and longest + extra <= limit:
                longest = max(longest, await self._count_one(model, unsure[0], limit - extra))
        for prompt in unsure[1:]:  # a turn for each, so that a batch does not hold up others
            if longest + extra > limit:
                break
            async with self._queue.turn(tenant):
                longest = max(longest, await self._count_one(model, prompt, limit - extra))
        return longest + extra

    def _sort(self, bound: Bound, limit: int) -> tuple[int, int, list[str | ChatPrompt]]:
        """The longest prompt that needs no count, the tokens outside the text, and the others."""
        prompts = _prompts(bound)
        extra = self._extra_tokens(bound, prompts[0], lenient=self.single_node)
        longest = 0
        unsure: list[str | ChatPrompt] = []
        for prompt in prompts:
            if isinstance(prompt, int):
                longest = max(longest, prompt)
            elif _characters(prompt) > _LONGEST_TOKEN * limit:
                raise _too_long(bound.route, limit, "is far longer")
            elif prompt == "" or (
                len(prompts) > 1 and sizes.of_prompt(prompt, self._template) + extra <= limit
            ):
                longest = max(longest, sizes.of_prompt(prompt, self._template))
            else:
                unsure.append(prompt)
        if len(unsure) > _MOST_COUNTED:
            raise UncountableError(f"the batch has over {_MOST_COUNTED} long prompts")
        return longest, extra, unsure

    async def _count_one(self, model: str | None, prompt: str | ChatPrompt, room: int) -> int:
        margin = prompt.margin if isinstance(prompt, ChatPrompt) else 0
        try:
            return await self._counter.count(model, prompt) + margin
        except CounterDownError:
            raise
        except NoRouteError as error:
            # Under a small limit, the usual allowance for a template would leave room for no chat.
            template = (
                self._template
                if self._templates
                else sizes.small_template(self.limit_of(model) or 0)
            )
            if (size := sizes.of_prompt(prompt, template)) <= room:
                return size
            raise _SetupError(error) from None
        except UncountableError as error:
            raise _SetupError(error) from None

    def _extra_tokens(self, bound: Bound, prompt: Prompt, *, lenient: bool) -> int:
        """Tokens outside the text. `lenient` leaves those that are unknown to the engine."""
        tokens = bound.history_tokens
        if tokens is None and not lenient:
            raise UncountableError("the length of the previous response is unknown")
        tokens = tokens or 0
        if isinstance(prompt, ChatPrompt):
            if prompt.media and self._upstream.media_tokens is None and not lenient:
                raise _SetupError("it has media, and the gateway has no `media_tokens`")
            return tokens + prompt.media * (self._upstream.media_tokens or 0)
        suffix = bound.fields.get("suffix")
        if suffix and isinstance(suffix, str):
            tokens += sizes.of_text(suffix) + _SUFFIX_MARKS
        return tokens

    def _publish(self) -> None:
        known, given = self._known, self._upstream.models
        listed = known.listed or {}
        # A router lists base models only.
        cards = {k: v for node in known.nodes.values() for k, v in node.models.items()} | listed
        parents = {
            name: entry["parent"]
            for name, entry in cards.items()
            if isinstance(entry.get("parent"), str) and entry["parent"] not in ("", name)
        }
        self.models = {
            name: {"id": name, "object": "model", "created": 0, "owned_by": "kvfence"}
            | {k: v for k, v in listed.get(name, {}).items() if k in _SHOWN}
            for name in given or [name for name in listed if name not in parents]
        }
        self.adapters = {name: base for name, base in parents.items() if base in self.models}
        for name, card in self.models.items():
            if (limit := self.limit_of(name)) is not None:
                card["max_model_len"] = limit

    async def _measure_templates(self) -> None:
        """Widen the allowance for a template whose hidden prompt is longer than usual."""
        if self._unloaded or (self.limit or 0) <= sizes.TEMPLATE:
            return
        for model in self.models.keys() - self._templates.keys():
            with suppress(UncountableError):
                self._templates[model] = 2 * await self._counter.count(
                    model, ChatPrompt(SAMPLE.messages)
                )
        self._template = max([sizes.TEMPLATE, *self._templates.values()])


def _queue_for(counter: Counter) -> FairQueue:
    """No tenant can take the last place."""
    return FairQueue(counter.at_once, counter.at_once - 1)


def _prompts(bound: Bound) -> list[Prompt]:
    return [bound.longest_ids] if bound.longest_ids else prompts_of(bound.route, bound.fields)


async def _walk(work: Callable[[Bound], _T], bound: Bound) -> _T:
    return work(bound) if bound.objects <= _MANY_OBJECTS else await asyncio.to_thread(work, bound)


def _load(folder: str) -> Counter:
    from kvfence.gateway.admission.local import LocalCounter

    return LocalCounter(folder)


def _characters(prompt: str | ChatPrompt) -> int:
    if isinstance(prompt, str):
        return len(prompt)
    total = len(msgspec.json.encode(prompt.tools))
    for message in prompt.messages:
        for value in message.values():
            total += len(value if isinstance(value, str) else msgspec.json.encode(value))
    return total


def _reply_tokens(bound: Bound) -> int:
    """As SGLang reads them. On responses it shortens the reply itself."""
    asked = (bound.fields.get(name) for name in ("max_completion_tokens", "max_tokens"))
    default = _COMPLETION_TOKENS if bound.route is Route.COMPLETIONS else 0
    return max((tokens for tokens in asked if isinstance(tokens, int)), default=default)


def _param(route: Route) -> str:
    if route is Route.COMPLETIONS:
        return "prompt"
    return "messages" if route in (Route.CHAT, Route.MESSAGES) else "input"


def _too_long(route: Route, limit: int, length: str) -> Refusal:
    return Refusal(
        400,
        "context_length_exceeded",
        f"This model's maximum context length is {limit} tokens. However, your prompt {length}. "
        "Please shorten it.",
        _param(route),
    )
