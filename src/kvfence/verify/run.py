"""`kvfence verify`: which claims to check, and their report."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

from kvfence.errors import InputError
from kvfence.findings import Finding, Report, Verdict
from kvfence.protocol.designs import DESIGNS, FAULTY, SOUND, Design
from kvfence.verify import claims
from kvfence.verify.claims import Claim
from kvfence.verify.guard.scenarios import SCENARIOS as GUARD_SCENARIOS
from kvfence.verify.guard.world import Sides
from kvfence.verify.scenarios import SCENARIOS
from kvfence.verify.workers import Crash, run_all

Observer = Callable[[Finding, int, int], None]  # a finding, how many are done, and of how many
_Jobs = dict[Claim, Callable[[], Finding]]

_LONGEST_NAME = 80


@dataclass(frozen=True)
class VerifyOptions:
    design: str | None = None  # None is the sound design, and every faulty one as a control
    timeout: float = 30.0  # for one question to z3
    stress: int | None = None
    seed: int = 0


def run_verify(options: VerifyOptions, observe: Observer) -> Report:
    design = _design(SOUND.name if options.design is None else options.design)
    target: dict[str, Any] = {"command": "verify", "design": options.design}
    if options.stress is not None:
        target |= {"stress": options.stress, "seed": options.seed}
        size = options.stress, options.seed
        jobs = _job(claims.STRESS, design.name, claims.stress_run, design, *size)
        if design is SOUND:
            jobs |= _job(claims.GUARD_STRESS, "hand-over", claims.guard_stress, Sides(), *size)
        findings = _run(jobs, observe)
    elif design is SOUND:
        findings = _prove(options, observe)
    else:
        findings = _run(_job(claims.SEARCH, design.name, claims.faulty_search, design), observe)
    return Report(tuple(findings), target=target)


def _design(name: str) -> Design:
    if name not in DESIGNS:
        names = ", ".join(DESIGNS)
        raise InputError(f"no design is called {name[:_LONGEST_NAME]!r}. The designs: {names}.")
    return DESIGNS[name]


def _prove(options: VerifyOptions, observe: Observer) -> list[Finding]:
    if find_spec("z3") is None:
        raise InputError(
            "the proof needs z3. Install the `verify` extra: in a clone, pip install '.[verify]'"
        )
    # The longest jobs, those with most ranks, start first, so that the workers end together.
    jobs: _Jobs = {}
    for scenario in sorted(SCENARIOS, key=lambda each: -each.ranks):
        jobs |= _job(claims.SEARCH, scenario.name, claims.sound_search, scenario)
    for bounds in GUARD_SCENARIOS:
        jobs |= _job(claims.GUARD_SEARCH, bounds.name, claims.guard_search, Sides(), bounds)
    jobs |= _job(claims.PROOF, "model", claims.proof, options.timeout)
    for design in FAULTY if options.design is None else ():
        jobs |= _job(claims.REFUTED, design.name, claims.refutation, design)
    jobs |= _job(claims.COMPLETES, "model", claims.completion, options.timeout)
    findings = _run(jobs, observe)
    searches = [finding for finding in findings if finding.id == claims.SEARCH]
    findings.append(claims.coverage(Claim(claims.COVERAGE, "model"), searches))
    return sorted(findings, key=lambda finding: list(claims.CLAIMS).index(finding.id))


def _job(id: str, subject: str, check: Callable[..., Finding], *arguments: object) -> _Jobs:
    claim = Claim(id, subject)
    return {claim: partial(check, claim, *arguments)}


def _run(jobs: _Jobs, observe: Observer) -> list[Finding]:
    asked, findings = list(jobs), {}
    with closing(run_all(list(jobs.values()))) as results:
        for index, result in results:
            if isinstance(result, Crash):
                summary = f"The check did not finish: {result.reason}."
                result = asked[index].found(Verdict.INCONCLUSIVE, summary, "Run it again.")
            findings[index] = result
            observe(result, len(findings), len(asked))
    return [findings[index] for index in range(len(asked))]
