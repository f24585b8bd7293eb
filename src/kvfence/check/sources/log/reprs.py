"""Read the Python reprs in which engines log their arguments, without evaluating anything."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from kvfence.check.facts import Unresolved

_MAX_DEPTH = 8
_STRING = r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\""""
_TOKEN = re.compile(rf"""{_STRING}|[][(){{}}<>,'"]""")
_NAME = re.compile(r"""\s*(?:(['"])([^'"]{1,200})\1: ?|(\w{1,200})=)""")
_QUOTED = re.compile(_STRING)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5}|.)")
_ENUM = re.compile(r"<[\w.]+: (.+)>")
_OPENING = re.compile(r"[\[{(]|[\w.]+\(")
_CONSTANTS = {"None": None, "True": True, "False": False}
_OPAQUE = Unresolved("the log does not spell it out")


class ReprField(NamedTuple):
    name: str
    value: Any
    start: int
    end: int


def fields(text: str, start: int, depth: int = 0) -> tuple[list[ReprField], bool]:
    """The named items after the bracket that ends at `start`, and whether that is all of them."""
    spans, complete = _split(text, start)
    found = []
    for begin, end in spans:
        if name := _NAME.match(text, begin, end):
            value = _value(text[name.end() : end], depth)
            found.append(
                ReprField(name[2] or name[3], value, end - len(text[begin:end].lstrip()), end)
            )
        else:
            complete = False
    return found, complete


def strings(text: str) -> Iterator[str]:
    """The quoted strings in `text`, both as written and as meant."""
    for found in _QUOTED.finditer(text):
        yield found[0][1:-1]
        yield _unquote(found[0])


def _split(text: str, start: int) -> tuple[list[tuple[int, int]], bool]:
    """Items that a comma or the closing bracket ends. One that was cut is left out."""
    spans, depth = [], 0
    for token in _TOKEN.finditer(text, start):
        mark = token[0]
        if len(mark) > 1:
            continue
        if mark in "'\"":
            break
        if mark in "[({<":
            depth += 1
        elif depth:
            depth -= mark != ","
        elif mark != ">":
            if text[start : token.start()].strip():
                spans.append((start, token.start()))
            if mark != ",":
                return spans, True
            start = token.end()
    return spans, False


def _unquote(text: str) -> str:
    def character(escape: re.Match[str]) -> str:
        code = escape[1]
        if len(code) > 1:
            return chr(int(code[1:], 16))
        return {"n": "\n", "r": "\r", "t": "\t"}.get(code, code)

    return _ESCAPE.sub(character, text[1:-1])


def _value(text: str, depth: int) -> Any:
    """An enum gives its value, and an object with named fields a dict."""
    text = text.strip()
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    if _QUOTED.fullmatch(text):
        return _unquote(text)
    if re.fullmatch(r"[\w.+-]{1,100}", text):
        for number in (int, float):
            with suppress(ValueError):
                return number(text)
        return text  # such as torch.float32
    if depth == _MAX_DEPTH:
        return _OPAQUE
    if enum := _ENUM.fullmatch(text):
        return _value(enum[1], depth + 1)
    if not (opening := _OPENING.match(text)):
        return _OPAQUE
    if opening[0] in "[(":
        spans, complete = _split(text, 1)
        return [_value(text[a:b], depth + 1) for a, b in spans] if complete else _OPAQUE
    named, complete = fields(text, opening.end(), depth + 1)
    return {field.name: field.value for field in named} if complete else _OPAQUE
