"""A bet whose scoring function is fitted to the earlier pairs."""

import math
from bisect import bisect_left, bisect_right
from collections import deque
from itertools import accumulate

_PAIRS = 128  # that a fit looks back on
_BANDWIDTH = 0.03  # as a share of the ranks
_PRIOR = 0.5  # the weight, in times, of the guess that hits are the quicker


class FittedBet:
    """Scores a time by how much denser earlier hits were than misses at its rank.

    The score is made never to rise with the time, so slower hits are no evidence.
    """

    def __init__(self) -> None:
        self._recent: deque[tuple[float, float]] = deque(maxlen=_PAIRS)
        self._times: list[float] = []
        self._scores = [1.0]  # of the gaps between `_times`
        self._pairs = self._next_fit = 0

    def factor(self, hit: float, miss: float) -> float:
        """The payout on this pair, which later fits then learn from."""
        if self._recent and self._pairs >= self._next_fit:
            self._fit()
            self._next_fit = self._pairs + 1 + min(self._pairs // 8, _PAIRS // 2)
        self._recent.append((hit, miss))
        self._pairs += 1
        score = self._score(hit)
        return 2 * score / (score + self._score(miss))

    def _score(self, time: float) -> float:
        times = self._times
        return self._scores[(bisect_left(times, time) + bisect_right(times, time)) // 2]

    def _fit(self) -> None:
        marked = sorted((t, arm) for pair in self._recent for arm, t in enumerate(pair))
        self._times = [time for time, _ in marked]
        decay = math.exp(-1 / (_BANDWIDTH * (len(marked) + 2)))
        hits = _near([1.0 - arm for _, arm in marked], decay)
        misses = _near([float(arm) for _, arm in marked], decay)
        for gap in range(len(hits)):
            rank = (gap + 0.5) / len(hits)
            hits[gap] += _PRIOR * (1.3 - rank)
            misses[gap] += _PRIOR * (0.3 + rank) * (0.05 + rank)
        self._scores = _falling_ratios(hits, misses)


def _near(counts: list[float], decay: float) -> list[float]:
    """For each gap, ends included, the sum of the counts, each decayed by its distance."""

    def step(total: float, count: float) -> float:
        return (total + count) * decay

    below = accumulate(counts, step, initial=0.0)
    above = list(accumulate(reversed(counts), step, initial=0.0))
    return [left + right for left, right in zip(below, reversed(above), strict=True)]


def _falling_ratios(tops: list[float], bottoms: list[float]) -> list[float]:
    """Isotonic regression: neighbours are pooled until the ratios never rise."""
    pools: list[tuple[float, float, int]] = []
    for top, bottom in zip(tops, bottoms, strict=True):
        pool = top, bottom, 1
        while pools and pools[-1][0] * pool[1] < pool[0] * pools[-1][1]:
            last = pools.pop()
            pool = pool[0] + last[0], pool[1] + last[1], pool[2] + last[2]
        pools.append(pool)
    return [top / bottom for top, bottom, size in pools for _ in range(size)]
