"""A run, described in words. A saved target is untrusted, so each field is checked."""

import re
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from kvfence.errors import InputError
from kvfence.findings import Finding
from kvfence.report.saved import Run
from kvfence.wire.endpoint import Endpoint

T = TypeVar("T")

SALTED = "The tester set each account's cache salt, so it does not show who sets one in use."
_MARKER = re.compile(r'(?<=marker) "[^"]*"')


def summary(finding: Finding) -> str:
    """The finding's summary without the marker that it quotes, which is prompt and reply text."""
    return _MARKER.sub("", finding.summary)


@dataclass(frozen=True)
class AuditSettings:
    """The endpoint and settings of an audit."""

    url: str | None
    model: str | None
    provider: str | None
    started: str | None
    stopped: str | None
    context_length: int | None
    accounts: int
    salted: bool
    disruptive: bool

    @classmethod
    def of(cls, run: Run) -> Self:
        target = run.report.target
        return cls(
            url=_without_secrets(_field(target, "url", str)),
            model=_field(target, "model", str),
            provider=_field(target, "provider", str),
            started=_field(target, "started", str),
            stopped=_field(target, "stopped", str),
            context_length=_field(target, "context_length", int),
            accounts=len(_field(target, "accounts", list) or ()),
            salted=target.get("salted") is True,
            disruptive=target.get("disruptive") is True,
        )


def describe(run: Run) -> str:
    if run.command == "check":
        return f"a check of the settings or logs of {_nodes(run) or '0 nodes'}."
    if run.command == "verify":
        if (design := _field(run.report.target, "design", str)) not in (None, "sound"):
            return f"a check of {design}, a design made faulty on purpose. It tests no deployment."
        return "a check of kvfence's model of the page hand-over. It tests no deployment."
    if run.command != "audit":
        return f"results of {run.command}."
    audit = AuditSettings.of(run)
    facts = [f"an audit of {audit.url or 'an unnamed endpoint'}"]
    if audit.model:
        facts.append(f"model {audit.model}")
    if audit.started:
        facts.append(f"started {audit.started}")
    text = f"{', '.join(facts)}."
    if audit.salted:
        text += f" {SALTED}"
    if audit.stopped:
        text += f" It stopped early: {audit.stopped}."
    return text


def describe_briefly(run: Run) -> str:
    if run.command == "verify":
        return describe(run)
    facts = [_field(run.report.target, key, str) for key in ("url", "model", "started")]
    return ", ".join(filter(None, [*facts, _nodes(run)]))


def _nodes(run: Run) -> str:
    nodes = _field(run.report.target, "nodes", list)
    return "" if nodes is None else f"{len(nodes):,} node{'' if len(nodes) == 1 else 's'}"


def _field(target: dict[str, Any], name: str, kind: type[T]) -> T | None:
    value = target.get(name)
    return value if type(value) is kind else None


def _without_secrets(url: str | None) -> str | None:
    try:
        return str(Endpoint.parse(url or ""))
    except InputError:
        return None
