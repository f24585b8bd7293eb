"""A file's text, which turns offsets into positions."""

from array import array
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, repeat
from operator import add

from kvfence.check.facts import Position

STDIN = "<stdin>"


@dataclass(eq=False, repr=False)
class Source:
    name: str
    text: str
    # A longer line is a minified document, and a value is shown without its neighbours. Any other
    # cut could split a key, and half a key would not be masked.
    long_line: int = 2000

    @cached_property
    def _starts(self) -> "array[int]":
        lengths = map(add, map(len, self.text.split("\n")), repeat(1))
        return array("I", accumulate(lengths, initial=0))

    def offset(self, line: int, column: int) -> int:
        return self._starts[min(line, len(self._starts)) - 1] + column

    def position(self, start: int, end: int) -> Position:
        start = min(start, len(self.text))
        line = bisect_right(self._starts, start)
        left, right = self._starts[line - 1], self._starts[line] - 1
        if right - left > self.long_line:
            left, right = start, min(end, right)
        text = self.text[left:right].rstrip("\r")
        rest = self.text[left + len(text) : end]
        return Position(self.name, line, text, start - left, min(end - left, len(text)), rest)
