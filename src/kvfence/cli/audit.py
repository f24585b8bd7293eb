"""`kvfence audit`: test an endpoint from outside."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from kvfence.audit.coverage import WORKERS
from kvfence.cli.output import Format, FormatOption, OutputOption, finish, require_writable
from kvfence.cli.target import Target, cancel_on_signal, takes_target
from kvfence.errors import InputError
from kvfence.files import is_stream, keep_copy

if TYPE_CHECKING:
    from kvfence.audit.history import History
    from kvfence.audit.options import AuditOptions


@takes_target
def audit(
    target: Target,
    races: Annotated[
        int, Option(metavar="N", help="Cancellations that abort-race tries on each route.")
    ] = 12,
    workers: Annotated[
        int, Option(metavar="N", help="Find one faulty worker among this many behind a balancer.")
    ] = WORKERS,
    in_flight: Annotated[
        int | None,
        Option(
            metavar="N",
            help="Short requests that cross-canary keeps in flight.",
            show_default="32; 64 with --disruptive",
        ),
    ] = None,
    mixup_rate: Annotated[
        float | None,
        Option(
            metavar="SHARE",
            help="The smallest share of mixed-up concurrent replies to find.",
            show_default="0.03; 0.01 with --disruptive",
        ),
    ] = None,
    timing_pairs: Annotated[
        int, Option(metavar="N", help="Extra timed pairs on each route, for when noise is high.")
    ] = 250,
    budget: Annotated[
        int | None,
        Option(
            metavar="TOKENS",
            help="Stop rather than spend more tokens than this.",
            show_default="the dry run's ceiling",
        ),
    ] = None,
    price: Annotated[
        str | None,
        Option(
            metavar="IN[,OUT]",
            help="For --dry-run: the price of a million prompt tokens, and of reply tokens.",
        ),
    ] = None,
    disruptive: Annotated[
        bool,
        Option("--disruptive", help="Also send what can hurt other tenants. Not for production."),
    ] = False,
    keep_replies: Annotated[
        bool, Option("--keep-replies", help="Store and show reply text. It may be a stranger's.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show the plan and its cost, and send no prompt.")
    ] = False,
    history: Annotated[
        Path | None, Option(metavar="FILE", help="Record the run, for `kvfence judge`.")
    ] = None,
    form: FormatOption = Format.TERMINAL,
    output: OutputOption = None,
) -> None:
    """Test whether one account's text can reach another."""
    import asyncio

    from kvfence.audit.judge import judge
    from kvfence.audit.run import INTERRUPTED
    from kvfence.cli.dry_run import Price, show_plan

    require_writable(history, output, inputs=(target.config,))
    options = target.options(
        races=races,
        workers=workers,
        in_flight=in_flight,
        mixup_rate=mixup_rate,
        timing_pairs=timing_pairs,
        budget=budget,
        disruptive=disruptive,
        keep_replies=keep_replies,
        history=history,
    )
    prices = None if price is None else Price.parse(price)
    if dry_run:
        show_plan(options, form, output, prices)
        return
    run = asyncio.run(_run(options))
    report, unsaved = judge(run), run.unsaved
    if run.stopped == INTERRUPTED and output and not is_stream(output) and output.exists():
        try:
            keep_copy(output)  # half a run must not cost the report of a whole one
        except InputError as error:
            output, unsaved = None, error
    finish(report, form, output, unsaved)


async def _run(options: "AuditOptions") -> "History":
    import asyncio

    from kvfence.audit.run import run_audit
    from kvfence.cli.progress import progress

    with progress(options) as observer:
        task = asyncio.create_task(run_audit(options, observer))
        cancel_on_signal(task)
        return await task
