"""Simulate selection bias, A/B tests and drift, using the production statistical tests.

Scores are sampled as in benchmarks.gate. Two incorrect outputs differ with probability 0.5.
Power is the promotion rate of a candidate with a true gain of 10 points.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np

from benchmarks.gate import compare_scores, sample_scores
from core.score_moments import ScoreMoments
from optimizer.gate import drift_check
from optimizer.gate.promotion_gate import REPLAY_BATCH_SIZE
from optimizer.stats.paired_test import SignificanceTest, compute_standard_error
from optimizer.stats.selection_bias import (
    MAX_LABEL_REQUESTS,
    ChangeRate,
    LabelSampleStats,
    TrafficGainEstimate,
    estimate_correction_fraction,
)
from optimizer.stats.sequential_test import SequentialTest

BASELINE_ACCURACY = 0.75
TRUE_GAIN = 0.1
REQUEST_COUNT = 6000
RUNS_PER_LIFETIME = 10
AB_TESTS_PER_LIFETIME = 3
MAX_AB_TEST_RATINGS = 20_000


class SimulatedTask:
    """A task's requests, the served version's score on each, and the subset that has labels.

    A request gets a label with probability `error_label_rate` if its output is incorrect, and
    `correct_label_rate` otherwise.
    """

    def __init__(self, random, error_label_rate, correct_label_rate, accuracy=BASELINE_ACCURACY):
        self.random, self.difficulties = random, random.standard_normal(REQUEST_COUNT)
        self.served_scores = sample_scores(random, self.difficulties, accuracy)
        label_rates = np.where(self.served_scores, correct_label_rate, error_label_rate)
        is_labelled = random.random(REQUEST_COUNT) < label_rates
        self.labelled_indices = np.flatnonzero(is_labelled)
        self.unlabelled_indices = np.flatnonzero(~is_labelled)
        self.held_out_indices = self.labelled_indices[::2]

    def sample_candidate(self, accuracy):
        return sample_scores(self.random, self.difficulties, accuracy)

    def sample_harmful_candidate(self):
        """Return the scores of a block that fixes 25% of the errors and loses 1 point overall."""
        regression_rate = (0.25 * (1 - BASELINE_ACCURACY) + 0.01) / BASELINE_ACCURACY
        success_rates = np.where(self.served_scores, 1 - regression_rate, 0.25)
        return (self.random.random(REQUEST_COUNT) < success_rates).astype(float)

    def evaluate_candidate(
        self,
        test,
        candidate_scores,
        indices,
        final_test=None,
        may_request_labels=lambda _: True,
        are_corrections=None,
    ):
        """Return whether the candidate wins on `indices`, and the number of labels requested.

        `final_test`, if given, replaces `test` once the requested labels are available.
        `are_corrections` has a flag for each of `indices`. By default, the served version's errors.
        """
        comparison = compare_scores(self.served_scores[indices], candidate_scores[indices])
        if not test.is_significant(comparison):
            return False, 0
        are_both_incorrect = self.served_scores + candidate_scores == 0
        has_different_error = are_both_incorrect & (self.random.random(REQUEST_COUNT) < 0.5)
        is_changed = (self.served_scores != candidate_scores) | has_different_error
        labelled_fraction = len(self.labelled_indices) / REQUEST_COUNT
        sample_stats = LabelSampleStats(
            labelled_fraction,
            estimate_correction_fraction(
                are_corrections or (self.served_scores[indices] == 0).tolist()
            ),
            comparison.mean_gain,
            ChangeRate(len(indices), is_changed[indices].sum()),
        )
        replay_order, replay_count = self.random.permutation(self.unlabelled_indices), 0
        while sample_stats.needs_more_replays:
            replay_count += REPLAY_BATCH_SIZE
            replayed_indices = replay_order[:replay_count]
            changed_indices = replayed_indices[is_changed[replayed_indices]]
            change_rate = ChangeRate(replay_count, len(changed_indices))
            sample_stats = replace(sample_stats, unlabelled=change_rate)
        estimate = TrafficGainEstimate(
            labelled_fraction,
            comparison.mean_gain,
            compute_standard_error(comparison.gains),
            sample_stats.unlabelled,
        )
        if not sample_stats.is_biased or estimate.is_significant_in_worst_case(test):
            return True, 0
        if not may_request_labels(comparison):
            return False, 0
        requested_indices = changed_indices[:MAX_LABEL_REQUESTS]
        gains = (candidate_scores - self.served_scores)[requested_indices].tolist()
        return estimate.is_significant(final_test or test, gains), len(gains)

    def simulate_run(self, candidate_scores, rejection_count=0):
        test = SignificanceTest.from_rejection_count(rejection_count)
        return self.evaluate_candidate(test, candidate_scores, self.held_out_indices)


def simulate_corrections(random, lifetime_count, error_label_rate, correct_label_rate):
    """Return the false promotion rate, the power of one run, and the maximum labels requested."""
    tasks = [
        SimulatedTask(random, error_label_rate, correct_label_rate) for _ in range(lifetime_count)
    ]
    false_promotions = [
        any(
            task.simulate_run(task.sample_harmful_candidate(), rejection_count)[0]
            for rejection_count in range(RUNS_PER_LIFETIME)
        )
        for task in tasks
    ]
    results = [
        task.simulate_run(task.sample_candidate(BASELINE_ACCURACY + TRUE_GAIN)) for task in tasks
    ]
    true_promotions, label_request_counts = zip(*results, strict=True)
    return np.mean(false_promotions), np.mean(true_promotions), max(label_request_counts)


def simulate_unbiased_sample(random, lifetime_count):
    """Return the power without label requests, for labels sent as feedback and as an upload."""
    feedback_promotion_count = upload_promotion_count = 0
    for _ in range(lifetime_count):
        task = SimulatedTask(random, 0.05, 0.05)
        candidate_scores = task.sample_candidate(BASELINE_ACCURACY + TRUE_GAIN)
        feedback_promotion_count += task.simulate_run(candidate_scores) == (True, 0)
        indices = task.held_out_indices
        comparison = compare_scores(task.served_scores[indices], candidate_scores[indices])
        upload_promotion_count += SignificanceTest.from_rejection_count(0).is_significant(
            comparison
        )
    return feedback_promotion_count / lifetime_count, upload_promotion_count / lifetime_count


def run_ab_test(random, rejection_count, positive_rate, true_gain, treatment_fraction):
    """Return the decision and the number of ratings used. The test runs after every 10 ratings."""
    test = SignificanceTest.from_rejection_count(rejection_count)
    is_treatment = random.random(MAX_AB_TEST_RATINGS) < treatment_fraction
    is_positive = random.random(MAX_AB_TEST_RATINGS) < positive_rate + true_gain * is_treatment
    cumulative_counts = np.cumsum(
        [is_treatment, is_positive & is_treatment, ~is_treatment, is_positive & ~is_treatment],
        axis=1,
    )
    for counts in cumulative_counts[:, 9::10].T.tolist():
        treatment_count, treatment_positives, control_count, control_positives = counts
        sequential_test = SequentialTest(
            ScoreMoments(treatment_count, treatment_positives, treatment_positives),
            ScoreMoments(control_count, control_positives, control_positives),
        )
        if decision := sequential_test.decide(test):
            return decision, treatment_count + control_count
    return None, MAX_AB_TEST_RATINGS


def simulate_ab_tests(random, lifetime_count, positive_rate, treatment_fraction):
    """Return the false promotion rate, the power, and the median ratings until a promotion."""
    false_promotions = [
        any(
            run_ab_test(random, rejection_count, positive_rate, 0, treatment_fraction)[0]
            == "better"
            for rejection_count in range(AB_TESTS_PER_LIFETIME)
        )
        for _ in range(lifetime_count)
    ]
    results = [
        run_ab_test(random, 0, positive_rate, TRUE_GAIN, treatment_fraction)
        for _ in range(lifetime_count)
    ]
    rating_counts = [rating_count for decision, rating_count in results if decision == "better"]
    return np.mean(false_promotions), len(rating_counts) / lifetime_count, np.median(rating_counts)


def run_drift_checks(random, label_rates, accuracy_before, accuracy_after):
    """Return the number of labels between the drift and the rollback, or None without a rollback.

    The version has 200 labels before the drift, and is then checked after every 20 labels, up to
    50 times. Its two baselines stay at `BASELINE_ACCURACY`.
    """
    task = SimulatedTask(random, *label_rates, accuracy_after)
    task_before_drift = SimulatedTask(random, *label_rates, accuracy_before)
    indices_before_drift = task_before_drift.labelled_indices[:200]
    # The 200 labels from before the drift overwrite the last 200 labels from after it.
    indices = np.concatenate([task.labelled_indices[-200:], task.labelled_indices[:-200]])[:1200]
    task.served_scores[indices[:200]] = task_before_drift.served_scores[indices_before_drift]
    task.difficulties[indices[:200]] = task_before_drift.difficulties[indices_before_drift]
    baselines = [task.sample_candidate(BASELINE_ACCURACY) for _ in range(2)]
    min_window_start = 0
    for window_end in range(220, len(indices) + 1, 20):
        window_start = max(min_window_start, window_end - drift_check.MAX_DRIFT_LABELS)
        window = indices[window_start:window_end]
        best_baseline = max(baselines, key=lambda scores, window=window: scores[window].sum())
        is_rolled_back, label_request_count = task.evaluate_candidate(
            drift_check.DRIFT_TEST,
            best_baseline,
            window,
            SignificanceTest.from_rejection_count(0),
            drift_check.justifies_label_requests,
        )
        if is_rolled_back:
            return window_end - 200
        if label_request_count:
            min_window_start = window_end
    return None


def simulate_drift(random, lifetime_count, label_rates, accuracy_before, accuracy_after):
    """Return the rollback rate and the median number of labels until a rollback."""
    label_counts = [
        label_count
        for _ in range(lifetime_count)
        if (label_count := run_drift_checks(random, label_rates, accuracy_before, accuracy_after))
    ]
    return len(label_counts) / lifetime_count, np.median(label_counts) if label_counts else 0


def generate_scenarios():
    """Yield the title, result format, simulation function and arguments of each table row."""
    result_format = "false promotion rate {:.1%} | power {:.1%} | max labels requested {}"
    for label_rates in ((0.2, 0), (1, 0), (0.2, 0.01), (0.2, 0.08)):
        title = "Labels on {:.0%} of errors, {:.0%} of correct outputs".format(*label_rates)
        yield title, result_format, simulate_corrections, label_rates
    result_format = "power without label requests {:.1%} | power if uploaded {:.1%}"
    yield "Unbiased sample of 5%", result_format, simulate_unbiased_sample, ()
    result_format = "false promotion rate {:.1%} | power {:.1%} | median ratings {:.0f}"
    for arguments in ((0.75, 0.5), (0.75, 0.2), (0.3, 0.1)):
        title = "{:.0%} positive ratings, trial_share {}".format(*arguments)
        yield title, result_format, simulate_ab_tests, arguments
    result_format = "rollback rate {:.1%} | median labels {:.0f}"
    for name, label_rates in {"Unbiased labels": (0.2, 0.2), "Corrections": (0.9, 0)}.items():
        for accuracies in ((0.85, 0.85), (0.75, 0.75), (0.85, 0.65), (0.85, 0.5)):
            title = "{}, accuracy {:.0%} to {:.0%}".format(name, *accuracies)
            yield title, result_format, simulate_drift, (label_rates, *accuracies)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lifetimes", type=int, default=1000, help="simulated tasks per row")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    random = np.random.default_rng(options.seed)
    with ProcessPoolExecutor() as executor:
        rows = []
        for title, result_format, simulate, arguments in generate_scenarios():
            future = executor.submit(simulate, *random.spawn(1), options.lifetimes, *arguments)
            rows.append((title, result_format, future))
        for title, result_format, future in rows:
            print(f"| {title} | {result_format.format(*future.result())} |", flush=True)


if __name__ == "__main__":
    main()
