"""Check a decoded body against the catalog's allow-lists."""

import re
from collections.abc import Collection
from functools import cache
from typing import Any

from kvfence.catalog.routes import Field, Policy, field_table
from kvfence.gateway.refusal import Refusal
from kvfence.gateway.stamp.findings import Findings, Path

_MAX_COUNT = 2**31 - 1
_MAX_NAME = 4096  # characters of a value that is hashed
# Anything else is a path on the engine's disk to SGLang.
_URL = re.compile(r"https?://|data:")
_UNKNOWN = Field(Policy.REFUSE, reason="is not on the gateway's allow-list")
_NAMES = frozenset({Policy.NARROW, Policy.DIGEST, Policy.UUID, Policy.ITEM_ID, Policy.RESPONSE_ID})
_REMOVED_IF_NULL = _NAMES | {Policy.LORA, Policy.REFUSE, Policy.DROP}
_OPTIONS = frozenset({Policy.REFUSE, Policy.CHOICE, Policy.FLAG, Policy.COUNT})
_NESTED = frozenset({Policy.CONTENT, Policy.LIST, Policy.OBJECT})


def refuse(path: Path, problem: str, code: str = "invalid_field") -> Refusal:
    steps = (
        f"[{step}]" if isinstance(step, int) else f".{ascii(step[:64])[1:-1]}" for step in path
    )
    name = "".join(steps)[1:]
    return Refusal(400, code, f"`{name}` {problem}.", name)


def screen(
    value: Any, name: str, path: Path, found: Findings, extra_fields: Collection[str] = ()
) -> None:
    """Check an object against table `name`, remove what is dropped, and note what is scoped."""
    if type(value) is not dict:
        raise refuse(path, "must be an object")
    if variants := field_table(name).variants:
        kind = value.get("type")
        kind = "" if kind is None else kind or None
        if type(kind) is not str or kind not in variants:
            problem = f"must be one of: {', '.join(filter(None, variants))}"
            raise refuse((*path, "type"), problem, "field_not_allowed")
        name = variants[kind]
    fields, plain, required = _plan(name)
    removed = []
    for key, item in value.items():
        if type(item) in plain.get(key, ()):
            continue
        field = fields.get(key, _UNKNOWN)
        if item is None:
            if field.rule in _REMOVED_IF_NULL:
                removed.append(key)
        elif field.rule in _NESTED:
            if type(item) is str and (member := field_table(field.table).shorthand):
                item = value[key] = {member: item}
            _descend(item, field, (*path, key), found)
        elif field is _UNKNOWN and _fold(key) not in _folded(name):
            if key not in extra_fields:
                unknown((*path, key), found)
                removed.append(key)
        elif field.rule is Policy.DROP:
            found.drop((*path, key))
            removed.append(key)
        else:
            try:
                _check(item, field, (*path, key), found)
            except Refusal as refusal:
                if not found.observe or field.rule not in _OPTIONS or key in required:
                    raise
                found.excuse((*path, key), refusal.code)
                removed.append(key)
    for key in removed:
        del value[key]
    for key in required:
        if value.get(key) is None:
            raise refuse((*path, key), "is required")


def unknown(path: Path, found: Findings) -> None:
    """Note a field that has no rule, which the caller then removes, or refuse it."""
    if found.drop_unknown:
        found.drop(path)
    elif found.observe:
        found.excuse(path, "field_not_allowed")
    else:
        raise refuse(path, f"is refused: it {_UNKNOWN.reason}", "field_not_allowed")


def _descend(value: Any, field: Field, path: Path, found: Findings) -> None:
    if field.rule is Policy.OBJECT:
        screen(value, field.table, path, found)
        return
    if type(value) is not list:
        either = "a string or " if field.rule is Policy.CONTENT else ""
        raise refuse(path, f"must be {either}an array")
    tag, tags, text = _usual(field.table)
    for index, item in enumerate(value):
        if not (
            type(item) is dict
            and len(item) == 2
            and type(item.get(text)) is str
            and item.get(tag) in tags
        ):
            screen(item, field.table, (*path, index), found)


def _check(value: Any, field: Field, path: Path, found: Findings) -> None:
    """Types are exact, because an engine takes "true" for true and "5" for 5."""
    rule = field.rule
    if rule is Policy.COUNT:
        if type(value) is not int or not 0 <= value <= _MAX_COUNT:
            raise refuse(path, f"must be an integer from 0 to {_MAX_COUNT}")
    elif rule is Policy.CHOICE:
        if type(value) is not type(field.choices[0]) or value not in field.choices:
            choices = ", ".join(map(str, field.choices)).lower()
            raise refuse(path, f"must be one of: {choices}", "field_not_allowed")
    elif rule in _NAMES:
        if type(value) is not str or len(value) > _MAX_NAME:
            raise refuse(path, f"must be a string of at most {_MAX_NAME} characters")
        found.scoped.append((path, rule))
    elif rule is Policy.LORA:
        found.scoped.append((path, rule))
    elif rule is Policy.URL:
        if type(value) is not str or not _URL.match(value):
            raise refuse(path, "must be an http, https or data URL")
        found.scoped.append((path, rule))
    elif rule is Policy.MEDIA and type(value) is str:
        found.scoped.append((path, rule))
    elif rule is Policy.PROMPT:
        if not _is_prompt_array(value):
            raise refuse(path, "must be a string, strings, token ids or arrays of token ids")
    elif rule is Policy.REFUSE:
        raise refuse(path, f"is refused: it {field.reason}", "field_not_allowed")
    else:
        raise refuse(path, "must be true or false" if rule is Policy.FLAG else "must be a string")


def _is_prompt_array(value: Any) -> bool:
    if type(value) is not list:
        return False
    types = set(map(type, value))
    if types == {list}:
        return all(set(map(type, row)) == {int} for row in value)
    return types in ({str}, {int})


@cache
def _plan(name: str) -> tuple[dict[str, Field], dict[str, tuple[type, ...]], tuple[str, ...]]:
    """A table's fields, the types that need no second look in each, and the required ones."""
    table = field_table(name)
    types: dict[Policy, tuple[type, ...]] = {
        Policy.PASS: (float, int, str, dict, list, bool),
        Policy.FLAG: (bool,),
        Policy.TEXT: (str,),
        Policy.CONTENT: (str,),
        Policy.PROMPT: (str,),
    }
    plain = {key: types.get(field.rule, ()) for key, field in table.fields.items()}
    return table.fields, plain, table.required


@cache
def _usual(name: str) -> tuple[str, tuple[str | bool, ...], str]:
    """The two-field form of most elements: a role and its content, or a type and its text."""
    table = field_table(name)
    untyped = field_table(table.variants.get("", name))
    if "role" in untyped.fields:
        return "role", untyped.fields["role"].choices, "content"
    return "type", tuple(kind for kind, to in table.variants.items() if to == "text"), "text"


def _fold(key: str) -> str:
    """Go matches keys without case, and protobuf's JSON takes `cacheSalt` for `cache_salt`."""
    return key.casefold().replace("_", "").replace("-", "")


@cache
def _folded(name: str) -> frozenset[str]:
    return frozenset(map(_fold, field_table(name).fields))
