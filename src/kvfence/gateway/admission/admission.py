"""The decision on each prompt's length, with the counting that it takes."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, TypeVar

from kvfence.errors import InputError
from kvfence.gateway.admission import sizes
from kvfence.gateway.admission.lengths import (
    Estimator,
    SetupError,
    prompt_field,
    reply_tokens,
    too_long,
)
from kvfence.gateway.admission.models import ModelTable
from kvfence.gateway.admission.node_limits import NodeLimits
from kvfence.gateway.admission.prompts import ChatPrompt, UncountableError
from kvfence.gateway.admission.remote import SAMPLE, CounterDownError, NoRouteError, RemoteCounter
from kvfence.gateway.fair_queue import FairQueue
from kvfence.gateway.http import HttpPool
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.settings import Upstream
from kvfence.gateway.stamp import Bound

REFRESH_SECONDS = 5.0
RETRY_SECONDS = 1.0
_MANY_OBJECTS = 512  # walking more would hold up the loop
_T = TypeVar("_T")
_LOADING = "the tokenizer is being loaded"


class Counter(Protocol):
    at_once: int

    async def count(self, model: str | None, prompt: str | ChatPrompt) -> int: ...


class Admitter(ModelTable):
    def __init__(self, upstream: Upstream, pool: HttpPool, key: str | None) -> None:
        super().__init__(upstream, NodeLimits(upstream, pool, key))
        self._counter: Counter = RemoteCounter(pool, self._known)
        self._queue = _queue_for(self._counter)
        self._unloaded = _LOADING if upstream.tokenizer else None
        self._templates: dict[str, int] = {}  # each model's allowance, once it is measured
        self._estimator = Estimator(upstream.media_tokens)

    @property
    def misconfigured(self) -> bool:
        return super().misconfigured or not (self.down or self._unloaded in (None, _LOADING))

    @property
    def not_ready(self) -> str | None:
        return super().not_ready or self._unloaded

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
        """The most tokens that any one prompt can have, from its decoded text."""
        return self._estimator.size(bound.decoded())

    async def size_of(self, bound: Bound) -> int:
        """`upper_bound`, off the loop if that takes long."""
        return await _walk(self.upper_bound, bound)

    async def fits(self, bound: Bound) -> bool:
        """`fits_by_size`, likewise."""
        if bound.objects <= _MANY_OBJECTS:
            return self.fits_by_size(bound)
        return await _walk(self.fits_by_size, bound)

    def fits_by_size(self, bound: Bound) -> bool:
        limit = self._limit_for(bound)
        if limit is None:
            return False
        return self._estimator.size(bound) <= limit or bool(
            bound.texts and self.upper_bound(bound) <= limit
        )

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
            ours = isinstance(error, SetupError)
            raise Refusal(
                400,
                "length_unknown",
                f"The prompt may be over this model's limit of {limit} tokens, and cannot be "
                + ("counted. Shorten it, and send only text." if ours else f"counted: {error}."),
                prompt_field(bound.route),
                detail=str(error) if ours else None,
            ) from None
        limit = self.limit_of(model) or 0  # it may have fallen meanwhile
        if count > limit:
            raise too_long(bound.route, limit, f"counts as {count} tokens")
        if (total := self._total) and count + (reply := reply_tokens(bound)) > total:
            raise too_long(
                bound.route, total, f"counts as {count} tokens, and the reply as {reply}"
            )
        return count

    def _limit_for(self, bound: Bound) -> int | None:
        limit, total = self.limit_of(bound.fields.get("model")), self._total
        return min(limit, total - reply_tokens(bound)) if limit and total else limit

    async def _count(self, bound: Bound, limit: int, tenant: str) -> int:
        # A request that waits holds only its bytes, and none of the work below is done for it.
        async with self._queue.turn(tenant):
            longest, extra, unsure = await _walk(
                lambda b: self._estimator.sort(b.decoded(), limit, lenient=self.single_node), bound
            )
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

    async def _count_one(self, model: str | None, prompt: str | ChatPrompt, room: int) -> int:
        margin = prompt.margin if isinstance(prompt, ChatPrompt) else 0
        try:
            return await self._counter.count(model, prompt) + margin
        except CounterDownError:
            raise
        except NoRouteError as error:
            # Under a small limit, the usual allowance for a template would leave room for no chat.
            template = (
                self._estimator.template
                if self._templates
                else sizes.small_template(self.limit_of(model) or 0)
            )
            if (size := sizes.of_prompt(prompt, template)) <= room:
                return size
            raise SetupError(error) from None
        except UncountableError as error:
            raise SetupError(error) from None

    async def _measure_templates(self) -> None:
        """Widen the allowance for a template whose hidden prompt is longer than usual."""
        if self._unloaded or (self.limit or 0) <= sizes.TEMPLATE:
            return
        for model in self.models.keys() - self._templates.keys():
            with suppress(UncountableError):
                self._templates[model] = 2 * await self._counter.count(
                    model, ChatPrompt(SAMPLE.messages)
                )
        template = max([sizes.TEMPLATE, *self._templates.values()])
        self._estimator = Estimator(self._upstream.media_tokens, template)


def _queue_for(counter: Counter) -> FairQueue:
    """No tenant can take the last place."""
    return FairQueue(counter.at_once, counter.at_once - 1)


async def _walk(work: Callable[[Bound], _T], bound: Bound) -> _T:
    return work(bound) if bound.objects <= _MANY_OBJECTS else await asyncio.to_thread(work, bound)


def _load(folder: str) -> Counter:
    from kvfence.gateway.admission.local import LocalCounter

    return LocalCounter(folder)
