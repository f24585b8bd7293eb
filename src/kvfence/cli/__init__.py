"""The `kvfence` command. Each command imports what it needs when it runs, so --help is quick."""

import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

from kvfence import __version__
from kvfence.cli.audit import audit
from kvfence.cli.check import check
from kvfence.cli.demo import demo
from kvfence.cli.diff import diff
from kvfence.cli.draft import draft
from kvfence.cli.explain import explain
from kvfence.cli.gate import gate
from kvfence.cli.gateway import gateway
from kvfence.cli.judge import judge
from kvfence.cli.report import report
from kvfence.cli.sim import sim
from kvfence.cli.verify import verify
from kvfence.cli.watch import watch
from kvfence.errors import InputError
from kvfence.findings import ExitStatus
from kvfence.text import printable

# Typer's own tracebacks can print local variables, and those hold keys.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (audit, watch, judge, check, gate, verify, report, draft, diff, explain, demo, sim):
    app.command()(command)
app.add_typer(gateway, name="gateway")


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"kvfence {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Keep one customer's KV cache away from another's in multi-tenant LLM serving."""


def main() -> None:
    try:
        app(prog_name="kvfence")
    except InputError as error:
        typer.echo(f"kvfence: {printable(str(error))}", err=True)
        sys.exit(ExitStatus.BAD_INPUT)
    except Exception as error:
        # Python's own exit status, 1, would read as a failed finding. The message may hold a key.
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(place.filename).name}:{place.lineno}"
        typer.echo(f"kvfence: internal error, {type(error).__name__} at {where}", err=True)
        sys.exit(ExitStatus.BAD_INPUT)
