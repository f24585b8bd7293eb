"""A result taken apart into one outcome for each rule and place: a node, a route or a subject."""

import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from enum import StrEnum

from kvfence.findings import Finding, Severity, Verdict, worst_first
from kvfence.report.saved import Run

# Kubernetes draws a ReplicaSet's hash and a pod's suffix from letters that spell no word.
_RANDOM = "[bcdfghjklmnpqrstvwxz2456789]"
_POD = re.compile(rf"(?:-{_RANDOM}{{6,10}})?-{_RANDOM}{{5}}(?![a-z0-9-])")
_ADDRESS = re.compile(r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?![\w.])|\[[0-9a-f]*:[0-9a-f:]+\]")
_LINE = re.compile(r":\d+(?=\)$)")  # in `name (file:line)`, which tells namesakes apart
_FAULT_LISTS = ("advisories", "routes", "settings")


class Status(StrEnum):
    """A verdict, or why there is none. Worst first."""

    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"
    WAIVED = "waived"
    SKIPPED = "skipped"
    ABSENT = "absent"
    PASS = "pass"


@dataclass(frozen=True)
class PlaceResult:
    """What one rule or probe found at one place."""

    place: str
    state: Status
    severity: Severity | None = None  # only of a failure, waived or not
    summary: str = ""
    remedy: str = ""
    failures: int = 0
    faults: frozenset[str] = frozenset()  # the advisories, open routes or settings that it names

    @property
    def rank(self) -> tuple[int, int]:
        return list(Status).index(self.state), list(Severity).index(self.severity or Severity.INFO)

    @property
    def signature(self) -> Hashable:
        return self.state, self.severity, self.failures, self.faults


class ResultIndex:
    """A run's findings, by rule and place."""

    def __init__(self, run: Run) -> None:
        self._is_check = run.command == "check"
        described = run.report.target.get("nodes")
        self.nodes = {
            node["name"]: node
            for node in (described if isinstance(described, list) else ())
            if isinstance(node, dict) and isinstance(node.get("name"), str)
        }
        self.rules: dict[str, dict[str, list[Finding]]] = {}
        # Many nodes share a finding, so what it names is read once.
        self._faults = {id(finding): _faults(finding) for finding in run.report.findings}
        for finding in worst_first(run.report.findings):
            if "unused_waiver" in finding.evidence:
                continue
            places = self.rules.setdefault(finding.id, defaultdict(list))
            for name in dict.fromkeys(finding.names if self._is_check else [finding.subject]):
                places[name].append(finding)

    def places(self, rule: str) -> list[str]:
        return list(dict.fromkeys([*self.nodes, *self.rules.get(rule, ())]))

    def at(self, rule: str, place: str) -> PlaceResult:
        findings = self.rules.get(rule, {}).get(place)
        if not findings:
            whole = self.rules.get(rule, {}).get("deployment")
            if place in self.nodes and whole and whole[0].verdict is Verdict.SKIPPED:
                return PlaceResult(place, Status.ABSENT, summary=whole[0].summary)
            return PlaceResult(place, Status.ABSENT)
        worst = min(findings, key=lambda finding: list(Status).index(_state(finding)))
        failures = [finding for finding in findings if finding.verdict is Verdict.FAIL]
        waiver = worst.waiver if isinstance(worst.waiver, dict) else {}
        return PlaceResult(
            place,
            _state(worst),
            worst.severity if failures or waiver.get("verdict") == Verdict.FAIL else None,
            worst.summary,
            worst.remedy,
            len(failures),
            frozenset().union(*(self._faults[id(finding)] for finding in failures)),
        )

    def workload(self, place: str) -> Hashable:
        """What stays of a place's name from one release to the next."""
        if not self._is_check:
            return place
        if place not in self.nodes:
            return re.sub(r":\d+$", "", place)  # a line that could not be read
        node = self.nodes[place]
        name, addresses = _ADDRESS.subn("*", _LINE.sub("", _POD.sub("-*", place)))
        # An address says nothing of what runs there.
        facts = ("program", "role", "model") if addresses else ("program", "role")
        return name, *(str(node.get(fact)) for fact in facts)


def _state(finding: Finding) -> Status:
    return Status.WAIVED if finding.waiver else Status(finding.verdict)


def _faults(finding: Finding) -> frozenset[str]:
    lists = (finding.evidence.get(key) for key in _FAULT_LISTS)
    return frozenset(
        fault
        for each in lists
        if isinstance(each, list)
        for fault in each
        if isinstance(fault, str)
    )
