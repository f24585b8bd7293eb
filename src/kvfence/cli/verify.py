"""`kvfence verify`: prove the hand-over protocol, and refute its faulty variants."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Annotated

from typer import Option

from kvfence.cli.output import Format, FormatOption, OutputOption, finish, require_writable
from kvfence.errors import InputError
from kvfence.findings import Finding

if TYPE_CHECKING:
    from kvfence.verify.run import Observer


def verify(
    design: Annotated[
        str | None,
        Option(metavar="NAME", help="Check one design alone: sound, release-on-timeout, ..."),
    ] = None,
    timeout: Annotated[
        float, Option(metavar="SECONDS", help="Time for one question to the solver.")
    ] = 30.0,
    stress: Annotated[
        int | None, Option(metavar="N", help="Only run N simulated requests under faults.")
    ] = None,
    seed: Annotated[
        int | None, Option(metavar="S", help="The seed of --stress, 0 if not given.")
    ] = None,
    form: FormatOption = Format.TERMINAL,
    output: OutputOption = None,
) -> None:
    """Prove the KV hand-over protocol safe, and show how its faulty variants fail."""
    from kvfence.verify.run import VerifyOptions, run_verify

    if not 0 < timeout <= 3600:
        raise InputError(f"--timeout must be above 0 and at most 3,600, not {timeout}")
    if stress is not None and stress < 1:
        raise InputError(f"--stress needs at least one request, not {stress}")
    if seed is not None and stress is None:
        raise InputError("--seed needs --stress: nothing else is random")
    require_writable(output)
    with _progress() as observe:
        report = run_verify(VerifyOptions(design, timeout, stress, seed or 0), observe)
    finish(report, form, output)


@contextmanager
def _progress() -> Iterator["Observer"]:
    """On standard error: a bar on a terminal, a line a finding in a log."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
    bar = Progress(
        TextColumn("Verifying"), BarColumn(), TimeElapsedColumn(), console=console, transient=True
    )
    task = bar.add_task("", total=None)

    def observe(finding: Finding, done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if not console.is_terminal:
            console.print(f"{done}/{total} {finding.id} {finding.subject}: {finding.verdict}")

    with bar if console.is_terminal else nullcontext():
        yield observe
