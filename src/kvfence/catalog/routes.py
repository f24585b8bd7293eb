"""The fields and headers that the gateway accepts on each route."""

import re
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cache
from typing import Any

from kvfence.catalog import read_data


class Policy(StrEnum):
    """What the gateway does with a field. Each is a key in routes.toml."""

    PASS = "pass"
    TEXT = "text"
    FLAG = "flag"
    COUNT = "count"
    PROMPT = "prompt"
    URL = "url"
    MEDIA = "media"
    CHOICE = "choice"
    OBJECT = "object"
    LIST = "list"
    CONTENT = "content"
    NARROW = "narrow"
    DIGEST = "digest"
    UUID = "uuid"
    ITEM_ID = "item_id"
    RESPONSE_ID = "response_id"
    LORA = "lora"
    DROP = "drop"
    REFUSE = "refuse"


@dataclass(frozen=True, slots=True)
class Field:
    rule: Policy
    choices: tuple[str | bool, ...] = ()
    table: str = ""  # of the nested objects
    reason: str = ""  # for a refusal


@dataclass(frozen=True, slots=True)
class Table:
    """An object's fields or, for a union, the table for each `type` ("" where it has none)."""

    fields: dict[str, Field] = field(default_factory=dict)
    required: tuple[str, ...] = ()
    variants: dict[str, str] = field(default_factory=dict)
    # Known, and on purpose treated as unknown fields are, so that `extra_fields` can pass them.
    ignored: frozenset[str] = frozenset()
    shorthand: str = ""  # the field that a string stands for, in place of the whole object


@cache
def _data() -> dict[str, Any]:
    return read_data("routes.toml")


@cache
def route_headers(route: str) -> tuple[str, ...]:
    return tuple(_data()["headers"].get(route, ()))


@cache
def field_table(name: str) -> Table:
    """Return the table of a route, or of a nested object."""
    if name in _data()["union"]:
        return Table(variants=_data()["union"][name])
    own = dict(_data()["table"][name])
    fields: dict[str, Field] = {}
    required = tuple(own.pop("required", ()))
    ignored, shorthand = frozenset(own.pop("ignore", ())), own.pop("shorthand", "")
    for parent in map(field_table, own.pop("extends", ())):
        fields |= parent.fields
        required += parent.required
        ignored |= parent.ignored
    for key, entries in own.items():
        fields |= _fields(Policy(key), entries)
    return Table(fields, required, ignored=ignored, shorthand=shorthand)


@cache
def refused_types(name: str) -> re.Pattern[str]:
    """The types of a union, or the values of a `table.field`, that are left out on purpose."""
    return re.compile("|".join(_data()["refused"].get(name, ["(?!)"])))


def _fields(rule: Policy, entries: Any) -> dict[str, Field]:
    match rule:
        case Policy.REFUSE:
            return {name: Field(rule, reason=why) for why in entries for name in entries[why]}
        case Policy.CHOICE:
            return {name: Field(rule, choices=tuple(entries[name])) for name in entries}
        case Policy.OBJECT | Policy.LIST | Policy.CONTENT:
            return {name: Field(rule, table=entries[name]) for name in entries}
    return dict.fromkeys(entries, Field(rule))
