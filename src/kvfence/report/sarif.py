"""SARIF 2.1.0, within what GitHub's code scanning reads.

GitHub shows every result as an alert, so passes and skipped findings are left out.
"""

import hashlib
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from kvfence import __version__
from kvfence.findings import Finding, Location, Report, Severity, Verdict
from kvfence.report import prose
from kvfence.report.explanations import explanations
from kvfence.text import printable

SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
MAX_RELATED = 100

# Each score lies in the band that GitHub gives the same name.
_RANKS = {
    Severity.CRITICAL: ("error", "9.5"),
    Severity.HIGH: ("error", "8.0"),
    Severity.MEDIUM: ("warning", "5.5"),
    Severity.LOW: ("note", "2.0"),
    Severity.INFO: ("note", "0.0"),
}


def render(report: Report) -> str:
    shown = [finding for finding in report.findings if finding.is_open or finding.waiver]
    worst: dict[str, Finding] = {}
    for finding in sorted(shown, key=lambda f: list(Severity).index(f.severity)):
        worst.setdefault(_rule_id(finding), finding)
    indexes = {id: index for index, id in enumerate(worst)}
    seen: Counter[str] = Counter()
    results = []
    for finding in shown:
        result = _result(finding, report.target)
        # No line number or figure goes in, so an alert outlives an edit to its file.
        file = result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"]
        key = json.dumps([result["ruleId"], finding.subject, file])
        seen[key] += 1
        digest = f"{hashlib.sha256(key.encode()).hexdigest()[:32]}:{seen[key]}"
        prints = {"primaryLocationLineHash": digest, "kvfence/v1": digest}
        results.append(
            result | {"ruleIndex": indexes[result["ruleId"]], "partialFingerprints": prints}
        )
    driver = {"name": "kvfence", "version": __version__, "rules": [*map(_rule, worst.values())]}
    run = {"tool": {"driver": driver}, "invocations": [_invocation(report)], "results": results}
    return json.dumps({"$schema": SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _verdict(finding: Finding) -> str:
    return finding.waiver["verdict"] if finding.waiver else finding.verdict


def _rule_id(finding: Finding) -> str:
    """GitHub takes severity from the rule, so an open question needs a rule of its own."""
    return finding.id if _verdict(finding) == Verdict.FAIL else f"{finding.id}/inconclusive"


def _level(finding: Finding) -> str:
    return _RANKS[finding.severity][0] if _verdict(finding) == Verdict.FAIL else "warning"


def _rule(finding: Finding) -> dict[str, Any]:
    title, help = _help(finding.id)
    properties: dict[str, Any] = {"tags": ["security"]}
    if _verdict(finding) == Verdict.FAIL:
        properties["security-severity"] = _RANKS[finding.severity][1]
    else:
        title = f"Inconclusive: {title}"
    return {
        "id": _rule_id(finding),
        "shortDescription": {"text": title[:1000]},
        "fullDescription": {"text": help.split("\n\n")[0][:1000]},
        "help": {"text": help, "markdown": help},
        "defaultConfiguration": {"level": _level(finding)},
        "properties": properties,
    }


def _help(id: str) -> tuple[str, str]:
    entry = explanations().get(id)
    return (entry.title, entry.markdown) if entry else (id, id)


def _result(finding: Finding, target: dict[str, Any]) -> dict[str, Any]:
    label = "" if _verdict(finding) == Verdict.FAIL else "Inconclusive: "
    first, *rest = dict.fromkeys(finding.locations) or [_stand_in(target)]
    result: dict[str, Any] = {
        "ruleId": _rule_id(finding),
        "level": _level(finding),
        "message": _message(
            label + finding.summary,
            f"On: {finding.subject}",
            *prose.trace(finding),
            *prose.notes(finding),
        ),
        "locations": [_location(first)],
        "properties": {"verdict": _verdict(finding), "severity": finding.severity},
    }
    if rest:
        related = enumerate(rest[:MAX_RELATED], 1)
        result["relatedLocations"] = [{"id": id, **_location(at)} for id, at in related]
    if finding.waiver:
        why = printable(prose.notes(finding)[0])
        result["suppressions"] = [{"kind": "external", "status": "accepted", "justification": why}]
    return result


def _stand_in(target: dict[str, Any]) -> Location:
    """GitHub refuses a result that has no location."""
    whole = "protocol" if target.get("command") == "verify" else "deployment"
    return Location(target.get("url") or whole, 1)


def _location(at: Location) -> dict[str, Any]:
    # No columns: an excerpt may have been cut or redacted, so its offsets are not the file's.
    region = {"startLine": max(at.line, 1)}
    place = {"physicalLocation": {"artifactLocation": {"uri": _uri(at.file)}, "region": region}}
    return {**place, "message": _message(at.note)} if at.note else place


def _uri(name: str) -> str:
    """Always relative: GitHub refuses a URI whose scheme is not its checkout's."""
    if name.startswith(("http://", "https://")):
        url = urlsplit(name)
        name = f"endpoint/{url.netloc.rpartition('@')[2]}{url.path}".rstrip("/")
    elif Path(name).is_absolute():
        try:
            name = os.path.relpath(name)
        except ValueError:  # on another drive
            name = Path(name).name
    return quote(Path(name).as_posix().encode(errors="backslashreplace"))


def _message(*lines: str) -> dict[str, str]:
    """Brackets would make a link of text from the input."""
    text = "\n".join(map(printable, lines))
    return {"text": text.replace("\\", "\\\\").replace("[", "\\[").replace("]", "\\]")}


def _invocation(report: Report) -> dict[str, Any]:
    stopped = report.target.get("stopped")
    notices = [
        {"level": "note", "message": _message(f"Skipped {f.id} on {f.subject}: {f.summary}")}
        for f in report.findings
        if f.verdict is Verdict.SKIPPED and not f.waiver
    ]
    if stopped:
        notices.append({"level": "error", "message": _message(f"Stopped early: {stopped}.")})
    return {
        "executionSuccessful": not stopped,
        "exitCode": int(report.exit_status),
        "toolExecutionNotifications": notices,
    }
