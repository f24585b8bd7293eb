"""A release with a known fault."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypedDict

from packaging.version import Version

from kvfence.catalog.advisories import Affected, advisories
from kvfence.catalog.explanations import Explanation
from kvfence.check.facts import Node, Role
from kvfence.check.inventory import Inventory
from kvfence.check.rules.helpers.guard_coverage import NEVER_RUN, GuardCoverage, with_coverage
from kvfence.check.rules.helpers.nodes import NO_ENGINE, PAIR, backend, engines, role, role_unknown
from kvfence.check.rules.helpers.settings import known_version, label
from kvfence.check.rules.rule import Fail, Pass, Result, Rule
from kvfence.findings import Severity


class AdvisoryEvidence(TypedDict):
    version: str
    advisories: list[str]
    fixed: str


def check(inventory: Inventory) -> Iterator[Result]:
    coverages = {id(node): coverage for node, coverage in with_coverage(inventory, *PAIR)}
    return (_judge(node, coverages.get(id(node), GuardCoverage())) for node in engines(inventory))


def _judge(node: Node, coverage: GuardCoverage) -> Result:
    known = known_version(node)
    if known.unknown:
        summary = f"{known.why} It cannot be compared with the advisories."
        return replace(known.inconclusive(node), summary=summary)
    ours = [advisory for advisory in advisories() if advisory.program == node.program]
    outcomes = [(a, {_applies(span, node, known.value) for span in a.affected}) for a in ours]
    stopped = [
        a.id for a, outcome in outcomes if coverage.covered and a.guard_stops and any(outcome)
    ]
    hits = [a for a, outcome in outcomes if True in outcome and a.id not in stopped]
    if stopped:
        note = f" The guard stops {' and '.join(stopped)}, and no other advisory."
    else:
        note = f" {coverage.why_not}".rstrip() if any(a.guard_stops for a in hits) else ""
    untested = (NEVER_RUN,) if stopped else ()
    doubts = [a.id for a, outcome in outcomes if None in outcome and True not in outcome]
    if hits:
        # Past every range that fits this set-up, so that the upgrade does not land in the next.
        spans = (span for a in ours for span in a.affected if _fits(span, node) is not False)
        fixed = max(Version(span.before) for span in spans)
        listed = "; ".join(f"{advisory.id} ({advisory.title})" for advisory in hits)
        return Fail(
            node,
            f"{label(node)} is affected by {listed}.{note}",
            f"Upgrade to {fixed} or later. `kvfence explain ID` describes each advisory.",
            [known.at],
            min((Severity(advisory.severity) for advisory in hits), key=list(Severity).index),
            (*untested, *(f"{name}, which goes by mode and transfer backend" for name in doubts)),
            AdvisoryEvidence(
                version=str(known.value), advisories=[a.id for a in hits], fixed=str(fixed)
            ),
        )
    if doubts:
        return role_unknown(node) if role(node) is None else backend(node).inconclusive(node)
    summary = f"No advisory in the catalogue affects {label(node)}.{note}"
    return Pass(node, summary, untested=untested)


def _applies(span: Affected, node: Node, release: Version) -> bool | None:
    return span.covers(release, early=True) and _fits(span, node)


def _fits(span: Affected, node: Node) -> bool | None:
    """Whether the node's mode and backend are the affected ones; None if that is unknown."""
    if not span.disaggregated:
        return True
    part, transfer = role(node), backend(node)
    if part is Role.SINGLE or (span.backends and transfer.value not in (*span.backends, None)):
        return False
    return None if part is None or (span.backends and transfer.unknown) else True


RULE = Rule(
    "engine-advisory",
    Severity.HIGH,
    check,
    Explanation(
        title="The version is affected, given its mode and transfer backend",
        text="""
        The version is compared with the advisories that `kvfence explain` lists. A release
        candidate or development build of a fixed release counts as affected; a `.post` build counts
        as its release. A version that is unknown, or newer than the catalogue, is inconclusive.
        SGLang's log names no version: give `/server_info` or `--engine-version`.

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
