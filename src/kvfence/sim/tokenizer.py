"""A lossless tokenizer that learns its vocabulary as it reads.

A sequence of tokens is a `bytes`, WIDTH bytes a token, so that slicing, comparing and searching
run in C. Exactly one byte of each token has its top bit set, always the same one, so `rfind` can
match only on a token boundary.
"""

import re
from array import array
from collections.abc import Iterable

WIDTH = 4
BLANK = bytes(WIDTH)  # a slot that was never written

_TOKEN = re.compile(r" ?\w{1,64}|\W")
_CHUNK = 1 << 17  # characters split at a time, to bound the list of words


def count(tokens: bytes | bytearray) -> int:
    return len(tokens) // WIDTH


class _Vocabulary(dict[str, int]):
    def __init__(self) -> None:
        self.words: dict[int, str] = {}

    def __missing__(self, word: str) -> int:
        n = len(self)
        token = 0x80 | n & 0x7F | n << 1 & 0x7F00 | n << 2 & 0x7F0000 | n << 3 & 0x7F000000
        self[word] = token
        self.words[token] = word
        return token


class Tokenizer:
    """Splits text into words with their leading space, and other single characters."""

    def __init__(self) -> None:
        self._vocabulary = _Vocabulary()
        self.control_tokens: list[bytes] = []

    def add_control_token(self, name: str) -> bytes:
        """Return a token that no text encodes to."""
        token = self._pack([f"<|{name}|>"])
        self.control_tokens.append(token)
        return token

    def encode(self, text: str, limit: int | None = None) -> bytes:
        """Encode `text`. Past `limit` tokens it may stop early, as the rest would be refused."""
        tokens = bytearray()
        start = 0
        while start < len(text) and (limit is None or count(tokens) <= limit):
            end = start + _CHUNK
            words = _TOKEN.findall(text, start, end)
            if end < len(text):
                end -= len(words.pop())  # it may have been cut in two
            tokens += self._pack(words)
            start = end
        return bytes(tokens)

    def decode(self, tokens: bytes) -> str:
        return "".join(map(self._vocabulary.words.__getitem__, array("I", tokens)))

    def _pack(self, words: Iterable[str]) -> bytes:
        return array("I", map(self._vocabulary.__getitem__, words)).tobytes()
