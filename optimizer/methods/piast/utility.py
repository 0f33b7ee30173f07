"""PIAST's evaluator: estimates how much better a block is than the incumbent."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Protocol

import numpy as np
from scipy.special import softmax

from core.backend_info import MAX_TOP_LOGPROBS
from core.errors import BackendError
from core.prompt.block import PromptBlock
from core.text.normalization import normalize_text
from optimizer.dataset.cases import EvaluationCase, filter_labelled
from optimizer.dataset.task_spec import OutputCategory
from optimizer.evaluation.first_token_logprobs import FirstTokenLogprobs
from optimizer.evaluation.label_logits import (
    Logits,
    can_identify_labels,
    compute_cross_entropy,
    compute_logits,
    estimate_edit_loss,
)
from optimizer.methods.base import SearchContext

Cases = Sequence[EvaluationCase]

_MIN_LOGPROB_PROBES, _MIN_OBJECTIVE_PROBES = 4, 8


class Utility(Protocol):
    cases: Cases
    """The training cases that it can score."""

    def get_probe_count(self, case_count: int) -> int:
        """Return how many of `case_count` cases give a first estimate of a gain."""

    async def estimate_gain(
        self, block: PromptBlock, incumbent: PromptBlock, cases: Cases, probe_count: int
    ) -> float:
        """Estimate the gain on `cases`, by evaluating `block` on the first `probe_count`."""

    async def estimate_bias(self, block: PromptBlock, cases: Cases) -> dict[OutputCategory, float]:
        """Return each category's count among the outputs, minus its count among the labels."""


class ObjectiveUtility:
    """The task's score, with the penalty for entity leakage."""

    def __init__(self, context: SearchContext, cases: Cases) -> None:
        self._context, self.cases = context, cases

    def get_probe_count(self, case_count: int) -> int:
        return min(max(case_count // 4, _MIN_OBJECTIVE_PROBES), case_count)

    async def estimate_gain(
        self, block: PromptBlock, incumbent: PromptBlock, cases: Cases, probe_count: int
    ) -> float:
        objective, budget = self._context.objective, self._context.budget
        baseline = await objective.evaluate(incumbent, cases[:probe_count], budget)
        scores = await objective.evaluate(block, cases[:probe_count], budget)
        return fmean([scores[case] - baseline[case] for case in scores if case in baseline] or [0])

    async def estimate_bias(self, block: PromptBlock, cases: Cases) -> dict[OutputCategory, float]:
        context, spec = self._context, self._context.spec
        batch = await context.evaluator.evaluate(block, filter_labelled(cases), context.budget)
        outputs = batch.outputs
        counts = Counter(map(spec.find_category, outputs.values()))
        counts.subtract(spec.find_category(case.label) for case in outputs)
        return {category: counts[category] for category in spec.categories}


class LogLossUtility:
    """The negative log loss of the correct label.

    One edit changes a block's accuracy by less than the standard error on a subsample. Its effect
    on the log loss is measurable with a few calls.
    """

    def __init__(self, context: SearchContext, cases: Cases) -> None:
        spec = context.spec
        self._budget, self._categories = context.budget, spec.categories
        self._labels = list(map(normalize_text, spec.public_classes))
        self._logprobs = FirstTokenLogprobs(context.models.target.client, context.renderer)
        self._label_indices = {
            case: spec.categories.index(category)
            for case in cases
            if (category := spec.find_category(case.label))
        }
        self.cases: Cases = list(self._label_indices)
        self._priors = self._count_labels(self.cases) / max(len(self.cases), 1)

    async def is_supported(self, block: PromptBlock) -> bool:
        """Return whether the backend gives logprobs whose first token identifies a label."""
        probes = self.cases[:_MIN_LOGPROB_PROBES]
        try:
            first_tokens = await self._logprobs.fetch_logprobs(block, probes, self._budget)
        except BackendError:
            # A gateway may forbid `logprobs`. Any other failure recurs at the next call.
            return False
        return bool(probes) and can_identify_labels(self._labels, first_tokens)

    def get_probe_count(self, case_count: int) -> int:
        return min(max(case_count // 10, _MIN_LOGPROB_PROBES), case_count)

    async def estimate_gain(
        self, block: PromptBlock, incumbent: PromptBlock, cases: Cases, probe_count: int
    ) -> float:
        if block == incumbent:
            return 0
        label_indices = np.array([self._label_indices[case] for case in cases])
        logits = await self._fetch_logits(incumbent, cases)
        observed = await self._fetch_logits(block, cases[:probe_count])
        loss = estimate_edit_loss(logits, label_indices, list(range(len(observed))), observed)
        return compute_cross_entropy(logits, label_indices) - loss

    async def estimate_bias(self, block: PromptBlock, cases: Cases) -> dict[OutputCategory, float]:
        predicted_counts = softmax(await self._fetch_logits(block, cases), axis=1).sum(axis=0)[:-1]
        biases = predicted_counts - self._count_labels(cases)
        return dict(zip(self._categories, biases.tolist(), strict=True))

    def _count_labels(self, cases: Cases) -> Logits:
        indices = np.array([self._label_indices[case] for case in cases], int)
        return np.bincount(indices, minlength=len(self._labels)).astype(float)

    async def _fetch_logits(self, block: PromptBlock, cases: Cases) -> Logits:
        """Return the logits. They are uniform for a case that gets no block, or no logprobs."""
        first_tokens = await self._logprobs.fetch_logprobs(block, cases, self._budget)
        logits = compute_logits(self._labels, self._priors, first_tokens)
        return np.nan_to_num(logits, nan=-np.log(logits.shape[1]))


async def select_utility(context: SearchContext, block: PromptBlock) -> Utility:
    """Return the log loss if the task and the backend allow it, and otherwise the objective."""
    cases = [
        case
        for case in context.dataset.scorable_cases
        if not context.renderer.leaks_label(block.static_fragments, case)
    ]
    if 1 < len(context.spec.public_classes) <= MAX_TOP_LOGPROBS and not context.spec.rubric:
        log_loss = LogLossUtility(context, cases)
        if await log_loss.is_supported(block):
            return log_loss
    return ObjectiveUtility(context, cases)
