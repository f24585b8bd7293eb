"""`Probe`: all that the audit, `explain`, the documents and the manual know about a probe."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Generic, TypeVar

from kvfence.audit.history import History
from kvfence.audit.inconclusive import Inconclusive
from kvfence.audit.options import AuditOptions
from kvfence.audit.route_session import RouteSession
from kvfence.catalog.explanations import Explanation
from kvfence.findings import Finding, Severity, Verdict
from kvfence.wire.messages import Route

E = TypeVar("E", bound=Mapping[str, object])  # the TypedDict of a probe's evidence
Stages = Iterator[tuple[str, list[int]]]  # what each stage does, and each request's prompt tokens


class Phase(IntEnum):
    """When a probe runs. Every route finishes one phase before any starts the next."""

    SWEEP = 0  # first, as it shows which lengths are safe to send
    CACHE = 1
    DISRUPTIVE = 2


@dataclass(frozen=True)
class Sizes:
    """What a probe plans from: the prompt sizes on one route, in tokens."""

    options: AuditOptions
    route: Route
    context: int
    short: int
    longest: int
    sweep: list[int]
    cached: list[int]  # those that a cache trial may use, ascending

    def trials(self, count: int) -> list[int]:
        """At the second size: on a quick engine, a hit at the first saves too little to time."""
        return self.cached[:2][-1:] * 3 * count


@dataclass(frozen=True, kw_only=True)
class Probe(Generic[E]):
    id: str
    severity: Severity  # of a failure, unless the judge knows better
    explanation: Explanation
    plan: Callable[[Sizes], Stages]  # what it sends to an endpoint with no fault
    send: Callable[[RouteSession], Awaitable[None]]
    judge: Callable[[History, Route], Finding]
    phase: Phase = Phase.CACHE
    accounts: int = 2
    routes: tuple[Route, ...] = tuple(route for route in Route if route.generates)
    send_order: int | None = None  # if not the explanation's `order`

    def finding(
        self,
        route: Route,
        verdict: Verdict,
        summary: str,
        evidence: E | None = None,
        untested: Sequence[str] = (),
        remedy: str = "",
        severity: Severity | None = None,
    ) -> Finding:
        """A failure takes the probe's own remedy and severity, unless others are given."""
        if verdict is Verdict.FAIL:
            remedy = remedy or " ".join(self.explanation.remedy.split())
        quiet = verdict in (Verdict.PASS, Verdict.SKIPPED)
        severity = Severity.INFO if quiet else severity or self.severity
        facts = dict(evidence or {})
        return Finding(
            self.id, verdict, severity, route.path, summary, facts, remedy, tuple(untested)
        )

    def inconclusive(
        self, route: Route, why: Inconclusive, evidence: E, untested: Sequence[str] = ()
    ) -> Finding:
        return self.finding(
            route, Verdict.INCONCLUSIVE, why.summary, evidence, untested, why.remedy
        )
