"""The joint wealth of several betting strategies, as an e-value and a p-value."""

import math
from collections.abc import Iterable
from operator import mul

_RESCALE_AT = 1e30
_LOG_LIMIT = 690.0  # exp() of this, and of its negative, are normal floats


class BettingTest:
    """A test that splits one unit of wealth among strategies, which each keep their winnings.

    If no factor has a mean above 1 given the past, the total ever reaches 1/alpha with
    probability at most alpha (Ville's inequality).
    """

    def __init__(self, weights: Iterable[float]) -> None:
        shares = list(weights)
        total = sum(shares)
        self._shares = [share / total for share in shares]
        self._log_unit = self._log_total = self._log_peak = 0.0

    def _settle(self, factors: Iterable[float]) -> None:
        """Multiply each strategy's wealth by its factor. One at least must stay above 0."""
        self._shares = list(map(mul, self._shares, factors))
        total = sum(self._shares)
        self._log_total = self._log_unit + math.log(total)
        self._log_peak = max(self._log_peak, self._log_total)
        if not 1 / _RESCALE_AT < total < _RESCALE_AT:
            self._shares = [share / total for share in self._shares]
            self._log_unit = self._log_total

    @property
    def evidence(self) -> float:
        """The current e-value, capped near 1e300. It can fall as well as rise."""
        return math.exp(min(self._log_total, _LOG_LIMIT))

    @property
    def p_value(self) -> float:
        """One over the highest evidence so far; valid whenever it is read."""
        return math.exp(-min(self._log_peak, _LOG_LIMIT))
