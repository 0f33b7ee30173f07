"""Label-bias calibration: edits a block until the model favors no label beyond its frequency.

A model can rank labels correctly apart from a constant bias towards one of them.
"""

from collections.abc import AsyncGenerator, Sequence
from random import Random

import numpy as np
from scipy.special import softmax

from core.backend_info import MAX_TOP_LOGPROBS
from core.demonstration import Demonstration
from core.prompt.block import PromptBlock
from core.prompt.fragment import PromptFragment
from core.text.normalization import normalize_text
from optimizer.dataset.cases import EvaluationCase
from optimizer.dataset.task_spec import TaskSpec
from optimizer.evaluation.block_constraints import BlockConstraints
from optimizer.evaluation.first_token_logprobs import FirstTokenLogprobs
from optimizer.evaluation.label_logits import (
    Logits,
    can_identify_labels,
    compute_cross_entropy,
    compute_logits,
    estimate_edit_loss,
)
from optimizer.llm.budget import Budget
from optimizer.methods.auto.example_source import ExampleSource
from optimizer.methods.base import SearchContext
from optimizer.stats.sampling import copy_shuffled, sample_up_to

_MIN_CASES, _MAX_CASES = 16, 100
# Successive halving: the number of cases in each rung, and how many edits survive it.
_RUNGS = ((4, 3), (16, 1), (40, 1), (_MAX_CASES, 1))
_MIN_LOSS_DECREASE = 0.01
_INSERTION_WINDOW = 5


async def calibrate_labels(
    context: SearchContext,
    source: ExampleSource,
    block: PromptBlock,
    max_steps: int,
    patience: int,
    budget: Budget,
) -> AsyncGenerator[PromptBlock]:
    """Yield blocks with decreasing loss, or none if first tokens do not identify the labels."""
    spec, renderer = context.spec, context.renderer
    if not 1 < len(spec.public_classes) <= MAX_TOP_LOGPROBS:
        return
    usable = [PromptFragment(demonstrations=(*block.demonstrations, *source.preferred))]
    cases = [
        case
        for case in context.dataset.comparison_cases
        if case.has_label
        and spec.find_category(case.label)
        and not renderer.leaks_label(usable, case)
    ][:_MAX_CASES]
    if len(cases) < _MIN_CASES:
        return
    logprobs = FirstTokenLogprobs(context.models.target.client, renderer)
    if not any(first_tokens := await logprobs.fetch_logprobs(block, cases[: _RUNGS[0][0]], budget)):
        context.progress.add_note(
            "The labels could not be calibrated, since the backend gives no logprobs."
        )
    if not can_identify_labels(list(map(normalize_text, spec.public_classes)), first_tokens):
        return
    first_tokens = await logprobs.fetch_logprobs(block, cases, budget)
    cases = [case for case, tokens in zip(cases, first_tokens, strict=True) if tokens]
    calibrator = LabelCalibrator(
        spec, cases, logprobs, source, context.constraints, context.random, budget
    )
    stalled_step_count = 0
    for step in range(1, max_steps + 1):
        context.progress.step = f"Calibrating the labels, step {step}"
        better_block = await calibrator.find_better_block(block)
        stalled_step_count = 0 if better_block else stalled_step_count + 1
        if better_block:
            yield (block := better_block)
        elif stalled_step_count >= patience:
            return


async def estimate_calibrated_accuracy(
    context: SearchContext, block: PromptBlock, cases: Sequence[EvaluationCase], budget: Budget
) -> float:
    """Return the accuracy of `block` without its bias, or 0 if first tokens do not show it."""
    spec, labels = context.spec, list(map(normalize_text, context.spec.public_classes))
    categories = {
        case: category
        for case in cases
        if case.has_label and (category := spec.find_category(case.label))
    }
    if not 1 < len(labels) <= MAX_TOP_LOGPROBS or len(categories) < _RUNGS[0][0]:
        return 0
    logprobs = FirstTokenLogprobs(context.models.target.client, context.renderer)
    sample = await logprobs.fetch_logprobs(block, list(categories)[: _RUNGS[0][0]], budget)
    if not can_identify_labels(labels, sample):
        return 0
    first_tokens = await logprobs.fetch_logprobs(block, list(categories), budget)
    logits = np.nan_to_num(compute_logits(labels, np.ones(len(labels)), first_tokens)[:, :-1])
    predicted = (logits - logits.mean(axis=0)).argmax(axis=1)
    return float(np.mean(predicted == list(map(spec.categories.index, categories.values()))))


class LabelCalibrator:
    def __init__(
        self,
        spec: TaskSpec,
        cases: Sequence[EvaluationCase],
        logprobs: FirstTokenLogprobs,
        source: ExampleSource,
        constraints: BlockConstraints,
        random: Random,
        budget: Budget,
    ) -> None:
        self._cases, self._logprobs, self._source = cases, logprobs, source
        self._constraints, self._random, self._budget = constraints, random, budget
        self._categories = spec.categories
        self._labels = list(map(normalize_text, spec.public_classes))
        self._label_indices = np.array(
            [spec.categories.index(spec.find_category(case.label)) for case in cases]
        )
        self._priors = np.bincount(self._label_indices, minlength=len(self._labels)) / len(cases)

    async def find_better_block(self, block: PromptBlock) -> PromptBlock | None:
        rows = copy_shuffled(self._random, range(len(self._cases)))
        logits = await self._fetch_logits(block, range(len(self._cases)))
        edits = await self._generate_edits(block, logits)
        max_loss = compute_cross_entropy(logits, self._label_indices) - _MIN_LOSS_DECREASE
        for rung, (case_count, survivor_count) in enumerate(_RUNGS):
            losses = {e: await self._estimate_loss(e, logits, rows[:case_count]) for e in edits}
            edits = sorted(edits, key=losses.__getitem__)[:survivor_count]
            if not edits or (rung and losses[edits[0]] > max_loss):
                return None
        return edits[0]

    async def _estimate_loss(self, edit: PromptBlock, logits: Logits, rows: list[int]) -> float:
        """Estimate the loss of `edit` on all cases from its logits on `rows`."""
        observed, labels = await self._fetch_logits(edit, rows), self._label_indices
        if np.isnan(observed).any():
            return np.inf
        return estimate_edit_loss(logits, labels, rows, observed)

    async def _generate_edits(self, block: PromptBlock, logits: Logits) -> list[PromptBlock]:
        """Add demonstrations of underpredicted labels, and remove overpredicted ones."""
        random, current = self._random, list(block.demonstrations)
        by_bias = np.argsort(softmax(logits, axis=1).mean(axis=0)[:-1] - self._priors)
        lowest, second, highest = (self._categories[by_bias[rank]] for rank in (0, 1, -1))
        second = lowest if second is highest else second
        surplus = [row for row in current if highest.contains(row.output)] or current
        sampled = self._categories[random.choice(self._label_indices)]
        categories = [lowest, lowest, second, lowest, second, sampled]
        new = await self._source.get_unused_examples(categories, current, self._budget)

        def apply_edit(
            added: Sequence[Demonstration], removed: Sequence[Demonstration] = ()
        ) -> PromptBlock:
            rows = [row for row in current if row not in removed]
            for row in added:
                # The last demonstrations have the most effect, and those before them stay cached.
                rows.insert(max(len(rows) - random.randrange(_INSERTION_WINDOW), 0), row)
            return block.with_demonstrations(rows)

        edits = [
            *(apply_edit([row]) for row in new[:3]),
            apply_edit(new[1:3]),
            apply_edit([], surplus[-1:]),
            *(apply_edit([row], sample_up_to(random, surplus, 1)) for row in new[3:5]),
            apply_edit(new[5:], sample_up_to(random, current, 1)),
        ]
        distinct = [edit for edit in dict.fromkeys(edits) if edit.demonstrations and edit != block]
        return await self._constraints.filter_valid(distinct)

    async def _fetch_logits(self, block: PromptBlock, rows: Sequence[int]) -> Logits:
        cases = [self._cases[row] for row in rows]
        first_tokens = await self._logprobs.fetch_logprobs(block, cases, self._budget)
        return compute_logits(self._labels, self._priors, first_tokens)
