"""The templates of reports and documents. Each value goes through its format's `finalize`."""

from collections.abc import Callable
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from kvfence import __version__
from kvfence.findings import Verdict
from kvfence.report.assessment import PARTIAL, Assessment
from kvfence.report.controls import CREDIT
from kvfence.report.deployments import lines
from kvfence.report.runs import describe, describe_briefly


def _ids_by_label(control: Assessment) -> dict[str, str]:
    """A control's probes and rules, so that one that passed is not read as failed."""
    ids: dict[str, dict[str, None]] = {}
    for finding in control.findings:
        label = "waived" if finding.verdict is Verdict.SKIPPED else finding.verdict.value
        ids.setdefault(label, {})[finding.id] = None
    return {label: ", ".join(names) for label, names in ids.items()}


def _gaps_shown(control: Assessment) -> str:
    """A control's gaps for a table: all of them only where they are the reason for its status."""
    if control.status == PARTIAL:
        return " ".join(control.gaps)
    return control.gaps[0] if control.status and control.missing else ""


_SHARED = {
    "deployment_lines": lines,
    "describe": describe,
    "describe_briefly": describe_briefly,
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
