import math
from dataclasses import astuple

import numpy as np
import pytest

from dlkit.timing.race import Lap, _t_quantile, ratio


def interval(baseline, candidate, confidence, noise=0.0, bias=0.0):
    laps = ([Lap(seconds, noise) for seconds in each] for each in (baseline, candidate))
    return astuple(ratio(*laps, confidence, bias))


@pytest.mark.parametrize(
    ("confidence", "freedom", "tabled"),
    [(0.95, 1, 12.706), (0.95, 2, 4.303), (0.95, 9, 2.262), (0.99, 5, 4.032), (0.9, 30, 1.697)],
)
def test_quantiles_match_students_table(confidence, freedom, tabled):
    assert _t_quantile(confidence, freedom) == pytest.approx(tabled, abs=0.001)


def test_two_pairs_give_students_interval_on_the_log_scale():
    speedup, low, high = interval([math.exp(0.9), math.exp(1.1)], [1, 1], 0.95)
    assert np.log([speedup, low, high]) == pytest.approx([1, 1 - 1.2706, 1 + 1.2706], abs=0.001)


def test_one_pair_is_unbounded():
    assert interval([3], [2], 0.95) == (1.5, 0, math.inf)


def test_wild_disagreement_is_unbounded_rather_than_an_overflow():
    assert interval([1, 1], [1e-3, 1e3], 0.9999)[1:] == (0, math.inf)


def test_drift_that_both_share_and_one_hiccup_change_nothing():
    baseline = [2.0 * slowdown for slowdown in range(1, 11)]
    candidate = [time / 2 for time in baseline]
    candidate[3] *= 50
    assert interval(baseline, candidate, 0.99) == pytest.approx((2, 2, 2))


def test_swapping_the_two_inverts_the_interval():
    first, second = [1.0, 1.2, 0.9, 1.4, 1.1], [0.7, 0.8, 0.9, 0.6, 0.8]
    speedup, low, high = interval(first, second, 0.9)
    assert interval(second, first, 0.9) == pytest.approx((1 / speedup, 1 / high, 1 / low))


@pytest.mark.parametrize("pairs", [2, 3, 5, 10, 30])
@pytest.mark.parametrize("hiccups", [0, 0.1])
def test_the_interval_holds_the_true_speedup_about_as_often_as_it_claims(pairs, hiccups):
    rng = np.random.default_rng(0)
    times = rng.lognormal(0, 0.05, (1000, 2, pairs)) * (1 + 2 * (rng.random((1000, 2, pairs)) < hiccups))
    intervals = [interval(list(1.3 * first), list(second), 0.95) for first, second in times]
    assert 0.92 < np.mean([low <= 1.3 <= high for _, low, high in intervals]) < 0.995


def test_laps_that_know_their_noise_bound_one_pair_and_keep_two_that_agree_by_luck_from_being_sure():
    reach = 3.182 * 0.05 * math.sqrt(2)  # Student's t at three degrees of freedom
    assert np.log(interval([1], [1], 0.95, noise=0.05)) == pytest.approx([0, -reach, reach], abs=0.001)
    assert interval([1.05, 1.05], [1, 1], 0.95)[1] > 1 > interval([1.05, 1.05], [1, 1], 0.95, noise=0.05)[1]


def test_no_number_of_laps_narrows_an_error_that_they_share():
    _, low, high = interval([1.0] * 100, [1.0] * 100, 0.95, bias=0.1)
    assert np.log([low, high]) == pytest.approx([-0.196, 0.196], abs=0.001)
