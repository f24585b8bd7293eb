"""What replays of a prompt say about a store of whole replies. Pure.

A stored reply gives itself away by its id, by being the same where sampling would differ, or by
coming too soon to have been generated.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from kvfence.audit.history import History
from kvfence.audit.late_reads import late
from kvfence.audit.records import Exchange, Step
from kvfence.wire.messages import Route

SAMPLED, GREEDY = "sampled", "greedy"
# Evidence is a likelihood ratio, so a sound endpoint reaches this once in so many audits at most.
PROOF = 10_000.0
SAME_IDS = 3
_MEASURABLE_SECONDS = 0.02
WIN, NEUTRAL, LOSS = 1.9, 0.8, 0.1


@dataclass(frozen=True)
class Replay:
    original: Exchange
    other: Exchange  # the original's twin, or a near copy of the replay
    replay: Exchange

    def same(self, one: Exchange, other: Exchange) -> bool | None:
        """Whether two replies agree as far as all three go; None if one is too short to say."""
        depth = min(len(e.text_digests) for e in (self.original, self.other, self.replay))
        return one.text_digests[depth - 1] == other.text_digests[depth - 1] if depth else None

    @property
    def repeats(self) -> bool | None:
        return self.same(self.replay, self.original)


class Replays:
    def __init__(self, history: History, route: Route, probe: str, later: bool = False) -> None:
        sampled, greedy = (late(name) if later else name for name in (SAMPLED, GREEDY))
        self.sampled = list(_whole(history.trials(route, probe, sampled), Step.CONTROL))
        self.greedy = list(_whole(history.trials(route, probe, greedy), Step.FRESH))
        discoveries = [e.seconds for e in history.exchanges(route, Step.DISCOVER) if e.ok]
        self._floor = min(discoveries, default=0.0)

    @property
    def same_ids(self) -> int:
        """Replays that bore the first reply's id, on an endpoint whose ids name one reply."""
        trials = self.sampled + self.greedy
        starts: defaultdict[str | None, set[str]] = defaultdict(set)
        for e in (e for t in trials for e in (t.original, t.other, t.replay)):
            starts[e.id_digest].update(e.text_digests[:1])
        # An id that is constant, or is the time of day, also comes back for unrelated prompts.
        originals = {t.original.id_digest for t in trials}
        if len(originals) < len(trials) or any(len(texts) > 1 for texts in starts.values()):
            return 0
        firsts = [t.original for t in trials] + [t.other for t in self.sampled]
        return len({t.replay.id_digest for t in trials} & {e.id_digest for e in firsts} - {None})

    @property
    def evidence_of_text(self) -> float:
        """Of three sampled replies with one odd, the replay is the odd one a third of the time."""

        def payoff(trial: Replay) -> float:
            twins_agree = trial.same(trial.original, trial.other)
            copied = trial.repeats or trial.same(trial.replay, trial.other)
            if twins_agree is None or twins_agree == copied:
                return NEUTRAL
            return 1.45 if copied else LOSS

        return prod(map(payoff, self.sampled))

    @property
    def evidence_of_time(self) -> float:
        """A replay and its near copy go in random order, so each is as likely to be the quicker."""

        def payoff(trial: Replay) -> float:
            if self._skips_generation(trial.replay, trial.other) and trial.repeats is not False:
                return WIN
            return LOSS if self._skips_generation(trial.other, trial.replay) else NEUTRAL

        return prod(map(payoff, self.greedy))

    @property
    def suspicious(self) -> bool:
        return bool(self.same_ids) or max(self.evidence_of_text, self.evidence_of_time) >= 1

    @property
    def varied(self) -> int:
        """Sampled replays that differed from both first replies: the control for the text."""
        return sum(t.repeats is False and not t.same(t.replay, t.other) for t in self.sampled)

    @property
    def timed(self) -> bool:
        """Whether generating takes long enough to be missed: the control for the time."""
        least = max(_MEASURABLE_SECONDS, 0.5 * self._floor)
        return bool(self.greedy) and all(
            t.original.seconds - self._floor > least for t in self.greedy
        )

    def _skips_generation(self, one: Exchange, other: Exchange) -> bool:
        saved = other.seconds - one.seconds
        return saved > max(_MEASURABLE_SECONDS / 2, 0.5 * (other.seconds - self._floor))


def _whole(trials: Sequence[Sequence[Exchange]], other: Step) -> Iterator[Replay]:
    for trial in trials:
        # Greedy trials are timed, and a retry can be served its own lost attempt's reply.
        timed = other is Step.FRESH
        by_step = {e.step: e for e in trial if e.ok and not (timed and e.lost_attempts)}
        if by_step.keys() >= {Step.WARM, other, Step.REPLAY}:
            yield Replay(by_step[Step.WARM], by_step[other], by_step[Step.REPLAY])
