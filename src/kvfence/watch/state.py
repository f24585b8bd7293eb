"""A watch's latest verdicts and counters. Its size does not grow with the number of runs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from kvfence.audit.history import History
from kvfence.audit.probes import PROBES
from kvfence.findings import Cost, ExitStatus, Finding, Report, Verdict, worst_first
from kvfence.watch.schedule import ProbeRoute
from kvfence.wire.messages import Route

_ROUTES = {route.path: route for route in Route}


class RunOutcome(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"
    ERROR = "error"  # the audit could not run
    DEFERRED = "deferred"  # the daily budget could not pay for it
    HELD = "held"  # an earlier run may have hurt other tenants

    @classmethod
    def of(cls, report: Report) -> "RunOutcome":
        known = {ExitStatus.CLEAN: cls.PASS, ExitStatus.FAILED: cls.FAIL}
        return known.get(report.exit_status, cls.INCONCLUSIVE)


@dataclass(frozen=True)
class LastVerdict:
    finding: Finding  # a pass or a fail
    at: float


def key_of(finding: Finding) -> ProbeRoute:
    return finding.id, _ROUTES[finding.subject]


class WatchState:
    def __init__(self, probes: Sequence[str], routes: Sequence[Route]) -> None:
        keys = [(probe, route) for probe in probes for route in routes]
        self.findings = {key: _unknown(key, "Not run yet.") for key in keys}
        self.conclusions: dict[ProbeRoute, LastVerdict] = {}
        self.failures = dict.fromkeys(keys, 0)
        self.lost = dict.fromkeys(routes, False)
        self.runs: Counter[RunOutcome] = Counter()
        self.spent = Cost()
        self.last_run = 0.0
        self.report: Report | None = None
        self._answered: set[Route] = set()

    def add_cost(self, cost: Cost) -> None:
        self.spent = Cost(
            self.spent.requests + cost.requests,
            self.spent.prompt_tokens + cost.prompt_tokens,
            self.spent.completion_tokens + cost.completion_tokens,
        )

    def withdraw(self, why: str, keep_failures: bool) -> None:
        """Withdraw the verdicts. An old failure may stand: unlike an old pass, it lulls nobody."""
        for key, finding in self.findings.items():
            last = self.conclusions.get(key)
            if keep_failures and last and last.finding.verdict is Verdict.FAIL:
                summary = f"From an earlier run: {last.finding.summary}"
                self.findings[key] = replace(last.finding, summary=summary)
            elif finding.verdict is not Verdict.SKIPPED:
                self.findings[key] = _unknown(key, f"Not run: {why}.")

    def record(self, history: History, report: Report, now: float) -> None:
        self._answered |= history.served.keys()
        self.lost |= {route: route in self._answered for route in history.unserved}
        self.lost |= dict.fromkeys(history.served, False)
        for finding in report.findings:
            key = key_of(finding)
            if finding.verdict is Verdict.SKIPPED and self.lost[key[1]]:
                finding = _unknown(key, f"The route used to answer. {finding.summary}")
            self.findings[key] = finding
            if finding.verdict in (Verdict.PASS, Verdict.FAIL):
                self.conclusions[key] = LastVerdict(finding, now)
                self.failures[key] += finding.verdict is Verdict.FAIL

    def publish(self, run: Report, now: float, outcome: RunOutcome | None = None) -> RunOutcome:
        """End a run. Unless it is given, the outcome is that of every probe and route."""
        self.report = replace(run, findings=worst_first(self.findings.values()))
        outcome = outcome or RunOutcome.of(self.report)
        self.runs[outcome] += 1
        self.last_run = now
        return outcome


def _unknown(key: ProbeRoute, summary: str) -> Finding:
    probe, route = key
    return PROBES[probe].finding(route, Verdict.INCONCLUSIVE, summary, untested=["all"])
