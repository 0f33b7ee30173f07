"""Simulate the promotion gate's false promotion rate and statistical power.

A block's score on a label depends on the label's difficulty, which all blocks share, and on
independent noise. Each run samples a new candidate and tests it with the production code.
"""

import argparse
from statistics import NormalDist

import numpy as np

from optimizer.stats.paired_test import PairedComparison, SignificanceTest

BASELINE_ACCURACY = 0.7
# Correlation of two blocks' latent errors on one label. Equally accurate blocks then disagree on
# 20% of the labels.
ERROR_CORRELATION = 0.7


def sample_scores(random, difficulties, accuracy):
    """Return a score of 0 or 1 for each of `difficulties`, with expected mean `accuracy`."""
    noise = random.standard_normal(len(difficulties))
    errors = np.sqrt(ERROR_CORRELATION) * difficulties + np.sqrt(1 - ERROR_CORRELATION) * noise
    return (errors < NormalDist().inv_cdf(accuracy)).astype(float)


def compare_scores(baseline_scores, candidate_scores):
    gains = tuple((candidate_scores - baseline_scores).tolist())
    return PairedComparison(baseline_scores.mean(), candidate_scores.mean(), gains)


def simulate_lifetime(random, label_count, true_gains, always_test):
    """Simulate one run for each of `true_gains`, and return the indices of those that promote.

    Unless `always_test` is set, a candidate is tested on the held-out split only if its gain on
    the training split is large enough to detect.
    """
    train_size = label_count // 2
    difficulties = random.standard_normal(label_count)
    baseline_scores = sample_scores(random, difficulties, BASELINE_ACCURACY)
    rejection_count, promoted_indices = 0, []
    for run_index, true_gain in enumerate(true_gains):
        test = SignificanceTest.from_rejection_count(rejection_count)
        candidate_scores = sample_scores(random, difficulties, BASELINE_ACCURACY + true_gain)
        training = compare_scores(baseline_scores[:train_size], candidate_scores[:train_size])
        if not always_test and not test.can_detect(training.mean_gain, label_count - train_size):
            continue
        held_out = compare_scores(baseline_scores[train_size:], candidate_scores[train_size:])
        if test.is_significant(held_out):
            promoted_indices.append(run_index)
        else:
            rejection_count += 1
    return promoted_indices


def estimate_promotion_rates(lifetime_count, label_count, always_test, seed):
    """Return the false promotion rate over 50 runs, and the power at runs 1 and 50.

    Power is the promotion rate of a candidate with a true gain of 10 points.
    """
    random = np.random.default_rng(seed)

    def simulate_lifetimes(true_gains):
        return [
            simulate_lifetime(random, label_count, true_gains, always_test)
            for _ in range(lifetime_count)
        ]

    return (
        np.mean([bool(promotions) for promotions in simulate_lifetimes([0] * 50)]),
        np.mean([0 in promotions for promotions in simulate_lifetimes([0.1])]),
        np.mean([49 in promotions for promotions in simulate_lifetimes([0] * 49 + [0.1])]),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lifetimes", type=int, default=1000, help="simulated tasks per row")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("| Labels | Candidate tested | False promotion rate | Power, run 1 | Power, run 50 |")
    print("| --- | --- | --- | --- | --- |")
    for label_count in (300, 2000):
        for always_test in (False, True):
            policy = "in every run" if always_test else "if better on the training split"
            rates = estimate_promotion_rates(
                options.lifetimes, label_count, always_test, options.seed
            )
            print(f"| {label_count} | {policy} | {' | '.join(f'{rate:.1%}' for rate in rates)} |")


if __name__ == "__main__":
    main()
