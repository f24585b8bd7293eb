"""Are would-be cache hits quicker than misses? One pair at a time."""

from statistics import median
from typing import SupportsFloat

from kvfence.stats.bets import (
    DISTANCE_BETS,
    RANK_BETS,
    SIGN_STAKES,
    distance_factors,
    rank_factors,
    sign_factors,
)
from kvfence.stats.fitted_bet import FittedBet
from kvfence.stats.samples import Window, seconds
from kvfence.stats.wealth import BettingTest

# Times to rank among, and the wealth that starts on those ranks. The short window follows drift.
_WINDOWS = ((2048, 0.5), (32, 0.25))
_SIGN_WEIGHT = 0.25
_DISTANCE_WEIGHT = 1.0
_MISSES = 64


class SequentialTest(BettingTest):
    """A one-sided test that may be read, and stopped, after any pair.

    It is valid if, without a shared cache, a pair and its swap are equally likely given the
    earlier pairs. Sending the two requests in random order makes that so.

    Without `distances` it bets on order and ranks alone, and without `fitted` it learns no
    scoring function from the pairs. Stored histories may require either.
    """

    def __init__(self, *, distances: bool = True, fitted: bool = True) -> None:
        weights = [_SIGN_WEIGHT / len(SIGN_STAKES)] * len(SIGN_STAKES)
        for _, weight in _WINDOWS:
            weights += [weight / RANK_BETS] * RANK_BETS
        if distances:
            weights += [_DISTANCE_WEIGHT / DISTANCE_BETS] * DISTANCE_BETS
        self._fitted = FittedBet() if distances and fitted else None
        if self._fitted:
            weights.append(sum(weights))
        super().__init__(weights)
        self._windows = [Window(size) for size, _ in _WINDOWS]
        self._misses = Window(_MISSES) if distances else None
        self._savings: list[float] = []
        self._wins = 0.0

    def add(self, hit: SupportsFloat, miss: SupportsFloat) -> None:
        """Take one pair of times. Raises ValueError, changing nothing, unless both are finite."""
        hit, miss = seconds(hit, "hit"), seconds(miss, "miss")
        factors = sign_factors(hit, miss)
        for window in self._windows:
            # In sorted order, so that the window never learns which time was the hit.
            window.add(min(hit, miss))
            window.add(max(hit, miss))
            factors += rank_factors(window.rank(hit), window.rank(miss))
        if misses := self._misses:
            factors += distance_factors(hit, miss, misses.quantile(0.5), misses.deviation())
            misses.add(miss)
        if self._fitted:
            factors += (self._fitted.factor(hit, miss),)
        self._settle(factors)
        self._savings.append(miss - hit)
        self._wins += 0.5 if hit == miss else hit < miss

    @property
    def pairs(self) -> int:
        return len(self._savings)

    @property
    def effect_seconds(self) -> float:
        """The median of miss minus hit; 0 with no pairs. Each read sorts the pairs."""
        return median(self._savings) if self._savings else 0.0

    @property
    def effect_size(self) -> float:
        """The share of pairs whose hit was the quicker, ties counting half. 0.5 is no effect."""
        return self._wins / self.pairs if self._savings else 0.5
