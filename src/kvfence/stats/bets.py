"""The strategies that bet on which time of a pair was the hit.

Each pays 2 f(hit) / (f(hit) + f(miss)), for an f that never rises with the time. The payouts of
a pair and of its swap add up to 2, so the bet is fair whenever the two orders are equally likely.
"""

import math
from functools import cache

BINS = 40

# The share of wealth staked on the hit being the quicker. A stake of 1 doubles on every pair.
SIGN_STAKES = (0.05, 0.15, 0.3, 0.45, 0.6, 0.75, 0.9, 1.0)

# Each shape is a ramp over the ranks, (start, end): hits are expected below it, misses above.
_SHAPES = (
    # Every hit is somewhat quicker.
    (0.0, 1.0),
    (0.0, 0.75),
    (0.0, 0.5),
    (0.0, 0.25),
    (0.25, 0.75),
    (0.4, 1.0),
    # Some hits are much quicker, and so fill the lowest ranks.
    (0.025, 0.075),
    (0.05, 0.15),
    (0.1, 0.2),
    (0.15, 0.3),
    (0.25, 0.4),
    (0.35, 0.5),
    (0.45, 0.6),
)
# The log odds that the quicker time is the hit, when the two lie either side of the ramp.
_LOG_ODDS = (0.4, 1.0, 1.8, 3.0, 5.0)

RANK_BETS = len(_SHAPES) * len(_LOG_ODDS)

# Ramps over a time's distance from the median of earlier misses, in their median deviations.
# Ranks cannot tell a hit far below every miss from one just below them, and these can.
_DISTANCES = ((-12, -4), (-6, -2), (-4, -1), (-6, 0), (-3, 0), (-4, 2), (-2, 2))
_DISTANCE_ODDS = (2.0, 4.0, 7.0)

DISTANCE_BETS = len(_DISTANCES) * len(_DISTANCE_ODDS)

_SIGN_FACTORS = {sign: tuple(1 + sign * stake for stake in SIGN_STAKES) for sign in (-1, 0, 1)}


def sign_factors(hit: float, miss: float) -> tuple[float, ...]:
    return _SIGN_FACTORS[(hit < miss) - (hit > miss)]


def rank_factors(hit_rank: float, miss_rank: float) -> tuple[float, ...]:
    return _bin_factors(int(hit_rank * BINS), int(miss_rank * BINS))


def distance_factors(hit: float, miss: float, centre: float, deviation: float) -> tuple[float, ...]:
    """`centre` and `deviation` must come from earlier pairs alone."""
    if not deviation:  # no scale yet, so only the order counts
        gaps = [0.5 * ((hit < miss) - (hit > miss))] * len(_DISTANCES)
    else:
        first, second = (hit - centre) / deviation, (miss - centre) / deviation
        gaps = [_ramp(second, *shape) - _ramp(first, *shape) for shape in _DISTANCES]
    return _payouts(gaps, _DISTANCE_ODDS)


@cache
def _bin_factors(hit_bin: int, miss_bin: int) -> tuple[float, ...]:
    hit, miss = (hit_bin + 0.5) / BINS, (miss_bin + 0.5) / BINS
    return _payouts([_ramp(miss, *shape) - _ramp(hit, *shape) for shape in _SHAPES], _LOG_ODDS)


def _payouts(gaps: list[float], log_odds: tuple[float, ...]) -> tuple[float, ...]:
    return tuple(2 / (1 + math.exp(-odds * gap)) for gap in gaps for odds in log_odds)


def _ramp(value: float, start: float, end: float) -> float:
    return min(1.0, max(0.0, (value - start) / (end - start)))
