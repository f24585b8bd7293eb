"""`kvfence audit --dry-run`: the plan and its cost."""

import asyncio
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from rich.console import Group
from rich.table import Table
from rich.text import Text

from kvfence.audit.budget import Usage
from kvfence.audit.options import AuditOptions
from kvfence.audit.plan import (
    ASSUMED_CONTEXT,
    PROMPT_TOKENS_A_SECOND,
    REPLY_TOKENS_A_SECOND,
    REQUEST_SECONDS,
    asked_probes,
    expected,
)
from kvfence.audit.run import look_up_model, plan_for
from kvfence.cli.output import Format, show
from kvfence.errors import InputError
from kvfence.report.json import SCHEMA
from kvfence.text import printable


@dataclass(frozen=True)
class Price:
    """What a million tokens cost, in any currency."""

    prompt: float
    reply: float

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            prices = [float(part) for part in text.split(",")]
        except ValueError:
            prices = []
        if len(prices) not in (1, 2) or not all(0 <= price < 1e9 for price in prices):
            raise InputError("--price takes one or two prices of a million tokens, as in 2.50,10")
        return cls(prices[0], prices[-1])

    def of(self, prompt_tokens: float, reply_tokens: float) -> float:
        return round((prompt_tokens * self.prompt + reply_tokens * self.reply) / 1e6, 4)

    def at_most(self, tokens: float) -> float:
        return max(self.of(tokens, 0), self.of(0, tokens))


def show_plan(
    options: AuditOptions, form: Format, output: Path | None, price: Price | None = None
) -> None:
    if form not in (Format.TERMINAL, Format.JSON):
        raise InputError(f"--dry-run has no findings to write as {form}: use --format json")
    probes = [probe.id for probe in asked_probes(options)]
    model = asyncio.run(look_up_model(options))
    stages, ceiling = plan_for(options, model)
    requests, tokens = sum(s.requests for s in stages), sum(s.prompt_tokens for s in stages)
    usual, most = expected(stages), ceiling.limit
    costs = {
        "expected": _figures(usual, price.of(tokens, usual.tokens - tokens) if price else None),
        "ceiling": _figures(most, price.at_most(most.tokens) if price else None),
    }
    notes = [
        "No prompt was sent. The expected cost is that of a quiet endpoint with no fault.",
        "Noise, a balancer or a model that reasons costs more, up to the ceiling (--budget).",
        f"What sets the ceiling here is {ceiling.cause}.",
        f"The expected time assumes {REQUEST_SECONDS} s a request, and {PROMPT_TOKENS_A_SECOND:,}"
        f" prompt or {REPLY_TOKENS_A_SECOND} reply tokens a second.",
    ]
    if not price:
        notes.append("Give --price to see the cost in money.")
    if not options.routes:
        notes.append("A route that does not answer costs one request.")
    if model.context_length is None:
        notes.append(
            f"The endpoint lists no context length, so this assumes {ASSUMED_CONTEXT:,} tokens."
            " Give --context-length for a true figure."
        )
    if options.budget and usual.tokens > options.budget:
        notes.append(f"The budget of {options.budget:,} tokens would stop the audit early.")
    if form is Format.JSON:
        document = {
            "schema": SCHEMA,
            "findings": [],
            "cost": {"requests": requests, "prompt_tokens": tokens},
            **costs,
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
    summary = _summary(costs)
    show(Group(title, Text(), summary, Text(), table, Text(), *map(Text, notes)), output)


def _figures(usage: Usage, money: float | None) -> dict[str, float | None]:
    return {
        "requests": round(usage.requests),
        "tokens": round(usage.tokens),
        "minutes": round(usage.seconds / 60, 1),
        "money": money,
    }


def _summary(costs: dict[str, dict[str, float | None]]) -> Table:
    units = [unit for unit, figure in costs["expected"].items() if figure is not None]
    table = Table("", box=None, pad_edge=False)
    for unit in units:
        table.add_column(unit.title(), justify="right")
    for name, figures in costs.items():
        cells = (format(figures[unit], ",.2f" if unit == "money" else ",") for unit in units)
        table.add_row(name.title(), *cells)
    return table
