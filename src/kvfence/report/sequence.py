"""A finding's trace as a sequence diagram, in text and in Mermaid."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from kvfence.text import printable

Step: TypeAlias = Mapping[str, Any]

_WIDTH = 80
_FIRST = 8  # the first party's column, after a step's mark and number
_GAP = 21
_LEADING = ("router", "decode")
_ASCII = str.maketrans("│─├┤►◄●", "|-||><*")


def mermaid(trace: Sequence[Step]) -> str:
    names = {party: f"p{index}" for index, party in enumerate(_parties(trace))}
    lines = [f"participant {name} as {_escaped(party)}" for party, name in names.items()]
    for number, step in enumerate(trace, 1):
        source, label = names[step["source"]], _escaped(f"{number}. {step['label']}")
        if step["target"]:
            lines.append(f"{source}->>{names[step['target']]}: {label}")
        else:
            lines.append(f"Note over {source}: {label}")
        if step.get("faulty"):
            lines.append(f"Note over {names[step['target'] or step['source']]}: the fault")
    return "\n    ".join(["sequenceDiagram", *lines])


def mark(number: int, step: Step) -> str:
    return f"{'!' if step.get('faulty') else ' '}{number:>3}"


def style(step: Step) -> str:
    return "bold red" if step.get("faulty") else ""


@dataclass(frozen=True)
class Diagram:
    """A row a step. It is cut to the width at hand, since a wrapped row would lose its columns."""

    trace: Sequence[Step]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        parties = _parties(self.trace)
        gap = min(_GAP, (_WIDTH - _FIRST - 4) // max(len(parties) - 1, 1))
        columns = {party: _FIRST + index * gap for index, party in enumerate(parties)}
        heading, lifelines = "", ""
        for party, column in columns.items():
            name = printable(party)[: gap - 1]
            heading = _put(heading, max(column - len(name) // 2, 0), name)
            lifelines = _put(lifelines, column, "│")
        rows = [(heading, "bold")]
        for number, step in enumerate(self.trace, 1):
            row = _put(lifelines, *_drawn(step, columns))
            rows.append((_put(row, 0, mark(number, step)), style(step)))
        for row, look in rows:
            shown = row.translate(_ASCII) if options.ascii_only else row
            yield Text(shown[: min(_WIDTH, options.max_width)], look)


def _drawn(step: Step, columns: Mapping[str, int]) -> tuple[int, str]:
    """The column at which a step starts, and its text."""
    source, label = columns[step["source"]], printable(step["label"])
    if not step["target"]:
        if source + 2 + len(label) <= _WIDTH or source - len(label) <= _FIRST:
            return source, f"● {label} "
        return source - len(label) - 2, f" {label} ●"
    target = columns[step["target"]]
    room = max(abs(target - source) - 2, 2)
    label = f" {label[: room - 2]} "
    if source < target:
        return source, f"├{label.ljust(room, '─')}►"
    return target + 1, f"◄{label.rjust(room, '─')}┤"


def _parties(trace: Sequence[Step]) -> list[str]:
    named = {step[end] for step in trace for end in ("source", "target") if step[end]}
    return [*_LEADING, *sorted(named.difference(_LEADING))]


def _put(row: str, column: int, text: str) -> str:
    return row[:column].ljust(column) + text + row[column + len(text) :]


def _escaped(text: str) -> str:
    return re.sub("[#;<>%]", lambda match: f"#{ord(match[0])};", printable(text))
