"""An audit's progress on standard error: a bar on a terminal, and lines in a log."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from kvfence.audit.history import History
from kvfence.audit.options import AuditOptions
from kvfence.audit.plan import plan
from kvfence.audit.records import Done, Exchange, Served
from kvfence.audit.runner import Observer

# A log gets a line this soon and then this often, however long one request takes.
FIRST_LINE_SECONDS, LINE_SECONDS = 1.0, 5.0


@contextmanager
def progress(options: AuditOptions) -> Iterator[Observer]:
    console, loop = Console(stderr=True), asyncio.get_running_loop()
    columns = (TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_interactive)
    status, planned, started = "Discovering the endpoint", 0, loop.time()
    task = bar.add_task(status, total=None)

    def log(line: str) -> None:
        if bar.disable:
            with suppress(OSError):  # a full disk under the log must not end the audit
                print(line, file=sys.stderr, flush=True)

    async def tick() -> None:
        await asyncio.sleep(FIRST_LINE_SECONDS)
        while True:
            log(f"{status} ({loop.time() - started:.0f} s)")
            await asyncio.sleep(LINE_SECONDS)

    def observe(history: History) -> None:
        nonlocal status, planned
        cost, record = history.cost, history.records[-1]
        spent = f"{cost.requests} requests, {cost.prompt_tokens:,} tokens"
        if isinstance(record, Served):
            stages = plan(options, list(history.served), record.context_length)
            planned = sum(stage.prompt_tokens for stage in stages)
        elif isinstance(record, Exchange) and planned:
            status = f"{record.route.path}: {spent} of about {planned:,}"
            total = max(planned, cost.prompt_tokens * 1.05)
            bar.update(task, description=status, completed=cost.prompt_tokens, total=total)
        elif isinstance(record, Done):
            log(f"{record.route.path} {record.probe}: done ({spent} so far)")

    ticking = loop.create_task(tick())
    if not bar.disable:
        bar.start()
    try:
        yield observe
    finally:
        ticking.cancel()
        if not bar.disable:
            bar.stop()
