"""Simulated time and chance. A run depends on nothing else, so a seed replays it."""

from collections import Counter, defaultdict
from collections.abc import Callable
from random import Random
from typing import Any, TypeVarTuple

_Args = TypeVarTuple("_Args")

# Times are in ticks. One request opens in each, so a ticket is also its request's time of birth.
LONG = 200  # the longest delay of a message, a live rank's write or a stall
PATIENCE = 25 * LONG  # anything older than this is stuck

# Each fault's chance at each opportunity: a message, a write or a request.
FAULTS = {
    "messages lost": 0.01,
    "messages repeated": 0.02,
    "messages delayed": 0.02,
    "writes slow": 0.02,
    "writes torn": 0.02,
    "writes landing after an error": 0.005,
    "prompts over prefill's limit": 0.01,
    "prompts over decode's limit": 0.01,
    "clients leaving": 0.05,
    "request ids reused": 0.05,
    "early deadlines": 0.03,
    "ranks stalled": 0.001,
    "ranks crashed": 0.0005,
}


class Violation(Exception):
    """The design broke a promise. The message is one sentence."""


class SeededLoop:
    def __init__(self, seed: int) -> None:
        self.now = 0
        self.faulty = True
        self.counts: Counter[str] = Counter(dict.fromkeys(FAULTS, 0))
        self.random = Random(seed).random
        self._due: defaultdict[int, list[tuple[Callable[..., None], Any]]] = defaultdict(list)

    def below(self, bound: int) -> int:
        return int(self.random() * bound)

    def injects(self, fault: str) -> bool:
        if self.random() < FAULTS[fault] and self.faulty:
            self.counts[fault] += 1
            return True
        return False

    def after(self, ticks: int, action: Callable[[*_Args], None], *args: *_Args) -> None:
        self._due[self.now + ticks].append((action, args))

    def within(self, ticks: int, action: Callable[[*_Args], None], *args: *_Args) -> None:
        self._due[self.now + 1 + int(self.random() * ticks)].append((action, args))

    def tick(self) -> None:
        self.now += 1
        for action, args in self._due.pop(self.now, ()):
            action(*args)
