"""Checked times, and a sorted window of the latest ones."""

import math
from bisect import bisect_left, bisect_right, insort
from collections import deque
from typing import SupportsFloat

# Far past any clock, and small enough that sums and differences stay finite.
_LARGEST = 1e300


def seconds(value: SupportsFloat, name: str) -> float:
    """`value` as a finite float, or a ValueError that names it."""
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) <= _LARGEST:
        raise ValueError(f"{name} must be a finite number, not {value!r:.40}")
    return number


class Window:
    """The last `size` values. The bound keeps the cost of a sample constant."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._arrived: deque[float] = deque()
        self._sorted: list[float] = []

    def add(self, value: float) -> None:
        if len(self._arrived) == self._size:
            del self._sorted[bisect_left(self._sorted, self._arrived.popleft())]
        self._arrived.append(value)
        insort(self._sorted, value)

    def rank(self, value: float) -> float:
        """The mid-rank of a value in the window, strictly between 0 and 1."""
        values = self._sorted
        return (bisect_left(values, value) + bisect_right(values, value)) / (2 * len(values))

    def deviation(self) -> float:
        """The median distance from the median; 0 if the window is empty."""
        centre = self.quantile(0.5)
        distances = sorted(abs(value - centre) for value in self._sorted)
        return distances[len(distances) // 2] if distances else 0.0

    def quantile(self, share: float) -> float:
        """The value that `share` of the window lies below; 0 if it is empty."""
        return self._sorted[int(share * len(self._sorted))] if self._sorted else 0.0
