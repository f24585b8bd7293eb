"""`capacity-drift`: what has changed in the engines' capacity since a saved baseline."""

import os
import secrets
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import msgspec

from kvfence.check.capacity import DERIVED, POOL, WEIGHTS, capacity, model_name
from kvfence.check.facts import Node
from kvfence.check.inventory import Inventory
from kvfence.check.redact import locate
from kvfence.errors import InputError
from kvfence.findings import Finding, Location, Severity, Verdict
from kvfence.text import open_text

ID = "capacity-drift"
KIND = "kvfence-baseline"
VERSION = 1
MAX_CHARACTERS = 2**24
POOL_NOISE = 0.01  # free memory differs a little from one start to the next

_UNKNOWN = "unknown"
_REVIEW = (
    "Check that the pool still holds the longest context, then accept the change with"
    " --save-baseline."
)
_SUPPLY = "Give the same kinds of input as the baseline had: start-up logs, or /server_info."


class _Group(msgspec.Struct):
    """The nodes of one role and model. They may differ, so each fact is a list of values."""

    role: str
    model: str
    facts: dict[str, list[str]]


class _Header(msgspec.Struct):
    kind: str
    version: int


class _Baseline(_Header):
    groups: list[_Group]


def save_baseline(inventory: Inventory, path: Path) -> None:
    groups = [_describe(key, nodes) for key, nodes in sorted(_groups(inventory).items())]
    if not groups:
        raise InputError(f"cannot save {path}: the input describes no engine")
    document = msgspec.json.format(msgspec.json.encode(_Baseline(KIND, VERSION, groups)))
    try:
        target = Path(os.path.realpath(path))
        if target.exists():
            _require_replaceable(path)
        draft = target.with_name(f".kvfence-{secrets.token_hex(8)}")
        try:
            with draft.open("xb") as file:
                file.write(document + b"\n")
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _require_replaceable(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"will not write over {path}: it is not a regular file")
    try:
        if path.stat().st_size:
            _read(path)
    except InputError as error:
        raise InputError(f"will not write over that file: {error}") from None


def _read(path: Path) -> list[_Group]:
    with open_text(path) as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path} is over {MAX_CHARACTERS >> 20} MiB")
    try:
        header = msgspec.json.decode(text, type=_Header)
        if (header.kind, header.version) != (KIND, VERSION):
            raise ValueError(f"this kvfence reads only {KIND} version {VERSION}")
        groups = msgspec.json.decode(text, type=_Baseline).groups
        if not groups:
            raise ValueError("it has no engine")
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a baseline from --save-baseline: {error}") from None
    return groups


def _groups(inventory: Inventory) -> dict[tuple[str, str], list[Node]]:
    groups = defaultdict(list)
    for deployment in inventory.deployments:
        for node in deployment.engines:
            model = deployment.model or (node.model.value if node.model else _UNKNOWN)
            groups[str(node.role.value) if node.role else _UNKNOWN, model_name(model)].append(node)
    return dict(groups)


def _describe(key: tuple[str, str], nodes: list[Node]) -> _Group:
    values = defaultdict(set)
    for node in nodes:
        for name, fact in capacity(node).items():
            values[name].add(fact.value)
    return _Group(*key, {name: sorted(found) for name, found in sorted(values.items())})


def capacity_drift(inventory: Inventory, path: Path | None) -> list[Finding]:
    if path is None:
        return [_finding(Verdict.SKIPPED, "deployment", "No --baseline was given.")]
    before, now = {(group.role, group.model): group for group in _read(path)}, _groups(inventory)
    findings = [_compare(before[key], key[1], now[key]) for key in now if key in before]
    gone, new = [k for k in before if k not in now], [k for k in now if k not in before]
    for role in sorted({role for role, _ in gone}):
        old, young = [k for k in gone if k[0] == role], [k for k in new if k[0] == role]
        if len(old) == len(young) == 1:  # the same nodes, under another model's name
            findings.append(_compare(before[old[0]], young[0][1], now[young[0]]))
            gone.remove(old[0])
            new.remove(young[0])
    # A node that could not be placed, or read, may be the one that seems to have come or gone.
    unsure = bool(inventory.unread) or any(_UNKNOWN in key for key in (*gone, *new))
    verdict, remedy = (Verdict.INCONCLUSIVE, _SUPPLY) if unsure else (Verdict.FAIL, _REVIEW)
    for role, model in gone:
        summary = f"The baseline has {role} nodes for {model}, and the input has none."
        findings.append(_finding(verdict, role, summary, remedy))
    for role, model in new:
        nodes = now[role, model]
        summary = f"The input has {role} nodes for {model}, and the baseline has none."
        places = tuple(locate(node.at, "not in the baseline") for node in nodes)
        findings.append(_finding(verdict, _names(nodes), summary, remedy, places))
    return findings


def _compare(before: _Group, model: str, nodes: list[Node]) -> Finding:
    known = [capacity(node) for node in nodes]
    changes, lacking = [], []
    places: list[Location] = []
    for name, old in before.facts.items():
        facts = [each[name] for each in known if name in each]
        # What the engine would choose cannot be compared with a figure.
        if DERIVED not in old:
            facts = [fact for fact in facts if fact.value != DERIVED]
        elif old == [DERIVED]:
            facts = [fact for fact in facts if fact.value == DERIVED]
        values = sorted({fact.value for fact in facts})
        strays = set(_unmatched(name, values, old))
        if len(facts) < len(nodes):
            lacking.append(name)
        if strays or (len(facts) == len(nodes) and any(_unmatched(name, old, values))):
            changes.append(f"{name} from {_listed(old)} to {_listed(values)}")
            note = f"{name} was {_listed(old)}"
            places += [locate(f.at, note) for f in facts if f.value in strays or not strays]
    if model != before.model and WEIGHTS not in before.facts:
        if _UNKNOWN not in (model, before.model):
            changes.insert(0, f"model from {before.model} to {model}")
        elif model == _UNKNOWN:
            lacking.append("model")
    subject, who = _names(nodes), f"{before.role} nodes for {model}"
    if changes:
        summary = f"The {who} changed since the baseline: {'; '.join(changes)}."
        finding = _finding(Verdict.FAIL, subject, summary, _REVIEW, tuple(places))
        finding.evidence.update(changes=changes, not_compared=lacking)
        return finding
    if lacking or not before.facts:
        what = ", ".join(lacking) or "any setting"
        summary = f"For the {who}, the input and the baseline cannot be compared on {what}."
        return _finding(Verdict.INCONCLUSIVE, subject, summary, _SUPPLY)
    summary = f"The {who} match the baseline in the {len(before.facts)} settings that it has."
    return _finding(Verdict.PASS, subject, summary)


def _unmatched(name: str, values: list[str], others: list[str]) -> Iterator[str]:
    pools = [int(o) for o in others if o.isdecimal() and len(o) < 20] if name == POOL else []
    exact = set(others)
    for value in values:
        size = int(value) if value.isdecimal() and len(value) < 20 else 0
        if value not in exact and not any(abs(size - p) < POOL_NOISE * max(size, p) for p in pools):
            yield value


def _listed(values: list[str]) -> str:
    return " or ".join(values[:4]) + (f" or {len(values) - 4} more" if len(values) > 4 else "")


def _names(nodes: list[Node]) -> str:
    return ", ".join(node.name for node in nodes)


def _finding(
    verdict: Verdict,
    subject: str,
    summary: str,
    remedy: str = "",
    locations: tuple[Location, ...] = (),
) -> Finding:
    return Finding(ID, verdict, Severity.MEDIUM, subject, summary, {}, remedy, (), locations)
