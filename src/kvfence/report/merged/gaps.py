"""What a set of results did not test."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvfence.findings import Verdict
from kvfence.report.merged import evidence
from kvfence.report.saved import Run

_COMMANDS = {
    "audit": "nothing here shows how a live endpoint behaves",
    "check": "nothing here covers the deployment's settings and logs",
    "verify": "nothing here covers the design of the page handover",
}


@dataclass(frozen=True)
class Gap:
    what: str
    detail: str


def is_empty(run: Run) -> bool:
    return all(f.verdict is Verdict.SKIPPED for f in run.report.findings)


def gaps_of(runs: Sequence[Run]) -> list[Gap]:
    ran = {run.command for run in runs}
    missing = [
        Gap(f"kvfence {command}", f"Not run, so {consequence}.")
        for command, consequence in _COMMANDS.items()
        if command not in ran
    ]
    return [*missing, *(gap for run in runs for gap in _gaps(run, len(runs) > 1))]


def _gaps(run: Run, named: bool) -> Iterator[Gap]:
    if is_empty(run):
        yield Gap(run.name, "No finding in it passed or failed.")
    if stopped := run.report.target.get("stopped"):
        yield Gap(run.name, f"The audit stopped early: {stopped}.")
    subjects: defaultdict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for finding in run.report.findings:
        if finding.verdict is Verdict.SKIPPED and not evidence.waiver(finding):
            subjects[finding.id, f"Skipped. {finding.summary}"][finding.subject] = None
        elif finding.untested:
            subjects[finding.id, f"Left out: {'; '.join(finding.untested)}."][finding.subject] = (
                None
            )
    for (id, detail), names in subjects.items():
        yield Gap(f"{id} on {', '.join(names)}" + (f" ({run.name})" if named else ""), detail)
