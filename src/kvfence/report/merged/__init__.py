"""Several results as one: what the HTML, Markdown and JSON forms of `kvfence report` all say."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from kvfence.findings import ExitStatus, Verdict
from kvfence.report.controls import ControlAssessment, map_controls
from kvfence.report.merged import evidence
from kvfence.report.merged.entries import Entry, entries_of
from kvfence.report.merged.untested import Untested, is_empty, untested_in
from kvfence.report.saved import Run

MAX_ACTIONS = 3
_LABELS = ("fail", "inconclusive", "pass", "waived", "skipped")


@dataclass(frozen=True)
class Merged:
    """One or more runs, judged together."""

    runs: Sequence[Run]

    @cached_property
    def each(self) -> list[tuple[Run, "Merged"]]:
        """Each run with what it says by itself, in the order given."""
        return [(run, Merged([run])) for run in self.runs]

    @cached_property
    def counts(self) -> dict[str, int]:
        findings = (finding for run in self.runs for finding in run.report.findings)
        found = Counter("waived" if evidence.waiver(f) else f.verdict.value for f in findings)
        return {label: found[label] for label in _LABELS if found[label]}

    @property
    def verdict(self) -> Verdict:
        """By every finding: --fail-on lowers the exit status, but makes no failure a pass."""
        if "fail" in self.counts:
            return Verdict.FAIL
        if "inconclusive" in self.counts or not self.runs or any(map(is_empty, self.runs)):
            return Verdict.INCONCLUSIVE
        return Verdict.PASS

    @property
    def headline(self) -> str:
        if failed := self.counts.get("fail"):
            return f"{_tests(failed)} failed{self._share('fail')}"
        if unclear := self.counts.get("inconclusive"):
            return f"{_tests(unclear)} gave no clear answer{self._share('inconclusive')}"
        if self.verdict is Verdict.INCONCLUSIVE:
            return "A result has nothing that passed or failed"
        if all(run.command == "verify" for run in self.runs):
            return "The model of the handover passed. No deployment was tested"
        if waived := self.counts.get("waived"):
            return f"What was tested passed, apart from {waived:,} waived"
        return "What was tested passed"

    def _share(self, label: str) -> str:
        some = sum(label in own.counts for _, own in self.each)
        return f", in {some:,} of {len(self.runs):,} runs" if some < len(self.runs) else ""

    @property
    def exit_status(self) -> ExitStatus:
        statuses = set(map(_exit_status, self.runs))
        worst = (ExitStatus.FAILED, ExitStatus.INCONCLUSIVE)
        return next((status for status in worst if status in statuses), ExitStatus.CLEAN)

    @property
    def below_threshold(self) -> int:
        reports = (run.report for run in self.runs)
        return sum(f.is_open and not r.counts(f) for r in reports for f in r.findings)

    @cached_property
    def entries(self) -> list[Entry]:
        """All but the skipped, which are among the gaps."""
        return [entry for entry in entries_of(self.runs) if entry.label != "skipped"]

    @property
    def actions(self) -> list[Entry]:
        """The worst open findings, one of each probe or rule."""
        firsts: dict[str, Entry] = {}
        for entry in self.entries:
            if entry.finding.is_open:
                firsts.setdefault(entry.finding.id, entry)
        return list(firsts.values())[:MAX_ACTIONS]

    @cached_property
    def untested(self) -> list[Untested]:
        return untested_in(self.runs)

    @cached_property
    def controls(self) -> list[ControlAssessment]:
        return map_controls(self.runs)


def _tests(count: int) -> str:
    return f"{count:,} {'test' if count == 1 else 'tests'}"


def _exit_status(run: Run) -> ExitStatus:
    if is_empty(run) and not any(map(evidence.waiver, run.report.findings)):
        return ExitStatus.INCONCLUSIVE
    return run.report.exit_status
