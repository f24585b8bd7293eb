"""What the audit knows about a probe."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from kvfence.audit.history import History
from kvfence.audit.inconclusive import Inconclusive
from kvfence.audit.route_session import RouteSession
from kvfence.findings import Finding, Severity, Verdict
from kvfence.wire.messages import Route


class Phase(IntEnum):
    """Every route finishes one phase before any starts the next."""

    SWEEP = 0  # first, as it shows which lengths are safe to send
    CACHE = 1
    DISRUPTIVE = 2


@dataclass(frozen=True)
class Probe:
    id: str
    severity: Severity  # of a failure, unless the judge knows better
    accounts: int
    send: Callable[[RouteSession], Awaitable[None]]
    judge: Callable[[History, Route], Finding]
    phase: Phase
    routes: tuple[Route, ...] = tuple(route for route in Route if route.generates)

    def finding(
        self,
        route: Route,
        verdict: Verdict,
        summary: str,
        evidence: dict[str, Any] | None = None,
        remedy: str = "",
        untested: Sequence[str] = (),
        severity: Severity | None = None,
    ) -> Finding:
        quiet = verdict in (Verdict.PASS, Verdict.SKIPPED)
        severity = Severity.INFO if quiet else severity or self.severity
        return Finding(
            self.id, verdict, severity, route.path, summary, evidence or {}, remedy, tuple(untested)
        )

    def inconclusive(
        self,
        route: Route,
        why: Inconclusive,
        evidence: dict[str, Any],
        untested: Sequence[str] = (),
    ) -> Finding:
        return self.finding(
            route, Verdict.INCONCLUSIVE, why.summary, evidence, why.remedy, untested
        )
