"""Sorts each pair of outcomes into what a release gate asks about."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from kvfence.errors import InputError
from kvfence.findings import ExitStatus, Severity, Verdict
from kvfence.report.diff.outcomes import Outcome, Outcomes, State
from kvfence.report.diff.pairing import pairs, renamed
from kvfence.report.saved import Run

_SETTINGS = ("url", "model", "context_length", "salted", "disruptive", "design", "stress")


class Kind(StrEnum):
    NEWLY_FAILING = "newly_failing"
    NO_LONGER_TESTED = "no_longer_tested"
    FIXED = "fixed"
    STILL_FAILING = "still_failing"


@dataclass(frozen=True)
class Change:
    id: str | None  # None if it is about a whole node or result, not one rule
    reason: str
    old: State = State.ABSENT
    new: State = State.ABSENT
    old_severity: Severity | None = None
    new_severity: Severity | None = None
    added: tuple[str, ...] = ()
    summary: str = ""
    remedy: str = ""
    places: tuple[str, ...] = ()

    @property
    def severity(self) -> Severity | None:
        return self.new_severity or self.old_severity


@dataclass(frozen=True)
class Diff:
    command: str
    changes: dict[Kind, list[Change]]
    settings: dict[str, tuple[str, str]]  # those that differ, old and new

    @property
    def exit_status(self) -> ExitStatus:
        if self.changes[Kind.NEWLY_FAILING]:
            return ExitStatus.FAILED
        return ExitStatus.INCONCLUSIVE if self.changes[Kind.NO_LONGER_TESTED] else ExitStatus.CLEAN


def compare(old: Run, new: Run) -> Diff:
    if old.command != new.command:
        raise InputError(
            f"{old.name} is from {old.command[:40]} and {new.name} is from {new.command[:40]}:"
            " give two results of the same command"
        )
    before, after = Outcomes(old), Outcomes(new)
    changes: dict[Kind, list[Change]] = {kind: [] for kind in Kind}
    places: dict[tuple[Kind, Change], list[str]] = defaultdict(list)
    for rule in {**after.rules, **before.rules}:
        for place, kind, change in _of_rule(rule, before, after):
            places[kind, change].append(place)
    for (kind, change), names in places.items():
        changes[kind].append(replace(change, places=tuple(names)))
    for group in changes.values():
        group.sort(key=lambda change: list(Severity).index(change.severity or Severity.INFO))
    changes[Kind.NO_LONGER_TESTED][:0] = [*_nothing_tested(new), *_dropped_nodes(before, after)]
    settings = _differing_settings(old.report.target, new.report.target)
    for key in ("salted", "design"):  # a pass under another of these says nothing of the old run
        if key in settings:
            summary = f"The two results differ in --{key}, so they test different things."
            changes[Kind.NO_LONGER_TESTED].append(Change(None, "other-test", summary=summary))
    return Diff(new.command, changes, settings)


def _differing_settings(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[str, str]]:
    both = {key: (str(old.get(key)), str(new.get(key))) for key in _SETTINGS}
    return {key: (was, now) for key, (was, now) in both.items() if was != now}


def _of_rule(rule: str, before: Outcomes, after: Outcomes) -> Iterator[tuple[str, Kind, Change]]:
    failed = any(before.at(rule, place).failures for place in before.rules.get(rule, ()))
    for was, now in pairs(rule, before, after):
        if was and not now and was.place in before.nodes and not was.failures:
            continue  # a dropped node is told once, not for each rule that it passed
        place = next(outcome.place for outcome in (now, was) if outcome)
        old, new = was or Outcome(place, State.ABSENT), now or Outcome(place, State.ABSENT)
        if not (sorted_as := _failure(old, new, failed) if new.failures else _other(old, new)):
            continue
        kind, reason = sorted_as
        added = sorted(new.faults - old.faults) if old.failures else []
        # With no finding in the new result, the old one says what was wrong.
        summary = new.summary or (old.summary if old.state is not State.PASS else "")
        sides = old.state, new.state, old.severity, new.severity
        yield place, kind, Change(rule, reason, *sides, tuple(added), summary, new.remedy)


def _failure(old: Outcome, new: Outcome, failed_elsewhere: bool) -> tuple[Kind, str]:
    if old.state is State.WAIVED:
        return Kind.NEWLY_FAILING, "no-longer-waived"
    if not old.failures:
        return Kind.NEWLY_FAILING, "spread" if failed_elsewhere else "new"
    if new.rank < old.rank:
        return Kind.NEWLY_FAILING, "more-severe"
    if new.faults - old.faults or new.failures > old.failures:
        return Kind.NEWLY_FAILING, "more-faults"
    return Kind.STILL_FAILING, "less-severe" if new.rank > old.rank else "same"


def _other(old: Outcome, new: Outcome) -> tuple[Kind, str] | None:
    match new.state:
        case State.PASS:
            return (Kind.FIXED, "passes") if old.severity else None
        case State.WAIVED:
            lost = old.state is not State.WAIVED or new.rank < old.rank
        case State.INCONCLUSIVE:
            lost = old.state is not State.INCONCLUSIVE
        case _:
            lost = old.state not in (State.SKIPPED, State.ABSENT)
    reason = "gone" if new.state is State.ABSENT else new.state.value
    return (Kind.NO_LONGER_TESTED, reason) if lost else None


def _dropped_nodes(before: Outcomes, after: Outcomes) -> Iterator[Change]:
    whole: list[str] = []
    for gone, come in renamed(before, before.nodes, after, after.nodes):
        if not come:
            whole += gone
        elif len(come) < len(gone):
            summary = f"The new result has {len(come):,} in place of these {len(gone):,} nodes."
            yield Change(None, "node-dropped", summary=summary, places=tuple(gone))
    if whole:
        yield Change(None, "node-dropped", summary="Not in the new result.", places=tuple(whole))


def _nothing_tested(run: Run) -> Iterator[Change]:
    if not any(f.verdict in (Verdict.PASS, Verdict.FAIL) for f in run.report.findings):
        yield Change(None, "nothing-tested", summary="The new result has no pass and no failure.")
