"""A check of several deployments: a line for each, and each cause once."""

import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import msgspec

from kvfence.findings import Finding, Report, Severity, Verdict

MAX_RULES = 3

# A size or a release, but not part of an advisory's id or of another name.
_FIGURE = re.compile(r"(?<![\w.-])\d+(?:[.,]\d+)*(?:\.?(?:post|rc)\d+)?(?![\w-])")


@dataclass(frozen=True)
class DeploymentLine:
    name: str
    verdict: Verdict
    severity: Severity | None = None
    failed: list[str] = field(default_factory=list)
    inconclusive: list[str] = field(default_factory=list)

    @property
    def label(self) -> str:
        return str(self.severity if self.verdict is Verdict.FAIL else self.verdict)

    @property
    def causes(self) -> str:
        rules = self.failed or self.inconclusive
        rest = len({*self.failed, *self.inconclusive}) - len(rules[:MAX_RULES])
        return ", ".join(rules[:MAX_RULES]) + (f" and {rest} more" if rest else "")


def lines(report: Report) -> list[DeploymentLine]:
    """Worst first, and none for a single deployment."""
    try:
        found = msgspec.convert(report.target.get("deployments", []), list[DeploymentLine])
    except msgspec.ValidationError:  # a saved file can hold anything
        return []
    return found if len(found) > 1 else []


def by_cause(report: Report) -> Report:
    """With several deployments, findings that differ only in their figures become one."""
    if not lines(report):
        return report
    groups: dict[Hashable, list[Finding]] = defaultdict(list)
    for number, f in enumerate(report.findings):
        own = "requests" in f.evidence  # a list of exposed requests is not another's twin
        cause = f.id, f.verdict, f.severity, _FIGURE.sub("", f.summary), repr(f.waiver)
        groups[number if own else cause].append(f)
    return replace(report, findings=tuple(map(_folded, groups.values())))


def deployments_of(finding: Finding) -> list[str]:
    names = finding.evidence.get("deployments")
    return list(map(str, names)) if isinstance(names, list | tuple) else []


def _folded(twins: list[Finding]) -> Finding:
    first = twins[0]
    if len(twins) == 1:
        return first
    names = list(dict.fromkeys(name for finding in twins for name in finding.names))
    summary = first.summary
    if any(finding.summary != summary for finding in twins):
        summary += f" (So on {first.subject}. Figures differ on the rest: --format json has all.)"
    return replace(
        first,
        subject=first.subject
        + f" and {len(names) - len(first.names):,} alike" * (names != first.names),
        summary=summary,
        evidence={
            **first.evidence,
            "nodes": [{"name": name} for name in names],
            "deployments": list(dict.fromkeys(d for f in twins for d in deployments_of(f))),
        },
        untested=tuple(dict.fromkeys(what for finding in twins for what in finding.untested)),
        locations=tuple(at for finding in twins for at in finding.locations),
    )
