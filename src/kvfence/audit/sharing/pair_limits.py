"""How many timed pairs a comparison may take, so that a dry run can state a ceiling. Pure.

A pair is one cross-account trial, and at most one same-account trial as its control. Each
comparison has pairs of its own. Past those it draws on a reserve that the route's comparisons
share, so a route takes at most the sum of their `most` and the reserve.
"""

from dataclasses import dataclass

from kvfence.audit.sharing.trial_counts import FUTILE_ROUNDS, STRICT, ErrorBounds, TrialCounts


@dataclass(frozen=True)
class Pairs:
    # With quiet timing. Plan them at the second prompt size: the first seldom saves enough time.
    expected: int
    most: int  # without the reserve


def comparison_pairs(bounds: ErrorBounds) -> Pairs:
    return Pairs(8, FUTILE_ROUNDS) if bounds is STRICT else Pairs(5, 16)


class PairReserve:
    """A route's pairs for comparisons that their own pairs did not decide."""

    def __init__(self, size: int) -> None:
        self._left = size
        # Seeking a pass must leave enough to prove a leak that a later comparison meets.
        self._kept_for_leaks = size // 2
        self._patience = max(FUTILE_ROUNDS, size // 6)

    def take(self, counts: TrialCounts) -> bool:
        """Whether the comparison may have another pair, which is then counted."""
        pairs = len(counts.cross)
        if pairs < comparison_pairs(counts.case.bounds).most:
            return True
        if counts.trending or (counts.hits and pairs < FUTILE_ROUNDS):
            floor = 0
        elif counts.hits:
            return False
        elif pairs >= self._patience and not counts.nearing_pass:
            if counts.case.bounds is STRICT:
                self._kept_for_leaks = self._left  # the same noise awaits the later cases
            return False
        else:
            floor = self._kept_for_leaks
        if self._left <= floor:
            return False
        self._left -= 1
        return True
