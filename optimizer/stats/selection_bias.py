"""Detection and correction of selection bias: labels that are not a random sample of traffic.

If only wrong outputs are labelled, any change looks like a gain. A prompt block's regressions are
then among the unlabelled requests, and only among those whose output it changes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import hypot, sqrt
from statistics import NormalDist, fmean

from optimizer.stats.paired_test import (
    SignificanceTest,
    compute_confidence_interval,
    compute_standard_error,
)

MAX_LABEL_REQUESTS = 60
MIN_REPLAYS, DEFAULT_REPLAYS, MAX_REPLAYS = 10, 150, 400
_FISHER_TEST_ALPHA = 0.025
# Selection bias is assumed if it could explain at least this fraction of the gain on the labels.
_MIN_EXPLAINED_GAIN_FRACTION = 0.6
# Unbiased labels of a model that is right on 55% of requests reach this with a probability of 0.1%.
_NEWEST_LABEL_COUNT, _MIN_NEWEST_CORRECTIONS = 15, 13


def estimate_correction_fraction(are_corrections: Sequence[bool]) -> float:
    """Return the fraction of corrections among labels, which must be ordered oldest first.

    If nearly all of the newest are corrections, return their fraction. A task often starts with an
    unbiased set and then gets only corrections, which stay a minority for long.
    """
    newest = are_corrections[-_NEWEST_LABEL_COUNT:]
    return fmean(newest if sum(newest) >= _MIN_NEWEST_CORRECTIONS else are_corrections)


@dataclass(frozen=True)
class ChangeRate:
    """How many requests were replayed with a prompt block, and how many outputs it changed."""

    replayed: int = 0
    changed: int = 0

    @property
    def rate(self) -> float:
        return self.changed / (self.replayed or 1)

    def differs_from(self, other: "ChangeRate") -> bool:
        """Return whether the two rates differ by a two-sided Fisher's exact test."""
        from scipy.stats import fisher_exact

        table = [[counts.changed, counts.replayed - counts.changed] for counts in (self, other)]
        return bool(fisher_exact(table).pvalue <= _FISHER_TEST_ALPHA)


@dataclass(frozen=True)
class LabelSampleStats:
    """The observable evidence of how the labelled requests were selected."""

    labelled_fraction: float
    """The fraction of the traffic that has a label."""
    correction_fraction: float
    """The fraction of the labels that correct the model's output."""
    normalized_gain: float
    """The block's mean gain on the labels, scaled so that a typical win is 1."""
    labelled: ChangeRate
    unlabelled: ChangeRate = ChangeRate()

    @property
    def is_biased(self) -> bool:
        """Return whether the labels appear to have selection bias.

        A majority of corrections is conclusive only if most traffic is unlabelled. Otherwise a
        weak model alone would explain it.
        """
        is_mostly_corrections = self.correction_fraction > 0.5
        is_mostly_unlabelled = self.labelled_fraction < 0.5
        if is_mostly_corrections == is_mostly_unlabelled:
            return is_mostly_corrections
        bias_may_explain_gain = is_mostly_unlabelled and self._bias_margin >= 0
        return bias_may_explain_gain or self.labelled.differs_from(self.unlabelled)

    @property
    def _bias_margin(self) -> float:
        """Return a margin that is at least 0 if selection bias could explain much of the gain.

        Each labelled output that the block changes in excess of the unlabelled change rate may be
        one of its wins.
        """
        excess_change_rate = self.labelled.rate - self.unlabelled.rate
        return excess_change_rate - _MIN_EXPLAINED_GAIN_FRACTION * self.normalized_gain

    @property
    def needs_more_replays(self) -> bool:
        """Return whether more unlabelled requests should be replayed.

        From `DEFAULT_REPLAYS` to `MAX_REPLAYS`, replay continues while `is_biased` is uncertain,
        or while it is true and there are too few changed outputs to request labels for.
        """
        replay_count, change_rate = self.unlabelled.replayed, self.unlabelled.rate
        if replay_count < DEFAULT_REPLAYS:
            return True
        standard_error = sqrt(change_rate * (1 - change_rate) / replay_count)
        is_uncertain = (
            abs(self._bias_margin) < 2 * standard_error
            and self.labelled_fraction < 0.5
            and self.correction_fraction <= 0.5
        )
        return replay_count < MAX_REPLAYS and (
            is_uncertain or (self.unlabelled.changed < MAX_LABEL_REQUESTS and self.is_biased)
        )


@dataclass(frozen=True)
class TrafficGainEstimate:
    """A stratified estimate of the gain on all traffic, labelled and unlabelled.

    It holds every input except the gains on the changed, unlabelled outputs, which come from
    label requests.
    """

    labelled_fraction: float
    """The fraction of the traffic that has a label."""
    labelled_gain: float
    """The mean gain on the labels."""
    standard_error: float
    """The standard error of `labelled_gain`."""
    unlabelled: ChangeRate

    def estimate_gain(self, gains: Sequence[float]) -> tuple[float, float]:
        """Return the gain on all traffic and its standard error.

        `gains` is a sample of the gains on the unlabelled outputs that the block changed.
        """
        labelled_fraction, unlabelled_fraction = self.labelled_fraction, 1 - self.labelled_fraction
        replay_count = self.unlabelled.replayed
        change_rate = self.unlabelled.changed / replay_count
        gain_per_change = fmean(gains)
        # The + 1 is a pseudo-count, so that observing no change does not give an error of 0.
        change_rate_error = sqrt(change_rate * (1 - change_rate) * replay_count + 1) / replay_count
        unlabelled_error = hypot(
            change_rate * compute_standard_error(gains), gain_per_change * change_rate_error
        )
        gain = (
            labelled_fraction * self.labelled_gain
            + unlabelled_fraction * change_rate * gain_per_change
        )
        return gain, hypot(
            labelled_fraction * self.standard_error, unlabelled_fraction * unlabelled_error
        )

    def is_significant(self, test: SignificanceTest, gains: Sequence[float]) -> bool:
        """Return whether the gain on all traffic passes a one-sided z-test at `test.alpha`."""
        gain, standard_error = self.estimate_gain(gains)
        return gain >= NormalDist().inv_cdf(1 - test.alpha) * standard_error

    def is_significant_in_worst_case(self, test: SignificanceTest) -> bool:
        """Return whether the gain is significant even if every unlabelled change is a loss."""
        return self.is_significant(test, [-1] * max(self.unlabelled.changed, 1))

    def estimate_worst_case(self) -> tuple[float, tuple[float, float]]:
        """Return the gain if every unlabelled change is a loss, and an interval for any case.

        If labels are corrections, unlabelled outputs tend to be correct, so that case is typical.
        """
        worst_case, best_case = (
            self.estimate_gain([gain] * max(self.unlabelled.changed, 1)) for gain in (-1, 1)
        )
        lower_bound, _ = compute_confidence_interval(*worst_case)
        _, upper_bound = compute_confidence_interval(*best_case)
        return worst_case[0], (lower_bound, upper_bound)
