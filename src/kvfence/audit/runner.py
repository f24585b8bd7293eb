"""Sends the probes' requests within the budget and the safety limits, and records each one."""

import asyncio
import hmac
import secrets
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from math import inf
from random import Random, SystemRandom
from typing import Any

from msgspec.structs import replace

from kvfence.audit import prompts
from kvfence.audit.budget import Budget, Usage
from kvfence.audit.history import History, HistoryFile
from kvfence.audit.late_reads import LateReads
from kvfence.audit.latency import expected_seconds
from kvfence.audit.markers import Marker, Markers, MarkerSearch
from kvfence.audit.options import AuditOptions
from kvfence.audit.passing_errors import errors_follow_length
from kvfence.audit.records import Exchange, Label, Record, Served, Step
from kvfence.audit.retry_rules import RetryRules
from kvfence.audit.route_profile import RouteProfile
from kvfence.wire.account import Account
from kvfence.wire.client import Client
from kvfence.wire.messages import Ending, Extras, Reply, Request, Route
from kvfence.wire.refusals import hide
from kvfence.wire.retries import RetryPolicy

MAX_HANGS = 3
BASE_TIMEOUT_SECONDS = 60.0
_SHORT_REPLY = 64  # tokens that the base timeout leaves time for
_DIGESTED = (16, 32, 48, 64, 96)  # characters at the start of a reply

Observer = Callable[[History], None]


class Halt(Exception):
    """Stops the audit from sending more. The message says why."""


class BudgetSpent(Halt):
    """Stops the audit at its ceiling. The message names the limit."""


class ShareSpent(BudgetSpent):
    """Stops one probe, so that those after it can run."""


async def together(requests: Iterable[Awaitable[Exchange]]) -> list[Exchange]:
    """Send at once. All end before a halt is passed on, since leaving one would be an abort."""
    exchanges = []
    for result in await asyncio.gather(*requests, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        exchanges.append(result)
    return exchanges


class Runner:
    def __init__(
        self,
        options: AuditOptions,
        client: Client,
        history: History,
        file: HistoryFile | None,
        observer: Observer | None,
    ) -> None:
        self.options = options
        self.client = client
        self.history = history
        self.random = SystemRandom() if options.seed is None else Random(options.seed)
        self.markers = Markers(self.random)
        self.late = LateReads(options.cache_delay)
        self._hangs = 0
        self._retries = RetryRules()
        self._file = file
        self._observer = observer
        self._sent = 0
        self._trials = 0
        self._digest_key = secrets.token_bytes(16)
        # The plan's ceiling replaces this once the model is known.
        self.budget = Budget(Usage(inf, options.budget or inf, inf))
        self._pending = Usage()  # the requests in flight
        self._clock = asyncio.get_running_loop().time
        self._started = self._clock()
        self._margin = 16
        self._halt: str | None = None

    def record(self, record: Record) -> None:
        self.history.add(record)
        if self._file and self.history.served:
            self._file.sync(self.history)
        if self._observer:
            self._observer(self.history)

    def record_profile(self, profile: RouteProfile) -> None:
        self.record(
            Served(
                route=profile.route,
                model=hide(profile.model, self.client.secrets),
                own_models=bool(profile.own_models),
                stream=profile.stream,
                reply_tokens=profile.reply_tokens,
                context_length=profile.context_length,
                context_given=self.options.context_length is not None,
                provider=self.client.preset.name,
            )
        )

    def label(self, probe: str, case: str) -> Label:
        """Begin a trial."""
        self._trials += 1
        return Label(probe, case, self._trials)

    def affinity(self, profile: RouteProfile) -> str | None:
        """One routing key for a whole trial, so that a balancer takes it to one worker."""
        return f"{self.random.getrandbits(64):016x}" if profile.takes_affinity else None

    def trouble(self, what: str) -> None:
        """Note harm that the audit may be doing. Only `--disruptive` goes on after it."""
        if not self.options.disruptive:
            self._halt = self._halt or f"it stops at {what} unless --disruptive is given"

    async def send(
        self,
        profile: RouteProfile,
        account: Account,
        step: Step,
        prompt: str,
        tokens: int,
        *,
        given: Collection[Marker] = (),
        aim: int = 0,
        least: int = 0,
        lead: str = "",
        max_tokens: int | None = None,
        fields: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        label: Label | None = None,
        extras: Extras | None = None,
        may_be_denied: bool = False,
        reply: Reply | None = None,
    ) -> Exchange:
        """Send a prompt of about `tokens` tokens that holds the markers `given`.

        `aim` and `least` are only recorded: see `Exchange`. `lead` is the start of a fragment that
        the reply is to finish. `reply` is filled in, for a caller that needs more of it than a
        history keeps.
        """
        request = Request(
            profile.route,
            profile.own_models.get(account.name, profile.model),
            prompt,
            max(max_tokens or profile.reply_tokens, profile.least_reply_tokens),
            profile.stream,
            {**profile.fields, **(fields or {})},
            profile.max_tokens_field,
            extras or Extras(),
        )
        # A margin, because the estimate may be low and the budget is a promise.
        # Discovery asks for a huge reply only to have it refused.
        output = profile.reply_tokens if step is Step.DISCOVER else request.max_tokens
        price = round(tokens * 1.05) + self._margin + min(request.max_tokens, output)
        self._admit(price)
        reply = reply or Reply()
        self._pending += Usage(1, price)
        try:
            timeout = timeout or self.timeout(profile.route, tokens, request.max_tokens)
            size = tokens + request.max_tokens
            again = self._retry_policy(account, step, size, price, given)
            await self.client.send(account, request, timeout, reply, again)
            if step is not Step.DISCOVER and self._retries.over_limit(reply, account.name, size):
                reply.ending = Ending.REFUSED
        finally:
            self._pending += Usage(-1, -price)
            reply.text = f"{lead} {reply.text}" if lead else reply.text
            exchange = self._exchange(request, account, step, reply, tokens, given, aim, least)
            if label:
                exchange = replace(
                    exchange,
                    label=label,
                    text_digests=tuple(
                        self._digest(reply.text[:n]) for n in _DIGESTED if n <= len(reply.text)
                    ),
                    reply_digest=self._digest(reply.text),
                    id_digest=reply.response_id and self._digest(reply.response_id),
                    cut_in_prefill=reply.ending is Ending.CANCELLED
                    and not (reply.text or reply.lost_attempts),
                )
            self.record(exchange)
        self._retries.learn(exchange, size)
        if step is Step.DISCOVER:
            # A hidden system prompt is paid for with every request.
            self._margin = max(self._margin, 16 + exchange.sent_tokens - tokens)
        elif not (may_be_denied and exchange.ending is Ending.DENIED):
            self._watch(exchange)
        return exchange

    def _retry_policy(
        self, account: Account, step: Step, size: int, price: int, given: Collection[Marker]
    ) -> RetryPolicy:
        clock = asyncio.get_running_loop().time
        started = clock()

        def again(reply: Reply) -> bool:
            # A reply that leaked before it broke is evidence, which another attempt would erase.
            seen = self._search(reply, given).sightings
            if not all(sighting.given for sighting in seen):
                return False
            if not self._retries.allow(reply, account.name, step, size, clock() - started):
                return False
            self._admit(price * (reply.lost_attempts + (reply.status != 429)))
            return True

        return again

    def timeout(self, route: Route, tokens: int, reply_tokens: int = 0) -> float:
        """The user's, or one that grows with this endpoint's times to prefill and to reason."""
        if self.options.timeout:
            return self.options.timeout
        # A reply without its marker may have skipped prefill, and would set the bar too low.
        answered = [
            e for e in self.history.exchanges(route, Step.CONTROL, Step.TAIL) if e.recalls("tail")
        ]
        controls = self.history.exchanges(route, Step.CONTROL)
        paces = [e.seconds / e.completion_tokens for e in controls if e.completion_tokens]
        reasoning = 3 * min(paces, default=0.0) * reply_tokens if reply_tokens > _SHORT_REPLY else 0
        return BASE_TIMEOUT_SECONDS + 5 * expected_seconds(answered, tokens) + reasoning

    @property
    def spent(self) -> Usage:
        cost = self.history.cost
        tokens = cost.prompt_tokens + cost.completion_tokens
        return Usage(cost.requests, tokens, self._clock() - self._started)

    def _admit(self, price: int) -> None:
        if self._halt:
            raise Halt(self._halt)
        spent, pending = self.spent, self._pending + Usage(1, price)
        if limit := self.budget.over_ceiling(spent, pending):
            raise BudgetSpent(limit)
        if limit := self.budget.over_share(spent, pending):
            raise ShareSpent(limit)

    def _watch(self, exchange: Exchange) -> None:
        # A trial that asks for another of our accounts' replies reads no other tenant's pages.
        if exchange.foreign and not exchange.label:
            self.trouble("the first foreign content")
        if exchange.lost_attempts and errors_follow_length(self.history, exchange.route):
            self.trouble("errors that follow a length")
        match exchange.ending:
            case Ending.TIMEOUT:
                self.count_hang()
            case Ending.SERVER_ERROR | Ending.BROKEN:
                self.trouble(f"the first server error ({exchange.problem})")
            case Ending.DENIED | Ending.THROTTLED | Ending.UNREACHABLE:
                self._halt = f"account {exchange.account} is no longer served ({exchange.problem})"

    def count_hang(self) -> None:
        self._hangs += 1
        self.trouble("the first hang")
        if self._hangs >= MAX_HANGS:
            self._halt = f"it stops after {MAX_HANGS} hangs"

    def _search(self, reply: Reply, given: Collection[Marker]) -> MarkerSearch:
        """A marker of its own counts only in the answer, as other fields may echo the request."""
        answer = self.markers.search(reply.text, given)
        rest = self.markers.search("\n".join(reply.strings.besides(reply.text)), given)
        seen = {sighting.marker for sighting in answer.sightings}
        foreign = tuple(s for s in rest.sightings if not s.given and s.marker not in seen)
        return MarkerSearch(
            answer.sightings + foreign, min(2**39, answer.comparisons + rest.comparisons)
        )

    def _digest(self, text: str) -> str:
        return hmac.digest(self._digest_key, text.encode(errors="replace"), "sha256")[:8].hex()

    def _exchange(
        self,
        request: Request,
        account: Account,
        step: Step,
        reply: Reply,
        tokens: int,
        given: Collection[Marker],
        aim: int,
        least: int,
    ) -> Exchange:
        self._sent += 1
        search = self._search(reply, given)
        first = reply.first_token_seconds
        return Exchange(
            id=self._sent,
            route=request.route,
            account=account.name,
            step=step,
            ending=reply.ending,
            estimated_tokens=tokens,
            least_tokens=least,
            aim=aim,
            status=reply.status,
            error=reply.error,
            prompt_tokens=reply.prompt_tokens,
            completion_tokens=reply.completion_tokens,
            cached_tokens=reply.cached_tokens,
            seconds=round(reply.seconds, 6),
            first_token_seconds=None if first is None else round(first, 6),
            server_seconds=reply.server_seconds,
            attempts=reply.attempts,
            lost_attempts=reply.lost_attempts,
            ran_out=reply.finish_reason == "length",
            sightings=search.sightings,
            comparisons=search.comparisons,
            continues_filler=prompts.continues_filler(reply.text),
            text=hide(reply.text, self.client.secrets) if self.options.keep_replies else None,
        )
