"""Selects, on the training half, the best candidate that the gate's checks would accept."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from core.errors import OutOfBudgetError
from core.prompt.block import PromptBlock
from core.prompt.components.retrieval import Retrieval
from optimizer.evaluation.racing import FIRST_RUNG_SIZE, iter_rungs, run_race
from optimizer.evaluation.value_masking import mask_block
from optimizer.gate.paired_evaluation import PairedEvaluation
from optimizer.gate.promotion_gate import PromotionGate
from optimizer.gate.regression_checks import PairedResult, find_regression
from optimizer.llm.budget import Budget
from optimizer.methods.base import SearchContext
from optimizer.stats.paired_test import PairedComparison

_MIN_COMPARISON_CASES = 2 * FIRST_RUNG_SIZE
# A leak in 4% of the outputs, which the gate rejects, shows in this many with a probability of 93%.
_LEAKAGE_CHECK_CASES = 64
# The gate rejects from 5 leaks. The margin covers the sampling error of the training half.
_MAX_PROJECTED_LEAKS = 2
_MAX_FALLBACK_ROUNDS = 3
_RESERVES_PER_ROUND = 2


@dataclass(frozen=True)
class FinalistSelector:
    context: SearchContext
    gate: PromotionGate
    budget: Budget

    async def select_finalist(
        self, candidates: Sequence[PromptBlock], reserves: Sequence[PromptBlock]
    ) -> PromptBlock:
        """Return the best of `candidates` or, if the gate would reject it, a safe alternative.

        The alternatives are the other candidates, `reserves`, and the best with its values masked.
        """
        self.context.progress.step = "Choosing a finalist"
        finalist = best = await self._race_candidates(candidates, self.budget)
        remaining, rejected = [*candidates, *reserves], set[PromptBlock]()
        for _ in range(_MAX_FALLBACK_ROUNDS):
            if await self._passes_checks(finalist):
                break
            self.context.progress.step = "Choosing a finalist that passes the gate's checks"
            rejected.add(finalist)
            remaining = [block for block in remaining if block not in rejected]
            options = [
                mask_block(finalist.without_component(Retrieval)),
                *remaining[:_RESERVES_PER_ROUND],
            ]
            valid = await self.context.constraints.filter_valid(options)
            if not (alternatives := [block for block in valid if block and block not in rejected]):
                return best
            finalist = await self._race_candidates(alternatives, self.budget)
        if finalist == best:
            return best
        comparison = self.compare_on_training(finalist)
        if not comparison or not self.can_detect(comparison.mean_gain, comparison):
            return best
        self.context.progress.add_note(
            "The best block failed a check on the training half, so a safer one was tested."
        )
        return finalist

    def get_training_evaluation(self, block: PromptBlock) -> PairedEvaluation:
        get_cached, cases = self.context.evaluator.get_cached, self.context.dataset.comparison_cases
        return PairedEvaluation(get_cached(self.gate.baseline, cases), get_cached(block, cases))

    def compare_on_training(self, block: PromptBlock) -> PairedComparison | None:
        training = self.get_training_evaluation(block)
        return training.candidate.compare_by_conversation(training.baseline)

    def get_paired_results(self, block: PromptBlock) -> list[PairedResult]:
        return self.get_training_evaluation(block).to_paired_results(
            self.context.dataset.training, self.context.spec.is_classification
        )

    def can_detect(self, gain: float, comparison: PairedComparison) -> bool:
        return self.gate.test.can_detect(gain, self.gate.conversation_count, comparison.step_size)

    async def _race_candidates(
        self, candidates: Sequence[PromptBlock], budget: Budget
    ) -> PromptBlock:
        """Race `candidates`, and score the winner until its gain is clearly worth a test."""
        context, finalist = self.context, candidates[0]
        cases, evaluator = context.dataset.comparison_cases, context.evaluator
        with suppress(OutOfBudgetError):
            async for leader in run_race(context.objective, candidates, cases, budget):
                finalist = leader
            for rung in iter_rungs(cases, _MIN_COMPARISON_CASES):
                await evaluator.evaluate_mean(finalist, rung, budget)
                await evaluator.evaluate(self.gate.baseline, rung, budget)
                comparison = self.compare_on_training(finalist)
                if comparison and self.can_detect(comparison.confidence_interval[0], comparison):
                    break
        # Without this comparison, a run whose time has ended would have to discard its finalist.
        if len(self.get_training_evaluation(finalist).gains) < len(cases[:_MIN_COMPARISON_CASES]):
            await self._evaluate_pair(finalist, _MIN_COMPARISON_CASES, budget.without_time_limit())
        return finalist

    async def _passes_checks(self, block: PromptBlock) -> bool:
        comparison = self.compare_on_training(block)
        if (
            not comparison
            or comparison.mean_gain <= 0
            or self.context.dataset.has_only_feedback_scores
        ):
            # The pipeline decides these without the gate.
            return True
        if not self.context.spec.is_classification and _has_maskable_values(block):
            await self._evaluate_pair(block, _LEAKAGE_CHECK_CASES, self.budget)
        results = self.get_paired_results(block)
        changes = [result.leak_change for result in results]
        projected_leaks = sum(changes) / (len(changes) or 1) * self.gate.conversation_count
        is_one_sided = changes.count(1) > 2 * changes.count(-1)
        is_leaking = projected_leaks >= _MAX_PROJECTED_LEAKS and is_one_sided
        return not is_leaking and not find_regression(results, self.gate.scorer)

    async def _evaluate_pair(self, block: PromptBlock, case_count: int, budget: Budget) -> None:
        evaluator, cases = self.context.evaluator, self.context.dataset.comparison_cases
        batch = await evaluator.evaluate_partially(block, cases[:case_count], budget)
        await evaluator.evaluate_partially(self.gate.baseline, list(batch.scores), budget)


def _has_maskable_values(block: PromptBlock) -> bool:
    return mask_block(block.without_component(Retrieval)) != block
