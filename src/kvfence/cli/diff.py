"""`kvfence diff`: compare two saved results, for a release gate."""

from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from kvfence.cli.output import OutputOption, require_writable, show


class DiffFormat(StrEnum):
    TERMINAL = "terminal"
    JSON = "json"


def diff(
    old: Annotated[Path, Argument(help="The last release's result, from --format json.")],
    new: Annotated[Path, Argument(help="This release's result, from the same command.")],
    form: Annotated[
        DiffFormat, Option("--format", help="How to write the comparison.")
    ] = DiffFormat.TERMINAL,
    output: OutputOption = None,
) -> None:
    """Compare two saved results: what newly fails, and what is no longer tested."""
    from kvfence.report.diff.changes import compare
    from kvfence.report.diff.render import as_json, as_text
    from kvfence.report.saved import load

    require_writable(output, inputs=(old, new))
    # The two often have one file name, in two folders.
    found = compare(*(replace(load(path), name=str(path)) for path in (old, new)))
    show(as_json(found) if form is DiffFormat.JSON else as_text(found), output)
    raise Exit(found.exit_status)
