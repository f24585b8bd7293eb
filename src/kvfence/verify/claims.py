"""Each claim of `kvfence verify`, checked and put as a finding. z3 is imported only where used."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from kvfence.findings import Finding, Severity, Verdict
from kvfence.protocol.designs import SOUND, Design
from kvfence.report.sequence import mermaid
from kvfence.verify.guard import scenarios as guard_scenarios
from kvfence.verify.guard import stress as guard_runs
from kvfence.verify.guard.search import Handover
from kvfence.verify.guard.world import Sides
from kvfence.verify.scenarios import EXPOSED_IN, Scenario
from kvfence.verify.search import SearchResult, explore, search
from kvfence.verify.stress import stress
from kvfence.verify.trace import TraceStep
from kvfence.verify.world import System

if TYPE_CHECKING:
    from kvfence.verify.proof import Obligation

PROOF = "protocol-proof"
COMPLETES = "protocol-completes"
SEARCH = "protocol-search"
COVERAGE = "protocol-coverage"
REFUTED = "variant-refuted"
STRESS = "protocol-stress"
GUARD_SEARCH = "guard-search"
GUARD_STRESS = "guard-stress"
CLAIMS = {
    PROOF: Severity.CRITICAL,
    COMPLETES: Severity.HIGH,
    SEARCH: Severity.CRITICAL,
    GUARD_SEARCH: Severity.CRITICAL,
    COVERAGE: Severity.MEDIUM,
    REFUTED: Severity.HIGH,
    STRESS: Severity.CRITICAL,
    GUARD_STRESS: Severity.CRITICAL,
}

_BROKEN = {
    "safety": "a page reaches the wrong request",
    "recovery": "a page never comes back",
    "conformance": "the code leaves the proved model",
}
_MORE_TIME = "Run it again with a larger --timeout."
_MEND_GUARD = "Follow the trace, and correct kvfence.guard.handover."
_REQUESTS_PER_GUARD_RUN = 100
_FEWEST_GUARD_RUNS = 10


@dataclass(frozen=True)
class Claim:
    id: str
    subject: str

    def found(
        self, verdict: Verdict, summary: str, remedy: str = "", /, **evidence: Any
    ) -> Finding:
        remedy = "" if verdict is Verdict.PASS else remedy
        return Finding(self.id, verdict, CLAIMS[self.id], self.subject, summary, evidence, remedy)


def proof(claim: Claim, seconds: float) -> Finding:
    from kvfence.verify.invariant import THEOREM
    from kvfence.verify.proof import prove

    every = list(prove(seconds))
    evidence = {"theorem": THEOREM, "obligations": [asdict(each) for each in every]}
    if failed := [each for each in every if each.verdict is Verdict.FAIL]:
        remedy = "Undo the change to the model, or strengthen the invariant."
        return claim.found(Verdict.FAIL, _unmet(failed, len(every), "failed"), remedy, **evidence)
    if unknown := [each for each in every if each.verdict is not Verdict.PASS]:
        summary = _unmet(unknown, len(every), "got no answer from z3")
        return claim.found(Verdict.INCONCLUSIVE, summary, _MORE_TIME, **evidence)
    return claim.found(Verdict.PASS, f"{len(every)} obligations, for any size", **evidence)


def completion(claim: Claim, seconds: float) -> Finding:
    from kvfence.verify.proof import completes

    result = completes(seconds)
    if result.verdict is Verdict.PASS:
        return claim.found(Verdict.PASS, "A request can complete")
    if result.verdict is Verdict.FAIL:
        summary = "The model's request cannot complete, so the theorem may say nothing."
        return claim.found(Verdict.FAIL, summary, "Find the action whose guard is too strong.")
    return claim.found(Verdict.INCONCLUSIVE, f"z3 gave no answer: {result.detail}.", _MORE_TIME)


def sound_search(claim: Claim, scenario: Scenario) -> Finding:
    from kvfence.verify.conformance import Conformance

    system = System(SOUND, scenario)
    conformance = Conformance(system)
    result = search(system, conformance)
    evidence = _searched(scenario, result)
    evidence["actions"] = sorted(conformance.exercised)
    if result.broken:
        remedy = "Undo the change to the protocol, or change the model and the code together."
        return claim.found(Verdict.FAIL, f"{_refutation(result)}.", remedy, **evidence)
    return _within_bounds(claim, evidence)


def guard_search(claim: Claim, sides: Sides, scenario: guard_scenarios.Scenario) -> Finding:
    handover = Handover(sides, scenario)
    result = explore(handover)
    sizes = ("prefill_ranks", "decode_ranks", "chunks", "pages")
    bounds = {"requests": len(scenario.rooms)} | {n: getattr(scenario, n) for n in sizes}
    evidence = _evidence(scenario.name, bounds, result)
    if result.broken:
        summary = f"In {len(result.trace)} steps: {result.trace[-1].text}"
        return claim.found(Verdict.FAIL, summary, _MEND_GUARD, **evidence)
    if unserved := sorted(set(handover.requests) - handover.served):
        summary = f"Request {unserved[0]} is served in no state, so the search says nothing of it."
        return claim.found(Verdict.INCONCLUSIVE, summary, "Find what refuses it.", **evidence)
    return _within_bounds(claim, evidence)


def coverage(claim: Claim, searches: Sequence[Finding]) -> Finding:
    from kvfence.verify.model import ACTIONS

    taken = {action for each in searches for action in each.evidence.get("actions", ())}
    missing = sorted(ACTIONS.keys() - taken)
    evidence: dict[str, Any] = {"actions": sorted(taken), "missing": missing}
    if not missing:
        return claim.found(Verdict.PASS, f"The code took all {len(ACTIONS)} actions", **evidence)
    summary = f"The code was not seen to take these actions of the model: {', '.join(missing)}."
    if any(each.is_open for each in searches):
        remedy = "A search stopped early. Settle that first."
        return claim.found(Verdict.INCONCLUSIVE, summary, remedy, **evidence)
    remedy = "Add a scenario that takes them, or remove them from the model."
    return claim.found(Verdict.FAIL, summary, remedy, **evidence)


def faulty_search(claim: Claim, design: Design) -> Finding:
    """One faulty design, judged as if it were meant to serve."""
    scenario = EXPOSED_IN[design.name]
    result = search(System(design, scenario))
    evidence = _searched(scenario, result)
    if result.broken:
        summary = f"{design.summary} {_refutation(result)}."
        return claim.found(Verdict.FAIL, summary, design.remedy, **evidence)
    summary = f"No fault showed in the scenario {scenario.name}, though the design has one."
    return claim.found(Verdict.INCONCLUSIVE, summary, "Find what hides it.", **evidence)


def refutation(claim: Claim, design: Design) -> Finding:
    """One faulty design as a positive control: a search that misses it shows nothing."""
    alone = faulty_search(claim, design)
    if alone.verdict is not Verdict.FAIL:
        return claim.found(Verdict.FAIL, alone.summary, alone.remedy, **alone.evidence)
    harm = "A lost page" if alone.evidence["broken"] == "recovery" else "A foreign page"
    summary = f"{harm} in {len(alone.evidence['trace'])} steps"
    return claim.found(Verdict.PASS, summary, **alone.evidence)


def stress_run(claim: Claim, design: Design, requests: int, seed: int) -> Finding:
    outcome = stress(design, requests, seed)
    replay = f"kvfence verify --design {design.name} --stress {requests} --seed {seed}"
    evidence = asdict(outcome) | {"seed": seed, "replay": replay}
    if outcome.violation is not None:
        summary = f"{outcome.violation} To replay it: {replay}"
        return claim.found(Verdict.FAIL, summary, design.remedy, **evidence)
    ran = f"{outcome.requests:,} simulated request{'s' * (outcome.requests != 1)}"
    if design.name != SOUND.name:
        summary = f"The design's fault did not show in {ran}."
    elif not outcome.counts["served"]:
        summary = f"Of {ran}, none was served."
    else:
        summary = f"{ran}, {outcome.counts['served']:,} served: no foreign page read, none lost"
        return claim.found(Verdict.PASS, summary, **evidence)
    return claim.found(Verdict.INCONCLUSIVE, summary, "Raise --stress.", **evidence)


def guard_stress(claim: Claim, sides: Sides, requests: int, seed: int) -> Finding:
    """Its steps are slower than the protocol's, so it has fewer than `requests`."""
    runs = max(_FEWEST_GUARD_RUNS, requests // _REQUESTS_PER_GUARD_RUN)
    outcome = guard_runs.stress(sides, runs, seed)
    replay = f"kvfence verify --stress {requests} --seed {seed}"
    evidence: dict[str, Any] = {"requests": outcome.requests, "seed": seed, "replay": replay}
    evidence["counts"] = dict(sorted(outcome.counts.items()))
    if outcome.trace:
        summary = f"{outcome.trace[-1].text} To replay it: {replay}"
        return claim.found(Verdict.FAIL, summary, _MEND_GUARD, **evidence, **_steps(outcome.trace))
    ran, served = f"{outcome.requests:,} simulated requests", outcome.counts["served"]
    if not served:
        summary = f"Of {ran}, none was served."
        return claim.found(Verdict.INCONCLUSIVE, summary, "Raise --stress.", **evidence)
    summary = f"{ran}, {served:,} served: no foreign page read, none lost"
    return claim.found(Verdict.PASS, summary, **evidence)


def _within_bounds(claim: Claim, evidence: dict[str, Any]) -> Finding:
    summary = f"{evidence['states']:,} states, {evidence['steps']:,} steps"
    bounds = ", ".join(f"{name} {most}" for name, most in evidence["bounds"].items())
    passed = claim.found(Verdict.PASS, summary, **evidence)
    return replace(passed, untested=(f"anything past these bounds: {bounds}",))


def _unmet(unmet: Sequence["Obligation"], total: int, how: str) -> str:
    first = unmet[0]
    return f'{len(unmet)} of {total} obligations {how}, first "{first.claim}" ({first.detail}).'


def _refutation(result: SearchResult) -> str:
    return f"In {len(result.trace)} steps, {_BROKEN[result.broken]}"


def _searched(scenario: Scenario, result: SearchResult) -> dict[str, Any]:
    sizes = ("pages", "ranks", "sources", "retries", "offloads")
    bounds = {"requests": len(scenario.requests)} | {n: getattr(scenario, n) for n in sizes}
    return _evidence(scenario.name, bounds, result)


def _evidence(name: str, bounds: dict[str, int], result: SearchResult) -> dict[str, Any]:
    evidence = {"scenario": name, "bounds": bounds, "states": result.states, "steps": result.steps}
    return evidence | ({"broken": result.broken, **_steps(result.trace)} if result.broken else {})


def _steps(lines: Sequence[TraceStep]) -> dict[str, Any]:
    trace = [asdict(line) for line in lines]
    return {"trace": trace, "diagram": mermaid(trace)}
