import math
import os
import subprocess
import sys
from array import array
from decimal import Decimal
from fractions import Fraction
from itertools import combinations, product
from pathlib import Path
from random import Random
from statistics import fmean, median

import pytest

import kvfence
from benchmarks.timing_power import (
    ALTERNATIVES,
    Noise,
    allowed,
    false_positives,
    ks_p_value,
    sample,
    study,
)
from kvfence.stats import SequentialTest, TimingResult, timing_test
from kvfence.stats.fitted_bet import FittedBet
from kvfence.stats.saving_bound import saving_ruled_out


def fed(pairs):
    test = SequentialTest()
    for pair in pairs:
        test.add(*pair)
    return test


def test_separated_times_stop_near_the_fewest_pairs_possible():
    result = timing_test(*sample(Noise(0.02), 1, 0, 250))
    assert result.shared
    assert math.log2(1e8) < result.pairs <= 34
    assert result.p_value <= 1e-8
    assert result.effect_seconds == pytest.approx(1, abs=0.05)
    assert result.effect_size == 1


def test_distances_find_hits_far_below_the_misses_sooner_than_ranks():
    def log_evidence(distances, seed):
        test = SequentialTest(distances=distances)
        for pair in zip(*sample(Noise(0.05), 0.5, seed, 40), strict=True):
            test.add(*pair)
        return math.log(test.evidence)

    assert fmean(log_evidence(True, seed) - log_evidence(False, seed) for seed in range(20)) > 0


def test_the_fitted_bet_gains_where_some_hits_land():
    def log_evidence(fitted, seed):
        test = SequentialTest(fitted=fitted)
        for pair in zip(*sample(Noise(0.1, heavy=True), 0.5, seed, 60), strict=True):
            test.add(*pair)
        return math.log(test.evidence)

    assert max(log_evidence(True, seed) - log_evidence(False, seed) for seed in range(10)) > 1


def test_the_fitted_bet_never_backs_the_slower_time():
    bet = FittedBet()
    for hit, miss in zip(*sample(Noise(1, True, 0, 0.25), 1, 0, 200)[::-1], strict=True):
        assert (bet.factor(hit, miss) - 1) * (miss - hit) >= -1e-12


def test_a_bound_on_the_saving_holds_and_is_near_the_noise():
    def bounds(chance):
        runs = (zip(*sample(Noise(2), chance, seed, 40), strict=True) for seed in range(30))
        return [saving_ruled_out(list(pairs), 0.01, 0.001) for pairs in runs]

    assert sum(bound < 1 for bound in bounds(1)) <= allowed(0.01, 30)
    assert 1 < median(bounds(0)) < 2.5
    assert saving_ruled_out([(1, 1)] * 3, 0.01, 0.001) is None


def test_slower_hits_are_not_sharing():
    hits, misses = sample(Noise(0.5), 1, 0, 250)
    result = timing_test(misses, hits, 0.01)
    assert (result.shared, result.pairs) == (False, 250)
    assert result.effect_seconds < 0


@pytest.mark.parametrize("pairs", [0, 100])
def test_no_pairs_or_only_ties_are_no_evidence(pairs):
    result = timing_test([1] * pairs, [1] * pairs)
    assert result == TimingResult(False, pairs, pytest.approx(1), 0, 0.5)


@pytest.mark.parametrize("name", ALTERNATIVES)
def test_simulated_sharing_is_found(name):
    assert all(timing_test(*sample(*ALTERNATIVES[name], seed, 500)).shared for seed in range(5))


def test_evidence_averages_one_over_every_order_of_sending():
    # An exact check of fairness, on drifting, tied times that have filled the short window.
    past = list(zip(*sample(Noise(1, True, 1, 1), 1, 0, 20), strict=True))
    coming = list(zip(*sample(Noise(1, True, 1, 1), 1, 1, 7), strict=True))
    orders = product(*((pair, pair[::-1]) for pair in coming))
    outcomes = [fed([*past, *order]).evidence for order in orders]
    assert fmean(outcomes) == pytest.approx(fed(past).evidence)
    assert max(outcomes) > 2 * min(outcomes)


def test_false_positives_stay_within_alpha():
    # The benchmark has 10,000 runs of 250 pairs.
    assert false_positives(2000, 100, 0.01) <= allowed(0.01, 2000)


def test_p_value_keeps_its_lowest_while_evidence_falls():
    peak = fed([(1, 2)] * 20)
    later = fed([(1, 2)] * 20 + [(2, 1)] * 20)
    assert later.p_value == peak.p_value == pytest.approx(1 / peak.evidence)
    assert later.evidence < 1


def test_long_runs_neither_overflow_nor_go_broke():
    winning = fed([(1, 2)] * 3000)
    assert 1e299 < winning.evidence < math.inf
    assert winning.p_value > 0
    assert fed([(2, 1)] * 3000 + [(1, 2)] * 6000).p_value < 1e-8


def test_an_outlier_does_not_move_the_effect():
    test = fed([(1, 1.5)] * 9 + [(1e6, 1.5)])
    assert (test.effect_seconds, test.effect_size) == (0.5, 0.9)


def test_any_iterable_of_numbers_will_do():
    expected = timing_test([1.0] * 40, [2.0] * 40)
    assert timing_test(iter([1] * 40), array("f", [2] * 40)) == expected
    assert timing_test([Decimal(1)] * 40, (Fraction(2) for _ in range(40))) == expected


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, 10**400, None, "1", [1]])
def test_a_bad_time_is_named_even_past_the_stop(bad):
    with pytest.raises(ValueError, match=r"miss_seconds\[99\] must be a finite number"):
        timing_test([1] * 100, [2] * 99 + [bad])
    test = SequentialTest()
    with pytest.raises(ValueError, match="hit must be a finite number"):
        test.add(bad, 1)
    assert test.pairs == 0


@pytest.mark.parametrize("alpha", [0, 1, -0.1, 2, math.nan, None])
def test_bad_alpha_is_refused(alpha):
    with pytest.raises(ValueError, match="alpha must be"):
        timing_test([], [], alpha)


def test_unequal_lengths_are_refused():
    with pytest.raises(ValueError, match="same length, not 2 and 1"):
        timing_test([1, 2], [1])


def test_the_package_exports_the_test_lazily():
    assert kvfence.timing_test is timing_test
    assert not hasattr(kvfence, "timing_tests")
    code = "import sys, kvfence; sys.exit('kvfence.stats' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=30).returncode == 0


def test_the_peer_gives_exact_p_values():
    times = set(range(10))
    p_values = [ks_p_value(hits, list(times - set(hits))) for hits in combinations(times, 5)]
    for level in Random(0).sample(p_values, 20):
        assert fmean(p <= level for p in p_values) == pytest.approx(level)


def test_the_published_runs():
    """Measured by Gu, Li, Kuditipudi, Liang and Hashimoto against hosted APIs."""
    if not (folder := os.environ.get("KVFENCE_TIMINGS")):
        pytest.skip("KVFENCE_TIMINGS does not name the folder of the study's timings")
    runs = [(p, timing_test(hits, misses)) for p, hits, misses in study(Path(folder))]
    marked = [result for p, result in runs if p < 1e-8]
    assert sum(result.shared for result in marked) == len(marked)
    assert median(result.pairs for result in marked) <= 66
    assert not any(result.shared for p, result in runs if p > 0.01)
