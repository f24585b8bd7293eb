"""Findings that an operator has accepted, each with a reason and until a date."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec

from kvfence.errors import InputError
from kvfence.findings import Finding, Severity, Verdict
from kvfence.text import read_toml

VERSION = 1
_SHAPE = "Each [[waiver]] takes id, reason, expires (YYYY-MM-DD) and, optionally, subject"


@dataclass(frozen=True)
class Waiver:
    id: str
    reason: str
    expires: date  # the last day on which it holds
    subject: str = "*"

    def covers(self, name: str) -> bool:
        # A name may itself hold brackets, which a glob would read as a class.
        return name == self.subject or fnmatchcase(name, self.subject)


class _WaiverEntry(msgspec.Struct, forbid_unknown_fields=True):
    id: str
    reason: str
    expires: object
    subject: str = "*"


class _File(msgspec.Struct, forbid_unknown_fields=True):
    version: int = VERSION
    waiver: list[_WaiverEntry] = []


def read_waivers(path: Path, known_ids: Collection[str]) -> tuple[Waiver, ...]:
    waivers = []
    for number, entry in enumerate(read_toml(path, _File, VERSION, _SHAPE).waiver, 1):
        where = f"{path}: waiver {number}"
        id, reason, subject = entry.id.strip(), entry.reason.strip(), entry.subject.strip()
        if id not in known_ids:
            near = get_close_matches(id[:100].lower(), known_ids, 1)
            hint = f"Did you mean {near[0]}?" if near else "`kvfence explain` lists them."
            raise InputError(f"{where} has an id that no rule has. {hint}")
        if not reason:
            raise InputError(f"{where} has an empty reason")
        if not subject:
            raise InputError(f"{where} has an empty subject: leave it out to cover every node")
        waivers.append(Waiver(id, reason, _day(entry.expires, where), subject))
    return tuple(waivers)


def _day(value: object, where: str) -> date:
    try:
        if isinstance(value, str):
            value = datetime.fromisoformat(value.strip())
    except ValueError:
        pass
    if not isinstance(value, date):
        raise InputError(f"{where}: write `expires` as YYYY-MM-DD, such as 2027-03-31")
    return value.date() if isinstance(value, datetime) else value


def apply(findings: Iterable[Finding], waivers: Sequence[Waiver], today: date) -> list[Finding]:
    """Set aside each open finding whose every node a current waiver covers."""
    results = []
    used: set[Waiver] = set()
    for finding in findings:
        own = [w for w in waivers if w.id == finding.id] if finding.is_open else []
        covering = [[w for w in own if w.covers(name)] for name in finding.names] if own else []
        used.update(waiver for group in covering for waiver in group)
        results.append(_waive(finding, covering, today) if any(covering) else finding)
    return results + [_unused(waiver) for waiver in dict.fromkeys(waivers) if waiver not in used]


def _waive(finding: Finding, covering: list[list[Waiver]], today: date) -> Finding:
    if not all(covering):
        share = f"{sum(map(bool, covering))} of its {len(covering)} nodes"
        return replace(finding, summary=f"{finding.summary} (Not waived: waivers cover {share}.)")
    latest = [max(group, key=lambda waiver: waiver.expires) for group in covering]
    expires = min(waiver.expires for waiver in latest)
    record = {
        "reason": "; ".join(dict.fromkeys(waiver.reason for waiver in latest)),
        "expires": expires.isoformat(),
        "verdict": finding.verdict.value,
    }
    if expires < today:
        return replace(
            finding,
            summary=f"{finding.summary} (Its waiver expired on {expires}.)",
            evidence={**finding.evidence, "expired_waiver": record},
        )
    evidence = {**finding.evidence, "waiver": record}
    return replace(finding, verdict=Verdict.SKIPPED, evidence=evidence)


def _unused(waiver: Waiver) -> Finding:
    return Finding(
        waiver.id,
        Verdict.SKIPPED,
        Severity.INFO,
        waiver.subject,
        "This waiver matches no failed or inconclusive finding.",
        {"unused_waiver": {"reason": waiver.reason, "expires": waiver.expires.isoformat()}},
        "Remove it, or correct its subject.",
    )
