"""One missing fact, such as a version, can leave many rules inconclusive. It is shown once."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from kvfence.findings import Finding, Verdict
from kvfence.report.deployments import deployments_of

_PLACES = {"nodes", "deployments"}


def once_each(findings: Iterable[Finding]) -> list[Finding]:
    """Inconclusive findings that say the same become one, which names every rule and node."""
    groups: dict[object, list[Finding]] = defaultdict(list)
    for place, finding in enumerate(findings):
        shared = finding.verdict is Verdict.INCONCLUSIVE and finding.evidence.keys() <= _PLACES
        groups[(finding.summary, finding.remedy) if shared else place].append(finding)
    return [_joined(group) if group[1:] else group[0] for group in groups.values()]


def _joined(group: list[Finding]) -> Finding:
    return replace(
        group[0],
        id=", ".join(dict.fromkeys(finding.id for finding in group)),
        evidence={
            "nodes": [name for finding in group for name in finding.names],
            "deployments": [name for finding in group for name in deployments_of(finding)],
        },
        untested=tuple(dict.fromkeys(what for finding in group for what in finding.untested)),
        locations=tuple(at for finding in group for at in finding.locations),
    )
