"""A finding drawn like a compiler's error: what is wrong, where, and what to do."""

from collections.abc import Iterable, Iterator
from typing import Any

from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from kvfence.findings import Finding, Verdict
from kvfence.report import prose
from kvfence.report.deployments import deployments_of
from kvfence.report.excerpt import Excerpt
from kvfence.text import printable

MAX_LOCATIONS = 4
MAX_REQUESTS = 20
MAX_NAMES = 4

STYLES = {
    Verdict.FAIL: "bold red",
    Verdict.INCONCLUSIVE: "bold yellow",
    Verdict.PASS: "bold green",
    Verdict.SKIPPED: "dim",
}


def draw(finding: Finding) -> Iterator[RenderableType]:
    yield headline(finding)
    places = list(dict.fromkeys(finding.locations))
    gutter = max([2, *(len(str(at.line)) for at in places[:MAX_LOCATIONS])])
    for at in places[:MAX_LOCATIONS]:
        yield Excerpt(at, gutter, STYLES[finding.verdict])
    rows = []
    if len(places) > MAX_LOCATIONS:
        rows.append(("=", f"And {len(places) - MAX_LOCATIONS:,} more: --format json has all."))
    if finding.subject:
        rows.append(("=", f"On: {few(finding.names)}"))
    if homes := deployments_of(finding):
        rows.append(("=", f"In: {few(homes)}"))
    rows += _exposure(finding.evidence)
    rows += [("=", note) for note in prose.notes(finding)]
    yield Padding(marked_rows(rows), (0, 0, 0, gutter))


def headline(finding: Finding) -> Text:
    label = finding.severity if finding.verdict is Verdict.FAIL else finding.verdict
    return Text.assemble(
        (
            printable(f"{'waived' if finding.waiver else label}[{finding.id}]"),
            STYLES[finding.verdict],
        ),
        (printable(f": {finding.summary}"), "bold" if finding.is_open else ""),
    )


def title(finding: Finding) -> Text:
    severity = f" ({finding.severity})" if finding.verdict is Verdict.FAIL else ""
    return Text.assemble(
        (f"{finding.verdict.upper()}{severity}", STYLES[finding.verdict]),
        (printable(f" {finding.id}"), "bold"),
        printable(f" {finding.subject}"),
    )


def few(names: Iterable[str]) -> str:
    every = list(dict.fromkeys(names))
    rest = len(every) - MAX_NAMES
    return ", ".join(every[:MAX_NAMES]) + (f" and {rest:,} more" if rest > 0 else "")


def marked_rows(rows: Iterable[tuple[str, str]]) -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column(width=1, style="dim")
    table.add_column(overflow="fold")
    for mark, text in rows:
        table.add_row(mark, Text(printable(text)))
    return table


def _exposure(evidence: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if window := evidence.get("window"):
        ends = list(window.values()) if isinstance(window, dict) else window
        text = ends if isinstance(ends, str) else " to ".join(str(e or "unknown") for e in ends)
        yield "=", f"Window: {text}"
    requests = evidence.get("requests")
    if not isinstance(requests, list | tuple):
        return
    for request in requests[:MAX_REQUESTS]:
        size = f"{request['tokens']:,} tokens" if request.get("tokens") else ""
        yield "·", f"{request.get('time') or 'no time'}  {request.get('id') or 'no id'}  {size}"
    if len(requests) > MAX_REQUESTS:
        yield "=", f"The first {MAX_REQUESTS} of {len(requests):,} requests: --format json has all."
