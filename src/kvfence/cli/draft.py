"""`kvfence draft`: a document to hand over, made from saved results."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kvfence.cli.output import require_writable, show


class Document(StrEnum):
    CONTROLS = "controls"
    THREATS = "threats"
    STATEMENT = "statement"
    QUESTIONNAIRE = "questionnaire"
    CLAUSES = "clauses"
    DISCLOSURE = "disclosure"


def draft(
    kind: Annotated[Document, Argument(metavar="KIND", help=f"One of: {', '.join(Document)}.")],
    files: Annotated[
        list[Path] | None, Argument(metavar="[FILE]...", help="Results saved with --format json.")
    ] = None,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Write the draft here, not to standard output.")
    ] = None,
) -> None:
    """Draft a document in Markdown for a security team, a buyer or a provider."""
    from kvfence.report.documents.draft import draft
    from kvfence.report.saved import load_all

    require_writable(output, inputs=tuple(files or ()))
    show(draft(kind, load_all(files or ())), output)
