"""What a search maximizes: the score, with penalties for entity leakage and serving cost."""

import math
from collections.abc import Mapping, Sequence

from core.prompt.block import PromptBlock
from optimizer.dataset.cases import EvaluationCase
from optimizer.evaluation.batch import CaseResult
from optimizer.evaluation.block_size import BlockSizer
from optimizer.evaluation.entity_leakage import EntityLeakageDetector
from optimizer.evaluation.evaluator import Evaluator
from optimizer.llm.budget import Budget

# One point of score is worth this many uncached tokens for each request.
_TOKENS_PER_POINT = 200
_MAX_COST_PENALTY = 0.02


class SearchObjective:
    def __init__(
        self,
        evaluator: Evaluator,
        sizer: BlockSizer,
        detector: EntityLeakageDetector,
        outputs_without_block: Mapping[EvaluationCase, str],
    ) -> None:
        self._evaluator, self._sizer, self._detector = evaluator, sizer, detector
        self._outputs_without_block = outputs_without_block
        self._leaks: dict[tuple[PromptBlock, EvaluationCase], bool] = {}

    def with_baseline(
        self, outputs_without_block: Mapping[EvaluationCase, str]
    ) -> "SearchObjective":
        """Return an objective that does not penalize what the model outputs without a block."""
        return SearchObjective(self._evaluator, self._sizer, self._detector, outputs_without_block)

    async def evaluate(
        self, block: PromptBlock, cases: Sequence[EvaluationCase], budget: Budget
    ) -> dict[EvaluationCase, float]:
        await self._evaluator.evaluate_mean(block, cases, budget)
        return self.get_cached(block, cases)

    def get_cached(
        self, block: PromptBlock, cases: Sequence[EvaluationCase]
    ) -> dict[EvaluationCase, float]:
        """Return the scores so far, minus 1 for each leak, since the gate rejects leakage."""
        batch = self._evaluator.get_cached(block, cases)
        return {
            case: score - (score < 1 and self._has_leak(block, case, batch.results[case]))
            for case, score in batch.scores.items()
        }

    def get_block_limit(self, case_count: int) -> int:
        return self._evaluator.get_block_limit(case_count)

    def get_cost_penalty(self, block: PromptBlock) -> float:
        penalty = self._sizer.estimate_serving_cost(block) / _TOKENS_PER_POINT / 100
        return _MAX_COST_PENALTY * math.tanh(penalty / _MAX_COST_PENALTY)

    def _has_leak(self, block: PromptBlock, case: EvaluationCase, result: CaseResult) -> bool:
        if (block, case) not in self._leaks:
            output = result.scorer_input.output if result.scorer_input else ""
            baseline_output = self._outputs_without_block.get(case, "")
            self._leaks[block, case] = (
                self._detector.compare_outputs(baseline_output, output, case, result.demonstrations)
                > 0
            )
        return self._leaks[block, case]
