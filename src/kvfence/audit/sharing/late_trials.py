"""A comparison's trials again, with a wait between the owner's requests and the reader's."""

from dataclasses import replace
from statistics import median

from kvfence.audit.history import History
from kvfence.audit.inconclusive import Inconclusive, stopped_early, unanswered
from kvfence.audit.late_reads import LEAST_TRIALS, LateSeries, Read, late
from kvfence.audit.route_profile import RouteProfile
from kvfence.audit.runner import Runner
from kvfence.audit.sharing import verdicts
from kvfence.audit.sharing.read_rows import ReadRows
from kvfence.audit.sharing.trial import whole_trials
from kvfence.audit.sharing.trial_counts import TrialCase, TrialCounts
from kvfence.audit.sharing.trial_sender import PLAIN, TrialSender, TrialSize, Variation
from kvfence.stats.hits import LEAST_SAVING_SECONDS
from kvfence.wire.account import Account
from kvfence.wire.messages import Route

_ALPHA_SHARE = 10  # late trials add a tenth to a probe's false-alarm rate
# A slower tier saves less than the first does. Both are shares: of that saving, and of a miss.
_TIER_SAVING, _LEAST_SAVING = 0.3, 0.02


def late_counts(history: History, route: Route, case: TrialCase) -> TrialCounts:
    siblings = _ALPHA_SHARE * case.siblings
    return TrialCounts(history, route, replace(case, name=late(case.name), siblings=siblings))


async def start(
    runner: Runner,
    profile: RouteProfile,
    case: TrialCase,
    accounts: tuple[Account, Account],
    variation: Variation = PLAIN,
    least: int = LEAST_TRIALS,
    size: TrialSize | None = None,
    each_worker: bool = False,
) -> None:
    """Begin a case's late trials, at the size of its last trial or else `size`. Only once."""
    history, route = runner.history, profile.route
    early, counts = TrialCounts(history, route, case), late_counts(history, route, case)
    if early.cross and accounts[0] is not accounts[1]:
        size = TrialSize(early.cross[-1].candidate.aim, len(early.cross[-1].warms))
    if not size or counts.case.name in history.cases(route, case.probe):
        return
    sender, chosen = TrialSender(runner, profile), size
    # Only a balancer makes a prompt need more than one warming.
    rows = ReadRows(runner.options.workers) if each_worker and size.warming > 1 else None

    async def plant(number: int) -> Read | None:
        owner, reader = accounts[::-1] if number % 2 else accounts
        label = runner.label(case.probe, counts.case.name)
        return await sender.plant(label, owner, reader, chosen, variation, rows)

    def proven() -> bool:
        counts.update()
        return bool(counts.shared_by)

    def unsettled() -> bool:
        return accounts[0] is not accounts[1] and _unsettled(counts)

    # An account's hit on its own prompt is no reason to stop looking for another's.
    series = LateSeries((case.probe, route, accounts[0] is accounts[1]), plant, proven, unsettled)
    # Where noise made the comparison long, a few late trials would show little.
    noisy = len(early.cross) // 2 if early.isolated and early.sensitive_clocks else 0
    await runner.late.start(series, max(least, noisy, rows.workers if rows else 0))


def how_shared(counts: TrialCounts) -> str:
    delay = counts.history.header.cache_delay
    return f"{verdicts.how_shared(counts)} It showed in reads {delay:g} s or more after the write."


def why_unclear(counts: TrialCounts) -> Inconclusive | None:
    """Why late trials that prove no sharing do not clear their case either."""
    history, route, case = counts.history, counts.route, counts.case
    if history.header.cache_delay is None or not _unsettled(counts):
        return None
    if why := stopped_early(history, case.probe, route):
        return why
    if len(counts.cross) < LEAST_TRIALS:
        return unanswered(history.sent(route, case.probe, case.name)) or Inconclusive(
            "The late reads were not made.", "Run the audit to its end."
        )
    return Inconclusive(
        f"Of {len(counts.cross)} prompts that another account sent"
        f" {history.header.cache_delay:g} s later, some looked like hits, too few to be sure.",
        "Run the audit again at a quiet time, with a longer --cache-delay.",
    )


def _unsettled(counts: TrialCounts) -> bool:
    """Whether there are too few trials, or they look like hits. A guide, not a test."""
    if len(counts.cross) < LEAST_TRIALS or counts.suspicious:
        return True
    return any(4 * _lead(counts, clock) > len(counts.cross) for clock in counts.clocks)


def _lead(counts: TrialCounts, clock: str) -> int:
    """How many more trials were quicker by a hit's saving than were slower by as much."""
    controls = whole_trials(counts.history.trials(counts.route, *counts.case.control))
    own = [trial.times[clock] for trial in controls if clock in trial.times]
    saved = median([1 - hit / miss for hit, miss in own if miss] or [0.0])
    share, lead = max(_LEAST_SAVING, _TIER_SAVING * saved), 0
    # A template that was evicted during the wait slows whichever request comes first.
    even = (t for t in counts.cross if t.candidate.cached_tokens == t.fresh.cached_tokens)
    for hit, miss in (trial.times[clock] for trial in even if clock in trial.times):
        if abs(miss - hit) > max(LEAST_SAVING_SECONDS, share * max(hit, miss)):
            lead += 1 if hit < miss else -1
    return lead
