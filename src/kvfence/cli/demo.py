"""`kvfence demo`: a leak, its cause and its cure, on the simulator."""

from pathlib import Path
from typing import Annotated

import typer

from kvfence.cli.output import require_writable, show
from kvfence.findings import ExitStatus


def demo(
    output: Annotated[
        Path, typer.Option(metavar="FILE", help="Where to leave the HTML report.")
    ] = Path("kvfence-demo.html"),
) -> None:
    """Find a leak in the simulator, name its cause and stop it. Needs no GPU and no network."""
    import asyncio

    from kvfence.demo import page, story, terminal

    require_writable(output)
    page.require_ours(output)
    acts = asyncio.run(story.play(lambda act: show(terminal.render(act))))
    page.write(output, [act.run for act in acts])
    show(terminal.ending(acts, output))
    if not all(act.as_told for act in acts):
        raise typer.Exit(ExitStatus.FAILED)
    show(
        "This was a simulator. To audit an endpoint of your own:\n"
        "  kvfence audit URL --key-env KEY_A --key-env KEY_B --dry-run\n"
    )
