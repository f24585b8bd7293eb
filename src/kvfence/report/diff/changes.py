"""Sorts each pair of outcomes into what a release gate asks about."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from kvfence.errors import InputError
from kvfence.findings import ExitStatus, Severity, Verdict
from kvfence.report.diff.outcomes import PlaceResult, ResultIndex, Status
from kvfence.report.diff.pairing import pairs, renamed
from kvfence.report.saved import Run

_SETTINGS = ("url", "model", "context_length", "salted", "disruptive", "design", "stress")


class ChangeKind(StrEnum):
    NEWLY_FAILING = "newly_failing"
    NO_LONGER_TESTED = "no_longer_tested"
    FIXED = "fixed"
    STILL_FAILING = "still_failing"


@dataclass(frozen=True)
class Change:
    id: str | None  # None if it is about a whole node or result, not one rule
    reason: str
    old: Status = Status.ABSENT
    new: Status = Status.ABSENT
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
    changes: dict[ChangeKind, list[Change]]
    settings: dict[str, tuple[str, str]]  # those that differ, old and new

    @property
    def exit_status(self) -> ExitStatus:
        if self.changes[ChangeKind.NEWLY_FAILING]:
            return ExitStatus.FAILED
        return (
            ExitStatus.INCONCLUSIVE
            if self.changes[ChangeKind.NO_LONGER_TESTED]
            else ExitStatus.CLEAN
        )


def compare(old: Run, new: Run) -> Diff:
    if old.command != new.command:
        raise InputError(
            f"{old.name} is from {old.command[:40]} and {new.name} is from {new.command[:40]}:"
            " give two results of the same command"
        )
    before, after = ResultIndex(old), ResultIndex(new)
    changes: dict[ChangeKind, list[Change]] = {kind: [] for kind in ChangeKind}
    places: dict[tuple[ChangeKind, Change], list[str]] = defaultdict(list)
    for rule in {**after.rules, **before.rules}:
        for place, kind, change in _of_rule(rule, before, after):
            places[kind, change].append(place)
    for (kind, change), names in places.items():
        changes[kind].append(replace(change, places=tuple(names)))
    for group in changes.values():
        group.sort(key=lambda change: list(Severity).index(change.severity or Severity.INFO))
    changes[ChangeKind.NO_LONGER_TESTED][:0] = [
        *_nothing_tested(new),
        *_dropped_nodes(before, after),
    ]
    settings = _differing_settings(old.report.target, new.report.target)
    for key in ("salted", "design"):  # a pass under another of these says nothing of the old run
        if key in settings:
            summary = f"The two results differ in --{key}, so they test different things."
            changes[ChangeKind.NO_LONGER_TESTED].append(Change(None, "other-test", summary=summary))
    return Diff(new.command, changes, settings)


def _differing_settings(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[str, str]]:
    both = {key: (str(old.get(key)), str(new.get(key))) for key in _SETTINGS}
    return {key: (was, now) for key, (was, now) in both.items() if was != now}


def _of_rule(
    rule: str, before: ResultIndex, after: ResultIndex
) -> Iterator[tuple[str, ChangeKind, Change]]:
    failed = any(before.at(rule, place).failures for place in before.rules.get(rule, ()))
    for was, now in pairs(rule, before, after):
        if was and not now and was.place in before.nodes and not was.failures:
            continue  # a dropped node is told once, not for each rule that it passed
        place = next(outcome.place for outcome in (now, was) if outcome)
        old, new = (
            was or PlaceResult(place, Status.ABSENT),
            now or PlaceResult(place, Status.ABSENT),
        )
        if not (sorted_as := _failure(old, new, failed) if new.failures else _other(old, new)):
            continue
        kind, reason = sorted_as
        added = sorted(new.faults - old.faults) if old.failures else []
        # With no finding in the new result, the old one says what was wrong.
        summary = new.summary or (old.summary if old.state is not Status.PASS else "")
        sides = old.state, new.state, old.severity, new.severity
        yield place, kind, Change(rule, reason, *sides, tuple(added), summary, new.remedy)


def _failure(old: PlaceResult, new: PlaceResult, failed_elsewhere: bool) -> tuple[ChangeKind, str]:
    if old.state is Status.WAIVED:
        return ChangeKind.NEWLY_FAILING, "no-longer-waived"
    if not old.failures:
        return ChangeKind.NEWLY_FAILING, "spread" if failed_elsewhere else "new"
    if new.rank < old.rank:
        return ChangeKind.NEWLY_FAILING, "more-severe"
    if new.faults - old.faults or new.failures > old.failures:
        return ChangeKind.NEWLY_FAILING, "more-faults"
    return ChangeKind.STILL_FAILING, "less-severe" if new.rank > old.rank else "same"


def _other(old: PlaceResult, new: PlaceResult) -> tuple[ChangeKind, str] | None:
    match new.state:
        case Status.PASS:
            return (ChangeKind.FIXED, "passes") if old.severity else None
        case Status.WAIVED:
            lost = old.state is not Status.WAIVED or new.rank < old.rank
        case Status.INCONCLUSIVE:
            lost = old.state is not Status.INCONCLUSIVE
        case _:
            lost = old.state not in (Status.SKIPPED, Status.ABSENT)
    reason = "gone" if new.state is Status.ABSENT else new.state.value
    return (ChangeKind.NO_LONGER_TESTED, reason) if lost else None


def _dropped_nodes(before: ResultIndex, after: ResultIndex) -> Iterator[Change]:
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
