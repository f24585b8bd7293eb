"""One trial: an owner warms a prompt, then a reader sends it and a fresh one, in random order."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Self

from kvfence.audit.latency import latency
from kvfence.audit.records import Exchange, Step
from kvfence.stats import SequentialTest
from kvfence.stats.hits import LEAST_SAVING_SECONDS, is_deep, is_hit


@dataclass(frozen=True)
class Trial:
    warms: tuple[Exchange, ...]
    candidate: Exchange  # a hit, if the reader shares the owner's cache
    fresh: Exchange

    @classmethod
    def of(cls, exchanges: Sequence[Exchange]) -> Self | None:
        """None unless every request of the trial was answered, and no retry spoilt it."""
        warms = tuple(e for e in exchanges if e.step is Step.WARM)
        candidates = [e for e in exchanges if e.step in (Step.REPLAY, Step.PREFIX)]
        fresh = [e for e in exchanges if e.step is Step.FRESH]
        if not (warms and candidates and fresh and all(e.ok for e in exchanges)):
            return None
        if spoilt_by_retry(exchanges):
            return None
        return cls(warms, candidates[0], fresh[0])

    @property
    def owner(self) -> str:
        return self.warms[0].account

    @property
    def reader(self) -> str:
        return self.candidate.account

    @property
    def cached(self) -> int:
        return self.candidate.cached_tokens or 0

    @property
    def counted(self) -> bool:
        """The count shows a hit that reaches well into the prompt, past any template."""
        return is_hit(self.cached, self.fresh.cached_tokens) and _reaches_body(self.candidate)

    @property
    def frame(self) -> int:
        """The tokens that any prompt hits, such as a chat template's."""
        misses = (self.warms[0], self.fresh)
        return max((e.cached_tokens or 0 for e in misses if not _reaches_body(e)), default=0)

    @property
    def times(self) -> dict[str, tuple[float, float]]:
        """The candidate's seconds and the fresh prompt's, by the clock that took them."""
        times = {"client": (latency(self.candidate), latency(self.fresh))}
        hit, miss = self.candidate.server_seconds, self.fresh.server_seconds
        return times if hit is None or miss is None else times | {"server": (hit, miss)}

    def saving(self, clock: str) -> float:
        hit, miss = self.times[clock]
        return miss - hit


def median_saving(trials: Iterable[Trial], clock: str) -> float:
    return median([trial.saving(clock) for trial in trials if clock in trial.times] or [0.0])


def spoilt_by_retry(exchanges: Sequence[Exchange]) -> bool:
    """Whether a request that is measured may have hit what its own lost attempt had cached."""
    first_warm = [e for e in exchanges if e.step is Step.WARM][:1]
    reads = [e for e in exchanges if e.step not in (Step.WARM, Step.OPEN)]
    return any(e.lost_attempts for e in first_warm + reads)


def whole_trials(groups: Iterable[Sequence[Exchange]]) -> list[Trial]:
    return list(filter(None, map(Trial.of, groups)))


def clock_tests(trials: Iterable[Trial], least: float = 0.0) -> list[SequentialTest]:
    """A test of whether the candidates are over `least` quicker, for each clock that timed them."""
    tests = defaultdict[str, SequentialTest](lambda: SequentialTest(distances=False))
    for trial in trials:
        for clock, (hit, miss) in trial.times.items():
            tests[clock].add(hit + least, miss)
    return list(tests.values())


def _reaches_body(exchange: Exchange) -> bool:
    return is_deep(exchange.cached_tokens or 0, exchange.sent_tokens, exchange.aim)


def plainly_quicker(trials: Sequence[Trial]) -> bool:
    """Whether all the candidates stand well clear of all the misses. A guide, not a test."""
    if not trials:
        return False
    client = (
        [latency(t.candidate) for t in trials],
        [latency(e) for t in trials for e in (t.warms[0], t.fresh)],
    )
    server = [t.times["server"] for t in trials if "server" in t.times]
    return _apart(*client) or (len(server) == len(trials) and _apart(*zip(*server, strict=True)))


def looks_hit(trial: Trial) -> bool:
    return trial.counted or plainly_quicker([trial])


def look_evicted(trials: Sequence[Trial]) -> bool:
    """Whether there were misses, and only when the fresh prompt went first. A guide, not a test."""
    # By itself, a miss that is quicker by noise looks like a hit.
    least = max((trial.saving("client") for trial in trials), default=0.0) / 2
    misses = [
        t for t in trials if not t.counted and not (looks_hit(t) and t.saving("client") >= least)
    ]
    return bool(misses) and all(trial.fresh.id < trial.candidate.id for trial in misses)


def _apart(hits: Sequence[float], misses: Sequence[float]) -> bool:
    gap = min(misses) - max(hits)
    return gap > max(LEAST_SAVING_SECONDS, min(0.3 * min(misses), max(misses) - min(misses)))
