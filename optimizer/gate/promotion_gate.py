"""Tests a candidate against the baseline on labels, and on traffic if the labels may be biased."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Self

from core.errors import OutOfBudgetError
from core.prompt.block import EMPTY_BLOCK, PromptBlock
from core.prompt.components.predictor import Predictor
from core.prompt.served_version import ServedVersion
from core.redactable_text import RedactableText
from optimizer.dataset.cases import EvaluationCase
from optimizer.evaluation.batch import EvaluationBatch
from optimizer.evaluation.block_size import BlockSizer
from optimizer.evaluation.breakdown import build_breakdown
from optimizer.evaluation.cost_model import CostModel
from optimizer.evaluation.evaluator import Evaluator
from optimizer.evaluation.predictor_scores import PredictorScorer
from optimizer.evaluation.run_progress import RunProgress
from optimizer.gate.label_requests import load_gain_estimate
from optimizer.gate.paired_evaluation import PairedEvaluation
from optimizer.gate.regression_checks import find_regression
from optimizer.gate.result import (
    AwaitLabels,
    Promote,
    Reject,
    Rollback,
    RunResult,
    reject_underpowered,
)
from optimizer.gate.sample_planner import SamplePlanner, count_affordable
from optimizer.gate.unlabelled_traffic import UnlabelledTraffic
from optimizer.llm.budget import Budget, Cost
from optimizer.scorers import JUDGE_SCORER_NAME
from optimizer.scorers.base import Scorer
from optimizer.stats.paired_test import (
    PairedComparison,
    SignificanceTest,
    compute_sign_flip_p_value,
    compute_standard_error,
)
from optimizer.stats.selection_bias import (
    DEFAULT_REPLAYS,
    MAX_LABEL_REQUESTS,
    MAX_REPLAYS,
    MIN_REPLAYS,
    LabelSampleStats,
    estimate_correction_fraction,
)
from store.evidence import GateEvidence, PendingEstimate, ReplayCounts

REPLAY_BATCH_SIZE = 50
_MAX_REPLAY_BUDGET_FRACTION = 0.4


@dataclass(frozen=True)
class GateMeasurement:
    """A block's results on the gate's cases, paired with the baseline's."""

    block: PromptBlock
    evaluation: PairedEvaluation
    comparison: PairedComparison


@dataclass(frozen=True, kw_only=True)
class PromotionGate:
    """Its tests ignore the time limit, and raise `OutOfBudgetError` if the tokens end."""

    test: SignificanceTest
    baseline: ServedVersion
    cases: Sequence[EvaluationCase]
    """The cases of the test. They are labelled, unless the scorer has a rubric."""
    unlabelled: UnlabelledTraffic
    evaluator: Evaluator
    """Not the search's evaluator, and without the response cache."""
    scorer: Scorer
    predictor_scorer: PredictorScorer
    sizer: BlockSizer
    cost_model: CostModel
    planner: SamplePlanner
    progress: RunProgress

    @cached_property
    def baseline_block(self) -> PromptBlock:
        """Return the block that the baseline adds, which is none after a change of the task."""
        is_eligible = any(not self.baseline.get_skip_reason(case.request) for case in self.cases)
        return self.baseline.block if is_eligible else EMPTY_BLOCK

    @property
    def conversation_count(self) -> int:
        return len({case.conversation_key for case in self.cases})

    @property
    def expected_replay_count(self) -> int:
        return min(len(self.unlabelled.cases), DEFAULT_REPLAYS)

    def estimate_cost(self) -> Cost:
        """Return the cost of testing a candidate of the most expensive class so far."""
        call_count, estimate = (
            len(self.cases) + self.expected_replay_count,
            self.cost_model.estimate_cost,
        )
        return estimate(1, call_count) + estimate(0, call_count, self.baseline_block)

    async def estimate_replay_reserve(self, block: PromptBlock, remaining: Cost) -> Cost:
        """Return the part of `remaining` to keep for the selection bias check of `block`."""
        costs = await self.planner.estimate_cumulative_costs(
            [self.baseline_block, block], self.unlabelled.cases[:DEFAULT_REPLAYS]
        )
        if not costs:
            return Cost()
        first_batch_cost = costs[:REPLAY_BATCH_SIZE][-1]
        return costs[-1].at_most(remaining * _MAX_REPLAY_BUDGET_FRACTION).at_least(first_batch_cost)

    async def plan_sample(
        self, blocks: Sequence[PromptBlock], remaining: Cost, min_count: int
    ) -> Self:
        """Return a gate with the cases on which `remaining` can score the baseline and `blocks`.

        Only a shortage of tokens, not of time, reduces them below `min_count`.
        """
        costs = await self.planner.estimate_cumulative_costs(
            [self.baseline_block, *blocks], self.cases
        )
        return replace(self, cases=self.cases[: count_affordable(costs, remaining, min_count)])

    async def measure_candidate(self, block: PromptBlock, budget: Budget) -> GateMeasurement | None:
        """Score `block` and the baseline on every case. Return None if no case has both scores."""
        budget = budget.without_time_limit()
        candidate = await self.evaluator.evaluate(block, self.cases, budget)
        baseline = await self.evaluator.evaluate(self.baseline, list(candidate.scores), budget)
        if (comparison := candidate.compare_by_conversation(baseline)) is None:
            return None
        return GateMeasurement(block, PairedEvaluation(baseline, candidate), comparison)

    async def decide_promotion(
        self,
        measurement: GateMeasurement,
        contributions: Sequence[float | None],
        training: Sequence[EvaluationCase],
        is_classification: bool,
        budget: Budget,
    ) -> RunResult:
        """Apply the significance test, the regression checks and the selection bias check."""
        comparison, evaluation = measurement.comparison, measurement.evaluation
        evidence = await self.build_evidence(measurement, contributions)
        scores = (
            f"{comparison.score:.0%} against {comparison.baseline_score:.0%} "
            f"on {evidence.held_out_count} held-out labels"
        )
        result = RunResult(
            Reject(),
            RedactableText(f"The block scored {scores}"),
            comparison.baseline_score,
            comparison.score,
            evidence,
            evaluation.changed_outputs,
            breakdown=build_breakdown(
                evaluation.candidate, evaluation.baseline, self.scorer, is_classification
            ),
        )
        if comparison.mean_gain <= 0:
            reason = RedactableText(f"The finalist was no better: it scored {scores}.")
            return replace(result, reason=reason)
        if not self.test.is_significant(comparison):
            rejection = reject_underpowered(self.test, comparison, evidence.held_out_count)
            rejection = replace(rejection, evidence=evidence, breakdown=result.breakdown)
            return await self._correct_rejected_gain(rejection, measurement, budget)
        paired_results = evaluation.to_paired_results(training, is_classification)
        if regression := find_regression(paired_results, self.scorer):
            rejection = result.with_decision(Reject(), ", but ", regression, ".")
            return await self._correct_rejected_gain(rejection, measurement, budget)
        proposal = Promote(measurement.block)
        result = result.with_decision(proposal, f" (p = {evidence.p_value:.1g}).")
        return await self.check_selection_bias(result, proposal, measurement, budget)

    async def check_selection_bias(
        self,
        result: RunResult,
        proposal: Promote | Rollback,
        measurement: GateMeasurement,
        budget: Budget,
    ) -> RunResult:
        """Return `result`, unless unlabelled traffic shows that the labels are biased."""
        if not self.unlabelled.cases:
            return result
        stats, replays = await self._replay_unlabelled(measurement, budget, MAX_REPLAYS)
        if not stats.is_biased:
            return result
        pending, counts = _build_pending_estimate(stats, measurement), stats.unlabelled
        result, estimate = _show_traffic_gain(result, pending), load_gain_estimate(pending)
        if estimate.is_significant_in_worst_case(self.test):
            gain, _ = estimate.estimate_worst_case()
            return result.with_decision(
                proposal,
                f" The labels look like no fair sample. On all traffic it gains {gain * 100:+.0f} "
                "points, if every unlabelled answer that it changes becomes wrong.",
            )
        if not counts.changed:
            return result.with_decision(
                Reject(),
                " But it changes none of the unlabelled answers, which are most of the traffic.",
            )
        requests = replays.changed_outputs[:MAX_LABEL_REQUESTS]
        result = result.with_evidence_fields(requested_label_count=len(requests))
        return result.with_decision(
            AwaitLabels(proposal, requests),
            f" But the labels look like no fair sample, and it changes {counts.changed} of "
            f"{counts.replayed} unlabelled answers. Label the {len(requests)} in "
            "requested_labels, right or wrong, or set fair_labels if the labels are fair.",
        )

    async def build_evidence(
        self, measurement: GateMeasurement, contributions: Sequence[float | None]
    ) -> GateEvidence:
        comparison, evaluation = measurement.comparison, measurement.evaluation
        gains = evaluation.gains
        gains_by_id = {c.example_id: gain for c, gain in gains.items() if c.example_id is not None}

        def compute_metrics(batch: EvaluationBatch) -> dict[str, float]:
            scorer_inputs = (batch.results[case].scorer_input for case in gains)
            metrics = self.scorer.compute_metrics(list(filter(None, scorer_inputs)))
            return metrics | {"fully_correct": fmean(batch.scores[case] == 1 for case in gains)}

        evidence = GateEvidence(
            scorer=self.scorer.name,
            held_out_count=len(comparison.gains),
            baseline_score=comparison.baseline_score,
            score=comparison.score,
            gain=comparison.mean_gain,
            gain_interval=comparison.confidence_interval,
            p_value=compute_sign_flip_p_value(comparison.gains),
            alpha=self.test.alpha,
            tokens_added=await self.sizer.measure_added_tokens(
                measurement.block, evaluation.candidate
            ),
            predictor_score=await self._score_predictor(measurement.block, list(gains)),
            contributions=list(contributions),
            improved_example_ids=sorted(id_ for id_, gain in gains_by_id.items() if gain > 0),
            regressed_example_ids=sorted(id_ for id_, gain in gains_by_id.items() if gain < 0),
        )
        baseline_metrics = compute_metrics(evaluation.baseline)
        return evidence.model_copy(
            update=compute_metrics(evaluation.candidate)
            | {f"baseline_{name}": value for name, value in baseline_metrics.items()}
        )

    async def _score_predictor(
        self, block: PromptBlock, cases: Sequence[EvaluationCase]
    ) -> float | None:
        # With the judge, the predictor is scored by another metric, which is not comparable.
        if not block.get_component(Predictor) or self.scorer.name == JUDGE_SCORER_NAME:
            return None
        predictions = await self.predictor_scorer.score_predictions(block, cases)
        return fmean(prediction.score for prediction in predictions.values())

    @property
    def _correction_fraction(self) -> float:
        oldest_first = sorted(self.cases, key=lambda case: case.labelled_at)
        corrections = self.unlabelled.corrections
        return estimate_correction_fraction([case in corrections for case in oldest_first])

    async def _correct_rejected_gain(
        self, rejection: RunResult, measurement: GateMeasurement, budget: Budget
    ) -> RunResult:
        """Show the gain on traffic if most labels are corrections. The rejection always stands."""
        if self.unlabelled.cases and self._correction_fraction > 0.5:
            with suppress(OutOfBudgetError):
                stats, _ = await self._replay_unlabelled(measurement, budget, REPLAY_BATCH_SIZE)
                if stats.is_biased:
                    pending = _build_pending_estimate(stats, measurement)
                    return _show_traffic_gain(rejection, pending)
        return rejection

    async def _replay_unlabelled(
        self, measurement: GateMeasurement, budget: Budget, max_count: int
    ) -> tuple[LabelSampleStats, PairedEvaluation]:
        """Replay batches of unlabelled requests with both blocks, until the sample suffices."""
        self.progress.step = "Replaying unlabelled requests"
        unlabelled, comparison = self.unlabelled, measurement.comparison
        budget = budget.without_time_limit()
        costs = await self.planner.estimate_cumulative_costs(
            [self.baseline_block, measurement.block], unlabelled.cases[:max_count]
        )
        affordable_cases = unlabelled.cases[: count_affordable(costs, budget.remaining, 0)]
        stats = LabelSampleStats(
            unlabelled.labelled_fraction,
            self._correction_fraction,
            comparison.mean_gain / comparison.step_size,
            measurement.evaluation.change_rate,
        )
        for start in range(0, len(affordable_cases), REPLAY_BATCH_SIZE):
            cases = affordable_cases[: start + REPLAY_BATCH_SIZE]
            replays = PairedEvaluation(
                await self.evaluator.evaluate(self.baseline, cases, budget),
                await self.evaluator.evaluate(measurement.block, cases, budget),
            )
            stats = replace(stats, unlabelled=replays.change_rate)
            if not stats.needs_more_replays:
                break
        if stats.unlabelled.replayed < MIN_REPLAYS:
            raise OutOfBudgetError
        return stats, replays


def _build_pending_estimate(
    stats: LabelSampleStats, measurement: GateMeasurement
) -> PendingEstimate:
    comparison, counts = measurement.comparison, stats.unlabelled
    return PendingEstimate(
        labelled_fraction=stats.labelled_fraction,
        labelled_gain=comparison.mean_gain,
        standard_error=compute_standard_error(comparison.gains),
        unlabelled=ReplayCounts(replayed=counts.replayed, changed=counts.changed),
    )


def _show_traffic_gain(result: RunResult, pending: PendingEstimate) -> RunResult:
    """Replace the evidence's gain on biased labels with the worst-case gain on all traffic."""
    gain, interval = load_gain_estimate(pending).estimate_worst_case()
    return result.with_evidence_fields(gain=gain, gain_interval=interval, pending_estimate=pending)
