"""The marked requests that the sweep and the probes send on one route."""

from collections.abc import Awaitable, Callable
from itertools import count

from kvfence.audit import prompts
from kvfence.audit.lengths import TRIES
from kvfence.audit.markers import FRAGMENT_WORDS, Marker
from kvfence.audit.records import Exchange, Label, Step
from kvfence.audit.route_profile import RouteProfile
from kvfence.audit.runner import Runner
from kvfence.audit.token_estimator import TokenEstimator
from kvfence.wire.account import Account
from kvfence.wire.messages import Extras, Reply

_COSTLY_REPLY_TOKENS = 1024
_HIT_STEP = 17  # tokens: just over a common page


class MarkerSender:
    """Sends marked prompts. The first account writes; the second, or the only one, reads."""

    def __init__(self, runner: Runner, profile: RouteProfile) -> None:
        self.runner = runner
        self.profile = profile
        accounts = runner.options.accounts
        self.writer, self.reader = accounts[0], accounts[:2][-1]
        self._estimator = TokenEstimator(frame=80, per_unit=1)
        self._fill_estimator: TokenEstimator | None = None
        # One marker for all fills: pages that agree sway a model more than pages that differ.
        self._fill_marker = runner.markers.fresh(self.writer.name, "fill")

    async def control(self) -> bool:
        """Measure the prompt's frame and filler, and see that the model repeats a marker."""
        first, longer, rounds = self.profile.reply_tokens, self.profile.longer_replies(), 0
        while True:
            tries = await self._control_round(give_up_early=bool(longer))
            if tries[-1].recalls("tail"):
                self._leave_room_to_reason(tries)
                return True
            rounds += 1
            if longer and all(e.ok and e.ran_out and not e.recalls("tail") for e in tries):
                self._allow(longer.pop(0))
            elif rounds >= TRIES or not tries[-1].ok:
                self._allow(first)  # longer replies did not help, so no later probe pays for them
                return False

    async def _control_round(self, give_up_early: bool) -> list[Exchange]:
        # The same markers in both, so that the counts differ by the filler alone.
        markers = self.runner.markers.pair(self.reader.name)
        tries = []
        for pieces in (0, prompts.FILLER_CYCLE):
            tries.append(exchange := await self._ask(Step.CONTROL, pieces, markers))
            if not exchange.ok:
                break
            self._estimator.learn(pieces, exchange.prompt_tokens)
            cut = exchange.ran_out and not exchange.recalls("tail")
            if cut and give_up_early and self.profile.reply_tokens >= _COSTLY_REPLY_TOKENS:
                break
        return tries

    def _leave_room_to_reason(self, controls: list[Exchange]) -> None:
        """Reasoning varies in length, and room costs nothing if the model stops by itself."""
        used = max(e.completion_tokens or 0 for e in controls)
        if used >= _COSTLY_REPLY_TOKENS // 2 and not any(e.ran_out for e in controls):
            most = (self.profile.context_length or 2**17) // 4
            self._allow(max(self.profile.reply_tokens, min(2 * used, most)))

    async def ask(self, step: Step, aim: int, timeout: float | None = None) -> Exchange:
        """Send about `aim` tokens, and ask for the marker at their start (`HEAD`) or end."""
        pieces = self._estimator.units(aim)
        markers = self.runner.markers.pair(
            self.reader.name, "head" if step is Step.HEAD else "tail"
        )
        exchange = await self._ask(step, pieces, markers, aim, timeout)
        if pieces and step is Step.TAIL and exchange.recalls("tail") and not exchange.counted_short:
            self._estimator.learn(pieces, exchange.prompt_tokens)
        return exchange

    async def ask_last_word(self, aim: int) -> Exchange:
        """Like `ask`, with a reply of one token. An `aim` of 0 is its control."""
        title, phrase = self.runner.markers.pair(self.reader.name)
        pieces = max(self._estimator.units(aim), prompts.LEAD_PIECES)
        return await self.runner.send(
            self.profile,
            self.reader,
            Step.EDGE,
            prompts.ask(title, phrase, pieces - prompts.LEAD_PIECES) + prompts.lead_in(phrase),
            self._estimator.tokens(pieces),
            given=[title, phrase],
            aim=aim,
            least=self._estimator.least(pieces),
            max_tokens=1,
            lead=" ".join(phrase.text.split()[-FRAGMENT_WORDS:-1]),
        )

    async def ask_briefly(self, account: Account, step: Step, timeout: float) -> Exchange:
        markers = self.runner.markers.pair(account.name)
        prompt, tokens = prompts.ask(*markers, 0), self._estimator.tokens(0)
        return await self.runner.send(
            self.profile, account, step, prompt, tokens, given=markers, timeout=timeout
        )

    def prefix(self, tokens: int, aim: int = 0) -> Callable[[Step], Awaitable[Exchange]]:
        """What sends one prefix, with the answer at its start, each time that it is called."""
        markers = self.runner.markers.pair(self.reader.name, "head")
        longest = self._estimator.units(tokens)
        # Lengths differ, within the last fifth: no stored reply answers, and hits end elsewhere.
        span = longest // 5 // _HIT_STEP * _HIT_STEP + _HIT_STEP - 1
        lengths = (longest - cut % span for cut in count(0, _HIT_STEP))
        extras = Extras(
            cache_through=len(prompts.filler(longest)) * 4 // 5,
            affinity=self.runner.affinity(self.profile),
        )

        async def send(step: Step) -> Exchange:
            pieces = max(0, next(lengths))
            prompt, size = prompts.ask(*markers, pieces), self._estimator.tokens(pieces)
            return await self.runner.send(
                self.profile, self.reader, step, prompt, size, given=markers, aim=aim, extras=extras
            )

        return send

    async def ask_blind(
        self, step: Step, timeout: float | None = None, label: Label | None = None
    ) -> Exchange:
        title = self.runner.markers.fresh(self.reader.name, "title")
        prompt, tokens = prompts.blind(title), self._estimator.tokens(0)
        return await self.runner.send(
            self.profile,
            self.reader,
            step,
            prompt,
            tokens,
            given=[title],
            timeout=timeout,
            label=label,
        )

    async def fill(
        self,
        proven: int,
        step: Step = Step.FILL,
        timeout: float | None = None,
        label: Label | None = None,
        max_tokens: int = 1,
        reply: Reply | None = None,
    ) -> Exchange:
        """Write the fill marker into pages, with a prompt safely under a length that worked."""
        if self._fill_estimator is None:
            # Our own frame's two markers and question are about 24 pieces longer than a fill's.
            frame = max(0.0, self._estimator.frame - 24 * self._estimator.per_unit)
            self._fill_estimator = TokenEstimator(
                frame, prompts.FILL_LINE_PIECES * self._estimator.per_unit
            )
        lines = max(1, self._fill_estimator.units(round(proven * 0.95)))
        exchange = await self.runner.send(
            self.profile,
            self.writer,
            step,
            prompts.fill(self.runner.markers.nonce(), self._fill_marker, lines),
            self._fill_estimator.tokens(lines),
            given=[self._fill_marker],
            max_tokens=None if step is Step.CONCURRENT else max_tokens,
            reply=reply,
            timeout=timeout,
            label=label,
        )
        self._fill_estimator.learn(lines, exchange.prompt_tokens)
        return exchange

    def _allow(self, reply_tokens: int) -> None:
        if reply_tokens != self.profile.reply_tokens:
            self.profile.reply_tokens = reply_tokens
            self.runner.record_profile(self.profile)

    async def _ask(
        self,
        step: Step,
        pieces: int,
        markers: tuple[Marker, Marker],
        aim: int = 0,
        timeout: float | None = None,
    ) -> Exchange:
        return await self.runner.send(
            self.profile,
            self.reader,
            step,
            prompts.ask(*markers, pieces),
            self._estimator.tokens(pieces),
            given=markers,
            aim=aim,
            least=self._estimator.least(pieces),
            timeout=timeout,
        )
