"""The shape of a saved HTTP reply: any headers in front, and JSON whose members keep a position."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kvfence.check.facts import Fact, Position
from kvfence.check.sources.source import Source

_DECODER = json.JSONDecoder()
_BETWEEN = re.compile(r"[\s,:]*")
_HEADERS = re.compile(r"\s*HTTP/[\d.]+ (\d{3})[^\n]*(?:\n[^\r\n][^\n]*)*")


def skip_headers(text: str) -> tuple[int | None, int]:
    """The last status that `curl -i` put in front, if any, and the offset of the body."""
    status, offset = None, int(text.startswith("\ufeff"))
    while match := _HEADERS.match(text, offset):
        status, offset = int(match[1]), match.end()
    return status, len(text) - len(text[offset:].lstrip())


@dataclass
class Member:
    """A JSON value. Its children are located only when asked for."""

    source: Source
    value: Any
    start: int  # of its name, if it has one
    value_start: int
    end: int

    @classmethod
    def parse(cls, source: Source, start: int) -> "Member":
        """Raises ValueError or RecursionError, as `json` does."""
        value, end = _DECODER.raw_decode(source.text, start)
        return cls(source, value, start, start, end)

    @property
    def at(self) -> Position:
        return self.source.position(self.start, self.end)

    @property
    def opening(self) -> Position:
        return self.source.position(self.start, self.value_start + 1)

    @cached_property
    def members(self) -> dict[str, "Member"]:
        if not isinstance(self.value, dict):
            return {}
        parts = self._children()
        return {
            name.value: Member(self.source, part.value, name.start, part.start, part.end)
            for name, part in zip(parts, parts, strict=True)
        }

    def find(self, *path: str) -> "Member | None":
        found = self.members.get(path[0])
        return found.find(*path[1:]) if found and path[1:] else found

    def items(self, name: str) -> list["Member"]:
        found = self.find(name)
        return list(found._children()) if found and isinstance(found.value, list) else []

    def string(self, *path: str) -> Fact[str] | None:
        found = self.find(*path)
        usable = found and isinstance(found.value, str) and found.value
        return Fact(found.value, found.at) if found and usable else None

    def size(self, *path: str) -> Fact[int] | None:
        found = self.find(*path)
        usable = found and type(found.value) is int and 0 < found.value < 2**63
        return Fact(found.value, found.at) if found and usable else None

    def _children(self) -> Iterator["Member"]:
        offset = self.value_start + 1
        while (gap := _BETWEEN.match(self.source.text, offset)) and gap.end() < self.end - 1:
            child = Member.parse(self.source, gap.end())
            offset = child.end
            yield child
