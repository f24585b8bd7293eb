"""Markers: random phrases that the audit plants, and the search for them in replies."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Set
from dataclasses import dataclass
from importlib.resources import files
from itertools import compress
from math import ceil, comb, perm
from random import Random

from kvfence.audit.records import Sighting

# Each is one token in common tokenizers, so that a fresh marker does not change a prompt's size.
# Small models copy words far better than hex.
WORDS = tuple(files(__package__).joinpath("words.txt").read_text().split())
# For random text. None is a marker word, so a model that echoes them matches no marker by luck.
FILLER_WORDS = tuple(files(__package__).joinpath("filler_words.txt").read_text().split())
MARKER_WORDS = 5
FRAGMENT_WORDS = 3
FRAGMENTS_PER_MARKER = MARKER_WORDS - FRAGMENT_WORDS + 1

_VOCABULARY = frozenset(WORDS)
_ANY_WORD = re.compile("|".join(sorted(WORDS, key=len, reverse=True)))
_SHORTEST_JOINED = 12  # letters in a fragment that has lost its spaces
# Turns all but a to z into spaces: splitting then is several times quicker than a pattern.
_LETTERS_ONLY = bytes(byte if bytes([byte]).islower() else ord(" ") for byte in range(256))
# With other text mixed in, a marker must lie within so many marker words, of any marker.
_WINDOW = 20
# One that also lacks a word must lie within so many words of any kind.
_PARTIAL_SPAN = 20


@dataclass(frozen=True)
class Marker:
    text: str
    account: str
    role: str  # "title", the phrase at a prompt's "head" or "tail", "fill", or a place in a request

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class MarkerSearch:
    sightings: tuple[Sighting, ...]
    # Chances that the reply had to match by luck: its runs of marker words that it was not
    # given, times the fragments that were looked for. A longer, scattered run counts for less.
    comparisons: int


def words_of(text: str) -> list[str]:
    return text.lower().encode("ascii", "replace").translate(_LETTERS_ONLY).decode().split()


def _spaced_words(text: str) -> list[str]:
    """Sets apart marker words that have lost their spaces, or follow an escape such as `\\n`."""

    def split(run: str) -> list[str]:
        found = _ANY_WORD.findall(run)
        return found if len(found) >= FRAGMENT_WORDS else [run]

    def unescape(word: re.Match[str]) -> str:
        return word[0] if word[0][1:] in _VOCABULARY else f" {word[1]}"

    words = words_of(re.sub(r"\\[nrt]([a-z]+)", unescape, text.lower()))
    joined = {word: split(word) for word in set(words) if len(word) >= _SHORTEST_JOINED}
    if all(len(parts) == 1 for parts in joined.values()):
        return words
    return [part for word in words for part in joined.get(word, (word,))]


def runs(words: list[str], size: int) -> list[tuple[str, ...]]:
    return list(zip(*(words[at:] for at in range(size)), strict=False))


def false_match_chance(comparisons: int) -> float:
    """A union bound on replies that know nothing of a marker matching a fragment of one."""
    return min(1.0, max(comparisons, FRAGMENTS_PER_MARKER) / perm(len(WORDS), FRAGMENT_WORDS))


class Markers:
    """Every marker of one audit. No two share a fragment, so a fragment names its marker."""

    def __init__(self, random: Random) -> None:
        self._random = random
        self._by_fragment: dict[tuple[str, ...], Marker] = {}
        self._by_word: defaultdict[str, list[Marker]] = defaultdict(list)

    def fresh(self, account: str, role: str) -> Marker:
        while True:
            words = self._random.sample(WORDS, MARKER_WORDS)
            fragments = runs(words, FRAGMENT_WORDS)
            if not any(fragment in self._by_fragment for fragment in fragments):
                marker = Marker(" ".join(words), account, role)
                self._by_fragment.update(dict.fromkeys(fragments, marker))
                for word in words[:2]:  # a scattered match starts with one of these
                    self._by_word[word].append(marker)
                return marker

    def pair(self, account: str, role: str = "tail") -> tuple[Marker, Marker]:
        """A prompt's title, and the phrase that it asks for."""
        return self.fresh(account, "title"), self.fresh(account, role)

    def nonce(self) -> str:
        """Words to start a prompt with, so that no prefix cache knows it."""
        return " and ".join(self._random.sample(FILLER_WORDS, 3))

    def words(self, count: int) -> list[str]:
        """A text that no cache of any kind knows, of about a token a word."""
        return self._random.choices(FILLER_WORDS, k=count)

    def search(self, text: str, given: Collection[Marker]) -> MarkerSearch:
        """Find markers in a reply to a prompt that held `given`, whatever its case or marks."""
        words = _spaced_words(text)
        own = {word for marker in given for word in marker.text.split()}
        longest: dict[Marker, str] = {}
        unexplained = set()
        places = list(compress(range(len(words)), map(_VOCABULARY.__contains__, words)))
        for phrase in _phrases(words, places):
            run = phrase[:FRAGMENT_WORDS]
            marker = self._by_fragment.get(run)
            if marker not in given:
                if sum(word in own for word in run) >= FRAGMENT_WORDS - 1:
                    continue  # the model has garbled a marker of its own
                unexplained.add(run)
            if marker:
                longest[marker] = max(longest.get(marker, ""), _extend(phrase, marker), key=len)
        scattered = 0.0
        for window, near in set(_windows(words, places, own)):
            scattered += _chances(window, near, own)
            for marker in self._by_word.get(window[0], ()):
                if marker not in given and (found := _scattered(marker, window, near, own)):
                    longest[marker] = max(longest.get(marker, ""), found, key=len)
        return MarkerSearch(
            tuple(
                Sighting(marker.text, fragment, marker.account, marker.role, marker in given)
                for marker, fragment in sorted(longest.items(), key=lambda item: item[0].text)
            ),
            min(2**39, ceil((len(unexplained) + scattered) * len(self._by_fragment))),
        )


def _phrases(words: list[str], places: list[int]) -> Iterable[tuple[str, ...]]:
    """A marker's length of words from each run of marker words on, once, as models repeat."""
    spans = zip(places, places[FRAGMENT_WORDS - 1 :], strict=False)
    starts = (at for at, last in spans if last - at < FRAGMENT_WORDS)
    return dict.fromkeys(tuple(words[at : at + MARKER_WORDS]) for at in starts)


def _extend(phrase: tuple[str, ...], marker: Marker) -> str:
    candidates = (" ".join(phrase[:n]) for n in range(MARKER_WORDS, 0, -1))
    return next(run for run in candidates if f" {run} " in f" {marker.text} ")


def _windows(
    words: list[str], places: list[int], own: Set[str]
) -> Iterator[tuple[tuple[str, ...], int]]:
    """The marker words from each one on, and how many of them stand near it in the text."""
    if len({words[at] for at in places} - own) < FRAGMENT_WORDS:
        return
    for start, first in enumerate(places):
        within = places[start : start + _WINDOW]
        window = tuple(words[at] for at in within)
        if len(set(window) - own) >= FRAGMENT_WORDS:
            yield window, sum(at < first + _PARTIAL_SPAN for at in within)


def _scattered(marker: Marker, window: tuple[str, ...], near: int, own: Set[str]) -> str:
    """All of the marker's words in order, or all but one close together, or else nothing."""
    words = marker.text.split()
    if sum(word in window for word in words) < MARKER_WORDS - 1:
        return ""
    parts = [(words[:gap] + words[gap + 1 :], window[:near]) for gap in range(MARKER_WORDS)]
    for part, text in [(words, window), *parts]:
        rest = iter(text)
        in_order = part[0] == text[0] and all(word in rest for word in part)
        if in_order and len(set(part) - own) >= FRAGMENT_WORDS:
            return " ".join(part)
    return ""


def _chances(window: tuple[str, ...], near: int, own: Set[str]) -> float:
    """The choices of words that `_scattered` may try, each weighed against a run of three."""
    chances, needed = 0.0, FRAGMENT_WORDS - (window[0] not in own)
    for size, rest in ((MARKER_WORDS, window[1:]), (MARKER_WORDS - 1, window[1:near])):
        new = sum(word not in own for word in rest)
        choices = sum(
            comb(new, n) * comb(len(rest) - new, size - 1 - n) for n in range(needed, size)
        )
        parts = comb(MARKER_WORDS, size) / FRAGMENTS_PER_MARKER
        chances += choices * parts / perm(len(WORDS) - FRAGMENT_WORDS, size - FRAGMENT_WORDS)
    return chances
