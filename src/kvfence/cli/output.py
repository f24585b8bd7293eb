"""The options and the last step that every reporting command shares."""

import os
import sys
from enum import StrEnum
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from kvfence.errors import InputError
from kvfence.files import WriteError, write_file
from kvfence.findings import Report, Severity

if TYPE_CHECKING:
    from rich.console import RenderableType

_FILE_WIDTH = 100


class Format(StrEnum):
    TERMINAL = "terminal"
    JSON = "json"
    SARIF = "sarif"
    JUNIT = "junit"
    HTML = "html"


FormatOption = Annotated[Format, typer.Option("--format", help="How to write the report.")]
OutputOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write the report here, not to standard output.")
]
AdvisoriesOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="A newer catalogue of advisories, added to kvfence's."),
]
FailOnOption = Annotated[
    Severity,
    typer.Option(case_sensitive=False, help="The lowest severity that sets the exit status."),
]


def require_writable(*outputs: Path | None, inputs: tuple[Path | None, ...] = ()) -> None:
    """Fail before the work, not after it, and never write one of the user's files over another."""
    taken = {_identity(path) for path in inputs if path}
    for path in filter(None, outputs):
        if _identity(path) in taken:
            raise InputError(f"{path} is named twice: one file would overwrite the other")
        taken.add(_identity(path))
        if os.path.isdir(path):  # noqa: PTH112 (Path's raises on an over-long name)
            raise InputError(f"cannot write {path}: it is a folder")
        # The slash makes a parent that is a file fail too.
        if not os.access(path if os.access(path, os.F_OK) else f"{path.parent}/", os.W_OK):
            raise InputError(f"cannot write {path}: no such folder, or no permission")


def _identity(path: Path) -> object:
    """Equal for two names of one file: a hard link, or another case where case is ignored."""
    try:
        found = path.stat()
    except OSError:
        return os.path.realpath(path)  # Path.resolve raises on a loop of links
    return found.st_dev, found.st_ino


def show(content: "RenderableType", output: Path | None = None) -> None:
    """Print a string as it is, and anything else through Rich."""
    from rich.console import Console

    if not isinstance(content, str):
        on_screen = sys.stdout.isatty() and not output
        console = Console() if on_screen else Console(width=_FILE_WIDTH, color_system=None)
        with console.capture() as capture:
            console.print(content, crop=False)
        content = "".join(f"{line.rstrip()}\n" for line in capture.get().splitlines())
    if output:
        try:
            write_file(output, content.encode())
            return
        except (WriteError, KeyboardInterrupt):
            _print(content)  # the run was paid for
            raise
    _print(content)


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        typer.echo(text.encode(encoding, "replace").decode(encoding), nl=False)
    except BrokenPipeError:
        raise  # Typer ends quietly on this one
    except OSError as error:
        raise InputError(f"cannot write to standard output: {error.strerror}") from None


def finish(
    report: Report, form: Format, output: Path | None, unsaved: InputError | None = None
) -> NoReturn:
    """Write the report. Only then raise `unsaved`, the failure to write some other file."""
    renderer = import_module(f"kvfence.report.{form}")
    show(renderer.render(report), output)
    raise unsaved or typer.Exit(report.exit_status)
