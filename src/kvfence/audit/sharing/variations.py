"""Comparisons in which every request is varied in one way, and their common verdict."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kvfence.audit.evidence import CasesEvidence, RefusedCase, TrialEvidence
from kvfence.audit.history import History
from kvfence.audit.inconclusive import Inconclusive
from kvfence.audit.late_reads import coverage, how_covered, not_covered
from kvfence.audit.records import Step
from kvfence.audit.sharing import late_trials, verdicts
from kvfence.audit.sharing.experiment import CacheExperiment
from kvfence.audit.sharing.trial_counts import TrialCase, TrialCounts
from kvfence.audit.sharing.trial_sender import Variation
from kvfence.wire.messages import Route

PLANNED_ROUNDS = 6  # what a case takes when counts and timing are clean


async def try_variation(
    experiment: CacheExperiment, case: TrialCase, variation: Variation
) -> TrialCounts:
    runner, sender = experiment.runner, experiment.sender
    one, other = runner.options.accounts[:2]
    # A short request first, so that a refusal of its kind is not taken for one of its length.
    label = runner.label(case.probe, case.name)
    if (await sender.short(label, one, Step.OPEN, variation)).turned_down:
        await sender.short(label, one, Step.CALM)
        return TrialCounts(runner.history, experiment.profile.route, case)
    counts = await experiment.compare(case, one, other, variation)
    if counts.isolated:
        await late_trials.start(runner, experiment.profile, case, (one, other), variation)
    return counts


@dataclass
class CaseOutcomes:
    """What a probe's cases came to, each under the words that describe it."""

    leaks: dict[str, str] = field(default_factory=dict)
    held: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    unclear: list[Inconclusive] = field(default_factory=list)
    cases: dict[str, TrialEvidence | RefusedCase] = field(default_factory=dict)
    warming: list[int] = field(default_factory=list)  # of each case that held
    compared: list[TrialCounts] = field(default_factory=list)  # those that held by cache trials
    untimed: list[str] = field(default_factory=list)  # held by counts alone

    @property
    def evidence(self) -> CasesEvidence:
        return {"leaks_by": list(self.leaks), "cases": self.cases}

    def add(self, history: History, route: Route, cases: Mapping[str, TrialCase]) -> None:
        for what, case in cases.items():
            counts = TrialCounts(history, route, case)
            self.cases[case.name] = counts.evidence
            if counts.shared_by:
                self.leaks[what] = verdicts.how_shared(counts)
            elif counts.isolated:
                self._add_late(what, counts)
            elif refusal := verdicts.turned_down(counts):
                self.refused.append(what)
                self.cases[case.name] = {"refused": refusal.problem}
            else:
                why = verdicts.why_undecided(counts)
                summary = f"With {what}: {why.summary}" if counts.cross else why.summary
                self.unclear.append(Inconclusive(summary, why.remedy))

    def passed(
        self, history: History, summary: str, untested: list[str]
    ) -> tuple[str, CasesEvidence, list[str]]:
        """A pass's summary, evidence and gaps, with what it could have seen."""
        covered = coverage(history, min(self.warming, default=1))
        covered = verdicts.with_saving(covered, self.compared)
        if self.compared:
            summary += f" {verdicts.how_timed(covered)}"
        evidence: CasesEvidence = {**self.evidence, "coverage": covered}
        if self.untimed:
            blind = f"timing with {listing(self.untimed)}: it did not show an account's own hits"
            untested = [*untested, blind]
        return f"{summary} {how_covered(covered)}", evidence, [*untested, not_covered(covered)]

    def _add_late(self, what: str, early: TrialCounts) -> None:
        counts = late_trials.late_counts(early.history, early.route, early.case)
        if counts.cross:
            self.cases[counts.case.name] = counts.evidence
        if counts.shared_by:
            self.leaks[what] = late_trials.how_shared(counts)
        elif why := late_trials.why_unclear(counts):
            self.unclear.append(Inconclusive(f"With {what}: {why.summary}", why.remedy))
        else:
            self.held.append(what)
            self.compared.append(early)
            if not early.sensitive_clocks:
                self.untimed.append(what)
            self.warming.append(len(early.cross[-1].warms))


def listing(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
