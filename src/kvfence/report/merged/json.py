"""The JSON form of merged results. Scripts rely on it: add fields, change none."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from kvfence.errors import InputError
from kvfence.findings import Finding
from kvfence.report.controls import CREDIT
from kvfence.report.merged import Merged
from kvfence.report.saved import Run

SCHEMA = 1


def page(runs: Sequence[Run]) -> str:
    try:
        return json.dumps(_document(Merged(runs)), indent=2, allow_nan=False) + "\n"
    except RecursionError:
        raise InputError("a result's evidence is nested too deeply") from None
    except ValueError:
        raise InputError("a result holds NaN or Infinity, which JSON cannot") from None


def _document(merged: Merged) -> dict[str, object]:
    return {
        "schema": SCHEMA,
        "kind": "report",
        "verdict": merged.verdict,
        "exit_status": merged.exit_status,
        "counts": merged.counts,
        "actions": [{**_named(e.finding), "remedy": e.finding.remedy} for e in merged.actions],
        "runs": [
            {"name": run.name, "command": run.command, "verdict": own.verdict, **asdict(run.report)}
            for run, own in merged.each
        ],
        "controls": [
            {
                "id": control.id,
                "title": control.title,
                "verdict": control.status,
                "findings": [_named(finding) for finding in control.findings],
                "missing": control.missing,
                "gaps": control.gaps,
            }
            for control in merged.controls
        ],
        "controls_credit": CREDIT,
        "untested": [asdict(gap) for gap in merged.untested],
    }


def _named(finding: Finding) -> dict[str, str]:
    return {"id": finding.id, "subject": finding.subject, "verdict": finding.verdict}
