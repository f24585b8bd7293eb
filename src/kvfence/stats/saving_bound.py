"""How large a saving the times rule out, for when no hit of known size is there to compare."""

import math
from collections.abc import Sequence

from kvfence.stats.samples import Window
from kvfence.stats.wealth import BettingTest

# Log odds across the whole range of ranks, and starting wealth. 1.8 suits half the noise.
_RANK_BETS = ((1.8, 0.55), (3.5, 0.3))
_SIGN_STAKE, _SIGN_WEIGHT = 0.95, 0.15
_HALVINGS = 10


class SavingBoundTest(BettingTest):
    """A small p-value means that hits save less than the `saving` given with each pair.

    If they saved just that, a hit with it added back could not be told from its miss.
    """

    def __init__(self) -> None:
        super().__init__([weight for _, weight in _RANK_BETS] + [_SIGN_WEIGHT])
        self._times = Window(64)
        self._gaps = Window(256)

    def add(self, hit: float, miss: float, saving: float) -> None:
        """`saving` must not depend on this pair."""
        self._gaps.add(abs(miss - hit))
        hit += saving
        for time in sorted((hit, miss)):
            self._times.add(time)
        lead = self._times.rank(hit) - self._times.rank(miss)
        factors = [2 / (1 + math.exp(-odds * lead)) for odds, _ in _RANK_BETS]
        self._settle([*factors, 1 + _SIGN_STAKE * ((hit > miss) - (hit < miss))])

    @property
    def noise(self) -> float:
        """The median distance between a pair's times, about a standard deviation of one time."""
        return self._gaps.quantile(0.5)


def saving_ruled_out(
    pairs: Sequence[tuple[float, float]], alpha: float, least: float
) -> float | None:
    """An upper bound, of at least `least`, on a steady saving. None if the pairs are too few."""

    def excluded(saving: float) -> bool:
        test = SavingBoundTest()
        for hit, miss in pairs:
            test.add(hit, miss, saving)
        return test.p_value <= alpha

    if excluded(least):
        return least
    times = [time for pair in pairs for time in pair]
    # Past the times' whole range, a larger saving changes no rank.
    low, high = least, least + 2 * (max(times, default=0) - min(times, default=0))
    if not excluded(high):
        return None
    for _ in range(_HALVINGS):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if excluded(middle) else (middle, high)
    return high
