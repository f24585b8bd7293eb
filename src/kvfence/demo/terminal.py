"""The story for a person: each act's setting and findings, and how it ended."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text

from kvfence.demo.story import Act
from kvfence.report import diagnostic, terminal
from kvfence.text import printable


def render(act: Act) -> RenderableType:
    parts: list[RenderableType] = [Text(f"== {act.title}", "bold"), Text(act.setting), Text()]
    if not act.as_told:
        return Group(*parts, terminal.render(act.run.report), Text())
    for finding in act.findings:
        if finding.locations:
            parts += diagnostic.draw(finding)
        else:
            parts += [diagnostic.title(finding), diagnostic.marked_rows([("", finding.summary)])]
    return Group(*parts, Text())


def ending(acts: Sequence[Act], page: Path) -> str:
    text = (
        f"Open {printable(str(page))} in a browser: two runs from before the fix, then one after.\n"
    )
    if unmet := [act.claim for act in acts if not act.as_told]:
        text += f"The demo did not show that {', or that '.join(unmet)}.\n"
    return text
