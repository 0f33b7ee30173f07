import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from benchmarks.biased_feedback import simulate_ab_tests, simulate_corrections
from benchmarks.gate import estimate_promotion_rates
from optimizer.stats.paired_test import (
    PairedComparison,
    SignificanceTest,
    compute_sign_flip_p_value,
)


@given(st.integers(1, 400), st.integers(0, 400), st.integers(0, 200))
def test_p_value_equals_sign_test_for_binary_scores(wins, losses, ties):
    expected = binomtest(wins, wins + losses, alternative="greater").pvalue
    assert compute_sign_flip_p_value([1] * wins + [-1] * losses + [0] * ties) == pytest.approx(
        expected
    )


@given(st.lists(st.integers(-10, 10), max_size=9))
def test_p_value_equals_exhaustive_enumeration_for_graded_scores(gains_in_tenths):
    gains_in_tenths = [10, *gains_in_tenths]
    flips = list(itertools.product(*((gain, -gain) for gain in gains_in_tenths)))
    expected = sum(sum(flip) >= sum(gains_in_tenths) for flip in flips) / len(flips)
    assert compute_sign_flip_p_value([gain / 10 for gain in gains_in_tenths]) == pytest.approx(
        expected
    )


def test_duplicate_inputs_count_as_one_observation():
    assert not SignificanceTest.from_rejection_count(0).is_significant(
        PairedComparison.from_scores([("same", 0, 1)] * 50)
    )
    assert SignificanceTest.from_rejection_count(0).is_significant(
        PairedComparison.from_scores([(str(number), 0, 1) for number in range(6)])
    )


@pytest.mark.slow
def test_lifetime_false_promotion_rate_is_at_most_alpha():
    false_promotion_rate, true_promotion_rate, _ = estimate_promotion_rates(
        lifetime_count=1000, label_count=300, always_test=True, seed=1
    )
    assert false_promotion_rate <= 0.05
    assert true_promotion_rate >= 0.6


def test_small_consistent_gain_in_graded_score_is_significant():
    comparison = PairedComparison.from_scores((str(n), 0.4, 0.45) for n in range(20))
    assert SignificanceTest.from_rejection_count(0).can_detect(
        comparison.mean_gain, 20, comparison.step_size
    )
    assert SignificanceTest.from_rejection_count(0).is_significant(comparison)


def test_false_promotion_rate_is_low_with_corrections_or_ratings():
    random = np.random.default_rng(1)
    for false_promotion_rate, true_promotion_rate, _ in (
        simulate_corrections(random, 60, 0.2, 0),
        simulate_ab_tests(random, 60, 0.75, 0.5),
    ):
        assert false_promotion_rate <= 0.1
        assert true_promotion_rate >= 0.8
