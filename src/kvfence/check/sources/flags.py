"""A program's arguments as flags, read the way its own argparse parser would."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cache
from typing import Any

from kvfence.catalog.flags import FlagKind, FlagTable, flag_table
from kvfence.check.facts import Fact, Node, Program, Role, Unresolved, as_text, role_of
from kvfence.check.rules import FLAGS
from kvfence.check.sources.words import (
    HOLE,
    SPREAD,
    Word,
    known,
    span,
    text_of,
    value_of,
    vocabulary,
)

_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(?:=|\Z)")
_SIZE = re.compile(r"(\d{1,18}(?:\.\d{1,18})?)([A-Za-z]{1,2})")
# Multi-node launches give these as unquoted variables, which hold a number or an address.
_ONE_WORD = vocabulary(
    "nnodes node_rank dist_init_addr host port disaggregation_bootstrap_port tp_size dp_size "
    "ep_size pp_size tensor_parallel_size data_parallel_size pipeline_parallel_size"
)
_LONE_VARIABLE = rf"{SPREAD}(?::[\d{SPREAD}]+)?"


@dataclass
class ParsedFlags:
    flags: dict[str, Fact[Any]] = field(default_factory=dict)
    complete: bool = True  # false if a word could have been any flag
    stray: list[Word] = field(default_factory=list)  # neither a flag nor a flag's value


@cache
def table_for(program: Program) -> FlagTable:
    """The program's flags in the catalogue, and those that rules declare."""
    other = "gateway" if program is Program.GATEWAY else "router"
    table = flag_table(program.value if program.is_engine else other)
    declared = {
        flag.name: FlagKind.SWITCH if isinstance(flag.default, bool) else FlagKind.VALUE
        for flag in FLAGS
        if flag.program is program and not flag.name.isupper()
    }
    kinds = declared | table.kinds
    if program in (Program.OTHER_ROUTER, Program.DYNAMO):
        # One router's switch takes a value in another.
        kinds = {name: kind for name, kind in kinds.items() if kind is not FlagKind.SWITCH}
    return replace(table, kinds=kinds)


def parse_flags(words: Sequence[Word], table: FlagTable) -> ParsedFlags:
    texts = [text_of(word) for word in words]
    parsed = ParsedFlags()
    spreads = sum(SPREAD in text for text in texts)
    end = 0
    while end < len(words):
        start, end = end, end + 1
        if not _FLAG.match(texts[start]):
            parsed.stray.append(words[start])
            continue
        spelling, equals, inline = texts[start].partition("=")
        spelling, _, path = spelling.partition(".")
        negated = spelling.startswith(("--no-", "--no_")) and not equals
        name = table.canonical("--" + spelling[5:] if negated else spelling)
        kind = FlagKind.SWITCH if negated else table.kinds.get(name)
        values = [inline] if equals else []
        while not equals and end < len(words) and _takes(kind, len(values), texts[end]):
            values.append(texts[end])
            end += 1
        if name in _ONE_WORD and values and re.fullmatch(_LONE_VARIABLE, values[0]):
            spreads -= 1
        if kind is None and not equals and any(v.startswith(HOLE) for v in values):
            parsed.complete = False  # an unlisted flag may be a switch, and its "value" a flag
        earlier = parsed.flags[name].value if name in parsed.flags else None
        value = False if negated else _value(kind, values, table, dotted=bool(path))
        if path:
            value = _nest(earlier, path.split(".")[:16], value)
        elif kind is FlagKind.REPEATED and isinstance(earlier, list) and isinstance(value, list):
            value = earlier + value
        parsed.flags[name] = Fact(value, span(words[start:end]))
    parsed.complete &= not spreads
    return parsed


def _takes(kind: FlagKind | None, taken: int, text: str) -> bool:
    if kind is FlagKind.SWITCH or _FLAG.match(text):
        return False
    if not taken:
        return kind is not None or not text.startswith(SPREAD)
    return kind in (None, FlagKind.LIST, FlagKind.REPEATED) and not text.startswith(
        (HOLE, SPREAD, "-")
    )


def _value(kind: FlagKind | None, values: list[str], table: FlagTable, *, dotted: bool) -> Any:
    if not values:
        return True if kind in (None, FlagKind.SWITCH) else Unresolved("the flag has no value")
    if not all(map(known, values)):
        return value_of(HOLE)
    if kind is FlagKind.REPEATED or len(values) > 1:
        return values
    text = values[0]
    if kind is FlagKind.SWITCH:
        return {"true": True, "false": False}.get(text.lower(), Unresolved("it takes no value"))
    if kind is FlagKind.SIZE and (size := _SIZE.fullmatch(text)):
        if size[2] not in table.units:
            return Unresolved("the engine has no such unit")
        return int(Decimal(size[1]) * table.units[size[2]])
    if kind is FlagKind.JSON or dotted:
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return text if dotted else Unresolved("it is not valid JSON")
    return text


def _nest(tree: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    tree = tree if isinstance(tree, dict) else {}
    key = path[0].replace("-", "_")
    return {**tree, key: _nest(tree.get(key), path[1:], value)}


def describe(node: Node, table: FlagTable) -> None:
    """Set the role, model and device that the node's flags give."""
    flags = node.flags
    for name in ("served_model_name", table.model or ""):  # the weights' name wins
        node.model = as_text(flags.get(name)) or node.model
    for device in (node.env.get("VLLM_TARGET_DEVICE"), flags.get("device")):
        if device and isinstance(device.value, str) and device.value != "auto":
            node.device = Fact(device.value, device.at)
    if not node.is_engine:
        node.role = Fact(Role.GATEWAY if node.program is Program.GATEWAY else Role.ROUTER, node.at)
        return
    transfer = flags.get("kv_transfer_config")
    if transfer and isinstance(transfer.value, dict):
        node.role = role_of(transfer) or node.role
    node.role = role_of(flags.get("disaggregation_mode")) or node.role
    for name, role in (("is_prefill_worker", Role.PREFILL), ("is_decode_worker", Role.DECODE)):
        if (switch := flags.get(name)) and switch.value is True:
            node.role = Fact(role, switch.at)
