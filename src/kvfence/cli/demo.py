"""`kvfence demo`: a leak, its cause and its cure, on the simulator."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvfence.cli.output import require_writable, show
from kvfence.findings import ExitStatus

if TYPE_CHECKING:
    from kvfence.demo.stages import DemoStage


def demo(
    output: Annotated[
        Path, typer.Option(metavar="FILE", help="Where to leave the HTML report.")
    ] = Path("kvfence-demo.html"),
) -> None:
    """Find a leak in the simulator, name its cause and stop it. Needs no GPU and no network."""
    import asyncio

    from kvfence.demo.stages import play

    if status := present(lambda each: asyncio.run(play(each)), output):
        raise typer.Exit(status)
    show(
        "This was a simulator. To audit an endpoint of your own:\n"
        "  kvfence audit URL --key-env KEY_A --key-env KEY_B --dry-run\n"
    )


def present(play: Callable[[Callable[["DemoStage"], None]], None], output: Path) -> ExitStatus:
    """Show each stage that `play` runs, then write the report."""
    from kvfence.demo import page, terminal

    def each(stage: "DemoStage") -> None:
        stages.append(stage)
        show(terminal.render(stage))

    stages: list[DemoStage] = []
    require_writable(output)
    page.require_ours(output)
    play(each)
    page.write(output, [stage.run for stage in stages])
    show(terminal.ending(stages, output))
    return ExitStatus.CLEAN if all(s.as_expected for s in stages) else ExitStatus.FAILED
