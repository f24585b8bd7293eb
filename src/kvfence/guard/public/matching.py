"""How much of a prompt the public prefixes cover."""

from array import array
from bisect import bisect
from collections.abc import Iterable, Sequence
from itertools import pairwise, takewhile

_WIDTH = 8  # bytes in a token


class PublicPrefixes:
    """The prefixes' tokens, of which only whole pages are public.

    A draft model's KV for a page also depends on the `lookahead` tokens after it, so those must be
    declared too. `pages` is how many different pages all salts may share.
    """

    def __init__(self, prefixes: Iterable[Sequence[int]], page: int, lookahead: int = 0) -> None:
        self.page, self.lookahead = page, lookahead
        packed = [_pack(takewhile(lambda token: token < 1 << 63, each)) for each in prefixes]
        self.lengths = [self._pages(len(each) // _WIDTH) for each in packed]  # in pages
        self._sorted = sorted(packed)
        repeated = sum(self._pages(_common(*pair)) for pair in pairwise(self._sorted))
        self.pages = sum(self.lengths) - repeated
        self._longest = max(map(len, packed), default=0) // _WIDTH
        # A text's last token may merge with what follows it, so a hit does without that one.
        self._for_a_hit = {
            index: each[: min(len(each) - _WIDTH, (pages * page + lookahead) * _WIDTH) or _WIDTH]
            for index, (each, pages) in enumerate(zip(packed, self.lengths, strict=True))
            if pages
        }

    def leading_pages(self, prompt: Sequence[int]) -> int:
        """How many of the prompt's first pages are, whole, the first pages of a prefix."""
        head = _pack(prompt[: self._longest])
        place = bisect(self._sorted, head)  # what has most in common with it lies next to it
        neighbours = self._sorted[max(0, place - 1) : place + 1]
        return self._pages(max((_common(head, each) for each in neighbours), default=0))

    def hits(self, prompt: Sequence[int]) -> list[int]:
        """The indices of the prefixes that the prompt matches to their end."""
        head = _pack(prompt[: self._longest])
        return [index for index, each in self._for_a_hit.items() if head.startswith(each)]

    def _pages(self, tokens: int) -> int:
        return max(0, tokens - self.lookahead) // self.page


def _pack(tokens: Iterable[int]) -> bytes:
    return array("q", tokens).tobytes()


def _common(first: bytes, second: bytes) -> int:
    """How many leading tokens are the same."""
    count = min(len(first), len(second)) // _WIDTH
    ours, theirs = (int.from_bytes(each[: count * _WIDTH]) for each in (first, second))
    return (count * _WIDTH * 8 - (ours ^ theirs).bit_length()) // (_WIDTH * 8)
