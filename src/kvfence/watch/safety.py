"""Which probes may be repeated beside other tenants, and when that stops being true."""

from dataclasses import replace

from kvfence.audit.history import History
from kvfence.audit.options import AuditOptions
from kvfence.audit.plan import asked_probes
from kvfence.audit.probes import PROBES
from kvfence.audit.probes.probe import Phase
from kvfence.audit.records import Exchange, Step
from kvfence.errors import InputError
from kvfence.findings import Report, Verdict
from kvfence.wire.messages import Ending

_SWEEP_STEPS = (
    Step.FILL,
    Step.TAIL,
    Step.HEAD,
    Step.EDGE,
    Step.BLIND,
    Step.CONCURRENT,
    Step.PRIME,
    Step.HIT,
)
_CRASHES = (Ending.SERVER_ERROR, Ending.BROKEN)


def safe_probes(options: AuditOptions) -> tuple[str, ...]:
    safe = tuple(name for name, probe in PROBES.items() if probe.phase is not Phase.DISRUPTIVE)
    for name in options.probes:
        if name in PROBES and name not in safe:
            raise InputError(
                f"{name} can hurt other tenants, so a watch never runs it:"
                " use `kvfence audit --disruptive` on a staging endpoint"
            )
    # Named one by one, so that too few accounts is an error and not a verdict that never changes.
    names = options.probes or safe
    return tuple(probe.id for probe in asked_probes(replace(options, probes=names)))


def did_harm(history: History, report: Report) -> bool:
    """Whether a repeat could read other tenants' pages, or wedge a worker."""
    failed = (PROBES[f.id] for f in report.findings if f.verdict is Verdict.FAIL)
    if any(probe.phase is Phase.SWEEP for probe in failed):
        return True
    return any(_harmful(record) for record in history.records if isinstance(record, Exchange))


def _harmful(exchange: Exchange) -> bool:
    if exchange.step is Step.DISCOVER:
        return False  # an endpoint that cannot say hello is down, and not by our doing
    if exchange.foreign or exchange.ending is Ending.TIMEOUT:
        return True
    # A stray 5xx is common, but in the sweep it may be a worker that the prompt crashed.
    return exchange.step in _SWEEP_STEPS and exchange.ending in _CRASHES
