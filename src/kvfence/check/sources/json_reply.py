"""A saved HTTP reply: any headers in front, and typed facts from its JSON tree."""

import json
import re
from typing import Any

from kvfence.check.facts import Fact, Position, as_text
from kvfence.check.sources.yaml_tree import Tree

DECODER = json.JSONDecoder()
_HEADERS = re.compile(r"\s*HTTP/[\d.]+ (\d{3})[^\n]*(?:\n[^\r\n][^\n]*)*")


def skip_headers(text: str) -> tuple[int | None, int]:
    """The last status that `curl -i` put in front, if any, and the offset of the body."""
    status, offset = None, int(text.startswith("\ufeff"))
    while match := _HEADERS.match(text, offset):
        status, offset = int(match[1]), match.end()
    return status, len(text) - len(text[offset:].lstrip())


def member(tree: Tree) -> Fact[Any]:
    """A value with its JSON type, placed on its name and itself."""
    value, end = DECODER.raw_decode(tree.source.text, tree.start)
    return Fact(value, tree.source.position(_start(tree), end))


def members(tree: Tree) -> dict[str, Fact[Any]]:
    return {name: member(child) for name, child in tree.fields.items()}


def string(tree: Tree, *path: str) -> Fact[str] | None:
    return as_text(member(found)) if (found := tree.get(*path)).text else None


def size(tree: Tree, *path: str) -> Fact[int] | None:
    fact = member(found) if (found := tree.get(*path)).text else None
    return fact if fact and type(fact.value) is int and 0 < fact.value < 2**63 else None


def opening(tree: Tree) -> Position:
    return tree.source.position(_start(tree), tree.start + 1)


def _start(tree: Tree) -> int:
    return tree.start if tree.key is None else tree.key.start
