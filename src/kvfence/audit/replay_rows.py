"""Replays in rows, for a store of replies that only one worker behind a balancer keeps.

The first account sends one prompt to every worker. The second sends it too, and a control that
a store should not answer. With no store, each is as likely to match the first account's replies.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from kvfence.audit.coverage import tries_for_both_rows
from kvfence.audit.history import History
from kvfence.audit.records import Exchange, Step
from kvfence.audit.replays import GREEDY, LOSS, NEUTRAL, PROOF, SAMPLED, WIN
from kvfence.audit.route_profile import RouteProfile
from kvfence.audit.runner import Runner
from kvfence.wire.messages import Extras, Route

SAMPLED_ROWS, GREEDY_ROWS = (f"{name} rows" for name in (SAMPLED, GREEDY))
STORY_TOKENS = 24
PROOF_TRIALS = 20  # fifteen wins, and a few ties
_MOST_TRIALS = 30


def row_length(workers: int) -> int:
    """Single replays cover a single worker."""
    return tries_for_both_rows(workers) if workers > 1 else 0


def story(words: Sequence[str]) -> str:
    return f"{', '.join(words)}. Go on with an odd story about these: There"


async def send_rows(runner: Runner, profile: RouteProfile, probe: str, case: str) -> None:
    """One trial with no control, and whole ones only for as long as replays match."""
    owner, reader = runner.options.accounts[:2]
    profile = replace(profile, reply_tokens=max(STORY_TOKENS, profile.reply_tokens))
    extras = Extras(temperature=int(case == SAMPLED_ROWS))
    for number in range(_MOST_TRIALS):
        label, prompt = runner.label(probe, case), story(runner.markers.words(8))
        arms = runner.random.sample([Step.REPLAY, Step.CONTROL], 2) if number else [Step.REPLAY]
        # Ids can be compared across prompts, but text cannot: its control asks for a token more.
        control = prompt if case == SAMPLED_ROWS else story(runner.markers.words(8))
        for step in (Step.WARM, *arms):
            for _ in range(row_length(runner.options.workers)):
                exchange = await runner.send(
                    profile,
                    owner if step is Step.WARM else reader,
                    step,
                    control if step is Step.CONTROL else prompt,
                    48 + len(prompt) // 4,
                    max_tokens=profile.reply_tokens + (step is Step.CONTROL),
                    label=label,
                    extras=extras,
                )
                if not exchange.ok:
                    return
        trials = runner.history.trials(profile.route, probe, case)
        if not trials or not _matches(trials[0], Step.REPLAY, case):
            return
        # One tie is allowed, since a row can miss the worker.
        if not NEUTRAL <= _evidence(trials, case) < PROOF:
            return


def evidence_of_rows(history: History, route: Route, probe: str) -> float:
    """A likelihood ratio, as in `Replays`."""
    cases = (SAMPLED_ROWS, GREEDY_ROWS)
    return max(_evidence(history.trials(route, probe, case), case) for case in cases)


def _evidence(trials: Sequence[Sequence[Exchange]], case: str) -> float:
    def payoff(trial: Sequence[Exchange]) -> float:
        lead = _matches(trial, Step.REPLAY, case) - _matches(trial, Step.CONTROL, case)
        return WIN if lead > 0 else LOSS if lead else NEUTRAL

    def whole(trial: Sequence[Exchange]) -> bool:
        steps = [e.step for e in trial if e.ok]
        return steps.count(Step.REPLAY) == steps.count(Step.CONTROL) == steps.count(Step.WARM)

    return prod(map(payoff, filter(whole, trials)))


def _matches(trial: Sequence[Exchange], step: Step, case: str) -> int:
    """How often this row had an id or a sampled text of the first account's."""
    firsts = [e for e in trial if e.step is Step.WARM and e.ok]
    row = [e for e in trial if e.step is step and e.ok]
    ids = {e.id_digest for e in firsts} - {None}
    texts = {e.text_digests[-1] for e in firsts if e.text_digests}
    if case != SAMPLED_ROWS or len(texts) < 2:  # every greedy reply is alike
        texts = set()
    return sum((e.id_digest in ids) + (not texts.isdisjoint(e.text_digests)) for e in row)
