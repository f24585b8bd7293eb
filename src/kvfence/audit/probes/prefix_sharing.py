"""`prefix-sharing`: one account must not hit a prefix that another has cached."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

from kvfence.audit.coverage import Doubt, doubt_about_ending, doubt_about_failure
from kvfence.audit.history import History
from kvfence.audit.probes.probe import Phase, Probe
from kvfence.audit.records import Step
from kvfence.audit.sharing import grain, verdicts
from kvfence.audit.sharing.experiment import Experiment
from kvfence.audit.sharing.tally import STRICT, Case, Tally
from kvfence.audit.sharing.trial import looks_hit, whole_trials
from kvfence.audit.visit import Visit
from kvfence.findings import Finding, Severity, Verdict
from kvfence.wire.messages import Ending, Route

ID = "prefix-sharing"
# Three tell an organisation's cache from everyone's.
MAX_ACCOUNTS = 3
_GRAIN = "grain"


def cases(accounts: int) -> dict[tuple[int, int], Case]:
    pairs = list(combinations(range(min(accounts, MAX_ACCOUNTS)), 2))
    siblings = len(pairs) + 1  # with the long prompts
    return {
        (a, b): Case(ID, f"{a}-{b}", (ID, f"{a}-{b} control"), STRICT, siblings) for a, b in pairs
    }


def _long_case(accounts: int) -> Case:
    return Case(ID, "long", (ID, "long control"), STRICT, cases(accounts)[0, 1].siblings)


async def send(visit: Visit) -> None:
    if not (experiment := await visit.experiment()):
        return
    accounts, shared = visit.runner.options.accounts, 0
    for (one, other), case in cases(len(accounts)).items():
        if shared == 2:
            return  # the first account shares with both of the others
        tally = await experiment.compare(case, accounts[one], accounts[other])
        shared += bool(tally.shared_by)
        if tally.shared_by and not visit.runner.history.trials(visit.route, ID, _GRAIN):
            await _measure_grain(visit, experiment, tally)
    history, case = visit.runner.history, _long_case(len(accounts))
    if not shared and Tally(history, visit.route, cases(len(accounts))[0, 1]).isolated:
        await experiment.compare_long(case, accounts[0], accounts[1])
        if (tally := Tally(history, visit.route, case)).shared_by:
            await _measure_grain(visit, experiment, tally)
    experiment.economise()


async def _measure_grain(visit: Visit, experiment: Experiment, tally: Tally) -> None:
    runner, setting = visit.runner, experiment.setting
    by_name = {account.name: account for account in runner.options.accounts}
    found = (tally.hits or tally.cross)[0]
    accounts = by_name[found.owner], by_name[found.reader]
    if tally.shared_by == "counts":
        cuts = [setting.words - short for short in grain.CUTS if short < setting.words]
        await experiment.sender.cuts(runner.label(ID, _GRAIN), *accounts, setting, cuts)
        return
    for _ in range(len(tally.cross) // 2):
        extra = whole_trials(runner.history.trials(visit.route, ID, _GRAIN))
        if grain.prefixes_match(tally.cross + extra):
            return
        await experiment.sender.trial(runner.label(ID, _GRAIN), *accounts, setting, Step.PREFIX)


def judge(history: History, route: Route) -> Finding:
    names = history.header.accounts
    tallies = {
        (names[a], names[b]): Tally(history, route, case)
        for (a, b), case in cases(len(names)).items()
    }
    long, scope = Tally(history, route, _long_case(len(names))), _scope(list(tallies.values()))
    if any(map(looks_hit, long.cross)) and not long.isolated:
        tallies[names[0], names[1]], scope = long, None
    shared = {pair: tally for pair, tally in tallies.items() if tally.shared_by}
    undecided = [t for t in tallies.values() if not (t.shared_by or t.isolated)]
    first = next(iter([*shared.values(), *undecided, *tallies.values()]))
    evidence: dict[str, Any] = first.evidence | {
        "scope": scope,
        "account_pairs": [
            {"accounts": list(pair), "shared": tally.evidence["shared"]}
            for pair, tally in tallies.items()
        ],
    }
    untested = [f"accounts after the first {MAX_ACCOUNTS}"] if len(names) > MAX_ACCOUNTS else []
    if shared:
        return _failure(history, route, first, list(shared), evidence, untested)
    if undecided:
        return PROBE.doubt(route, verdicts.doubt_about(history, route, first), evidence, untested)
    if doubt := doubt_about_ending(history, ID, route) or _doubt_about_long(history, route, long):
        return PROBE.doubt(route, doubt, evidence, untested)
    if not first.telling_clocks:
        untested.append("timing, which did not show even an account's own hits")
    longest = max(trial.candidate.sent_tokens for trial in first.cross + long.cross)
    untested.append(f"prompts over {longest:,} tokens")
    untested.append("workers and cache tiers that these requests did not reach")
    summary = verdicts.how_isolated(first)
    return PROBE.finding(route, Verdict.PASS, summary, evidence, untested=untested)


def _doubt_about_long(history: History, route: Route, long: Tally) -> Doubt | None:
    """A long prompt may be refused, but one that hangs or breaks leaves its length untested."""
    sent = verdicts.exchanges_of(history, route, ID, long.case.name)
    failed = doubt_about_failure(e for e in sent if e.ending is not Ending.REFUSED)
    if long.isolated or not failed:
        return None
    return Doubt(
        f"Shorter prompts showed no sharing. {failed.summary}",
        "Run `length-boundary`, or give a --context-length that the endpoint can serve.",
    )


def _scope(tallies: Sequence[Tally]) -> str | None:
    """Who shares one cache, as far as these accounts show."""
    shared = sum(bool(tally.shared_by) for tally in tallies)
    isolated = sum(tally.isolated for tally in tallies)
    if isolated == len(tallies):
        return "account"
    if shared and isolated:
        return "organisation"
    return "global" if shared >= 2 else None


def _failure(
    history: History,
    route: Route,
    tally: Tally,
    pairs: list[tuple[str, str]],
    evidence: dict[str, Any],
    untested: list[str],
) -> Finding:
    sentences = [verdicts.how_shared(tally)]
    extra = history.trials(route, ID, _GRAIN)
    found = grain.grain_of(tally.cross + whole_trials(extra), [e for t in extra for e in t])
    if found.kind != "whole-prompt" or not history.unfinished(ID, route):
        evidence |= {"granularity": found.kind, "granularity_tokens": found.tokens}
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
        else "Give each customer a cache_salt of their own, set by your proxy and never by the"
        " caller, or turn the prefix cache off. If you are the buyer, ask the provider to."
    )
    summary = " ".join(sentences)
    return PROBE.finding(route, Verdict.FAIL, summary, evidence, remedy, untested, severity)


PROBE = Probe(ID, Severity.HIGH, 2, send, judge, Phase.CACHE, tuple(Route))
