"""Tests whether the active version has become worse than its predecessor or than no block."""

from collections.abc import Sequence

from core.errors import OutOfBudgetError
from core.prompt.block import EMPTY_BLOCK
from core.prompt.served_version import ServedVersion
from core.redactable_text import RedactableText
from optimizer.dataset.cases import EvaluationCase
from optimizer.evaluation.evaluator import Evaluator
from optimizer.gate.promotion_gate import PromotionGate
from optimizer.gate.result import AwaitLabels, Rollback, RunResult
from optimizer.llm.budget import Budget
from optimizer.stats.paired_test import PairedComparison, SignificanceTest

MAX_DRIFT_LABELS = 200
# The same alpha for every check, so that a late drift is found as quickly as an early one.
DRIFT_TEST = SignificanceTest(0.001)
_BUDGET_FRACTION = 0.3
_COST_SAMPLE_COUNT = 8
# A shortage of time does not reduce the sample below this.
_MIN_DRIFT_LABELS = 50
_SCREENING_CASE_COUNT = 32
_SCREENING_BUDGET_FRACTION = 0.15
# Any other block corrects some of a version's errors, so a smaller gain on corrections is normal.
_MIN_GAIN_FOR_LABEL_REQUESTS = 0.5


def justifies_label_requests(comparison: PairedComparison) -> bool:
    return comparison.mean_gain >= _MIN_GAIN_FOR_LABEL_REQUESTS


async def trails_empty_block(
    gate: PromotionGate, evaluator: Evaluator, training: Sequence[EvaluationCase], budget: Budget
) -> bool:
    """Return whether no block leads on a few `training` cases by enough to justify `check_drift`.

    `evaluator` is the search's, so later runs get these responses from the response cache.
    """
    if not gate.test.can_detect(1, gate.conversation_count):
        return False
    gate_cases = set(gate.cases)
    cases = [case for case in training if case in gate_cases][:_SCREENING_CASE_COUNT]
    budget = budget.allocate(_SCREENING_BUDGET_FRACTION)
    active = await evaluator.evaluate_partially(gate.baseline, cases, budget)
    if not gate.test.can_detect(1 - active.mean_score, gate.conversation_count):
        return False
    without_block = await evaluator.evaluate_partially(EMPTY_BLOCK, list(active.scores), budget)
    comparison = without_block.compare_by_conversation(active)
    return comparison is not None and gate.test.can_detect(
        comparison.mean_gain, gate.conversation_count, comparison.step_size
    )


async def check_drift(
    gate: PromotionGate, alternatives: Sequence[ServedVersion], budget: Budget, label_age: str
) -> RunResult | None:
    """Return a rollback to the best of `alternatives`, or None if the gate's baseline stays.

    `label_age` is "newer" or "older": how the gate's labels compare with the promotion. Raise
    `OutOfBudgetError` if too few tokens remain to finish the check.
    """
    if not gate.test.can_detect(1, len(gate.cases)):
        return None
    gate.progress.step = f"Checking the active version on {len(gate.cases)} {label_age} labels"
    sample_budget = budget.allocate(_BUDGET_FRACTION)
    # These calls are part of the test. The plan reads only their cost.
    await gate.evaluator.evaluate(
        gate.baseline, gate.cases[:_COST_SAMPLE_COUNT], sample_budget.without_time_limit()
    )
    blocks = [version.block for version in alternatives]
    gate = await gate.plan_sample(blocks, sample_budget.remaining, _MIN_DRIFT_LABELS)
    if not gate.test.can_detect(1, len(gate.cases)):
        raise OutOfBudgetError
    measurements = {
        version.number: measurement
        for version in alternatives
        if (measurement := await gate.measure_candidate(version.block, budget))
    }
    if not measurements:
        return None
    target_version, best = max(measurements.items(), key=lambda item: item[1].comparison.mean_gain)
    comparison = best.comparison
    summary = (
        f"On {len(comparison.gains)} labels {label_age} than its promotion, the active version "
        f"scored {comparison.baseline_score:.0%}, and "
        f"{'its predecessor' if best.block else 'no block'} {comparison.score:.0%}."
    )
    if gate.test.is_significant(comparison):
        evidence = await gate.build_evidence(best, [None] * len(best.block.demonstrations))
        proposal = Rollback(target_version)
        result = RunResult(
            proposal, RedactableText(summary), comparison.baseline_score, comparison.score, evidence
        )
        result = await gate.check_selection_bias(result, proposal, best, budget)
        if result.decision == proposal or (
            isinstance(result.decision, AwaitLabels) and justifies_label_requests(comparison)
        ):
            return result
        summary += " Unlabelled traffic did not confirm that."
    gate.progress.add_note(summary)
    return None
