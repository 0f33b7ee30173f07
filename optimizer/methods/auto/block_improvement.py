"""Improves a block: by calibration, by variants, by GEPA, and by PIAST or adv-ICL."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from typing import Self

from core.errors import BackendError, OutOfBudgetError, RunError
from core.prompt.block import PromptBlock
from optimizer.evaluation.racing import run_race
from optimizer.generation.prompt_rewriter import PromptRewriter
from optimizer.llm.budget import Budget, Cost
from optimizer.methods.adv_icl.algorithm import AdvIclParams, check_logprobs, improve_with_adv_icl
from optimizer.methods.auto.block_variants import build_variants
from optimizer.methods.auto.example_source import ExampleSource
from optimizer.methods.base import SearchContext
from optimizer.methods.gepa.algorithm import NOTHING_TO_READ, improve_with_gepa
from optimizer.methods.gepa.instruction_search import select_reflection_cases
from optimizer.methods.gepa.params import GepaParams
from optimizer.methods.piast.algorithm import improve_with_piast
from optimizer.methods.piast.params import PiastParams
from optimizer.stats.sampling import copy_shuffled

_CALIBRATION_BUDGET_FRACTION = 0.75
_GEPA_BUDGET_FRACTION, _MAX_GEPA_ITERATIONS = 0.5, 8
# PIAST or adv-ICL gets this fraction of the remaining budget, but no more tokens than this multiple
# of what the run has spent. Their gains are small beside those of the earlier stages.
_PAPER_METHOD_FRACTION, _PAPER_METHOD_SPENDING_FACTOR = 0.7, 2
_RACED_CANDIDATE_COUNT = 3
_PERFECT_SCORE_CASE_COUNT = 32


@dataclass(frozen=True)
class BlockImprover:
    """Each stage yields the best block so far whenever that may have changed."""

    context: SearchContext
    source: ExampleSource
    rewriter: PromptRewriter
    max_steps: int
    patience: int

    def with_budget(self, budget: Budget) -> Self:
        return replace(self, context=replace(self.context, budget=budget))

    async def calibrate_block(self, block: PromptBlock) -> AsyncGenerator[PromptBlock]:
        # It imports NumPy and SciPy, which the relay's process must not load at start-up.
        from optimizer.methods.auto.calibration import calibrate_labels

        context, calibrated_blocks = self.context, []
        if block.dynamic_components or not await self._can_improve(block):
            return
        budget = context.budget.allocate(_CALIBRATION_BUDGET_FRACTION)
        try:
            with suppress(OutOfBudgetError):
                async for calibrated in calibrate_labels(
                    context, self.source, block, self.max_steps, self.patience, budget
                ):
                    calibrated_blocks.append(calibrated)
        except BackendError as error:
            context.progress.add_note("The labels could not be calibrated. ", error.reason)
        # First-token probabilities only suggest blocks. Scores of whole outputs decide.
        async for leader in self._race_challengers(
            block, calibrated_blocks[::-1][:_RACED_CANDIDATE_COUNT]
        ):
            yield leader

    async def try_variants(self, block: PromptBlock) -> AsyncGenerator[PromptBlock]:
        if not await self._can_improve(block):
            return
        self.context.progress.step = "Trying more examples and other formats"
        variants = await build_variants(self.context, self.source, self.rewriter, block)
        async for leader in self._race_challengers(block, variants):
            yield leader

    async def revise_instruction(self, block: PromptBlock) -> AsyncGenerator[PromptBlock]:
        """Run GEPA for free text, or with a rubric, if the writer has examples to read."""
        context, spec = self.context, self.context.spec
        is_free_text = all(category.is_free_text for category in spec.categories)
        is_suitable = spec.rubric or (is_free_text and not spec.is_classification)
        if not is_suitable or not await self._can_improve(block):
            return
        if not select_reflection_cases(context.dataset):
            context.progress.add_note(NOTHING_TO_READ)
            return
        params = GepaParams(iterations=min(_MAX_GEPA_ITERATIONS, self.max_steps))
        limited = replace(context, budget=context.budget.allocate(_GEPA_BUDGET_FRACTION))
        try:
            revised_blocks = await improve_with_gepa(limited, params, block, self.rewriter.writer)
        except BackendError as error:
            context.progress.add_note("The instruction could not be revised. ", error.reason)
            return
        challengers = revised_blocks[::-1][:_RACED_CANDIDATE_COUNT]
        for challenger in challengers:
            context.progress.record_method(challenger, "gepa", block)
        async for leader in self._race_challengers(block, challengers):
            yield leader

    async def run_paper_method(self, block: PromptBlock) -> AsyncGenerator[PromptBlock]:
        """Spend spare budget on adv-ICL for free text, and on PIAST for any other output."""
        if (
            block.dynamic_components
            or not block.demonstrations
            or not await self._can_improve(block)
        ):
            return
        budget = self.context.budget
        max_tokens = _PAPER_METHOD_SPENDING_FACTOR * budget.meter.used.tokens
        token_fraction = min(max_tokens / max(budget.remaining.tokens, 1), _PAPER_METHOD_FRACTION)
        context = replace(
            self.context, budget=budget.allocate(Cost(token_fraction, _PAPER_METHOD_FRACTION))
        )
        is_free_text = all(category.is_free_text for category in context.spec.categories)
        if is_free_text and await self._has_logprobs():
            name = "adv-icl"
            adv_icl_params = AdvIclParams(iterations=min(AdvIclParams().iterations, self.max_steps))
            search = improve_with_adv_icl(context, adv_icl_params, block, self.rewriter)
        else:
            name = "piast"
            piast_params = PiastParams(iterations=min(PiastParams().iterations, self.max_steps))
            search = improve_with_piast(context, piast_params, block, self.source.generator)
        improved_blocks: list[PromptBlock] = []
        with suppress(OutOfBudgetError):
            async with aclosing(search) as blocks:
                async for improved in blocks:
                    improved_blocks.insert(0, improved)
        challengers = [item for item in dict.fromkeys(improved_blocks) if item != block]
        for challenger in challengers:
            context.progress.record_method(challenger, name, block)
        async for leader in self._race_challengers(block, challengers[:_RACED_CANDIDATE_COUNT]):
            yield leader

    async def select_highest_scoring(
        self, incumbent: PromptBlock, challengers: list[PromptBlock]
    ) -> PromptBlock:
        """Return the winner of a race. Unlike in other races, a lower cost does not break a tie."""
        leader, cases = incumbent, self.context.dataset.comparison_cases
        with suppress(OutOfBudgetError):
            async for block in self._race_challengers(incumbent, challengers):
                leader = block
        get_cached = self.context.evaluator.get_cached
        gains = get_cached(leader, cases).get_gains(get_cached(incumbent, cases))
        return leader if sum(gains.values()) > 0 else incumbent

    async def _can_improve(self, block: PromptBlock) -> bool:
        context, cases = self.context, self.context.dataset.comparison_cases
        if not self.max_steps:
            return False
        sample = cases[:_PERFECT_SCORE_CASE_COUNT]
        await context.objective.evaluate(block, sample, context.budget)
        if min(context.objective.get_cached(block, cases).values(), default=0) < 1:
            return True
        scores = await context.objective.evaluate(block, cases[: len(cases) // 2], context.budget)
        return min(scores.values(), default=1) < 1

    async def _has_logprobs(self) -> bool:
        with suppress(RunError):
            await check_logprobs(self.context)
            return True
        return False

    async def _race_challengers(
        self, incumbent: PromptBlock, challengers: list[PromptBlock]
    ) -> AsyncGenerator[PromptBlock]:
        context = self.context
        if not (challengers := await context.constraints.filter_valid(challengers)):
            return
        # The incumbent was selected for its score on the first cases, so the order must change.
        cases = context.dataset.comparison_cases
        scored = context.objective.get_cached(incumbent, cases)
        order = copy_shuffled(context.random, list(scored)) + [c for c in cases if c not in scored]
        async for leader in run_race(
            context.objective, [incumbent, *challengers], order, context.budget
        ):
            yield leader
