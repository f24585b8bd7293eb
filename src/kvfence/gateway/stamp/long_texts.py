"""Long texts that go upstream as the bytes that came, since decoding them is most of their cost.

A placeholder stands in the fields for each. It is random, so a caller cannot write one.
"""

import codecs
import secrets
from typing import Any

import msgspec
from msgspec import Raw

_SMALLEST_BODY = 2**16
_SHORTEST_TEXT = 2**11
_PIECE = 2**15
_TEXTS = frozenset({"content", "text", "prompt", "input", "instructions", "system", "output"})
_HOLDERS = frozenset({"messages", "input", "content", "system"})
_LEVELS = 2  # messages, then their parts: each costs one more pass over the bytes

_decode = msgspec.json.Decoder().decode
_members = msgspec.json.Decoder(dict[str, Raw]).decode
_objects = msgspec.json.Decoder(list[dict[str, Raw]]).decode


def worth_keeping(body: bytes) -> bool:
    """Whether `body` is large and not ASCII. Python reads ASCII about as fast as it skips it."""
    if len(body) < _SMALLEST_BODY:
        return False
    middle = len(body) // 2
    return not body.isascii() or body.count(b"\\u", middle, middle + 4096) > 8


class LongTexts:
    def __init__(self) -> None:
        self._mark = secrets.token_hex(16)
        self._texts: list[memoryview] = []
        self.size = 0  # in bytes of JSON
        self.nested_size = 0  # of those that a template may write out as JSON again

    def decode(self, body: bytes) -> Any:
        """The body's value, with placeholders. It raises what decoding it whole would."""
        _require_utf8(body)
        try:
            members = _members(body)
        except msgspec.ValidationError:
            return _decode(body)
        return self._object(members, 0)

    def restore(self, encoded: bytes) -> bytes:
        """`encoded` with each text in the place of its placeholder."""
        pieces: list[Any] = encoded.split(self._mark.encode())
        pieces[1::2] = [self._texts[int(index)] for index in pieces[1::2]]
        return b"".join(pieces)

    def _object(self, members: dict[str, Raw], level: int) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, raw in members.items():
            view = memoryview(raw)
            opening = view[:1] if len(view) >= _SHORTEST_TEXT else b""
            if opening == b'"' and key in _TEXTS:
                fields[key] = f"{self._mark}{len(self._texts)}{self._mark}"
                self._texts.append(view[1:-1])
                self.size += len(view)
                role = bytes(memoryview(members.get("role", Raw()))[:16])
                if level and role not in (b'"user"', b'"system"', b'"assistant"'):
                    self.nested_size += len(view)
            elif opening == b"[" and key in _HOLDERS and level < _LEVELS:
                fields[key] = self._array(raw, level + 1)
            else:
                fields[key] = _decode(raw)
        return fields

    def _array(self, raw: Raw, level: int) -> Any:
        try:
            items = _objects(raw)
        except msgspec.ValidationError:
            return _decode(raw)
        return [self._object(item, level) for item in items]


def _require_utf8(body: bytes) -> None:
    """In pieces, so that the decoded text never leaves the processor's cache."""
    view, done = memoryview(body), 0
    while done < len(view):
        end = done + _PIECE
        done += codecs.utf_8_decode(view[done:end], "strict", end >= len(view))[1]
