"""A diff for a person, and for a script. Scripts rely on the JSON: add fields, change none."""

import json
from collections.abc import Iterator
from dataclasses import asdict

from rich.console import Group, RenderableType
from rich.text import Text

from kvfence.report.diagnostic import few, marked_rows
from kvfence.report.diff.changes import Change, ChangeKind, Diff
from kvfence.report.diff.outcomes import Status
from kvfence.text import printable

SCHEMA = 1

_STYLES = {
    ChangeKind.NEWLY_FAILING: "bold red",
    ChangeKind.NO_LONGER_TESTED: "bold yellow",
    ChangeKind.FIXED: "bold green",
    ChangeKind.STILL_FAILING: "bold",
}


def as_json(diff: Diff) -> str:
    document: dict[str, object] = {
        "kind": "kvfence-diff",
        "schema": SCHEMA,
        "command": diff.command,
        "exit_status": diff.exit_status,
        "settings": {key: {"old": old, "new": new} for key, (old, new) in diff.settings.items()},
        **{kind.value: list(map(asdict, changes)) for kind, changes in diff.changes.items()},
    }
    return json.dumps(document, indent=2) + "\n"


def as_text(diff: Diff) -> RenderableType:
    parts: list[RenderableType] = [
        Text(printable(f"The runs differ in {key}: {old}, then {new}."), "yellow")
        for key, (old, new) in diff.settings.items()
    ]
    parts += [Text()] if parts else []
    for kind, changes in diff.changes.items():
        if changes:
            parts.append(Text(_label(kind).upper(), _STYLES[kind]))
            parts += [*(part for change in changes for part in _draw(kind, change)), Text()]
    totals = (
        Text(f"{len(changes):,} {_label(kind)}", _STYLES[kind] if changes else "")
        for kind, changes in diff.changes.items()
    )
    return Group(*parts, Text(", ").join(totals) + ".")


def _label(kind: ChangeKind) -> str:
    return kind.replace("_", " ")


def _draw(kind: ChangeKind, change: Change) -> Iterator[RenderableType]:
    title = change.id or change.reason.replace("-", " ")
    where = f" on {few(change.places)}" if change.places else ""
    yield Text.assemble((printable(title), "bold"), printable(where + _transition(change)))
    unsettled = change.reason in ("gone", "skipped") and change.old is not Status.PASS
    rows = [
        ("", change.summary if kind is not ChangeKind.STILL_FAILING else ""),
        ("=", f"New: {few(change.added)}" if change.added else ""),
        ("=", "No pass shows that it was settled." if unsettled else ""),
        (
            "=",
            f"Fix: {change.remedy}"
            if change.remedy and kind is not ChangeKind.STILL_FAILING
            else "",
        ),
    ]
    if rows := [row for row in rows if row[1]]:
        yield marked_rows(rows)


def _transition(change: Change) -> str:
    if change.id is None:
        return ""
    old, new = (
        f"{state} ({severity})" if severity else str(state)
        for state, severity in (
            (change.old, change.old_severity),
            (change.new, change.new_severity),
        )
    )
    if change.reason == "spread":
        return f": spread here, {new}"
    if change.reason == "more-faults":
        return f": more faults, {new}"
    return f": {new}" if old == new else f": was {old}, now {new}"
