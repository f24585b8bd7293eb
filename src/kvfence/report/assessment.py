"""What a set of results says about one control, threat or question."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from kvfence.audit.probes import PROBES
from kvfence.audit.probes.probe import Phase
from kvfence.findings import Finding, Verdict
from kvfence.report.explanations import explanations
from kvfence.report.saved import Run
from kvfence.wire.messages import Route

PARTIAL = "partial"
_UNREAD = "unread-input"
# With the tester's own salts, these show that a salt works, not that customers are given one.
_REST_ON_SALTS = [id for id, probe in PROBES.items() if probe.phase is Phase.CACHE]


@dataclass(frozen=True)
class Assessment:
    findings: tuple[Finding, ...]  # worst first, with the waived ones and no other skipped one
    sources: tuple[str, ...]  # the run that each finding came from
    missing: tuple[str, ...]  # the checks that gave no such finding
    gaps: tuple[str, ...]  # a sentence for each thing that these findings leave untested

    @property
    def status(self) -> str | None:
        """The worst verdict, "partial" in place of a pass with gaps, or None for no evidence."""
        worst = counted_verdict(self.findings[0]) if self.findings else None
        return PARTIAL if worst is Verdict.PASS and self.gaps else worst


def counted_verdict(finding: Finding) -> Verdict | None:
    """The verdict as evidence. A waiver mends nothing, so it counts as inconclusive."""
    if finding.verdict is not Verdict.SKIPPED:
        return finding.verdict
    return Verdict.INCONCLUSIVE if "waiver" in finding.evidence else None


def assess(runs: Sequence[Run], checks: Collection[str]) -> Assessment:
    found: list[tuple[Finding, str]] = []
    for run in runs:
        counted = [f for f in run.report.findings if counted_verdict(f)]
        bearing = [f for f in counted if f.id in checks]
        if bearing and _UNREAD not in checks:
            # A rule's pass says nothing of the nodes that could not be read.
            bearing += [f for f in counted if f.id == _UNREAD and f.verdict is not Verdict.PASS]
        found += [(f, run.name) for f in bearing]
    order = list(Verdict)
    found.sort(key=lambda pair: order.index(counted_verdict(pair[0]) or Verdict.SKIPPED))
    findings = tuple(finding for finding, _ in found)
    seen = {finding.id for finding in findings}
    optional = {id for id, entry in explanations().items() if entry.optional}
    missing = tuple(check for check in checks if check not in seen and check not in optional)
    gaps = [f"No result from {', '.join(missing)}."] if missing else []
    alike = defaultdict(list)
    for check in checks:
        if check in seen:
            for gap in (*_left_by_audits(runs, check), *_left_by_checks(runs, check)):
                alike[gap].append(check)
    gaps += [f"No result from {', '.join(ids)} {gap}." for gap, ids in alike.items()]
    return Assessment(findings, tuple(name for _, name in found), missing, tuple(gaps))


def _left_by_audits(runs: Sequence[Run], probe: str) -> Iterator[str]:
    """Where a probe did not run. Only audits of one endpoint and model add up."""
    endpoints = defaultdict(list)
    for run in runs:
        if run.command == "audit":
            target = run.report.target
            endpoints[str(target.get("url")), str(target.get("model"))].append(run)
    ran = [[run for run in audits if _ran(run, probe)] for audits in endpoints.values()]
    if not any(ran):
        return
    for group, audits in zip(ran, endpoints.values(), strict=True):
        where = f" in {audits[0].name}" if len(endpoints) > 1 else ""
        # Where a probe ran, it skips only a route that is not served or that it does not fit.
        tried = {f.subject for run in group for f in run.report.findings if f.id == probe}
        if routes := [route.path for route in Route if route.path not in tried]:
            yield f"on {', '.join(routes) if group else 'any route'}{where}"
        salted = group and all(run.report.target.get("salted") is True for run in group)
        if salted and probe in _REST_ON_SALTS:
            yield f"without the tester's own salts{where}"


def _left_by_checks(runs: Sequence[Run], rule: str) -> Iterator[str]:
    """The nodes on which a rule could not tell. One that does not apply names no node."""
    findings = (f for run in runs if run.command == "check" for f in run.report.findings)
    skipped = (
        f for f in findings if f.id == rule and not counted_verdict(f) and f.evidence.get("nodes")
    )
    if subjects := dict.fromkeys(finding.subject for finding in skipped):
        yield f"on {', '.join(subjects)}"


def _ran(run: Run, check: str) -> bool:
    return any(finding.id == check and counted_verdict(finding) for finding in run.report.findings)
