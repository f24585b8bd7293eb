"""Findings as a reader meets them: those that differ only by subject are listed together."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from kvfence.findings import Finding, Severity, Verdict
from kvfence.report.deployments import by_cause
from kvfence.report.merged import evidence
from kvfence.report.saved import Run


@dataclass(frozen=True)
class Entry:
    key: str  # its own among all the runs' entries, for links
    run: Run
    finding: Finding
    subjects: str
    summaries: dict[str, str]  # the subjects of each
    trace: list[evidence.TraceStep]
    waiver: evidence.WaiverNote | None

    @property
    def label(self) -> str:
        return "waived" if self.waiver else self.finding.verdict.value


def entries_of(runs: Sequence[Run]) -> list[Entry]:
    """Worst first."""
    verdicts, severities = list(Verdict), list(Severity)
    return sorted(
        (entry for number, run in enumerate(runs, 1) for entry in _grouped(number, run)),
        key=lambda e: (verdicts.index(e.finding.verdict), severities.index(e.finding.severity)),
    )


def _grouped(number: int, run: Run) -> list[Entry]:
    groups = defaultdict(list)
    for f in by_cause(run.report).findings:
        shown = (f.id, f.verdict, f.severity, f.remedy, f.locations)
        groups[*shown, tuple(evidence.trace(f)), evidence.waiver(f)].append(f)
    return [
        Entry(
            f"{number}-{index}",
            run,
            group[0],
            _subjects(group),
            _summaries(group),
            evidence.trace(group[0]) if group[0].is_open else [],
            evidence.waiver(group[0]),
        )
        for index, group in enumerate(groups.values(), 1)
    ]


def _summaries(group: list[Finding]) -> dict[str, str]:
    by_summary = defaultdict(list)
    for finding in group:
        by_summary[finding.summary].append(finding)
    return {summary: _subjects(findings) for summary, findings in by_summary.items()}


def _subjects(findings: list[Finding]) -> str:
    return ", ".join(dict.fromkeys(finding.subject for finding in findings))
