"""Estimates the cost of future evaluations from that of past ones."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import reduce

from core.prompt.block import PromptBlock
from optimizer.llm.budget import Cost


class _RunningMean:
    def __init__(self) -> None:
        self._total, self.count = Cost(), 0.0

    def add(self, cost: Cost, count: float) -> None:
        if count:
            self._total += cost
            self.count += count

    @property
    def mean(self) -> Cost:
        return self._total * (1 / (self.count or 1))


@dataclass(eq=False)
class EvaluationCost:
    cost: Cost = field(default_factory=Cost)
    call_count: float = 0


class CostSplitter:
    """Divides a run's cost equally between the evaluations that are in progress together."""

    def __init__(self) -> None:
        self._active: set[EvaluationCost] = set()
        self._accounted_cost, self._accounted_calls = Cost(), 0

    def start_evaluation(self, total: Cost, call_count: int) -> EvaluationCost:
        self.update_totals(total, call_count)
        self._active.add(evaluation := EvaluationCost())
        return evaluation

    def update_totals(self, total: Cost, call_count: int) -> None:
        """Assign what the run has used since the last update."""
        for evaluation in self._active:
            evaluation.cost += (total - self._accounted_cost) * (1 / len(self._active))
            evaluation.call_count += (call_count - self._accounted_calls) / len(self._active)
        self._accounted_cost, self._accounted_calls = total, call_count

    def end_evaluation(self, evaluation: EvaluationCost, total: Cost, call_count: int) -> None:
        self.update_totals(total, call_count)
        self._active.remove(evaluation)


class CostModel:
    def __init__(self, has_shared_prefix: bool) -> None:
        self._has_shared_prefix = has_shared_prefix
        self._warm_up_cost = _RunningMean()
        self._call_costs: defaultdict[Hashable, _RunningMean] = defaultdict(_RunningMean)

    def record_evaluation(
        self, block: PromptBlock, total: Cost, call_count: float, warm_up_seconds: float | None
    ) -> None:
        """Record that `call_count` calls cost `total`, including `warm_up_seconds`."""
        if warm_up_seconds is not None and block.demonstrations and self._has_shared_prefix:
            # Filling the prefix cache is a cost of each new block, not of each call.
            self._warm_up_cost.add(Cost(seconds=warm_up_seconds), 1)
            total -= Cost(seconds=warm_up_seconds)
        self._call_costs[_get_cost_class(block)].add(total, call_count)

    def estimate_cost(
        self, block_count: float, call_count: float, similar_to: PromptBlock | None = None
    ) -> Cost:
        """Return the cost of `call_count` calls over `block_count` new blocks.

        Without measurements for `similar_to`, it assumes the most expensive class of block.
        """
        means = {key: costs.mean for key, costs in self._call_costs.items() if costs.count}
        call_cost = reduce(Cost.at_least, means.values(), Cost())
        if similar_to is not None:
            call_cost = means.get(_get_cost_class(similar_to), call_cost)
        return self._warm_up_cost.mean * block_count + call_cost * call_count

    def discard_cost_class(self, block: PromptBlock) -> None:
        """Stop reserving budget at the cost of `block`, since no finalist will be like it."""
        self._call_costs.pop(_get_cost_class(block), None)


def _get_cost_class(block: PromptBlock) -> Hashable:
    """Return a key that is equal for blocks whose calls cost about the same."""
    return bool(block), tuple(
        (component.type_name, len(component.largest_fragment.demonstrations))
        for component in block.dynamic_components
    )
