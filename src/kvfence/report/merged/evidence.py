"""Typed views of a result's evidence. A saved file can hold anything, so odd parts are left out."""

from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec

from kvfence.findings import Finding, Report, Verdict

T = TypeVar("T")

Count = Annotated[int, msgspec.Meta(ge=0, le=10**15)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


@dataclass(frozen=True)
class Length:
    tokens: Count
    outcome: str
    seconds: Seconds


@dataclass(frozen=True)
class Timing:
    """Each pair is the time for a prompt that was sent before, and for a fresh one."""

    pairs: tuple[tuple[Seconds, Seconds], ...]
    control_pairs: tuple[tuple[Seconds, Seconds], ...] = ()


@dataclass(frozen=True)
class NodeSizes:
    name: str
    pool_tokens: Count
    context_length: Count


@dataclass(frozen=True)
class TraceStep:
    text: str
    faulty: bool = False


@dataclass(frozen=True)
class WaiverNote:
    reason: str
    expires: str


def read(value: Any, kind: type[T]) -> T | None:
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError):
        return None


def _rows(value: Any, kind: type[T]) -> list[T]:
    rows = (read(row, kind) for row in value) if isinstance(value, list | tuple) else ()
    return [row for row in rows if row is not None]


def lengths(finding: Finding) -> list[Length]:
    return sorted(_rows(finding.evidence.get("lengths"), Length), key=lambda row: row.tokens)


def timing(finding: Finding) -> Timing | None:
    """By the clock that showed sharing, or else the client's."""
    clocks = finding.evidence.get("timing")
    if not isinstance(clocks, dict):
        return None
    method = str(finding.evidence.get("method"))
    found = read(clocks.get(method, clocks.get("client")), Timing)
    return found if found and found.pairs else None


def nodes(report: Report) -> list[NodeSizes]:
    """Those whose pool and context are both known."""
    return [node for node in _rows(report.target.get("nodes"), NodeSizes) if node.context_length]


def trace(finding: Finding) -> list[TraceStep]:
    return _rows(finding.evidence.get("trace"), TraceStep)


def waiver(finding: Finding) -> WaiverNote | None:
    if finding.verdict is not Verdict.SKIPPED:
        return None
    return read(finding.evidence.get("waiver"), WaiverNote)
