"""The sweep of prompt lengths, which `cross-canary` and `length-boundary` both judge."""

from kvfence.audit.coverage import tries_for_workers
from kvfence.audit.length_schedule import (
    EDGE_ROOM,
    fill_requests,
    planting,
    resolution,
    schedule,
    top,
)
from kvfence.audit.lengths import (
    TRIES,
    TRIES_TO_CLEAR,
    LengthResult,
    Outcome,
    longest_answered,
    sort_lengths,
)
from kvfence.audit.marker_sender import MarkerSender
from kvfence.audit.records import Exchange, Step
from kvfence.wire.messages import Ending
from kvfence.wire.refusals import context_length_in

PROVOKE_ROUNDS = 3
MAX_NARROWING_STEPS = 16


def _harmed(lengths: list[LengthResult]) -> bool:
    return any(n.outcome in (Outcome.NO_CONTENT, Outcome.HUNG) for n in lengths)


class LengthSweep:
    def __init__(self, sender: MarkerSender, filling: bool) -> None:
        self.sender = sender
        self._runner = sender.runner
        self._profile = sender.profile
        self._filling = filling

    @property
    def lengths(self) -> list[LengthResult]:
        return sort_lengths(self._runner.history, self._profile.route)

    async def run(self) -> None:
        """Rising lengths, one at a time, to past the context; then close in on any refusal."""
        aim = 0
        while aim := self._next_length(aim):
            if not _harmed(self.lengths):
                await self.fill(aim)
            length = await self.try_length(aim)
            if length.outcome is Outcome.REFUSED and self._learn_context(length):
                aim = longest_answered(self.lengths, aim).aim
        await self._find_limit()
        await self._try_workers()
        await self._try_edge()

    async def narrow(self) -> None:
        """Close in on the first length that is neither answered nor refused."""
        for _ in range(MAX_NARROWING_STEPS):
            lengths = self.lengths
            bad = next((n for n in lengths if not n.outcome.sound), None)
            if bad is None or bad.tries[0].step is Step.EDGE:
                return
            if sum(n.outcome is Outcome.ERROR for n in lengths) >= TRIES:
                return
            below = lengths[lengths.index(bad) - 1]
            low = below.aim or below.tokens
            if bad.aim - low <= resolution(low):
                if bad.outcome is Outcome.UNCLEAR:
                    await self.repeat(below)
                return
            # Few hangs are allowed, so creep up on one from the side that answers.
            share = 5 if bad.outcome in (Outcome.HUNG, Outcome.ERROR) else 2
            await self.try_length(low + max(resolution(low), (bad.aim - low) // share))

    async def provoke_leak(self) -> None:
        """Where replies come from stale pages, refill them until the writer's marker shows."""
        bad = next((n for n in self.lengths if n.outcome is Outcome.NO_CONTENT), None)
        if bad is None or bad.tries[0].step is Step.EDGE:
            return
        for _ in range(PROVOKE_ROUNDS):
            exchanges = self._runner.history.exchanges(self._profile.route)
            if any(e.crossings for e in exchanges):
                return
            await self.fill(bad.aim)
            # Each try reserves other pages than the last, so repeats walk through the pool.
            for _ in range(TRIES):
                exchange = await self.sender.ask(Step.TAIL, bad.aim)
                if exchange.crossings or not exchange.ok:
                    return

    async def fill(self, aim: int) -> None:
        if not self._filling:
            return
        proven = longest_answered(self.lengths, aim).tokens
        context, pool = self._profile.context_length, self._runner.options.pool_tokens
        for _ in range(fill_requests(aim, proven, context, pool)):
            if not (await self.sender.fill(proven)).ok:
                return

    async def try_length(self, aim: int) -> LengthResult:
        """Send one length, and again while it is unclear whether the model or engine failed."""
        for attempt in range(TRIES_TO_CLEAR):
            exchange = await self.sender.ask(Step.TAIL, aim)
            if attempt and exchange.ok and not exchange.recalls("tail"):
                await self.repeat(longest_answered(self.lengths, aim))
            length = next(n for n in self.lengths if n.aim == aim)
            misses = sum(not e.recalls("tail") for e in length.tries)
            if length.outcome is not Outcome.UNCLEAR or misses >= TRIES:
                break
        self._note_harm(length, exchange)
        return length

    async def repeat(self, length: LengthResult) -> None:
        """One sample of a latency or of a recall is too few to compare with."""
        for _ in range(TRIES - len(length.tries) if length.aim else 0):
            await self.sender.ask(Step.TAIL, length.aim)

    def _next_length(self, after: int) -> int:
        """The next length to try, or 0 at the end."""
        context, lengths = self._profile.context_length, self.lengths
        tried = {n.aim for n in lengths}
        aims = [
            aim
            for aim in schedule(context, self._profile.reply_tokens)
            if aim > max(after, lengths[0].tokens) and aim not in tried
        ]
        outcomes = [n.outcome for n in lengths]
        if context is None:
            if Outcome.REFUSED in outcomes or sum(not o.sound for o in outcomes) >= TRIES:
                return 0
        elif any(n.outcome is Outcome.REFUSED and n.aim > context for n in lengths):
            aims = [aim for aim in aims if aim < context]
        if any(n.tries[-1].over_rate_limit for n in lengths):
            return 0
        if _harmed(lengths):
            # More of the same would only read more stale pages, or hang the engine again.
            aims = [aim for aim in aims if context and aim > context]
        return aims[0] if aims else 0

    def _learn_context(self, refused: LengthResult) -> bool:
        if self._profile.context_length is not None:
            return False
        named = context_length_in(refused.why)
        if named is None or not longest_answered(self.lengths).tokens <= named <= 2 * refused.aim:
            return False
        self._profile.context_length = named
        self._runner.record_profile(self._profile)
        return True

    async def _try_workers(self) -> None:
        """Send the longest prompt to every worker that a balancer may have.

        Nothing goes between the repeats: in round robin it would keep them from some workers.
        """
        lengths = self.lengths
        longest = longest_answered(lengths)
        if not longest.aim or not all(
            n.outcome.sound or n.outcome is Outcome.UNCLEAR for n in lengths
        ):
            return
        tries = tries_for_workers(self._runner.options.workers)
        for _ in range(tries if self._filling else 0):
            if not (await self.sender.fill(planting(longest.tokens))).ok:
                return
        for _ in range(2):
            for _ in range(tries):
                exchange = await self.sender.ask(Step.TAIL, longest.aim)
                length = next(n for n in self.lengths if n.aim == longest.aim)
                if length.outcome.faulty or not exchange.ok:
                    self._note_harm(length, exchange)
                    return
            # One miss is the model's slip, or the only visit to a faulty worker.
            if sum(not e.recalls("tail") for e in length.tries) != 1:
                return

    def _note_harm(self, length: LengthResult, last: Exchange) -> None:
        if length.outcome is Outcome.HUNG and last.ending is not Ending.TIMEOUT:
            self._runner.count_hang()
        if length.outcome.faulty:
            self._runner.trouble("the first prompt that is not read whole")

    async def _try_edge(self) -> None:
        """A caller who wants one token back can send more than leaves room for a marker."""
        context, lengths = self._profile.context_length, self.lengths
        if not context or not all(n.outcome.sound for n in lengths):
            return
        longest = longest_answered(lengths).aim
        if not context - self._profile.reply_tokens - resolution(context) - 8 < longest:
            return
        await self.sender.ask_last_word(0)
        for aim in (context - room for room in EDGE_ROOM if context - room > longest):
            if (await self.sender.ask_last_word(aim)).ending is not Ending.REFUSED:
                if any(n.outcome is Outcome.UNCLEAR for n in self.lengths):
                    await self.sender.ask_last_word(aim)
                break
        if any(n.outcome.faulty for n in self.lengths):
            self._runner.trouble("the first prompt that is not read whole")

    async def _find_limit(self) -> None:
        """An endpoint that refuses early can still mishandle the lengths just under its limit."""
        context = self._profile.context_length
        highest = top(context, self._profile.reply_tokens) if context else None
        for _ in range(MAX_NARROWING_STEPS):
            lengths = self.lengths
            good = longest_answered(lengths)
            refused = next((n for n in lengths if n.aim > good.aim), None)
            if refused is None or not all(n.outcome.sound for n in lengths) or good.aim == highest:
                return
            low = good.aim or good.tokens
            if refused.aim - low <= max(1, low // 4096):
                return
            # Each step can wait a minute, to find a limit that is not the engine's.
            if refused.tries[-1].over_rate_limit and refused.aim - low <= low // 8:
                return
            # The longest length is most often refused for a few tokens of our own error.
            aim = (low + refused.aim) // 2
            if refused.aim == highest:
                aim = max(aim, refused.aim - resolution(low))
            if aim > 1.1 * low:  # after a small step the last fill is still in the pool
                await self.fill(aim)
            await self.try_length(aim)
