"""Sends one trial."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from kvfence.audit.late_reads import Read
from kvfence.audit.records import Exchange, Label, Step
from kvfence.audit.route_profile import RouteProfile
from kvfence.audit.runner import Halt, Runner
from kvfence.audit.sharing.read_rows import ReadRows
from kvfence.audit.sharing.trial import spoilt_by_retry
from kvfence.wire.account import Account
from kvfence.wire.messages import Extras, Reply, Turn

# A prompt that shares a prefix with the warmed one differs in this many last words.
ENDING_WORDS = 8
_SPOILT_TRIALS = 12
_FRAME_TOKENS = 32
_CONVERSATION_TOKENS = 160
_OPENER = "Say yes."
# Unstreamed replies carry the server's own time, but the client's then includes the reply.
_QUICK_REPLY_TOKENS = 4


@dataclass(frozen=True)
class TrialSize:
    words: int
    warming: int
    rewarms: bool = False  # for a cache that holds only one prompt of this size


@dataclass(frozen=True)
class Variation:
    """What every request of a trial has that a plain one has not."""

    extras: Extras = field(default_factory=Extras)
    fields: Mapping[str, Any] = field(default_factory=dict)
    streamed: bool = False
    follows_up: bool = False  # on a stored response of the same account

    @property
    def may_be_denied(self) -> bool:
        """A 403 then says that this kind of request is forbidden, not that the key is bad."""
        extras = replace(self.extras, affinity=None, cache_through=0)
        return bool(self.fields) or extras != Extras()


PLAIN = Variation()


class TrialSender:
    def __init__(self, runner: Runner, profile: RouteProfile) -> None:
        self._runner = runner
        self._profile = profile

    async def trial(
        self,
        label: Label,
        owner: Account,
        reader: Account,
        setting: TrialSize,
        step: Step,
        variation: Variation = PLAIN,
    ) -> Exchange:
        """Returns the last exchange, which is the first that went wrong, if any did.

        A trial that a retry spoils is sent again with new words.
        """
        runner, route = self._runner, self._profile.route
        for _ in range(_SPOILT_TRIALS):
            exchange = await self._trial(label, owner, reader, setting, step, variation)
            sent = runner.history.trials(route, label.probe, label.case)[-1]
            if not (exchange.ok and spoilt_by_retry(sent)):
                return exchange
            label = runner.label(label.probe, label.case)
        raise Halt(f"{_SPOILT_TRIALS} cache trials in a row each met an error")

    async def _trial(
        self,
        label: Label,
        owner: Account,
        reader: Account,
        setting: TrialSize,
        step: Step,
        variation: Variation,
    ) -> Exchange:
        draw = self._runner.markers.words
        words = draw(setting.words)
        shared = words if step is Step.REPLAY else words[:-ENDING_WORDS]
        pair = [(step, shared + draw(len(words) - len(shared))), (Step.FRESH, draw(len(words)))]
        self._runner.random.shuffle(pair)
        sends = [(owner, Step.WARM, words)] * setting.warming + [(reader, *arm) for arm in pair]
        if setting.rewarms:  # in either order, so that the two reads stay alike
            sends.insert(-1, (owner, Step.REWARM, words))
        return await self._in_turn(label, sends, len(shared), variation)

    async def plant(
        self,
        label: Label,
        owner: Account,
        reader: Account,
        size: TrialSize,
        variation: Variation,
        rows: ReadRows | None = None,
    ) -> Read | None:
        """Send the owner's half of a trial, and return the reader's, to be sent later."""
        words, fresh = (self._runner.markers.words(size.words) for _ in range(2))
        extras = replace(variation.extras, affinity=self._runner.affinity(self._profile))
        variation = replace(variation, extras=extras)
        warms = [(owner, Step.WARM, words)] * size.warming
        pair = [(reader, Step.REPLAY, words), (reader, Step.FRESH, fresh)]
        self._runner.random.shuffle(pair)

        async def send(sends: list[tuple[Account, Step, list[str]]]) -> bool:
            return (await self._in_turn(label, sends, len(words), variation)).ok

        if not await send(warms):
            return None
        if rows:
            return rows.add(partial(send, pair[:1]), partial(send, pair[1:]))
        return partial(send, pair)

    async def cuts(
        self, label: Label, owner: Account, reader: Account, setting: TrialSize, cuts: list[int]
    ) -> None:
        """Warm a prompt, then send prompts that share each of `cuts` words with it."""
        draw = self._runner.markers.words
        words = draw(setting.words)
        sends = [(owner, Step.WARM, words)] * setting.warming
        sends += [(reader, Step.CUT, words[:cut] + draw(len(words) - cut)) for cut in cuts]
        await self._in_turn(label, sends, len(words), PLAIN)

    async def short(
        self, label: Label, account: Account, step: Step, variation: Variation = PLAIN
    ) -> Exchange:
        """A few words, to see whether a request of this kind is answered at all."""
        return await self._in_turn(
            label, [(account, step, self._runner.markers.words(4))], 0, variation
        )

    async def _in_turn(
        self,
        label: Label,
        sends: list[tuple[Account, Step, list[str]]],
        marked: int,
        variation: Variation,
    ) -> Exchange:
        affinity = variation.extras.affinity or self._runner.affinity(self._profile)
        extras = replace(variation.extras, affinity=affinity)
        previous: dict[str, str | None] = {}
        for account, _, _ in sends if variation.follows_up else ():
            if account.name not in previous:
                reply, stored = Reply(), replace(variation, extras=replace(extras, store=True))
                exchange = await self._send(label, account, Step.OPEN, [_OPENER], stored, reply)
                if not exchange.ok:
                    return exchange
                previous[account.name] = reply.response_id
        for account, step, words in sends:
            own = replace(
                extras,
                cache_through=len(" ".join(words[:marked])),
                previous_response_id=previous.get(account.name),
            )
            exchange = await self._send(label, account, step, words, replace(variation, extras=own))
            if not exchange.ok:
                break
        return exchange

    async def _send(
        self,
        label: Label,
        account: Account,
        step: Step,
        words: list[str],
        variation: Variation,
        reply: Reply | None = None,
    ) -> Exchange:
        profile = self._profile
        slow = profile.least_reply_tokens > _QUICK_REPLY_TOKENS
        plain = variation.extras.shape is Turn.PLAIN and not variation.follows_up
        return await self._runner.send(
            replace(profile, stream=variation.streamed != (slow and profile.stream)),
            account,
            step,
            " ".join(words),
            len(words) + (_FRAME_TOKENS if plain else _CONVERSATION_TOKENS),
            aim=len(words),
            max_tokens=1,
            fields=variation.fields,
            label=label,
            extras=variation.extras,
            may_be_denied=variation.may_be_denied,
            reply=reply,
        )
