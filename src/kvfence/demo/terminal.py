"""One act for a person: its setting, and the findings that it turns on."""

from rich.console import Group, RenderableType
from rich.text import Text

from kvfence.demo.story import Act
from kvfence.report import diagnostic, terminal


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
