"""A mixture sequential probability ratio test (mSPRT) of the two arms of an A/B test."""

from dataclasses import dataclass
from math import log, sqrt
from statistics import NormalDist
from typing import Any, Literal

from core.score_moments import ScoreMoments
from optimizer.stats.paired_test import SignificanceTest, compute_confidence_interval

MIN_UNITS_PER_ARM = 20
# The scale of the half-normal mixing distribution. The test stops soonest for gains of this size.
_MIXTURE_SCALE = 0.1
# The test stops for futility once the gain is below _MIN_USEFUL_GAIN at _FUTILITY_ALPHA.
_MIN_USEFUL_GAIN = 0.02
_FUTILITY_ALPHA = 0.05


@dataclass(frozen=True)
class SequentialTest:
    candidate: ScoreMoments
    """The scores of the candidate arm."""
    baseline: ScoreMoments
    """The scores of the baseline arm."""

    @property
    def has_enough_units(self) -> bool:
        """Return whether both arms have at least `MIN_UNITS_PER_ARM` scored units."""
        return min(self.candidate.unit_count, self.baseline.unit_count) >= MIN_UNITS_PER_ARM

    @property
    def means(self) -> tuple[float, float]:
        """Return the mean scores of the candidate arm and the baseline arm."""
        return (
            self.candidate.total / self.candidate.unit_count,
            self.baseline.total / self.baseline.unit_count,
        )

    @property
    def gain(self) -> float:
        candidate_mean, baseline_mean = self.means
        return candidate_mean - baseline_mean

    @property
    def variance(self) -> float:
        """Return the variance of `gain`: the larger of the pooled and the unpooled estimate.

        Either estimate alone can be too low when there are few scores.
        """
        arms = self.candidate, self.baseline
        combined = ScoreMoments(
            self.candidate.unit_count + self.baseline.unit_count,
            self.candidate.total + self.baseline.total,
            self.candidate.total_of_squares + self.baseline.total_of_squares,
        )
        pooled = sum(_estimate_score_variance(combined) / arm.unit_count for arm in arms)
        unpooled = sum(_estimate_score_variance(arm) / arm.unit_count for arm in arms)
        return max(pooled, unpooled)

    def decide(self, test: SignificanceTest) -> Literal["better", "no better"] | None:
        """Return the result for the candidate arm, or None if more scores are needed.

        This may be called after every new score: `test.alpha` bounds the probability of ever
        returning a false "better", regardless of the number of calls.
        """
        if not self.has_enough_units:
            return None
        if _compute_log_likelihood_ratio(self.gain, self.variance) >= -log(test.alpha):
            return "better"
        shortfall = _MIN_USEFUL_GAIN - self.gain
        if _compute_log_likelihood_ratio(shortfall, self.variance) >= -log(_FUTILITY_ALPHA):
            return "no better"
        return None

    def summarize(self) -> dict[str, Any]:
        """Return the unit counts and, once there are enough units, the scores and the gain."""
        counts = {
            "unit_count": self.candidate.unit_count,
            "baseline_unit_count": self.baseline.unit_count,
        }
        if not self.has_enough_units:
            return counts
        candidate_mean, baseline_mean = self.means
        return {
            **counts,
            "score": candidate_mean,
            "baseline_score": baseline_mean,
            "gain": self.gain,
            "gain_interval": compute_confidence_interval(self.gain, sqrt(self.variance)),
        }


def _estimate_score_variance(moments: ScoreMoments) -> float:
    """Return the variance of one unit's score, smoothed with pseudo-scores of 0 and 1."""
    unit_count = moments.unit_count + 2
    mean = (moments.total + 1) / unit_count
    return (moments.total_of_squares + 1) / unit_count - mean**2


def _compute_log_likelihood_ratio(gain: float, variance: float) -> float:
    """Return the log likelihood ratio of a positive true gain against a true gain of 0.

    The ratio is averaged over a half-normal distribution of true gains.
    """
    marginal_variance = variance + _MIXTURE_SCALE**2
    z = _MIXTURE_SCALE * gain / sqrt(variance * marginal_variance)
    coefficient = 2 * sqrt(variance / marginal_variance) * NormalDist().cdf(z)
    return log(max(coefficient, 1e-300)) + z**2 / 2
