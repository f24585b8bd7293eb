"""One audit, from discovery to its history."""

import asyncio
from contextlib import nullcontext
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from itertools import product

from kvfence import __version__
from kvfence.audit.budget import Usage
from kvfence.audit.ceiling import Ceiling, ceiling
from kvfence.audit.discovery import Model, discover_model, discover_routes
from kvfence.audit.history import History, HistoryFile
from kvfence.audit.options import AuditOptions
from kvfence.audit.plan import PLAN_MARGIN, PlanStage, asked_probes, expected, plan, runnable_probes
from kvfence.audit.probes import cross_canary
from kvfence.audit.probes.probe import Phase
from kvfence.audit.records import FORMAT, VERSION, Done, Header, Stopped
from kvfence.audit.route_profile import RouteProfile
from kvfence.audit.route_session import RouteSession
from kvfence.audit.runner import BudgetSpent, Halt, Observer, Runner, ShareSpent
from kvfence.catalog import providers
from kvfence.stats.hits import BIAS_SECONDS, TIMING_RULES
from kvfence.wire.client import connect
from kvfence.wire.messages import Route
from kvfence.wire.refusals import hide

INTERRUPTED = "it was interrupted"


async def run_audit(options: AuditOptions, observer: Observer | None = None) -> History:
    """Audit an endpoint. Cancelling it ends it early, and still returns what was recorded."""
    history = History(_header(options))
    file = HistoryFile(options.history) if options.history else None
    try:
        async with connect(options.endpoint, options.accounts, options.proxy) as client:
            runner = Runner(options, client, history, file, observer)
            try:
                model = await discover_model(client, options)
                runner.budget.ceiling = plan_for(options, model)[1].limit
                await _run_probes(runner, await discover_routes(runner, model))
            except BudgetSpent as limit:
                runner.record(Stopped(reason=_out_of_budget(runner, str(limit))))
            except Halt as halt:
                runner.record(Stopped(reason=str(halt)))
            except asyncio.CancelledError:
                runner.record(Stopped(reason=INTERRUPTED))
                if file and file.replaces and not history.served:
                    return history  # Ctrl-C at a mistyped URL must not cost the last history
        if file:
            file.finish(history, keep_earlier=history.stopped == INTERRUPTED)
    finally:
        if file:
            file.close()
    return history


async def look_up_model(options: AuditOptions) -> Model:
    """The part of discovery that sends no prompt, with a name that is safe to show."""
    async with connect(options.endpoint, options.accounts, options.proxy) as client:
        model = await discover_model(client, options)
        return replace(model, name=hide(model.name, client.secrets))


def plan_for(options: AuditOptions, model: Model) -> tuple[list[PlanStage], Ceiling]:
    """The plan before any prompt is sent, and the ceiling that a dry run and a real one share."""
    smallest_prefix = providers.named(model.provider).smallest_prefix
    facts = (options, options.routes or list(Route), model.context_length, smallest_prefix)
    return plan(*facts), ceiling(*facts)


async def _run_probes(runner: Runner, profiles: list[RouteProfile]) -> None:
    probes = runnable_probes(runner.options)
    sessions = [
        RouteSession(runner, profile, filling=cross_canary.PROBE in probes) for profile in profiles
    ]
    turns = [
        (probe, session, _need(runner.options, probe.id, session.profile))
        for phase, session, probe in product(Phase, sessions, probes)
        if probe.phase is phase and session.route in probe.routes
    ]
    cut_short = None
    for number, (probe, session, need) in enumerate(turns, 1):
        later = sum((turn[2] for turn in turns[number:]), Usage())
        # Only cache probes chase timing. A sweep is of no use to any probe unless it is whole.
        chases = probe.phase is Phase.CACHE
        await runner.late.read(wait=not chases)
        try:
            with runner.budget.share(runner.spent, need, later) if chases else nullcontext():
                await probe.send(session)
        except ShareSpent as spent:
            cut_short = spent
            runner.late.then(lambda: None)  # its late reads may find a leak, but it cannot pass
        else:
            runner.late.then(partial(runner.record, Done(probe=probe.id, route=session.route)))
    await runner.late.read(wait=True)
    if cut_short:
        raise cut_short


def _need(options: AuditOptions, probe: str, profile: RouteProfile) -> Usage:
    stages = plan(options, [profile.route], profile.context_length, profile.smallest_prefix)
    return expected(stage for stage in stages if stage.probe == probe) * PLAN_MARGIN


def _out_of_budget(runner: Runner, limit: str) -> str:
    """Why the run stopped, and the options that take up what it left."""
    history = runner.history
    left = [
        (probe.id, route)
        for probe, route in product(runnable_probes(runner.options), history.header.routes)
        if route in probe.routes and route not in history.unserved
        if (probe.id, route) not in history.done
    ]
    flags = [f"--probe {probe}" for probe, _ in left] + [f"--route {route}" for _, route in left]
    return (
        f"the budget of {limit} did not cover every probe. To test what is left, run again with"
        f" {' '.join(dict.fromkeys(flags))} and a --budget above"
        f" {runner.budget.ceiling.tokens:.0f}"
    )


def _header(options: AuditOptions) -> Header:
    return Header(
        format=FORMAT,
        version=VERSION,
        kvfence=__version__,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        url=str(options.endpoint),
        accounts=tuple(account.name for account in options.accounts),
        probes=tuple(probe.id for probe in asked_probes(options)),
        routes=tuple(dict.fromkeys(options.routes or Route)),
        routes_named=bool(options.routes),
        probes_named=bool(options.probes),
        alpha=options.alpha,
        least_saving=BIAS_SECONDS,
        timing_rules=TIMING_RULES,
        cache_delay=options.cache_delay,
        salted=options.salted,
        disruptive=options.disruptive,
    )
