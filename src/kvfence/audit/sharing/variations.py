"""Comparisons in which every request is varied in one way, and their common verdict."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kvfence.audit.evidence import CasesEvidence, RefusedCase, TrialEvidence
from kvfence.audit.history import History
from kvfence.audit.inconclusive import Inconclusive
from kvfence.audit.records import Step
from kvfence.audit.sharing import verdicts
from kvfence.audit.sharing.experiment import CacheExperiment
from kvfence.audit.sharing.trial_counts import TrialCase, TrialCounts
from kvfence.audit.sharing.trial_sender import Variation
from kvfence.wire.messages import Route

PLANNED_ROUNDS = 5  # what a case takes when counts and timing are clean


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
    return await experiment.compare(case, one, other, variation)


@dataclass
class CaseOutcomes:
    """What a probe's cases came to, each under the words that describe it."""

    leaks: dict[str, str] = field(default_factory=dict)
    held: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    unclear: list[Inconclusive] = field(default_factory=list)
    cases: dict[str, TrialEvidence | RefusedCase] = field(default_factory=dict)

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
                self.held.append(what)
            elif refusal := verdicts.turned_down(counts):
                self.refused.append(what)
                self.cases[case.name] = {"refused": refusal.problem}
            else:
                why = verdicts.why_undecided(counts)
                summary = f"With {what}: {why.summary}" if counts.cross else why.summary
                self.unclear.append(Inconclusive(summary, why.remedy))


def listing(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
