"""Several results as one: what the HTML, Markdown and JSON forms of `kvfence report` all say."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from kvfence.findings import ExitStatus, Verdict
from kvfence.report.documents.controls import ControlEvidence, map_controls
from kvfence.report.merged import evidence
from kvfence.report.merged.entries import Entry, entries_of
from kvfence.report.merged.gaps import Gap, gaps_of, is_empty
from kvfence.report.saved import Run

MAX_ACTIONS = 3
_LABELS = ("fail", "inconclusive", "pass", "waived", "skipped")


@dataclass(frozen=True)
class Merged:
    runs: Sequence[Run]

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
            return f"{failed:,} {'test' if failed == 1 else 'tests'} failed"
        if unclear := self.counts.get("inconclusive"):
            return f"{unclear:,} {'test' if unclear == 1 else 'tests'} gave no clear answer"
        if self.verdict is Verdict.INCONCLUSIVE:
            return "A result has nothing that passed or failed"
        if all(run.command == "verify" for run in self.runs):
            return "The model of the handover passed. No deployment was tested"
        if waived := self.counts.get("waived"):
            return f"What was tested passed, apart from {waived:,} waived"
        return "What was tested passed"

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
    def gaps(self) -> list[Gap]:
        return gaps_of(self.runs)

    @cached_property
    def controls(self) -> list[ControlEvidence]:
        return map_controls(self.runs)


def describe(run: Run) -> str:
    """What a run was aimed at."""
    target = run.report.target
    facts = [target.get(key) for key in ("url", "model", "design", "started")]
    if isinstance(nodes := target.get("nodes"), list):
        facts.append(f"{len(nodes):,} {'node' if len(nodes) == 1 else 'nodes'}")
    return ", ".join(fact for fact in facts if fact and isinstance(fact, str))


def ids_by_label(control: ControlEvidence) -> dict[str, str]:
    """A control's probes and rules, so that one that passed is not read as failed."""
    ids: dict[str, dict[str, None]] = {}
    for finding in control.findings:
        label = "waived" if finding.verdict is Verdict.SKIPPED else finding.verdict.value
        ids.setdefault(label, {})[finding.id] = None
    return {label: ", ".join(names) for label, names in ids.items()}


def _exit_status(run: Run) -> ExitStatus:
    if is_empty(run) and not any(map(evidence.waiver, run.report.findings)):
        return ExitStatus.INCONCLUSIVE
    return run.report.exit_status
