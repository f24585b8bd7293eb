"""A release with a known fault."""

from collections.abc import Iterator
from typing import TypedDict

from packaging.version import Version

from kvfence.catalog.advisories import Advisory, Affected, Catalogue, Condition
from kvfence.catalog.explanations import Explanation
from kvfence.check.facts import Node, Role
from kvfence.check.inventory import Inventory
from kvfence.check.rules.helpers.guard_coverage import NEVER_RUN, GuardCoverage, with_coverage
from kvfence.check.rules.helpers.nodes import NO_ENGINE, PAIR, backend, engines, role, role_unknown
from kvfence.check.rules.helpers.settings import (
    Setting,
    known_version,
    label,
    number,
    setting,
    switch,
    version,
)
from kvfence.check.rules.rule import Fail, Inconclusive, Pass, Result, Rule
from kvfence.findings import Severity


class AdvisoryEvidence(TypedDict):
    version: str
    advisories: list[str]
    fixed: str  # empty if no upgrade helps


def check(inventory: Inventory) -> Iterator[Result]:
    coverages = {id(node): coverage for node, coverage in with_coverage(inventory, *PAIR)}
    for node in engines(inventory):
        yield _judge(node, coverages.get(id(node), GuardCoverage()), inventory.catalogue)


def _judge(node: Node, coverage: GuardCoverage, catalogue: Catalogue) -> Result:
    known, release = known_version(node), version(node)
    if release is None:
        return known.inconclusive(node)
    ours = [advisory for advisory in catalogue.advisories if advisory.program == node.program]
    hits, stopped, doubts = [], [], {}
    for advisory in ours:
        spans = (span for span in advisory.affected if span.covers(release, early=True))
        applies = _decide([_fits(span, node) for span in spans], by=True)
        if applies.unknown:
            doubts[advisory.id] = applies
        elif applies.value and coverage.covered and advisory.guard_stops:
            stopped.append(advisory.id)
        elif applies.value:
            hits.append(advisory)
    if stopped:
        note = f" The guard stops {' and '.join(stopped)}, and no other advisory."
    else:
        note = f" {coverage.why_not}".rstrip() if any(a.guard_stops for a in hits) else ""
    if changed := [advisory.id for advisory in ours if advisory.id in catalogue.changed]:
        note += f" Your catalogue restates {', '.join(changed)}."
    untested = (NEVER_RUN,) if stopped else ()
    if hits:
        fixed = _upgrade(ours, node, release)
        listed = "; ".join(f"{advisory.id} ({advisory.title})" for advisory in hits)
        return Fail(
            node,
            f"{label(node)} is affected by {listed}.{note}",
            _remedy(hits, fixed, catalogue),
            [known.at],
            min((Severity(advisory.severity) for advisory in hits), key=list(Severity).index),
            (*untested, *(f"{name}, which goes by settings that are unknown" for name in doubts)),
            AdvisoryEvidence(version=str(release), advisories=[a.id for a in hits], fixed=fixed),
        )
    if Version(release.base_version) > (newest := catalogue.newest[str(node.program)]):
        summary = f"{label(node)} is newer than the catalogue, which ends at {newest}."
        remedy = (
            "Upgrade kvfence, or give a newer catalogue with --advisories. If the number came from "
            "--engine-version, check it."
        )
        return Inconclusive(node, summary, remedy, [known.at])
    if doubts:
        return next(iter(doubts.values())).inconclusive(node)
    summary = f"No advisory in the catalogue of {catalogue.date} affects {label(node)}.{note}"
    return Pass(node, summary, untested=untested)


def _upgrade(ours: list[Advisory], node: Node, release: Version) -> str:
    """The release past every range that fits this set-up, so as not to land in the next."""
    spans = (span for advisory in ours for span in advisory.affected if span.before)
    ends = (Version(span.before) for span in spans if _fits(span, node).value is not False)
    return str(max((end for end in ends if end > release), default=""))


def _remedy(hits: list[Advisory], fixed: str, catalogue: Catalogue) -> str:
    unfixed = [a.id for a in hits if not all(span.before for span in a.affected)]
    parts = (
        fixed and f"Upgrade to {fixed} or later.",
        f"No release is known to fix {', '.join(unfixed)}: avoid its set-up." if unfixed else "",
        f"`kvfence explain ID` describes each advisory. The catalogue is of {catalogue.date}.",
    )
    return " ".join(filter(None, parts))


def _fits(span: Affected, node: Node) -> Setting:
    """Whether the node has the set-up that the fault needs."""
    needs = [_meets(condition, node) for condition in span.when]
    if span.disaggregated and (part := role(node)):
        needs.append(Setting(part is not Role.SINGLE))
    elif span.disaggregated:
        unknown = role_unknown(node)
        needs.append(Setting(None, None, unknown.summary, unknown.remedy))
    if span.backends:
        transfer, wanted = backend(node), [name.lower() for name in span.backends]
        needs.append(transfer if transfer.unknown else Setting(transfer.value in wanted))
    return _decide(needs, by=False)


def _meets(condition: Condition, node: Node) -> Setting:
    return _decide([_test(condition, node, name) for name in condition.flags], by=True)


def _test(condition: Condition, node: Node, name: str) -> Setting:
    if (given := setting(node, name, "")).unknown:
        return given
    if given.at is None:
        return Setting(condition.unset)
    if condition.contains:
        return Setting(condition.contains.lower() in str(given.value).lower())
    if condition.above is None:
        return switch(node, name)
    size = number(node, name)
    return size if size.unknown else Setting(size.value > condition.above)


def _decide(parts: list[Setting], *, by: bool) -> Setting:
    """`any` (by=True) or `all` (by=False), of answers that may be unknown."""
    if any(part.value is by for part in parts):
        return Setting(by)
    return next((part for part in parts if part.unknown), Setting(not by))


RULE = Rule(
    "engine-advisory",
    Severity.HIGH,
    check,
    Explanation(
        title="The version is affected, given its mode, transfer backend and flags",
        text="""
        The version is compared with the advisories that `kvfence explain` lists. A release
        candidate or development build of a fixed release counts as affected; a `.post` build counts
        as its release. A version that is unknown, or newer than the catalogue, is inconclusive.
        SGLang's log names no version: give `/server_info` or `--engine-version`. `--advisories`
        adds a newer catalogue.

        A guard that covers the pair (see `guard-inactive`) clears `sglang-30233` and
        `sglang-2026-10-26`. It clears no CVE, because it was not shown to stop any.
        """,
        remedy="Upgrade to the release that the finding names.",
        controls=("TVM-03", "TVM-06"),
        threats=("known-fault",),
        questions=("engine-version",),
        clauses=("security-fixes",),
        order=40,
    ),
    skipped=NO_ENGINE,
)
