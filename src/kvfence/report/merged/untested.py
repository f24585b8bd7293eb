"""What a set of results did not test."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvfence.findings import Verdict
from kvfence.report.explanations import by_kind
from kvfence.report.merged import evidence
from kvfence.report.runs import SALTED
from kvfence.report.saved import Run
from kvfence.wire.messages import Route

_COMMANDS = {
    "audit": "nothing here shows how a live endpoint behaves",
    "check": "nothing here covers the deployment's settings and logs",
    "verify": "nothing here covers the design of the page handover",
}


@dataclass(frozen=True)
class Untested:
    what: str
    detail: str
    where: str = ""


def is_empty(run: Run) -> bool:
    return all(f.verdict is Verdict.SKIPPED for f in run.report.findings)


def untested_in(runs: Sequence[Run]) -> list[Untested]:
    ran = {run.command for run in runs}
    missing = [
        Untested(f"kvfence {command}", f"Not run, so {consequence}.")
        for command, consequence in _COMMANDS.items()
        if command not in ran
    ]
    return [*missing, *(gap for run in runs for gap in _gaps(run, len(runs) > 1))]


def _gaps(run: Run, named: bool) -> Iterator[Untested]:
    if is_empty(run):
        yield Untested(run.name, "No finding in it passed or failed.")
    if stopped := run.report.target.get("stopped"):
        yield Untested(run.name, f"The audit stopped early: {stopped}.")
    source = f" ({run.name})" if named else ""
    if run.command == "audit":
        if run.report.target.get("salted") is True:
            yield Untested(f"Who sets the cache salt{source}", SALTED)
        for what, absent in _left_out(run).items():
            if absent:
                yield Untested(f"{what} not run{source}", f"{', '.join(absent)}.")
    subjects: defaultdict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for finding in run.report.findings:
        if finding.verdict is Verdict.SKIPPED and not evidence.waiver(finding):
            detail = f"Skipped. {finding.summary}"
        elif finding.untested:
            detail = f"Left out: {'; '.join(finding.untested)}."
        else:
            continue
        subjects[finding.id, detail][finding.subject] = None
    for (id, detail), names in subjects.items():
        yield Untested(id, detail, ", ".join(names) + source)


def _left_out(run: Run) -> dict[str, list[str]]:
    """--probe and --route leave no finding for the rest, not even a skipped one."""
    ids, subjects = {f.id for f in run.report.findings}, {f.subject for f in run.report.findings}
    return {
        "Probes": [id for id in by_kind()["probe"] if id not in ids],
        "Routes": [route.path for route in Route if route.path not in subjects],
    }
