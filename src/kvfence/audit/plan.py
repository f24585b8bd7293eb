"""What an audit will send to an endpoint that has no fault, and what that costs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from kvfence.audit.budget import Usage
from kvfence.audit.coverage import tries_for_workers
from kvfence.audit.length_schedule import CONTROL_TOKENS, schedule, top
from kvfence.audit.options import AuditOptions
from kvfence.audit.probes import PROBES
from kvfence.audit.probes.probe import Phase, Probe, Sizes, Stages
from kvfence.audit.route_profile import FIRST_REPLY_TOKENS
from kvfence.audit.sharing.experiment import sizes
from kvfence.errors import InputError
from kvfence.wire.messages import Route

ASSUMED_CONTEXT = 131_072
# The endpoint that the expected time assumes. A dry run sends no prompt, so it cannot measure one.
REQUEST_SECONDS, PROMPT_TOKENS_A_SECOND, REPLY_TOKENS_A_SECOND = 0.2, 10_000, 50
MEAN_REPLY_TOKENS = 8  # a cache trial asks for one token, and the rest for a marker
PLAN_MARGIN = 1.5  # a quiet endpoint costs no more than so many times its plan


@dataclass(frozen=True)
class PlanStage:
    subject: str
    what: str
    requests: int
    prompt_tokens: int

    @property
    def probe(self) -> str | None:
        """None for a stage that several probes share."""
        name = self.what.partition(":")[0]
        return name if name in PROBES else None


def asked_probes(options: AuditOptions) -> list[Probe[Any]]:
    """The probes that the report will cover."""
    for name in options.probes:
        if name not in PROBES:
            raise InputError(f"there is no probe {name!r}: choose from {', '.join(PROBES)}")
        if PROBES[name].accounts > len(options.accounts):
            raise InputError(f"{name} needs two accounts: give --key-env twice, or --salted")
    probes = [probe for probe in PROBES.values() if probe.id in (options.probes or PROBES)]
    if options.routes and not any(route in p.routes for route in options.routes for p in probes):
        raise InputError("none of these probes applies to these routes")
    return probes


def runnable_probes(options: AuditOptions) -> list[Probe[Any]]:
    return [
        probe
        for probe in asked_probes(options)
        if probe.accounts <= len(options.accounts)
        if options.disruptive or probe.phase is not Phase.DISRUPTIVE
    ]


def route_sizes(
    options: AuditOptions, route: Route, context: int | None, smallest_prefix: int
) -> Sizes:
    context, short = context or ASSUMED_CONTEXT, CONTROL_TOKENS
    longest, sweep = top(context, FIRST_REPLY_TOKENS), schedule(context, FIRST_REPLY_TOKENS)
    cached = [words + short // 3 for words in sizes(context, smallest_prefix)]
    return Sizes(options, route, context, short, longest, sweep, cached)


def plan(
    options: AuditOptions, routes: Sequence[Route], context: int | None, smallest_prefix: int = 0
) -> list[PlanStage]:
    return [
        PlanStage(route.path, what, len(tokens), sum(tokens))
        for route in routes
        for what, tokens in _stages(route_sizes(options, route, context, smallest_prefix))
    ]


def expected(stages: Iterable[PlanStage]) -> Usage:
    """What these stages cost on a quiet endpoint."""
    total = Usage()
    for stage in stages:
        replies = stage.requests * MEAN_REPLY_TOKENS
        seconds = stage.requests * REQUEST_SECONDS + replies / REPLY_TOKENS_A_SECOND
        seconds += stage.prompt_tokens / PROMPT_TOKENS_A_SECOND
        total += Usage(stage.requests, stage.prompt_tokens + replies, seconds)
    return total


def _stages(size: Sizes) -> Stages:
    probes = [probe for probe in runnable_probes(size.options) if size.route in probe.routes]
    yield "discovery", [size.short // 2] * len(size.options.accounts)
    if any(probe.phase is not Phase.CACHE for probe in probes):
        yield "control", [size.short // 2, size.short]
        yield f"sweep from {size.sweep[0]:,} to {size.sweep[-1]:,} tokens", size.sweep
        yield (
            "the longest prompt again, and the context's edge",
            [size.longest] * (tries_for_workers(size.options.workers) + 1),
        )
    for probe in sorted(probes, key=lambda probe: probe.phase is Phase.CACHE):
        yield from ((f"{probe.id}: {what}", tokens) for what, tokens in probe.plan(size))
