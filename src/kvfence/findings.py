"""What every part of kvfence reports, and the exit status that follows from it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from typing import Any


class Verdict(StrEnum):
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"
    PASS = "pass"
    SKIPPED = "skipped"


class Severity(StrEnum):
    CRITICAL = "critical"
    HIGH = "high"
    MEDIUM = "medium"
    LOW = "low"
    INFO = "info"

    def reaches(self, threshold: "Severity") -> bool:
        order = list(Severity)
        return order.index(self) <= order.index(threshold)


class ExitStatus(IntEnum):
    CLEAN = 0
    FAILED = 1
    BAD_INPUT = 2
    INCONCLUSIVE = 3


@dataclass(frozen=True)
class Location:
    """A place in the user's input. `excerpt[start:end]` is the part that the finding is about."""

    file: str
    line: int
    excerpt: str = ""
    start: int = 0
    end: int = 0
    note: str = ""


@dataclass(frozen=True)
class Finding:
    id: str
    verdict: Verdict
    severity: Severity
    subject: str
    summary: str
    evidence: dict[str, Any] = field(default_factory=dict)
    remedy: str = ""
    untested: tuple[str, ...] = ()
    locations: tuple[Location, ...] = ()

    @property
    def is_open(self) -> bool:
        return self.verdict in (Verdict.FAIL, Verdict.INCONCLUSIVE)

    @property
    def names(self) -> list[str]:
        """Every node that it is about, though `subject` may name only the first few."""
        nodes = self.evidence.get("nodes")
        if not nodes or not isinstance(nodes, list | tuple):  # a saved file can hold anything
            return self.subject.split(", ")
        return [str(node.get("name") if isinstance(node, dict) else node) for node in nodes]

    @property
    def waiver(self) -> dict[str, str] | None:
        """The reason, expiry date and original verdict, if a waiver set this finding aside."""
        return self.evidence.get("waiver") if self.verdict is Verdict.SKIPPED else None


@dataclass(frozen=True)
class Cost:
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0


@dataclass(frozen=True)
class Report:
    findings: tuple[Finding, ...]
    cost: Cost = Cost()
    target: dict[str, Any] = field(default_factory=dict)
    fail_on: Severity = Severity.INFO

    @property
    def command(self) -> str:
        """The command that made it. An audit's target names none."""
        return str(self.target.get("command", "audit"))

    def counts(self, finding: Finding) -> bool:
        """Whether the finding forbids a clean exit."""
        return finding.is_open and finding.severity.reaches(self.fail_on)

    @property
    def exit_status(self) -> ExitStatus:
        verdicts = {finding.verdict for finding in self.findings if self.counts(finding)}
        if Verdict.FAIL in verdicts:
            return ExitStatus.FAILED
        if Verdict.INCONCLUSIVE in verdicts:
            return ExitStatus.INCONCLUSIVE
        return ExitStatus.CLEAN


def worst_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    verdicts, severities = list(Verdict), list(Severity)
    return tuple(
        sorted(findings, key=lambda f: (verdicts.index(f.verdict), severities.index(f.severity)))
    )
