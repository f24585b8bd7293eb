"""`kvfence report`: merge saved results into one page."""

from enum import StrEnum
from importlib import import_module
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from kvfence.cli.output import OutputOption, require_writable, show


class Form(StrEnum):
    HTML = "html"
    MARKDOWN = "markdown"
    JSON = "json"


_WRITERS = {Form.HTML: "html", Form.MARKDOWN: "markdown", Form.JSON: "merged.json"}


def report(
    files: Annotated[
        list[Path],
        Argument(metavar="FILE...", help="Results of audit, check or verify, from --format json."),
    ],
    form: Annotated[Form, Option("--format", help="How to write the report.")] = Form.HTML,
    output: OutputOption = None,
) -> None:
    """Merge saved results into one report to hand over."""
    from kvfence.report.merged import Merged
    from kvfence.report.saved import load_all

    require_writable(output, inputs=tuple(files))
    runs = load_all(files)
    show(import_module(f"kvfence.report.{_WRITERS[form]}").page(runs), output)
    raise Exit(Merged(runs).exit_status)
