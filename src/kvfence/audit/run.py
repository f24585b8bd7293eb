"""One audit, from discovery to its history."""

import asyncio
from dataclasses import replace
from datetime import UTC, datetime
from itertools import product

from kvfence import __version__
from kvfence.audit.discovery import Model, discover_model, discover_routes
from kvfence.audit.history import History, HistoryFile
from kvfence.audit.options import AuditOptions
from kvfence.audit.plan import asked_probes, runnable_probes
from kvfence.audit.probes import cross_canary
from kvfence.audit.probes.probe import Phase
from kvfence.audit.records import FORMAT, VERSION, Done, Header, Stopped
from kvfence.audit.route_profile import RouteProfile
from kvfence.audit.route_session import RouteSession
from kvfence.audit.runner import Halt, Observer, Runner
from kvfence.stats.hits import BIAS_SECONDS
from kvfence.wire.client import connect
from kvfence.wire.messages import Route
from kvfence.wire.refusals import hide


async def run_audit(options: AuditOptions, observer: Observer | None = None) -> History:
    """Audit an endpoint. Cancelling it ends it early, and still returns what was recorded."""
    history = History(_header(options))
    file = HistoryFile(options.history) if options.history else None
    try:
        async with connect(options.endpoint, options.accounts) as client:
            runner = Runner(options, client, history, file, observer)
            try:
                model = await discover_model(client, options)
                await _run_probes(runner, await discover_routes(runner, model))
            except Halt as halt:
                runner.record(Stopped(reason=str(halt)))
            except asyncio.CancelledError:
                runner.record(Stopped(reason="it was interrupted"))
                if file and file.replaces and not history.served:
                    return history  # Ctrl-C at a mistyped URL must not cost the last history
        if file:
            file.sync(history)
    finally:
        if file:
            file.close()
    return history


async def look_up_model(options: AuditOptions) -> Model:
    """The part of discovery that sends no prompt, with a name that is safe to show."""
    async with connect(options.endpoint, options.accounts) as client:
        model = await discover_model(client, options)
        return replace(model, name=hide(model.name, client.secrets))


async def _run_probes(runner: Runner, profiles: list[RouteProfile]) -> None:
    probes = runnable_probes(runner.options)
    sessions = [
        RouteSession(runner, profile, filling=cross_canary.PROBE in probes) for profile in profiles
    ]
    for phase, session, probe in product(Phase, sessions, probes):
        if probe.phase is phase and session.route in probe.routes:
            await probe.send(session)
            runner.record(Done(probe=probe.id, route=session.route))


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
        salted=options.salted,
        disruptive=options.disruptive,
    )
