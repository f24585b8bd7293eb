"""Sizing prompts with no tokenizer."""

from dataclasses import dataclass

# Some endpoints round their counts, and a marker can take more tokens than the last one did.
_ROUNDING_TOKENS = 16


@dataclass
class TokenEstimator:
    """Predicts a prompt's token count, as a fixed frame plus equal units, from measured prompts."""

    frame: float
    per_unit: float
    _measured_units: int = 0

    def tokens(self, units: int) -> int:
        return round(self.frame + self.per_unit * units)

    def least(self, units: int) -> int:
        """The lowest count that our own error explains; 0 until the slope has been measured."""
        if not self._measured_units:
            return 0
        slope_error = _ROUNDING_TOKENS * units / self._measured_units
        return max(0, round(0.96 * self.tokens(units) - slope_error - 1.5 * _ROUNDING_TOKENS))

    def units(self, tokens: int) -> int:
        """The most units that fit in `tokens`."""
        return max(0, int((tokens - self.frame) / self.per_unit))

    def learn(self, units: int, reported: int | None) -> None:
        """Take in a count. The longest prompt measured gives the most exact slope."""
        if reported is None:
            return
        if units == 0:
            self.frame = reported
        elif units >= self._measured_units and reported > self.frame:
            self._measured_units = units
            self.per_unit = max(0.1, (reported - self.frame) / units)
