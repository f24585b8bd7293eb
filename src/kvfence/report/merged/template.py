"""The HTML and Markdown templates. Every value in one goes through its format's `finalize`."""

from collections.abc import Callable
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from kvfence import __version__
from kvfence.findings import Verdict
from kvfence.report.documents.controls import CREDIT
from kvfence.report.documents.evidence import PARTIAL, Evidence
from kvfence.report.documents.runs import describe
from kvfence.report.saved import Run


def _describe(run: Run) -> str:
    """What a run was aimed at."""
    if run.command == "verify":
        return describe(run)
    target = run.report.target
    facts = [target.get(key) for key in ("url", "model", "started")]
    if isinstance(nodes := target.get("nodes"), list):
        facts.append(f"{len(nodes):,} {'node' if len(nodes) == 1 else 'nodes'}")
    return ", ".join(fact for fact in facts if fact and isinstance(fact, str))


def _ids_by_label(control: Evidence) -> dict[str, str]:
    """A control's probes and rules, so that one that passed is not read as failed."""
    ids: dict[str, dict[str, None]] = {}
    for finding in control.findings:
        label = "waived" if finding.verdict is Verdict.SKIPPED else finding.verdict.value
        ids.setdefault(label, {})[finding.id] = None
    return {label: ", ".join(names) for label, names in ids.items()}


def _gaps_shown(control: Evidence) -> str:
    """All of them only where they are the reason for the status, since a table has little room."""
    if control.status == PARTIAL:
        return " ".join(control.gaps)
    return control.gaps[0] if control.status and control.missing else ""


_SHARED = {
    "describe": _describe,
    "ids_by_label": _ids_by_label,
    "gaps_shown": _gaps_shown,
    "credit": CREDIT,
    "version": __version__,
    "max_locations": 4,
}


@cache
def template(name: str, finalize: Callable[[object], str]) -> Template:
    environment = Environment(
        loader=PackageLoader("kvfence.report"),
        autoescape=name.endswith(".html"),
        finalize=finalize,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(name, globals=_SHARED)
