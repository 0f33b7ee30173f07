"""Estimates how many cases a test can score, from their cost and never from their results."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean

from core.prompt.block import PromptBlock
from optimizer.dataset.cases import EvaluationCase
from optimizer.evaluation.case_renderer import CaseRenderer
from optimizer.evaluation.cost_model import CostModel
from optimizer.llm.budget import Cost
from optimizer.llm.client import LLMClient

_TOKEN_MARGIN = 1.1
_SIZE_SAMPLE_COUNT = 8


@dataclass(frozen=True)
class SamplePlanner:
    backend: LLMClient
    renderer: CaseRenderer
    cost_model: CostModel

    async def estimate_cumulative_costs(
        self, blocks: Sequence[PromptBlock], cases: Sequence[EvaluationCase]
    ) -> list[Cost]:
        """Return, at index n, the budget needed to score each of `blocks` on `cases[: n + 1]`."""
        if not cases:
            return []
        request_sizes = [len(case.request.encode()) for case in cases]
        case_costs, max_held_tokens = [Cost()] * len(cases), 0
        for block in blocks:
            added_bytes = await self._measure_added_bytes(block, cases[:_SIZE_SAMPLE_COUNT])
            # The mean includes outputs and a judge's calls, but not the size of this request.
            mean_cost = self.cost_model.estimate_cost(0, 1, block)
            for index, case in enumerate(cases):
                byte_count = request_sizes[index] + added_bytes
                tokens = max(self.backend.estimate_prompt_tokens(byte_count), mean_cost.tokens)
                case_costs[index] += Cost(tokens * _TOKEN_MARGIN, mean_cost.seconds)
                held_tokens = self.backend.estimate_max_tokens(case.request, byte_count)
                max_held_tokens = max(max_held_tokens, held_tokens)
        # `Budget.admit_call` admits the last call only if its maximum cost remains.
        return [total + Cost(max_held_tokens) for total in accumulate(case_costs)]

    async def _measure_added_bytes(
        self, block: PromptBlock, cases: Sequence[EvaluationCase]
    ) -> int:
        sizes = [
            len(body) - len(case.request.encode())
            for case in cases
            if (body := (await self.renderer.build_request(block, case)).body)
        ]
        return round(fmean(sizes or [0]))


def count_affordable(cumulative_costs: Sequence[Cost], remaining: Cost, min_count: int) -> int:
    """Return how many cases fit in `remaining`. Only tokens can take it below `min_count`."""
    count_by_tokens = sum(cost.tokens <= remaining.tokens for cost in cumulative_costs)
    count_by_time = sum(cost.seconds <= remaining.seconds for cost in cumulative_costs)
    return min(count_by_tokens, max(count_by_time, min_count))
