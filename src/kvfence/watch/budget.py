"""The tokens spent over a rolling 24 hours."""

import math
from collections import Counter

from kvfence.watch.clock import Clock
from kvfence.watch.settings import DAY


class DailyBudget:
    def __init__(self, limit: int, clock: Clock) -> None:
        self.limit = limit
        self._clock = clock
        # By the minute in which they expire, so a day holds 1,441 entries however short the runs.
        self._spent: Counter[int] = Counter()

    def spend(self, tokens: int) -> None:
        self._expire()
        self._spent[math.ceil((self._clock.elapsed() + DAY) / 60)] += tokens

    @property
    def left(self) -> int:
        self._expire()
        return max(0, self.limit - self._spent.total())

    def _expire(self) -> None:
        minute = self._clock.elapsed() / 60
        for expiry in [expiry for expiry in self._spent if expiry <= minute]:
            del self._spent[expiry]
