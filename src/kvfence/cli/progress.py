"""An audit's progress on standard error: a bar on a terminal, a line a route in a log."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from kvfence.audit.history import History
from kvfence.audit.options import AuditOptions
from kvfence.audit.plan import plan
from kvfence.audit.records import Done, Exchange, Served
from kvfence.audit.runner import Observer


@contextmanager
def progress(options: AuditOptions) -> Iterator[Observer]:
    console = Console(stderr=True, highlight=False, soft_wrap=True)
    columns = (TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Discovering the endpoint", total=None)
        planned = 0

        def observe(history: History) -> None:
            nonlocal planned
            cost, record = history.cost, history.records[-1]
            spent = f"{cost.requests} requests, {cost.prompt_tokens:,} tokens"
            if isinstance(record, Served):
                stages = plan(options, list(history.served), record.context_length)
                planned = sum(stage.prompt_tokens for stage in stages)
            elif isinstance(record, Exchange) and planned:
                bar.update(
                    task,
                    description=f"{record.route.path}: {spent} of about {planned:,}",
                    completed=cost.prompt_tokens,
                    total=max(planned, cost.prompt_tokens * 1.05),
                )
            elif isinstance(record, Done) and not console.is_terminal:
                console.print(f"{record.route.path} {record.probe}: done ({spent} so far)")

        yield observe
