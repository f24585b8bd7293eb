"""A verify report for a person: a line a finding, and the trace of each failure."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from kvfence.findings import Finding, Verdict
from kvfence.report import diagnostic, prose, sequence
from kvfence.text import printable


def draw(findings: Sequence[Finding]) -> Iterator[RenderableType]:
    if passes := [finding for finding in findings if finding.verdict is Verdict.PASS]:
        yield from (_summary(passes), Text())
    for finding in findings:
        if finding.is_open:
            yield from _explained(finding)


def _summary(passes: Sequence[Finding]) -> Table:
    table = Table.grid(padding=(0, 1))
    for style in (diagnostic.STYLES[Verdict.PASS], "bold", ""):
        table.add_column(style=style, no_wrap=True)
    table.add_column(overflow="fold")
    for finding in passes:
        cells = ("PASS", finding.id, finding.subject, finding.summary)
        table.add_row(*(Text(printable(cell)) for cell in cells))
    return table


def _explained(finding: Finding) -> Iterator[RenderableType]:
    yield diagnostic.title(finding)
    notes = (("=", note) for note in prose.notes(finding))
    yield from (diagnostic.marked_rows([("", finding.summary), *notes]), Text())
    if trace := finding.evidence.get("trace"):
        yield from (_steps(trace), Text(), sequence.Diagram(trace), Text())


def _steps(trace: Sequence[sequence.Step]) -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for number, step in enumerate(trace, 1):
        cells = (f"{sequence.mark(number, step)}.", printable(step["text"]))
        table.add_row(*(Text(cell, sequence.style(step)) for cell in cells))
    return table
