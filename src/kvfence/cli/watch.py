"""`kvfence watch`: repeat the safe probes, and serve Prometheus metrics."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from kvfence.cli.target import Target, cancel_on_signal, takes_target
from kvfence.findings import ExitStatus

if TYPE_CHECKING:
    from kvfence.watch.watcher import Watcher


@takes_target
def watch(
    target: Target,
    every: Annotated[
        str, Option(metavar="DURATION", help="Time between runs, such as 90s, 15m or 6h.")
    ] = "1h",
    budget: Annotated[
        int | None,
        Option(metavar="TOKENS", help="Most tokens for one run.", show_default="what is left"),
    ] = None,
    daily_budget: Annotated[
        int, Option(metavar="TOKENS", help="Most tokens over a rolling 24 hours.")
    ] = 5_000_000,
    hold: Annotated[
        str, Option(metavar="DURATION", help="Pause after foreign content or a hang.")
    ] = "24h",
    listen: Annotated[
        str, Option(metavar="HOST:PORT", help="Where to serve metrics; port 0 takes a free one.")
    ] = "127.0.0.1:9464",
    runs: Annotated[
        int | None, Option(metavar="N", help="Exit after N runs, with the last one's status.")
    ] = None,
    history_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the runs' histories, for `kvfence judge`.")
    ] = None,
    keep: Annotated[
        int, Option(metavar="N", help="Histories to keep, besides the latest failing one.")
    ] = 48,
) -> None:
    """Repeat the safe probes on a schedule, within a budget, and serve Prometheus metrics."""
    import asyncio

    from kvfence.watch.settings import WatchSettings, parse_address, parse_duration
    from kvfence.watch.watcher import Watcher

    options = target.options(budget=budget)
    settings = WatchSettings(
        every=parse_duration("--every", every),
        hold=parse_duration("--hold", hold),
        daily_budget=daily_budget,
        runs=runs,
        history_dir=history_dir,
        keep=keep,
    )
    host, port = parse_address(listen)
    raise typer.Exit(asyncio.run(_serve(Watcher(options, settings, _log), host, port)))


def _log(line: str) -> None:
    with suppress(OSError):  # the metrics outlive whatever was reading the log
        typer.echo(line, err=True)


async def _serve(watcher: "Watcher", host: str, port: int) -> ExitStatus:
    import asyncio

    from kvfence.watch.server import serving

    async with serving(watcher, host, port) as url:
        task = asyncio.create_task(watcher.run())
        cancel_on_signal(task)
        typer.echo(f"{url}/metrics")  # alone on standard output, for scripts
        try:
            return await task
        except asyncio.CancelledError:
            # A service may be told to stop, but `--runs` cut short must not read as a pass.
            return ExitStatus.INCONCLUSIVE if watcher.finite else ExitStatus.CLEAN
