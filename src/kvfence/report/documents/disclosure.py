"""The failures that a private note to a provider reports, and the commands that repeat them."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase

from kvfence.errors import InputError
from kvfence.findings import Finding, Verdict, worst_first
from kvfence.report.runs import AuditSettings
from kvfence.report.saved import Run
from kvfence.text import printable
from kvfence.wire.messages import Route

_ROUTES = {route.path: route for route in Route}


@dataclass(frozen=True)
class Failure:
    run: Run
    findings: tuple[Finding, ...]
    audit: AuditSettings
    command: str  # one printable line, so it cannot leave its code block


def failures(runs: Sequence[Run]) -> list[Failure]:
    found = []
    for run in runs:
        failed = worst_first(f for f in run.report.findings if f.verdict is Verdict.FAIL)
        if failed and run.command == "audit":
            audit = AuditSettings.of(run)
            found.append(Failure(run, failed, audit, _command(audit, failed)))
    if not found:
        raise InputError(
            "there is nothing to disclose: no finding of an audit failed in these results."
            " Give a result of `kvfence audit --format json` that has a failure"
        )
    return found


def _command(audit: AuditSettings, failed: Sequence[Finding]) -> str:
    words = ["kvfence", "audit", audit.url or "URL"]
    options: dict[str, Sequence[str | None]] = {
        "--model": [audit.model],
        "--provider": [audit.provider],
        "--context-length": [str(audit.context_length or "")],
        "--key-env": []
        if audit.salted
        else [f"KEY_{n}" for n in ascii_uppercase[: audit.accounts]],
        "--probe": [f.id for f in failed],
        "--route": [_ROUTES.get(f.subject) for f in failed],
    }
    for flag, values in options.items():
        for value in dict.fromkeys(filter(None, values)):
            words += [flag, str(value)]
    words += ["--salted"] * audit.salted + ["--disruptive"] * audit.disruptive
    return shlex.join(map(printable, words))
