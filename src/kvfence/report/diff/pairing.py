"""Which place in the new result is which in the old, though pods are renamed at each release."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator

from kvfence.report.diff.outcomes import PlaceResult, ResultIndex, Status

Pair = tuple[PlaceResult | None, PlaceResult | None]


def renamed(
    old: ResultIndex, before: Iterable[str], new: ResultIndex, after: Iterable[str]
) -> Iterable[tuple[list[str], list[str]]]:
    """The names that only one side has, by workload."""
    ours, theirs = dict.fromkeys(before), dict.fromkeys(after)
    groups: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for name in ours:
        if name not in theirs:
            groups[old.workload(name)][0].append(name)
    for name in theirs:
        if name not in ours:
            groups[new.workload(name)][1].append(name)
    return groups.values()


def pairs(rule: str, old: ResultIndex, new: ResultIndex) -> Iterator[Pair]:
    before, after = old.places(rule), new.places(rule)
    kept = set(before)
    yield from ((old.at(rule, name), new.at(rule, name)) for name in after if name in kept)
    for gone, come in renamed(old, before, new, after):
        yield from _replicas([old.at(rule, n) for n in gone], [new.at(rule, n) for n in come])


def _replicas(before: list[PlaceResult], after: list[PlaceResult]) -> Iterator[Pair]:
    """One workload's pods are interchangeable, so like goes with like."""
    alike: dict[Hashable, deque[PlaceResult]] = defaultdict(deque)
    for outcome in before:
        alike[outcome.signature].append(outcome)
    changed = []
    for outcome in after:
        if alike[outcome.signature]:
            yield alike[outcome.signature].popleft(), outcome
        else:
            changed.append(outcome)
    left = deque(sorted((o for group in alike.values() for o in group), key=lambda o: o.rank))
    for outcome in sorted(changed, key=lambda o: o.rank):
        # A pass takes the best that is left: with fewer pods, the failed one may be the one gone.
        take = left.popleft if outcome.state is Status.FAIL else left.pop
        yield take() if left else None, outcome
    yield from ((outcome, None) for outcome in left)
