"""What a set of results says about one control, threat or question."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from kvfence.findings import Finding, Verdict
from kvfence.report.saved import Run

_UNREAD = "unread-input"


@dataclass(frozen=True)
class Evidence:
    verdict: Verdict | None  # None is "no evidence"
    findings: tuple[Finding, ...]  # worst first, with the waived ones and no other skipped one
    sources: tuple[str, ...]  # the run that each finding came from
    missing: tuple[str, ...]  # the checks that gave no such finding

    def status(self, nothing: str) -> str:
        if self.verdict is Verdict.PASS and self.missing:
            return "pass, in part"
        return self.verdict or nothing


def weight(finding: Finding) -> Verdict | None:
    """A waiver accepts a problem and does not mend it, so it stands in the way of a pass."""
    if finding.verdict is not Verdict.SKIPPED:
        return finding.verdict
    return Verdict.INCONCLUSIVE if "waiver" in finding.evidence else None


def gather(runs: Sequence[Run], checks: Collection[str]) -> Evidence:
    found: list[tuple[Finding, str]] = []
    for run in runs:
        weighty = [f for f in run.report.findings if weight(f)]
        bearing = [f for f in weighty if f.id in checks]
        if bearing and _UNREAD not in checks:
            # A rule's pass says nothing of the nodes that could not be read.
            bearing += [f for f in weighty if f.id == _UNREAD and f.verdict is not Verdict.PASS]
        found += [(f, run.name) for f in bearing]
    order = list(Verdict)
    found.sort(key=lambda pair: order.index(weight(pair[0]) or Verdict.SKIPPED))
    findings = tuple(finding for finding, _ in found)
    seen = {finding.id for finding in findings}
    return Evidence(
        weight(findings[0]) if findings else None,
        findings,
        tuple(name for _, name in found),
        tuple(check for check in checks if check not in seen),
    )
