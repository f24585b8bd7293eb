"""A saved HTTP reply: any headers in front, typed facts from its JSON tree, and its credentials."""

import json
import re
from contextlib import suppress
from typing import Any

from kvfence.check.facts import Fact, Position, as_text
from kvfence.check.sources.yaml_tree import Tree

DECODER = json.JSONDecoder()
_HEADERS = re.compile(r"\s*HTTP/[\d.]+ (\d{3})[^\n]*(?:\n[^\r\n][^\n]*)*")
_NAME = r"(?:(?:api|access|secret|watermark)[_-]?key(?:_b)?|password|secret|(?:hf|auth)_token)"
_STRING = r'"(?:[^"\\]|\\.)*+"'
_MEMBER = re.compile(rf'{_NAME}"\s*:\s*(\[[^\]\[]*+|{_STRING})', re.IGNORECASE)
# A member of JSON that is itself a string, as a storage backend's settings are.
_INNER = re.compile(rf'{_NAME}\\"\s*:\s*\\"([^"\\]+)', re.IGNORECASE)
# argparse takes any unambiguous prefix, such as --api.
_FLAG = re.compile(
    r"--(?:api(?:[-_]k?e?y?)?|adm[\w-]{0,12}|watermark[-_]key(?:[-_]b)?|[\w-]{0,24}password)"
    r"""[= ]+(?:'([^']+)'|\\"([^"\\]+)|([^\s"\\]+))"""
)
_IN_URL = re.compile(r'://[^\s/:@"]*+:([^\s/@"]++)@')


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


def secrets_in(text: str) -> set[str]:
    """The credentials in a reply, even a cut one, each as the JSON spells it and as it reads."""
    spelt = {s[1:-1] for value in _MEMBER.findall(text) for s in re.findall(_STRING, value)}
    spelt.update(_INNER.findall(text), _IN_URL.findall(text), map("".join, _FLAG.findall(text)))
    found = set(spelt)
    for secret in spelt:
        with suppress(ValueError):
            found.add(json.loads(f'"{secret}"'))
    return found - {"", "<redacted>"}
