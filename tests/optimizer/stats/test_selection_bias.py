import pytest

from optimizer.stats.selection_bias import (
    ChangeRate,
    LabelSampleStats,
    estimate_correction_fraction,
)


@pytest.mark.parametrize(
    ("are_corrections", "is_biased"),
    [([False] * 45 + [True] * 15, True), ([False, False, False, True] * 15, False)],
    ids=["newest", "interleaved"],
)
def test_minority_of_corrections_is_bias_if_they_are_the_newest_labels(are_corrections, is_biased):
    change_rate = ChangeRate(replayed=60, changed=20)
    fraction = estimate_correction_fraction(are_corrections)
    assert LabelSampleStats(0.1, fraction, 0.2, change_rate, change_rate).is_biased == is_biased
