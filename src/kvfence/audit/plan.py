"""What an audit will send to an endpoint that has no fault, and what that costs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvfence.audit import length_schedule
from kvfence.audit.options import AuditOptions
from kvfence.audit.probes import (
    PROBES,
    abort_race,
    continuation,
    cross_canary,
    length_boundary,
    prefix_sharing,
    response_cache,
    scope_bypass,
)
from kvfence.audit.probes.probe import Phase, Probe
from kvfence.audit.route_profile import FIRST_REPLY_TOKENS
from kvfence.audit.sharing.experiment import sizes
from kvfence.audit.sweep import WORKERS
from kvfence.errors import InputError
from kvfence.wire.messages import Route

ASSUMED_CONTEXT = 131_072
# What a comparison takes when the endpoint's counts and timing are clean.
_STRICT_ROUNDS, _QUICK_ROUNDS = 8, 5

Stages = Iterator[tuple[str, list[int]]]


@dataclass(frozen=True)
class Stage:
    subject: str
    what: str
    requests: int
    prompt_tokens: int


def asked_probes(options: AuditOptions) -> list[Probe]:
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


def runnable_probes(options: AuditOptions) -> list[Probe]:
    return [
        probe
        for probe in asked_probes(options)
        if probe.accounts <= len(options.accounts)
        if options.disruptive or probe.phase is not Phase.DISRUPTIVE
    ]


def plan(
    options: AuditOptions, routes: Sequence[Route], context: int | None, smallest_prefix: int = 0
) -> list[Stage]:
    context = context or ASSUMED_CONTEXT
    tokens = [
        words + length_schedule.CONTROL_TOKENS // 3 for words in sizes(context, smallest_prefix)
    ]
    stages = []
    for route in routes:
        probes = [probe for probe in runnable_probes(options) if route in probe.routes]
        discoveries = [length_schedule.CONTROL_TOKENS // 2] * len(options.accounts)
        stages += [
            Stage(route.path, what, len(tokens), sum(tokens))
            for what, tokens in (
                ("discovery", discoveries),
                *_sweep_stages(options, probes, context),
                *_cache_stages(options, probes, route, tokens),
            )
        ]
    return stages


def _sweep_stages(options: AuditOptions, probes: list[Probe], context: int) -> Stages:
    if all(probe.phase is Phase.CACHE for probe in probes):
        return
    short, top = length_schedule.CONTROL_TOKENS, length_schedule.top(context, FIRST_REPLY_TOKENS)
    schedule = length_schedule.schedule(context, FIRST_REPLY_TOKENS)
    yield "control", [short // 2, short]
    yield f"sweep from {schedule[0]:,} to {schedule[-1]:,} tokens", schedule
    yield "the longest prompt again, and the context's edge", [top] * (WORKERS + 1)
    if cross_canary.PROBE in probes:
        fills = []
        for proven, aim in zip([short, *schedule], schedule, strict=False):
            fills += [proven] * length_schedule.fill_requests(
                aim, proven, context, options.pool_tokens
            )
        yield "cross-canary: fill the pool before each length", fills
        burst = [short] * (2 * cross_canary.SHORT_BURST + 2)
        burst += [top] * (2 * cross_canary.LONG_BURST if options.disruptive else 0)
        yield "cross-canary: concurrent requests", burst
    if length_boundary.PROBE in probes:
        yield "length-boundary: the start of the longest prompt", [top]
    if abort_race.PROBE in probes:
        race = [min(top, abort_race.MAX_TOKENS)] + [short] * (2 * abort_race.WAVE)
        yield "abort-race: cancellations, and what follows them", race * (options.races + 1)


def _cache_stages(
    options: AuditOptions, probes: list[Probe], route: Route, tokens: list[int]
) -> Stages:
    trial = tokens[:1] * 3
    if prefix_sharing.PROBE in probes:
        pairs = len(prefix_sharing.cases(len(options.accounts)))
        yield "prefix-sharing: hits and misses", trial * (1 + 2 * _STRICT_ROUNDS * pairs)
        if len(tokens) > 1:
            yield "prefix-sharing: a long prompt each way", tokens[-1:] * 2 * len(trial)
    if response_cache.PROBE in probes:
        yield (
            "response-cache: replays",
            [length_schedule.CONTROL_TOKENS] * 8 * response_cache.LEAST_TRIALS,
        )
    if scope_bypass.PROBE in probes:
        cases = 3 if options.salted else len(scope_bypass.CASES)
        yield "scope-bypass: chosen fields and headers", trial * (cases + 1) * _QUICK_ROUNDS
    if continuation.PROBE in probes:
        cases = len(continuation.cases(route))
        yield "continuation: later turns and tools", trial * 2 * cases * _QUICK_ROUNDS
