"""A paired sign-flip permutation test of whether a candidate scores higher than the baseline."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean
from typing import Self

MAX_HELD_OUT_CASES = 1000
# The total false-positive probability that alpha spending divides among a task's candidates.
_ALPHA_BUDGET = 0.05
# The permutation test rounds each gain to this many steps of the largest absolute gain.
_QUANTIZATION_STEPS = 200
_TARGET_POWER = 0.8


@dataclass(frozen=True)
class PairedComparison:
    """The scores of the baseline and of a candidate on the same examples."""

    baseline_score: float
    score: float
    gains: tuple[float, ...]
    """The candidate's score minus the baseline's, per conversation.

    Duplicates and turns of one conversation are correlated, so they count as one observation.
    """

    @classmethod
    def from_scores(cls, rows: Iterable[tuple[str, float, float]]) -> "PairedComparison":
        """Aggregate one or more `(conversation_key, baseline_score, candidate_score)` rows."""
        pairs_by_conversation: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
        for conversation_key, baseline_score, candidate_score in rows:
            pairs_by_conversation[conversation_key].append((baseline_score, candidate_score))
        mean_pairs = [
            tuple(map(fmean, zip(*pairs, strict=True))) for pairs in pairs_by_conversation.values()
        ]
        baseline_means, candidate_means = zip(*mean_pairs, strict=True)
        gains = tuple(candidate - baseline for baseline, candidate in mean_pairs)
        return cls(fmean(baseline_means), fmean(candidate_means), gains)

    @property
    def mean_gain(self) -> float:
        return self.score - self.baseline_score

    @property
    def step_size(self) -> float:
        """Return the mean absolute nonzero gain: 1 for binary scores, less for graded scores."""
        return fmean([abs(gain) for gain in self.gains if gain] or [1])

    @property
    def confidence_interval(self) -> tuple[float, float]:
        return compute_confidence_interval(self.mean_gain, compute_standard_error(self.gains))


@dataclass(frozen=True)
class SignificanceTest:
    """A one-sided test at the significance level `alpha`."""

    alpha: float

    @classmethod
    def from_rejection_count(cls, count: int) -> Self:
        """Return the test for the candidate that follows `count` rejected candidates.

        This is alpha spending: candidate k gets alpha 0.05 / (k (k + 1)), which sums to 0.05
        over all k.
        """
        k = count + 1
        return cls(alpha=_ALPHA_BUDGET / (k * (k + 1)))

    @property
    def min_wins(self) -> int:
        """Return the number of wins that a candidate with no losses needs to be significant."""
        return math.ceil(-math.log2(self.alpha))

    def can_detect(self, mean_gain: float, sample_size: int, step_size: float = 1) -> bool:
        """Return whether `mean_gain` on `sample_size` cases amounts to at least `min_wins` wins.

        `step_size` is the gain of one win.
        """
        return mean_gain / step_size * sample_size >= self.min_wins - 1e-9

    def is_significant(self, comparison: PairedComparison) -> bool:
        return compute_sign_flip_p_value(comparison.gains) <= self.alpha

    def estimate_sample_size(self, comparison: PairedComparison) -> int:
        """Return how many held-out labels would detect `comparison.mean_gain` with 80% power.

        The gain must be positive. The result is rounded up to a multiple of 10.
        """
        normal = NormalDist()
        z_sum = normal.inv_cdf(1 - self.alpha) + normal.inv_cdf(_TARGET_POWER)
        mean_square = fmean(gain**2 for gain in comparison.gains)
        size_for_power = z_sum**2 * mean_square / comparison.mean_gain**2
        size_for_min_wins = self.min_wins * comparison.step_size / comparison.mean_gain
        return math.ceil(max(size_for_power, size_for_min_wins) / 10) * 10


def compute_confidence_interval(gain: float, standard_error: float) -> tuple[float, float]:
    """Return the 95% normal confidence interval of `gain`, clipped to [-1, 1]."""
    margin = NormalDist().inv_cdf(0.975) * standard_error
    return max(gain - margin, -1), min(gain + margin, 1)


def compute_score_interval(scores: Sequence[float]) -> tuple[float, float]:
    """Return the 95% confidence interval of the mean of `scores`: Wilson's, if they are 0 or 1."""
    mean, count, z_score = fmean(scores), len(scores), NormalDist().inv_cdf(0.975)
    center, margin = mean, z_score * compute_standard_error(scores)
    if set(scores) <= {0, 1}:
        weight = z_score**2 / count
        center = (mean + weight / 2) / (1 + weight)
        margin = math.sqrt(weight * (mean * (1 - mean) + weight / 4)) / (1 + weight)
    return max(min(center - margin, mean), 0), min(max(center + margin, mean), 1)


def compute_standard_error(gains: Sequence[float]) -> float:
    """Return the standard error of the mean of `gains`.

    One pseudo-observation that deviates from the mean by a full step is added, so that a few
    identical gains do not give a standard error of 0.
    """
    mean_gain = fmean(gains)
    step_size = 1 if set(gains) <= {-1, 0, 1} else max(map(abs, gains))
    squared_deviations = sum((gain - mean_gain) ** 2 for gain in gains)
    return math.sqrt(squared_deviations + step_size**2) / len(gains)


def compute_sign_flip_p_value(gains: Sequence[float]) -> float:
    """Return the one-sided p-value of the sign-flip permutation test on `gains`.

    This is the probability of a total at least as high if each gain were equally likely to have
    the opposite sign. It is exact for gains rounded to 1/200 of the largest. Monte Carlo sampling
    could not resolve the very small alphas late in the alpha-spending schedule.
    """
    import numpy as np

    max_gain = max(map(abs, gains), default=0)
    if not max_gain:
        return 1.0
    steps = [step for gain in gains if (step := round(gain / max_gain * _QUANTIZATION_STEPS))]
    divisor = math.gcd(*steps)
    # probabilities[n] is the null probability that the positive steps sum to n * divisor.
    probabilities = np.zeros(sum(map(abs, steps)) // divisor + 1)
    probabilities[0] = 1
    for step in steps:
        shift = abs(step) // divisor
        probabilities[shift:] += probabilities[:-shift].copy()
        probabilities /= 2
    observed_total = sum(step for step in steps if step > 0) // divisor
    return min(1.0, float(probabilities[observed_total:].sum()))
