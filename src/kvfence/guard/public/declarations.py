"""Reads the file in which the operator declares prefixes public."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from kvfence.guard.errors import GuardError

VERSION = 2
_MOST_BYTES = 16 << 20
_KINDS = ("text", "token_ids", "messages")
_CHAT_FIELDS = ("tools", "chat_template_kwargs")  # as in a chat request, beside its messages

Declaration: TypeAlias = dict[str, Any]


def read_declarations(path: Path) -> list[Declaration]:
    document = _read_json(path)
    if not isinstance(document, dict) or document.keys() != {"version", "prefixes"}:
        raise bad_file('the file must be an object with only "version" and "prefixes"')
    version, declarations = document["version"], document["prefixes"]
    if type(version) is not int or not 1 <= version <= VERSION:
        raise bad_file(f'"version" must be 1 or {VERSION}; a later one needs a newer kvfence')
    if not isinstance(declarations, list):
        raise bad_file('"prefixes" must be a list')
    for number, declared in enumerate(declarations, 1):
        if why := _fault(declared, version):
            raise bad_file(f"prefix {number}{why}")
    if len(set(labels(declarations))) < len(declarations):
        raise bad_file("two prefixes have the same name")
    return declarations


def labels(declarations: list[Declaration]) -> list[str]:
    """What the log and the metrics call each prefix: its name, or else its number."""
    return [each.get("name", str(number)) for number, each in enumerate(declarations, 1)]


def chat_fields(declared: Declaration) -> dict[str, Any]:
    return {name: declared[name] for name in _CHAT_FIELDS if name in declared}


def bad_file(why: str) -> GuardError:
    return GuardError(f"KVFENCE_GUARD_PUBLIC_PREFIXES: {why}")


def _read_json(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise bad_file(f"cannot read {str(path)!a}: {error.strerror}") from None
    if len(data) > _MOST_BYTES:
        raise bad_file(f"the file is larger than {_MOST_BYTES >> 20} MiB")
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise bad_file(f"not JSON at {place}: {error.msg}") from None
    except (ValueError, RecursionError):
        raise bad_file("the file is not JSON in UTF-8") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise bad_file("an object has the same name twice")
    return members


def _fault(declared: object, version: int) -> str | None:
    """What is wrong with a declaration, as the rest of a sentence."""
    if not isinstance(declared, dict) or len(declared.keys() & _KINDS) != 1:
        return f" must be an object with one of {', '.join(_KINDS)}"
    for name, value in declared.items():
        if name not in _FIELDS:
            return f" has an unknown field, {name[:40]!a}"
        if version < 2 and name not in _KINDS:
            return f': {name} needs "version": 2'
        if name in _CHAT_FIELDS and "messages" not in declared:
            return f": {name} goes only with messages"
        shape, is_valid = _FIELDS[name]
        only_tools = name == "messages" and value == [] and "tools" in declared
        if not (only_tools or (value and is_valid(value))):
            return f": {name} must be {shape}, and not empty"
    return None


def _list_of(is_valid: Callable[[Any], object]) -> Callable[[Any], object]:
    return lambda value: isinstance(value, list) and all(map(is_valid, value))


def _is_text_part(part: Any) -> bool:
    """Any other part would have the server fetch media as it starts."""
    named = isinstance(part, dict) and part.keys() == {"type", "text"}
    return named and part["type"] == "text" and isinstance(part["text"], str)


def _is_message(message: Any) -> object:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    content = message.get("content")
    only_calls = content is None and "tool_calls" in message
    return only_calls or isinstance(content, str) or _list_of(_is_text_part)(content)


_FIELDS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "text": ("a string", lambda value: isinstance(value, str)),
    "token_ids": (
        "a list of whole numbers from 0",
        _list_of(lambda token: type(token) is int and token >= 0),
    ),
    "messages": (
        'a list of objects, each with a "role" and text as "content"',
        _list_of(_is_message),
    ),
    "tools": ("a list of objects", _list_of(lambda tool: isinstance(tool, dict))),
    "chat_template_kwargs": ("an object", lambda value: isinstance(value, dict)),
    "name": (
        "a letter and up to 63 more letters, digits, dots, dashes or underscores",
        lambda value: isinstance(value, str) and re.fullmatch(r"[A-Za-z][\w.-]{0,63}", value, re.A),
    ),
}
