"""`prefix-sharing`: one account must not hit a prefix that another has cached."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import TypedDict

from kvfence.audit.evidence import Coverage, TrialEvidence
from kvfence.audit.history import History
from kvfence.audit.inconclusive import Inconclusive, stopped_early, unanswered
from kvfence.audit.late_reads import LEAST_TRIALS, coverage, how_covered, late, not_covered
from kvfence.audit.probes.probe import Probe, Sizes, Stages
from kvfence.audit.records import Step
from kvfence.audit.route_session import RouteSession
from kvfence.audit.sharing import granularity, late_trials, verdicts
from kvfence.audit.sharing.experiment import CacheExperiment
from kvfence.audit.sharing.trial import looks_hit, whole_trials
from kvfence.audit.sharing.trial_counts import CALIBRATION, STRICT, TrialCase, TrialCounts
from kvfence.audit.sharing.trial_sender import TrialSize
from kvfence.catalog.explanations import Explanation
from kvfence.findings import Finding, Severity, Verdict
from kvfence.wire.messages import Ending, Route

ID = "prefix-sharing"
# Three tell an organisation's cache from everyone's.
MAX_ACCOUNTS = 3
_GRANULARITY = "grain"
_PLANNED_ROUNDS = 14  # what a comparison takes when counts and timing are clean
_LATE_TRIALS = 8


class AccountPair(TypedDict):
    accounts: list[str]
    shared: bool | None


class SharingEvidence(TrialEvidence):
    scope: str | None
    account_pairs: list[AccountPair]


class Covered(SharingEvidence):
    coverage: Coverage


class Measured(SharingEvidence):
    granularity: str
    granularity_tokens: int | None


def cases(accounts: int) -> dict[tuple[int, int], TrialCase]:
    pairs = list(combinations(range(min(accounts, MAX_ACCOUNTS)), 2))
    siblings = len(pairs) + 1  # with the long prompts
    return {
        (a, b): TrialCase(ID, f"{a}-{b}", (ID, f"{a}-{b} control"), STRICT, siblings)
        for a, b in pairs
    }


def _long_case(accounts: int) -> TrialCase:
    return TrialCase(ID, "long", (ID, "long control"), STRICT, cases(accounts)[0, 1].siblings)


def plan(size: Sizes) -> Stages:
    pairs = len(cases(len(size.options.accounts)))
    # At the largest size, which the trials climb to where timing shows no hit.
    yield "hits and misses", size.cached[-1:] * len(size.trials(1 + 2 * _PLANNED_ROUNDS * pairs))
    if len(size.cached) > 1:
        yield "a long prompt each way", size.cached[-1:] * len(size.trials(2))
        yield "late reads of long prompts", size.cached[-1:] * len(size.trials(LEAST_TRIALS))
    yield "late reads", size.trials(_LATE_TRIALS * pairs)


async def send(session: RouteSession) -> None:
    if not (experiment := await session.experiment()):
        await start_late(session)
        return
    accounts, shared = session.runner.options.accounts, 0
    for (one, other), case in cases(len(accounts)).items():
        if shared == 2:
            return  # the first account shares with both of the others
        counts = await experiment.compare(case, accounts[one], accounts[other])
        shared += bool(counts.shared_by)
        if counts.shared_by and not session.runner.history.trials(session.route, ID, _GRANULARITY):
            await _measure_granularity(experiment, counts)
    history, case = session.runner.history, _long_case(len(accounts))
    if not shared and TrialCounts(history, session.route, cases(len(accounts))[0, 1]).isolated:
        await experiment.compare_long(case, accounts[0], accounts[1])
        if (counts := TrialCounts(history, session.route, case)).shared_by:
            shared += 1
            await _measure_granularity(experiment, counts)
        elif _why_long_unclear(counts):
            return
        else:
            await late_trials.start(
                session.runner, session.profile, case, (accounts[0], accounts[1])
            )
    if not shared:
        await start_late(session)
    experiment.economise()


async def start_late(session: RouteSession, pairs: int | None = None) -> None:
    """Begin the late trials with plain requests, for the first so many pairs of accounts.

    Where no cache was seen, they use the longest prompt that was answered, and an account's own
    is read late too.
    """
    runner, profile, accounts = session.runner, session.profile, session.runner.options.accounts
    by_pair, least, size = cases(len(accounts)), _LATE_TRIALS, None
    experiment = await session.experiment()
    tried = whole_trials(runner.history.trials(session.route, *CALIBRATION))
    if experiment:
        # Not its setting, which may be a size that the endpoint has yet to answer.
        size = TrialSize(tried[-1].candidate.aim, len(tried[-1].warms))
    elif tried:
        least, size = 2 * LEAST_TRIALS, TrialSize(max(t.candidate.aim for t in tried), 1)
        own = replace(by_pair[0, 1], name=CALIBRATION[1])
        await late_trials.start(runner, profile, own, (accounts[0], accounts[0]), size=size)
    for (one, other), case in list(by_pair.items())[:pairs]:
        pair = accounts[one], accounts[other]
        await late_trials.start(
            runner, profile, case, pair, least=least, size=size, each_worker=True
        )


async def _measure_granularity(experiment: CacheExperiment, counts: TrialCounts) -> None:
    runner, route, setting = experiment.runner, experiment.profile.route, experiment.setting
    by_name = {account.name: account for account in runner.options.accounts}
    found = (counts.hits or counts.cross)[0]
    accounts = by_name[found.owner], by_name[found.reader]
    if counts.shared_by == "counts":
        cuts = [setting.words - short for short in granularity.CUTS if short < setting.words]
        await experiment.sender.cuts(runner.label(ID, _GRANULARITY), *accounts, setting, cuts)
        return
    for _ in range(len(counts.cross) // 2):
        extra = whole_trials(runner.history.trials(route, ID, _GRANULARITY))
        if granularity.prefixes_match(counts.cross + extra):
            return
        await experiment.sender.trial(
            runner.label(ID, _GRANULARITY), *accounts, setting, Step.PREFIX
        )


def judge(history: History, route: Route) -> Finding:
    names = history.header.accounts
    by_pair = {
        (names[a], names[b]): TrialCounts(history, route, case)
        for (a, b), case in cases(len(names)).items()
    }
    long = TrialCounts(history, route, _long_case(len(names)))
    later = {pair: late_trials.late_counts(history, route, c.case) for pair, c in by_pair.items()}
    late_long = late_trials.late_counts(history, route, long.case)
    by_pair |= {pair: counts for pair, counts in later.items() if counts.shared_by}
    scope = _scope(list(by_pair.values()))
    if any(map(looks_hit, long.cross)) and not long.isolated:
        by_pair[names[0], names[1]], scope = long, None
    if late_long.shared_by and not any(counts.shared_by for counts in by_pair.values()):
        by_pair[names[0], names[1]], scope = late_long, None
    shared = {pair: counts for pair, counts in by_pair.items() if counts.shared_by}
    undecided = [t for t in by_pair.values() if not (t.shared_by or t.isolated)]
    first = next(iter([*shared.values(), *undecided, *by_pair.values()]))
    evidence: SharingEvidence = {
        **first.evidence,
        "scope": scope,
        "account_pairs": [
            {"accounts": list(pair), "shared": counts.evidence["shared"]}
            for pair, counts in by_pair.items()
        ],
    }
    untested = [f"accounts after the first {MAX_ACCOUNTS}"] if len(names) > MAX_ACCOUNTS else []
    if shared:
        return _failure(first, list(shared), evidence, untested)
    if undecided:
        return PROBE.inconclusive(route, verdicts.why_undecided(first), evidence, untested)
    if why := stopped_early(history, ID, route) or _why_long_unclear(long):
        return PROBE.inconclusive(route, why, evidence, untested)
    for counts in [*later.values(), *([late_long] if long.cross else [])]:
        if why := late_trials.why_unclear(counts):
            return PROBE.inconclusive(route, why, evidence, untested)
    if not first.sensitive_clocks:
        untested.append("timing, which did not show even an account's own hits")
    longest = max(trial.candidate.sent_tokens for trial in first.cross + long.cross)
    untested.append(f"prompts over {longest:,} tokens")
    untested.append("workers and cache tiers that these requests did not reach")
    workers = min(len(counts.cross[-1].warms) for counts in by_pair.values())
    covered = verdicts.with_saving(coverage(history, workers), by_pair.values())
    passed: Covered = {**evidence, "coverage": covered}
    untested.append(not_covered(covered))
    summary = f"{verdicts.how_isolated(first)} {verdicts.how_timed(covered)} {how_covered(covered)}"
    return PROBE.finding(route, Verdict.PASS, summary, passed, untested)


def _why_long_unclear(long: TrialCounts) -> Inconclusive | None:
    """A long prompt may be refused, but one that hangs or breaks leaves its length untested."""
    sent = long.history.sent(long.route, ID, long.case.name)
    failed = unanswered(e for e in sent if e.ending is not Ending.REFUSED)
    if long.isolated or not failed:
        return None
    return Inconclusive(
        f"Shorter prompts showed no sharing. {failed.summary}",
        "Run `length-boundary`, or give a --context-length that the endpoint can serve.",
    )


def _scope(by_pair: Sequence[TrialCounts]) -> str | None:
    """Who shares one cache, as far as these accounts show."""
    shared = sum(bool(counts.shared_by) for counts in by_pair)
    isolated = sum(counts.isolated for counts in by_pair)
    if isolated == len(by_pair):
        return "account"
    if shared and isolated:
        return "organisation"
    return "global" if shared >= 2 else None


def _failure(
    counts: TrialCounts,
    pairs: list[tuple[str, str]],
    evidence: SharingEvidence,
    untested: list[str],
) -> Finding:
    history, route = counts.history, counts.route
    is_late = counts.case.name.startswith(late(""))
    sentences = [(late_trials if is_late else verdicts).how_shared(counts)]
    trials = counts.cross + whole_trials(history.trials(route, ID, _GRANULARITY))
    found = granularity.granularity_of(trials, history.sent(route, ID, _GRANULARITY))
    if not is_late and (found.kind != "whole-prompt" or not history.unfinished(ID, route)):
        measured: Measured = {
            **evidence,
            "granularity": found.kind,
            "granularity_tokens": found.tokens,
        }
        evidence = measured
        sentences.append(str(found))
    severity = Severity.HIGH
    match evidence["scope"]:
        case "organisation":
            severity = Severity.MEDIUM
            sentences.append(
                f"Accounts {' and '.join(pairs[0])} share a cache that the third does not, as an"
                " organisation's would."
            )
        case "global":
            sentences.append("All three accounts share one cache.")
        case _:
            untested.append("whether other organisations share it too (give a third account)")
    remedy = (
        "The salt is lost between this route and the cache. Close the route, or upgrade the router"
        " or engine that drops cache_salt."
        if history.header.salted
        else ""
    )
    summary = " ".join(sentences)
    return PROBE.finding(route, Verdict.FAIL, summary, evidence, untested, remedy, severity)


PROBE = Probe[SharingEvidence](
    id=ID,
    severity=Severity.HIGH,
    plan=plan,
    send=send,
    judge=judge,
    routes=tuple(Route),
    explanation=Explanation(
        title="One account hits another's cached prefix, by token counts or by timing",
        text="""
        Account A sends a random prompt, so that it is cached. Account B then sends that prompt and
        a new one, and their cached-token counts and latencies are compared. An external cache tier
        may keep only long prompts, so before a pass one trial runs each way at the largest size
        that fits, with a full comparison if either looks like a hit.

        Before a pass, eight more prompts and two long ones are [read
        late](../guides/audit.md#caches-that-are-written-late). Behind a balancer that goes round,
        these reach each of `--workers` (8), or of a number that divides it, so the counts show one
        worker that shares its cache. Six long prompts are read late before a report of no cache.

        A failure gives `evidence.granularity`: `token` (a prompt can be worked out), `block`,
        `whole-prompt` (a guess can only be confirmed), or `prefix` if timing cannot measure it. A
        third account gives `evidence.scope`: `account`, `organisation` (two of three share;
        severity medium) or `global`.

        **Costs** about 85 requests and 15,000 tokens to pass, plus up to 56,000 for the long
        trials. A quick engine needs longer prompts, and so about 80,000 more tokens. Failing takes
        about 20 requests by counts (33 if only one direction shares) or 130 by timing. Noisy timing
        costs more, up to the ceiling that `--dry-run` shows.

        **Cannot see** an uncounted hit that saves less than a pass states; workers or tiers that
        it did not reach, as when a balancer pins each key to a worker; or a cache that starts above
        4,608 tokens or is written later than `--cache-delay`.
        """,
        remedy="""
        Give each customer a cache_salt of their own, set by your proxy and never by the caller, or
        turn the prefix cache off. If you are the buyer, ask the provider to.
        """,
        controls=("AIS-05", "AIS-14", "DSP-07", "DSP-17", "I&S-06", "STA-16"),
        threats=("shared-prefix-cache",),
        questions=("prefix-caches",),
        clauses=("isolation",),
        order=30,
    ),
)
