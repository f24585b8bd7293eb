"""Each deployment's verdict, for the lines that open a report."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kvfence.check.inventory import Deployment, Inventory
from kvfence.findings import Finding, Severity, Verdict, worst_first


def describe_deployments(inventory: Inventory, findings: Sequence[Finding]) -> list[dict[str, Any]]:
    """Worst first. Unread input counts against the deployments that its file describes."""
    on_node: dict[str, list[Finding]] = defaultdict(list)
    in_file: dict[str, list[Finding]] = defaultdict(list)
    known = {node.name for node in inventory.nodes}
    for finding in (finding for finding in findings if finding.is_open):
        for name in finding.names:
            on_node[name].append(finding)
            if name not in known:
                in_file[name.rpartition(":")[0]].append(finding)
    rows = [_row(deployment, on_node, in_file) for deployment in inventory.deployments]
    verdicts, severities = list(Verdict), [*Severity, None]
    return sorted(
        rows, key=lambda r: (verdicts.index(r["verdict"]), severities.index(r["severity"]))
    )


def with_deployments(inventory: Inventory, findings: Sequence[Finding]) -> list[Finding]:
    """Among several deployments, each finding lists those that it holds for."""
    homes: dict[str, list[str]] = defaultdict(list)
    for deployment in inventory.deployments if len(inventory.deployments) > 1 else ():
        for node in (*deployment.engines, *deployment.routers, *deployment.gateways):
            homes[node.name].append(deployment.name)

    def listed(finding: Finding) -> Finding:
        names = list(dict.fromkeys(home for name in finding.names for home in homes.get(name, ())))
        return (
            replace(finding, evidence={**finding.evidence, "deployments": names})
            if names
            else finding
        )

    return list(map(listed, findings))


def _row(
    deployment: Deployment, on_node: dict[str, list[Finding]], in_file: dict[str, list[Finding]]
) -> dict[str, Any]:
    nodes = [*deployment.engines, *deployment.routers, *deployment.gateways]
    files = list(dict.fromkeys(node.at.file for node in nodes))
    lists = [*(on_node.get(n.name, []) for n in nodes), *(in_file.get(f, []) for f in files)]
    found = worst_first({id(finding): finding for each in lists for finding in each}.values())

    def rules(verdict: Verdict) -> list[str]:
        return list(dict.fromkeys(f.id for f in found if f.verdict is verdict))

    # Routers and gateways with no engine behind them were not shown to be safe.
    verdict = Verdict.PASS if deployment.engines else Verdict.SKIPPED
    return {
        "name": deployment.name,
        "namespace": deployment.namespace,
        "model": deployment.model,
        "verdict": found[0].verdict if found else verdict,
        "severity": found[0].severity if found else None,
        "failed": rules(Verdict.FAIL),
        "inconclusive": rules(Verdict.INCONCLUSIVE),
        "nodes": [node.name for node in nodes],
        "files": files,
    }
