"""`kvfence audit --dry-run`: the plan and its cost."""

import asyncio
import json
from dataclasses import asdict
from pathlib import Path

from rich.console import Group
from rich.table import Table
from rich.text import Text

from kvfence.audit.options import AuditOptions
from kvfence.audit.plan import ASSUMED_CONTEXT, asked_probes, plan
from kvfence.audit.run import look_up_model
from kvfence.catalog import providers
from kvfence.cli.output import Format, show
from kvfence.errors import InputError
from kvfence.report.json import SCHEMA
from kvfence.text import printable
from kvfence.wire.messages import Route


def show_plan(options: AuditOptions, form: Format, output: Path | None) -> None:
    if form not in (Format.TERMINAL, Format.JSON):
        raise InputError(f"--dry-run has no findings to write as {form}: use --format json")
    probes = [probe.id for probe in asked_probes(options)]
    model = asyncio.run(look_up_model(options))
    smallest_prefix = providers.named(model.provider).smallest_prefix
    stages = plan(options, options.routes or list(Route), model.context_length, smallest_prefix)
    requests, tokens = sum(s.requests for s in stages), sum(s.prompt_tokens for s in stages)
    notes = [
        "No prompt was sent. Repeats and narrowing down a fault can add to this.",
        "Noisy timing or a balancer can multiply it: only --budget is a cap.",
    ]
    if not options.routes:
        notes.append("A route that does not answer costs one request.")
    if model.context_length is None:
        notes.append(
            f"The endpoint lists no context length, so this assumes {ASSUMED_CONTEXT:,} tokens."
            " Give --context-length for a true figure."
        )
    if options.budget and tokens > options.budget:
        notes.append(f"The budget of {options.budget:,} tokens would stop the audit early.")
    if form is Format.JSON:
        document = {
            "schema": SCHEMA,
            "findings": [],
            "cost": {"requests": requests, "prompt_tokens": tokens},
            "dry_run": True,
            "target": {
                "url": str(options.endpoint),
                "model": model.name,
                "context_length": model.context_length,
            },
            "probes": probes,
            "plan": [asdict(stage) for stage in stages],
            "notes": notes,
        }
        show(json.dumps(document, indent=2) + "\n", output)
        return
    table = Table("Route", "Stage", box=None, pad_edge=False)
    table.add_column("Requests", justify="right")
    table.add_column("Prompt tokens", justify="right")
    for stage in stages:
        table.add_row(stage.subject, stage.what, f"{stage.requests:,}", f"{stage.prompt_tokens:,}")
    table.add_row("Total", "", f"{requests:,}", f"{tokens:,}", style="bold")
    title = Text(printable(f"Plan for {options.endpoint}  {model.name}"), "bold")
    show(Group(title, Text(), table, Text(), *map(Text, notes)), output)
