"""Markers: random phrases that the audit plants, and the search for them in replies."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from importlib.resources import files
from math import perm
from random import Random

from kvfence.audit.records import Sighting

# Each is one token in common tokenizers, so that a fresh marker does not change a prompt's size.
# Small models copy words far better than hex.
WORDS = tuple(files(__package__).joinpath("words.txt").read_text().split())
MARKER_WORDS = 5
FRAGMENT_WORDS = 3
FRAGMENTS_PER_MARKER = MARKER_WORDS - FRAGMENT_WORDS + 1

_VOCABULARY = frozenset(WORDS)


@dataclass(frozen=True)
class Marker:
    text: str
    account: str
    role: str  # "title", the phrase at a prompt's "head" or "tail", or "fill"

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class MarkerSearch:
    sightings: tuple[Sighting, ...]
    # Chances that the reply had to match by luck: its runs of marker words that it was not
    # given, times the fragments that were looked for.
    comparisons: int


def words_of(text: str) -> list[str]:
    return re.findall("[a-z]+", text.lower())


def runs(words: list[str], size: int) -> list[tuple[str, ...]]:
    return [tuple(words[at : at + size]) for at in range(len(words) - size + 1)]


def false_match_chance(comparisons: int) -> float:
    """A union bound on replies that know nothing of a marker matching a fragment of one."""
    return min(1.0, max(comparisons, FRAGMENTS_PER_MARKER) / perm(len(WORDS), FRAGMENT_WORDS))


class Markers:
    """Every marker of one audit. No two share a fragment, so a fragment names its marker."""

    def __init__(self, random: Random) -> None:
        self._random = random
        self._by_fragment: dict[tuple[str, ...], Marker] = {}

    def fresh(self, account: str, role: str) -> Marker:
        while True:
            words = self._random.sample(WORDS, MARKER_WORDS)
            fragments = runs(words, FRAGMENT_WORDS)
            if not any(fragment in self._by_fragment for fragment in fragments):
                marker = Marker(" ".join(words), account, role)
                self._by_fragment.update(dict.fromkeys(fragments, marker))
                return marker

    def pair(self, account: str, role: str = "tail") -> tuple[Marker, Marker]:
        """A prompt's title, and the phrase that it asks for."""
        return self.fresh(account, "title"), self.fresh(account, role)

    def nonce(self) -> str:
        """Words to start a prompt with, so that no prefix cache knows it."""
        return " and ".join(self._random.sample(WORDS, 3))

    def words(self, count: int) -> list[str]:
        """A text that no cache of any kind knows, of about a token a word."""
        return self._random.choices(WORDS, k=count)

    def search(self, text: str, given: Collection[Marker]) -> MarkerSearch:
        """Find markers in a reply to a prompt that held `given`, whatever its case or marks."""
        words = words_of(text)
        longest: dict[Marker, str] = {}
        unexplained = set()
        for at, run in enumerate(runs(words, FRAGMENT_WORDS)):
            marker = self._by_fragment.get(run)
            if marker not in given and _VOCABULARY.issuperset(run):
                unexplained.add(run)
            if marker:
                longest[marker] = max(longest.get(marker, ""), _extend(words, at, marker), key=len)
        return MarkerSearch(
            tuple(
                Sighting(marker.text, fragment, marker.account, marker.role, marker in given)
                for marker, fragment in longest.items()
            ),
            len(unexplained) * len(self._by_fragment),
        )


def _extend(words: list[str], at: int, marker: Marker) -> str:
    candidates = (" ".join(words[at : at + n]) for n in range(MARKER_WORDS, 0, -1))
    return next(run for run in candidates if f" {run} " in f" {marker.text} ")
