"""The timing tests' false-positive rates, power and speed.

    KVFENCE_TIMINGS=FOLDER python -m benchmarks.timing_power

FOLDER holds, as CSV, the runs that Gu, Li, Kuditipudi, Liang and Hashimoto measured for "Auditing
Prompt Caching in Language Model APIs"; without it that part is skipped. The peer is their test, a
one-sided Kolmogorov-Smirnov test on 250 pairs. Exits 1 if a rate or a target is missed.
"""

import csv
import math
import os
import sys
import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from random import Random
from statistics import median

from kvfence.stats import HalfEffectTest, timing_test

PAIRS = 250
ALPHA = 1e-8


@dataclass(frozen=True)
class Noise:
    """Made-up response times. A saving is 1, so `spread` is also the noise over the saving."""

    spread: float
    heavy: bool = False  # one time in ten has a Pareto delay of infinite variance
    drift: float = 0.0  # the step of a random walk, at each request
    tick: float = 0.0  # the clock's resolution, which makes ties

    def pairs(self, rng: Random, chance: float, saving: float = 1) -> Iterator[tuple[float, float]]:
        """Endless (hit, miss) pairs, each sent in random order, whose hits land with `chance`."""
        level = 100.0
        while True:
            times = []
            for _ in range(2):
                level += rng.gauss(0, self.drift)
                late = rng.paretovariate(1.1) if self.heavy and rng.random() < 0.1 else 0
                times.append(level + self.spread * (rng.gauss(0, 1) + 3 * late))
            hit, miss = times if rng.random() < 0.5 else times[::-1]
            hit -= saving * (rng.random() < chance)
            yield (hit - hit % self.tick, miss - miss % self.tick) if self.tick else (hit, miss)


QUIET = Noise(0.02)
ROUGH = Noise(0.2, heavy=True, drift=0.1, tick=0.125)
NULL_NOISES = (ROUGH, Noise(1, heavy=True, drift=1, tick=2), Noise(0.1, True, 0.01, 0.01))

ALTERNATIVES = {
    "Hits and misses never overlap": (QUIET, 1.0),
    "Noise as large as the saving": (Noise(1), 1.0),
    "The same, with heavy tails": (Noise(1, heavy=True), 1.0),
    "The same, with drift": (Noise(1, drift=0.5), 1.0),
    "Half of the hits land": (Noise(0.1, heavy=True), 0.5),
    "A fifth of the hits land": (Noise(0.1, heavy=True), 0.2),
    "Half of the hits land, with drift": (ROUGH, 0.5),
}
# The chance of an own hit, the chance of a cross hit, and the size of the cross saving.
HALF_NULLS = {
    "No saving in either": (0.0, 0.0, 1.0),
    "Half the saving, on every request": (1.0, 1.0, 0.5),
    **{f"Own hits {p:.0%}, cross hits {p / 2:.0%}": (p, p / 2, 1.0) for p in (1, 0.8, 0.5, 0.2)},
}
HALF_ALTERNATIVES = {
    "Own hits always land": (QUIET, 1.0),
    "The same, with heavy tails, drift and ties": (ROUGH, 1.0),
    "Half of the own hits land": (QUIET, 0.5),
    "A fifth of the own hits land": (QUIET, 0.2),
    "Noise as large as the saving": (Noise(1), 1.0),
}
HALF_LEVELS = (0.1, 0.01, 0.001)


def sample(noise: Noise, chance: float, seed: int, pairs: int) -> tuple[list[float], list[float]]:
    drawn = list(islice(noise.pairs(Random(seed), chance), pairs))
    return [hit for hit, _ in drawn], [miss for _, miss in drawn]


def ks_p_value(hits: Sequence[float], misses: Sequence[float]) -> float:
    """The peer: the one-sided two-sample test for equal sizes, exact when there are no ties."""
    quick, slow, n = sorted(hits), sorted(misses), len(hits)
    lead = max(bisect_right(quick, value) - bisect_right(slow, value) for value in quick)
    return math.prod((n - i) / (n + i + 1) for i in range(lead))


def allowed(alpha: float, runs: int) -> float:
    """The false positives that `runs` may have: alpha's share and three standard errors."""
    return alpha * runs + 3 * math.sqrt(runs * alpha * (1 - alpha))


def false_positives(runs: int, pairs: int, alpha: float) -> int:
    samples = (sample(NULL_NOISES[seed % len(NULL_NOISES)], 0, seed, pairs) for seed in range(runs))
    return sum(timing_test(hits, misses, alpha).shared for hits, misses in samples)


def rounds_to_pass(
    noise: Noise, hits: tuple[float, float, float], seed: int, limit: int
) -> list[float]:
    """The round in which each of HALF_LEVELS was reached; infinity if not within `limit`."""
    rng, test = Random(seed), HalfEffectTest()
    own, cross = noise.pairs(rng, hits[0]), noise.pairs(rng, hits[1], hits[2])
    reached: list[float] = []
    while test.rounds < limit and len(reached) < len(HALF_LEVELS):
        test.add(*next(own), *next(cross))
        reached += [test.rounds for level in HALF_LEVELS[len(reached) :] if test.p_value <= level]
    return reached + [math.inf] * (len(HALF_LEVELS) - len(reached))


def study(folder: Path) -> Iterator[tuple[float, list[float], list[float]]]:
    """Each run's published p-value, and its client times of hits and misses in sent order."""
    for run in _rows(folder / "index.csv"):
        rows = sorted(_rows(folder / run["file"]), key=lambda row: float(row["sent_at"]))
        hits, misses = (
            [float(row["client_seconds"]) for row in rows if row["arm"] == arm]
            for arm in ("hit", "miss")
        )
        yield float(run["smallest_ks_p"]), hits[: len(misses)], misses[: len(hits)]


def _rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def report_study() -> bool:
    if not (folder := os.environ.get("KVFENCE_TIMINGS")):
        print("Study: skipped, as KVFENCE_TIMINGS does not name its folder")
        return True
    runs = [(p, timing_test(h, m), ks_p_value(h, m)) for p, h, m in study(Path(folder))]
    marked = [(result, peer) for p, result, peer in runs if p < ALPHA]
    clear = [result.shared for p, result, _ in runs if p > 0.01]
    found = sum(result.shared for result, _ in marked)
    pairs = median(result.pairs for result, _ in marked)
    print(
        f"Study: found {found} of {len(marked)} at a median of {pairs} pairs "
        f"(KS {sum(peer < ALPHA for _, peer in marked)}); flagged {sum(clear)} of {len(clear)}"
    )
    return found == len(marked) and pairs <= 66 and not any(clear)


def report_power(runs: int = 200) -> None:
    print(f"Found within {PAIRS} pairs at {ALPHA}, of {runs} runs; median pairs; found by KS")
    for name, (noise, chance) in ALTERNATIVES.items():
        samples = [sample(noise, chance, seed, PAIRS) for seed in range(runs)]
        results = [timing_test(*times) for times in samples]
        found, pairs = sum(r.shared for r in results), median(r.pairs for r in results)
        print(f"  {name}: {found}; {pairs}; {sum(ks_p_value(*t) < ALPHA for t in samples)}")
    print(f"Median rounds to a pass at {HALF_LEVELS}, of {runs} runs")
    for name, (noise, chance) in HALF_ALTERNATIVES.items():
        reached = [rounds_to_pass(noise, (chance, 0, 1), seed, 2000) for seed in range(runs)]
        print(f"  {name}: {[median(column) for column in zip(*reached, strict=True)]}")


def report_nulls(runs: int = 10_000, half_runs: int = 2000, rounds: int = 100) -> bool:
    flagged = false_positives(runs, PAIRS, 0.01)
    print(f"False positives at 0.01: {flagged} of {runs} runs of {PAIRS} pairs")
    sound = flagged <= allowed(0.01, runs)
    print(f"False passes at {HALF_LEVELS}, of {half_runs} runs of {rounds} rounds")
    for name, hits in HALF_NULLS.items():
        for label, noise in (("quiet", QUIET), ("rough", ROUGH)):
            reached = [rounds_to_pass(noise, hits, seed, rounds) for seed in range(half_runs)]
            counts = [sum(map(math.isfinite, column)) for column in zip(*reached, strict=True)]
            print(f"  {name}, {label}: {counts}")
            sound &= all(
                count <= allowed(level, half_runs)
                for count, level in zip(counts, HALF_LEVELS, strict=True)
            )
    return sound


def report_speed() -> None:
    for pairs in (10_000, 100_000):
        times = sample(ROUGH, 0, 0, pairs)
        start = time.process_time()
        timing_test(*times)
        middle = time.process_time()
        ks_p_value(*times)
        ours, peer = middle - start, time.process_time() - middle
        print(f"{pairs} pairs: {ours:.2f} CPU seconds, {ours / peer:.0f} times KS")


def main() -> int:
    report_power()
    powerful = report_study()
    report_speed()
    return 0 if report_nulls() and powerful else 1


if __name__ == "__main__":
    sys.exit(main())
