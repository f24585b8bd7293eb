"""The baseline file: the engines' capacity settings, saved for the rule `capacity-drift`."""

import os
from collections import defaultdict
from pathlib import Path

import msgspec

from kvfence.check.capacity_settings import capacity, model_name
from kvfence.check.facts import Node
from kvfence.check.inventory import Inventory
from kvfence.check.topology.grouping import by_model
from kvfence.errors import InputError
from kvfence.files import write_file
from kvfence.text import read_text

KIND = "kvfence-baseline"
VERSION = 1
MAX_CHARACTERS = 2**24
UNKNOWN = "unknown"


class Group(msgspec.Struct):
    """The nodes of one role and model. They may differ, so each fact is a list of values."""

    role: str
    model: str
    facts: dict[str, list[str]]


class _Header(msgspec.Struct):
    kind: str
    version: int


class _Baseline(_Header):
    groups: list[Group]


def save_baseline(inventory: Inventory, path: Path) -> None:
    groups = [_describe(key, nodes) for key, nodes in sorted(grouped(inventory).items())]
    if not groups:
        raise InputError(f"cannot save {path}: the input describes no engine")
    document = msgspec.json.format(msgspec.json.encode(_Baseline(KIND, VERSION, groups)))
    if os.path.exists(path):  # noqa: PTH110 (Path's raises on an over-long name)
        _require_replaceable(path)
    write_file(path, document + b"\n")


def _require_replaceable(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"will not write over {path}: it is not a regular file")
    try:
        if path.stat().st_size:
            read_baseline(path)
    except InputError as error:
        raise InputError(f"will not write over that file: {error}") from None


def read_baseline(path: Path) -> list[Group]:
    text = read_text(path, MAX_CHARACTERS)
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


def grouped(inventory: Inventory) -> dict[tuple[str, str], list[Node]]:
    groups = defaultdict(list)
    engines = [(node, d.model) for d in inventory.deployments for node in d.engines]
    served = {id(node): model for node, model in engines}
    for alike in by_model(node for node, _ in engines):
        named = next((node.model.value for node in alike if node.model), None)
        for node in alike:
            model = named or served[id(node)] or UNKNOWN
            groups[str(node.role.value) if node.role else UNKNOWN, model_name(model)].append(node)
    return dict(groups)


def _describe(key: tuple[str, str], nodes: list[Node]) -> Group:
    values = defaultdict(set)
    for node in nodes:
        for name, fact in capacity(node).items():
            values[name].add(fact.value)
    return Group(*key, {name: sorted(found) for name, found in sorted(values.items())})
