"""Is the saving across accounts less than half of the saving within one? One round at a time."""

from typing import SupportsFloat

from kvfence.stats.samples import Window, seconds
from kvfence.stats.wealth import BettingTest

# A round's margin is its own saving less twice its cross saving. Behind a balancer (own hits land
# with chance p, cross hits with p/2) its mean is 0, but it is +1 saving more often than it is -2.
# Its sign would thus give false passes: losses must be clipped twice as far out as gains.
LOSS_RATIO = 2
# Under the null, the highest chance of a round whose own saving is over twice the size of its
# cross saving. tests/stats/test_half_effect.py checks both bounds over a grid of nulls.
CLEAN_CHANCE = 0.52

# Stakes on such a clean round, with their starting wealth. All in is the quickest way to a pass.
_CLEAN_BETS = ((1.0, 0.6), (0.75, 0.05), (0.45, 0.05))
_MARGIN_WEIGHT = 0.3
# Where gains are clipped, as multiples of the upper quartile of recent margins' sizes.
_CLIPS = (0.7, 1.2, 2.0, 4.0)
_STAKES = (0.45, 0.75, 0.95)
# Rounding errors must not count as evidence when the cross saving is exactly half.
_ROUNDING = 1e-12


def clipped(margin: float, clip: float) -> float:
    """A score from -1 to 1/LOSS_RATIO whose mean under the null is at most 0, for any clip."""
    if margin == 0:
        return 0.0
    if margin >= clip:
        return 1 / LOSS_RATIO
    if margin <= -clip * LOSS_RATIO:
        return -1.0
    return margin / (clip * LOSS_RATIO)


class HalfEffectTest(BettingTest):
    """The test behind a pass: a small p-value means that the cross saving is less than half.

    The null is that cross hits land at least half as often as own hits, or save at least half as
    much. It assumes that the two land independently given the earlier rounds, and that noise is
    added alike to all four times. It does not show that there is an own saving: test that apart.
    """

    def __init__(self) -> None:
        bets = len(_CLIPS) * len(_STAKES)
        super().__init__([weight for _, weight in _CLEAN_BETS] + [_MARGIN_WEIGHT / bets] * bets)
        self._sizes = Window(64)
        self._rounds = 0

    def add(
        self,
        own_hit: SupportsFloat,
        own_miss: SupportsFloat,
        cross_hit: SupportsFloat,
        cross_miss: SupportsFloat,
    ) -> None:
        """Take one round. Raises ValueError, changing nothing, unless all four are finite."""
        times = (
            seconds(own_hit, "own_hit"),
            seconds(own_miss, "own_miss"),
            seconds(cross_hit, "cross_hit"),
            seconds(cross_miss, "cross_miss"),
        )
        own, cross = times[1] - times[0], times[3] - times[2]
        rounding = _ROUNDING * max(map(abs, times))
        margin = own - 2 * cross if abs(own - 2 * cross) > rounding else 0.0
        payout = 1 / CLEAN_CHANCE if own - 2 * abs(cross) > rounding else 0.0
        factors = [1 - stake + stake * payout for stake, _ in _CLEAN_BETS]
        typical = self._sizes.quantile(0.75)
        for multiple in _CLIPS:
            score = clipped(margin, multiple * typical)
            factors += [1 + stake * score for stake in _STAKES]
        self._settle(factors)
        self._sizes.add(abs(margin))
        self._rounds += 1

    @property
    def rounds(self) -> int:
        return self._rounds
