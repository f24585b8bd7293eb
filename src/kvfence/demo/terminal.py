"""The demo on a terminal: each stage's setting and findings, and how it ended."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Group, RenderableType
from rich.text import Text

from kvfence.demo.stages import DemoStage
from kvfence.report import diagnostic, terminal
from kvfence.text import printable


def render(stage: DemoStage) -> RenderableType:
    parts: list[RenderableType] = [Text(f"== {stage.title}", "bold"), Text(stage.setting), Text()]
    if not stage.as_expected:
        return Group(*parts, terminal.render(stage.run.report), Text())
    for finding in stage.findings:
        if finding.locations:
            parts += diagnostic.draw(finding)
        else:
            parts += [diagnostic.title(finding), diagnostic.marked_rows([("", finding.summary)])]
    return Group(*parts, Text())


def ending(stages: Sequence[DemoStage], page: Path) -> str:
    text = (
        f"Open {printable(str(page))} in a browser: two runs from before the fix, then one after.\n"
    )
    if unmet := [stage.claim for stage in stages if not stage.as_expected]:
        text += f"The demo did not show that {', or that '.join(unmet)}.\n"
    return text
