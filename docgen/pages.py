"""The generated sections by name, and the pages that may hold them."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from docgen import checks, commands, protocol
from docgen.markdown import section
from kvfence.protocol import transitions

ROOT = Path(__file__).parents[1]
MARKED = section(r"generated: (?P<name>\w+)")
SECTIONS: dict[str, Callable[[], Iterable[str]]] = {
    "commands": commands.reference,
    "probes": checks.probes,
    "rules": checks.rules,
    "advisories": checks.advisory_table,
    "transfer": partial(protocol.diagram, transitions.TRANSFER),
    "worker": partial(protocol.diagram, transitions.WORKER),
    "rank": partial(protocol.diagram, transitions.RANK),
    "pair": partial(protocol.diagram, transitions.PAIR),
    "designs": protocol.designs,
    "scenarios": protocol.scenarios,
    "guard_scenarios": protocol.guard_scenarios,
}


def pages() -> list[Path]:
    return sorted((ROOT / "docs").rglob("*.md"))


def refresh(page: str) -> str:
    return MARKED.sub(lambda m: m["start"] + "\n".join(SECTIONS[m["name"]]()) + "\n\n", page)
