"""From a history to a report. Pure: a live audit and `kvfence judge` both end here."""

from dataclasses import replace
from typing import Any

from kvfence.audit.history import History
from kvfence.audit.probes import PROBES, cross_canary
from kvfence.audit.probes.probe import Phase, Probe
from kvfence.audit.records import Served
from kvfence.errors import InputError
from kvfence.findings import Finding, Report, Verdict, worst_first
from kvfence.wire.messages import Route


def judge(history: History) -> Report:
    header = history.header
    if unknown := [name for name in header.probes if name not in PROBES]:
        raise InputError(f"the history has a probe that this kvfence lacks: {unknown[0][:40]}")
    findings = [
        _judge(PROBES[name], history, route) for name in header.probes for route in header.routes
    ]
    if not any(f.verdict is Verdict.FAIL for f in findings):
        # A marker that crossed fails the audit, whichever probes were asked for.
        leaking = (route for route in history.served if cross_canary.leaks_on(history, route))
        findings += [cross_canary.judge(history, route) for route in leaking]
    served = next(iter(history.served.values()), None)
    if all(f.verdict is Verdict.SKIPPED for f in findings):
        raise InputError("nothing was tested: no route that these probes apply to answered")
    target = {
        "url": header.url,
        "model": served and served.model,
        "provider": served and served.provider,
        "context_length": served and served.context_length,
        "accounts": list(header.accounts),
        "salted": header.salted,
        "disruptive": header.disruptive,
        "started": header.started,
        "stopped": history.stopped,
    }
    return Report(worst_first(findings), history.cost, target)


def _judge(probe: Probe[Any], history: History, route: Route) -> Finding:
    header, unserved = history.header, history.unserved.get(route)
    withheld = probe.phase is Phase.DISRUPTIVE and not header.disruptive
    if unserved and unserved.absent and not header.routes_named:
        return probe.finding(route, Verdict.SKIPPED, f"Not served ({unserved.reason}).")
    if route not in probe.routes:
        return probe.finding(route, Verdict.SKIPPED, "Does not apply to this route.")
    if withheld and not header.probes_named:
        return probe.finding(route, Verdict.SKIPPED, "Needs --disruptive.")
    if withheld:
        summary = "Not run: it can hurt other tenants."
        remedy = "Add --disruptive, on an endpoint that serves no customers."
    elif unserved:
        summary = f"The route did not answer a short prompt ({unserved.reason})."
        remedy = "Fix the route, or name the others with --route."
    elif len(header.accounts) < probe.accounts:
        summary = f"Not run: it needs {probe.accounts} accounts."
        remedy = "Give --key-env twice, or --salted for an engine with no keys."
    elif route not in history.served:
        summary = f"Not run: {history.unfinished(probe.id, route)}."
        remedy = "Run the audit to its end."
    else:
        return _with_model_gap(probe.judge(history, route), history.served[route])
    return probe.finding(route, Verdict.INCONCLUSIVE, summary, remedy=remedy, untested=["all"])


def _with_model_gap(finding: Finding, served: Served) -> Finding:
    """Two models may have separate caches where two customers of one model would not."""
    if not served.own_models:
        return finding
    return replace(finding, untested=(*finding.untested, "accounts that use the same model"))
