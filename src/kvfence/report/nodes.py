"""The deployments and nodes that open a check report."""

from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from kvfence.report.deployments import DeploymentLine
from kvfence.report.diagnostic import STYLES, few
from kvfence.text import printable

MAX_NODES = 12

_COLUMNS = {
    "Node": "name",
    "Program": "program",
    "Role": "role",
    "Version": "version",
    "Model": "model",
    "Pool": "pool_tokens",
    "Context": "context_length",
    "Backend": "backend",
    "Tiers": "cache_tiers",
}


def draw(target: dict[str, Any], lines: list[DeploymentLine]) -> Iterator[RenderableType]:
    for line in lines:
        causes = f": {line.causes}" if line.causes else ""
        label = f"{line.label:<13}", STYLES[line.verdict]
        name = printable(line.name), "bold"
        yield Text.assemble(label, name, printable(causes), no_wrap=True, overflow="ignore")
    if lines:
        yield Text()
    nodes = target.get("nodes", [])
    shown = nodes[:MAX_NODES]
    columns = {title: key for title, key in _COLUMNS.items() if any(n.get(key) for n in shown)}
    # Usually the longest cell, and the same in every row.
    if len(models := {node.get("model") for node in nodes} - {None}) == 1:
        columns.pop("Model", None)
        yield Text(printable(str(models.pop())), "bold")
    table = Table(box=None, pad_edge=False)
    for title in columns:
        table.add_column(
            title, overflow="fold", justify="right" if title in ("Pool", "Context") else "left"
        )
    for node in shown:
        table.add_row(*(Text(printable(_cell(node, key))) for key in columns.values()))
    if shown:
        yield table
    if len(nodes) > MAX_NODES:
        yield Text(f"And {len(nodes) - MAX_NODES:,} more nodes: --format json has all.", "dim")
    if ignored := target.get("ignored"):
        yield Text(printable(f"Described no node: {few(ignored)}"), "dim")
    yield Text()


def _cell(node: dict[str, Any], key: str) -> str:
    value = node.get(key)
    if key == "name" and (node.get("replicas") or 1) > 1:
        return f"{value} (x{node['replicas']})"
    if key == "version" and node.get("version_presumed"):
        return f"{value} (presumed)"
    if isinstance(value, list | tuple):
        value = ", ".join(map(str, value))
    return f"{value:,}" if isinstance(value, int) else str(value or "-")
