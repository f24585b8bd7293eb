"""Find the engine's line in a log store's record: JSON, logfmt, or a row of CSV."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from kvfence.check.sources.log import emitters
from kvfence.check.sources.log.header import MESSAGE, REJECTION

_MAX_DEPTH = 12
_MAX_INHERITED = 32
_MESSAGE_KEY = re.compile(
    r"(?:^|[._@ ])(?:log|message|msg|line|textpayload|body|content|raw|original)$", re.I
)
# Where a request log keeps what a caller wrote.
_CALLERS = frozenset({"prompt", "rid", "request_id"})
_CALLERS_OBJECTS = frozenset({"obj", "out", "headers"})
_TAG = re.compile(r"([a-z_]{1,40}):([\w./-]{1,253})")
# The value's end may have been cut off.
_PAIR = re.compile(
    r'(?<![\w.@-])([\w.@-]{1,100}+)(?:"? ?(?:=>|[=:]) ?"((?:[^"\\]++|\\u[0-9a-fA-F]{4}|\\[^u])*+)'
    r'|=([^\s"]++))'
)
_HEADING = re.compile(r"[\w@. ()\[\]\"/-]{0,100}")

Fields = dict[str, Any]


class Entry(NamedTuple):
    emitter: emitters.Emitter
    text: str | None  # None if journalctl left it out
    time: str | None
    fields: Fields


def flattened(value: Any, outer: Fields | None = None, depth: int = 0) -> Iterator[Fields]:
    """Each record in a JSON value, with dotted names, and any origin named around it."""
    fields, batches = dict(outer or {}), list[Any]()

    def gather(name: str, item: Any, level: int) -> None:
        if level > _MAX_DEPTH:
            return
        if isinstance(item, dict):
            if item.keys() == {"key", "value"}:  # OpenTelemetry's attributes
                inner = item["value"]
                item = {item["key"]: inner.get("stringValue") if isinstance(inner, dict) else inner}
            for key in item:
                if key not in (_CALLERS_OBJECTS if isinstance(item[key], dict) else _CALLERS):
                    gather(f"{name}.{key}" if name else str(key), item[key], level + 1)
        elif not isinstance(item, list) or name == "MESSAGE":
            fields[name.removesuffix(".stringValue") or "message"] = item
        elif item and all(isinstance(part, dict) and "field" in part for part in item):
            fields.update((str(part["field"]), part.get("value")) for part in item)  # Insights
        else:
            for index, part in enumerate(item):
                if isinstance(part, list | dict) and not (isinstance(part, dict) and "key" in part):
                    batches.append(part)
                elif isinstance(part, str) and (tag := _TAG.fullmatch(part)):
                    fields[tag[1]] = tag[2]  # Datadog's
                elif isinstance(part, str) and MESSAGE.search(part):
                    batches.append({"line": part})
                else:
                    gather(name if isinstance(part, dict) else f"{name}.{index}", part, level + 1)

    gather("", value, depth)
    if not batches or any(isinstance(v, str) and MESSAGE.search(v) for v in fields.values()):
        yield fields
    if batches:
        whose = (pair for pair in fields.items() if emitters.field_kind(pair[0]))
        outer = dict(islice(whose, _MAX_INHERITED))
        for part in batches:
            yield from flattened(part, outer, depth + 1)


def entry(fields: Fields) -> Entry | None:
    """A record's line. One that shows an engine's message is preferred, whatever its key."""
    texts = {name: value for name, value in fields.items() if isinstance(value, str)}
    usual = [name for name in texts if _MESSAGE_KEY.search(name)]
    signs = ((sign, name) for sign in (REJECTION, MESSAGE) for name in (*usual, *texts))
    key = next((name for sign, name in signs if sign.search(texts[name])), None)
    key = key or max(usual, key=lambda name: len(texts[name]), default=None)
    text: str | None
    if "MESSAGE" in fields and "MESSAGE" not in texts:
        text = _journal_bytes(fields["MESSAGE"])
    elif key is None:
        return None
    else:
        text = texts.pop(key)
    time = next(filter(None, map(emitters.TIME.match, texts.values())), None)
    if text and time and "target" in texts and "level" in texts and not _is_stamped(text):
        text = f"{time[1]}T{time[2]}Z INFO dynamo: {text}"  # as its text format has it
    return Entry(emitters.of_fields(texts.items()), text, time and f"{time[1]} {time[2]}", fields)


def pairs(text: str) -> Fields:
    """The fields of logfmt, of Fluent Bit's own notation, or of a JSON record that was cut."""
    fields = {}
    for name, quoted, bare in _PAIR.findall(text):
        if name not in _CALLERS:
            fields[name] = bare or quoted
            with suppress(ValueError):
                fields[name] = bare or json.loads(f'"{quoted}"', strict=False)
    return fields


def headings(text: str) -> tuple[str, list[str]] | None:
    """The delimiter and the columns, if this is the first row of an export."""
    for delimiter in ",\t;":
        names = [name.strip() for name in cells(text, delimiter)] if delimiter in text else []
        if all(map(_HEADING.fullmatch, names)) and any(map(_MESSAGE_KEY.search, names)):
            return delimiter, names
    return None


def row(text: str, delimiter: str, names: list[str]) -> Fields | None:
    """A line's cells by column, if it is a row of that export."""
    values = cells(text, delimiter)
    fields = dict(zip(names, values, strict=False))
    fits = any(_MESSAGE_KEY.search(name) and MESSAGE.search(fields[name]) for name in fields)
    return fields if fits and 1 < len(values) <= len(names) else None


def cells(text: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([text.replace("\r", " ")], delimiter=delimiter), [])
    except csv.Error:
        return []


def _is_stamped(text: str) -> bool:
    found = MESSAGE.search(text)
    return bool(found and not found["bare"])


def _journal_bytes(message: object) -> str | None:
    """journalctl writes text that has control characters as bytes, and a long one as null."""
    if isinstance(message, list) and all(type(b) is int and 0 <= b < 256 for b in message):
        return bytes(message).decode(errors="replace")
    return None
