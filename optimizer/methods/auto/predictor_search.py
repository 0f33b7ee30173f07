"""Finds a block in which the model follows a predictor, and the inputs where it should not."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import StatisticsError, fmean, linear_regression

from msgspec import structs

from core.errors import BackendError, OutOfBudgetError
from core.prompt.block import EMPTY_BLOCK, PromptBlock
from core.prompt.components.predictor import Predictor
from core.prompt.components.retrieval import Retrieval
from core.protocol.tool_calls import parse_tool_calls
from optimizer.dataset.cases import EvaluationCase
from optimizer.dataset.task_spec import OutputCategory
from optimizer.evaluation.batch import GainEstimate
from optimizer.evaluation.racing import FIRST_RUNG_SIZE, iter_rungs, run_race
from optimizer.evaluation.value_masking import build_placeholder_demonstrations
from optimizer.methods.auto.block_improvement import BlockImprover
from optimizer.methods.auto.block_variants import list_layouts
from optimizer.methods.auto.example_source import DEFAULT_RETRIEVAL_COUNT, ExampleSource
from optimizer.methods.auto.initial_candidates import build_initial_candidates, refresh_active_block
from optimizer.methods.auto.predictor_selection import PredictorSelection
from optimizer.methods.base import SearchContext
from optimizer.stats.sampling import copy_shuffled

_MIN_HINT_EXAMPLES, _MAX_HINT_EXAMPLES = 4, 8
_PLACEHOLDER_EXAMPLE_COUNT = 3
_MAX_SELECTION_EXAMPLES = 64
# A block is followed if it has this fraction of the predictor's own score.
_MIN_FOLLOWED_FRACTION = 0.9
# The model is compared with the predictor on this many of its least confident predictions.
_MAX_UNCERTAIN_CASES, _UNCERTAIN_FRACTION = 48, 1 / 3
# The lead there that justifies a search. It is worth about a third as much on all inputs.
_MIN_MODEL_LEAD = 0.08
# Written examples do not close the gap from under this fraction of the predictor's score.
_FAR_BEHIND_FRACTION = 0.4
_IMPROVEMENT_BUDGET_FRACTION = 0.6
_SHORTLIST_SIZE = 3


class PredictorSearch:
    def __init__(
        self,
        context: SearchContext,
        source: ExampleSource,
        improver: BlockImprover,
        selection: PredictorSelection,
    ) -> None:
        self._context, self._source, self._improver = context, source, improver
        self._predictor, self._predictions = selection.predictor, selection.predictions
        self._cases, self._budget = context.dataset.comparison_cases, context.budget
        self._predictor_score, self._followed_block = selection.score, EMPTY_BLOCK
        self._plain_block = EMPTY_BLOCK
        self.presentations: list[PromptBlock] = []
        """The blocks that `find_followed_block` has begun to test."""

    async def find_followed_block(self) -> bool:
        """Try ways to show the prediction, and return whether the model follows one of them."""
        context, cases = self._context, self._select_probe_cases()
        context.progress.step = f"Trying a predictor that scores {self._predictor_score:.0%}"
        async for block in self._iter_presentations():
            if block and await context.constraints.filter_valid([block]):
                self.presentations.append(block)
                scores = await context.objective.evaluate(block, cases, self._budget)
                expected = sum(self._predictions[case].score for case in scores)
                if expected and sum(scores.values()) >= _MIN_FOLLOWED_FRACTION * expected:
                    self._followed_block = block
                    return True
        context.progress.add_note(
            f"The model did not follow a predictor that scores {self._predictor_score:.0%} alone."
        )
        return False

    def select_best_presentation(self) -> list[PromptBlock]:
        """Return the tested block with the highest score, if there is one."""

        def sum_scores(block: PromptBlock) -> float:
            return sum(self._context.objective.get_cached(block, self._cases).values())

        return sorted(self.presentations, key=sum_scores, reverse=True)[:1]

    async def improve_with_model(self) -> AsyncGenerator[PromptBlock]:
        """Yield the followed block, and then any in which the model's own answers add to it."""
        context, incumbent = self._context, self._followed_block
        yield incumbent
        challengers = [await refresh_active_block(context, self._source)]
        if self._predictor.output_type in ("json", "tool-call") and self._source.corpus:
            # Beside similar examples, a model can correct a draft.
            retrieval = Retrieval(self._source.corpus, DEFAULT_RETRIEVAL_COUNT, 0)
            retrieving = PromptBlock(layout=incumbent.layout).with_component(retrieval)
            challengers.append(retrieving.with_component(self._predictor))
        async for leader in self._race_challengers(incumbent, challengers):
            yield (incumbent := leader)
        if (block := await self._find_promising_block()) is None:
            return
        improver = self._improver.with_budget(self._budget.allocate(_IMPROVEMENT_BUDGET_FRACTION))
        with suppress(OutOfBudgetError):
            async for leader in improver.calibrate_block(block):
                block = leader
            if (
                await context.evaluator.evaluate_mean(block, self._cases, self._budget)
                > self._predictor_score
            ):
                yield block
                for improve in (improver.try_variants, improver.run_paper_method):
                    async for leader in improve(block):
                        yield (block := leader)
        combined = await self._combine_with_predictor(block)
        yield await self._select_best([*combined, incumbent, block])

    def _select_probe_cases(self) -> Sequence[EvaluationCase]:
        """Include enough calls: a model that ignores hints still gets an agent's replies right."""
        if self._predictor.output_type != "tool-call":
            return self._cases[:FIRST_RUNG_SIZE]
        calls = [case for case in self._cases if self._predictions[case].output]
        return list(dict.fromkeys([*calls[: FIRST_RUNG_SIZE // 2], *self._cases]))[:FIRST_RUNG_SIZE]

    async def _iter_presentations(self) -> AsyncGenerator[PromptBlock]:
        """Yield blocks that show the prediction, those that need the fewest calls first."""
        predictor, source = self._predictor, self._source
        hint_block = EMPTY_BLOCK.with_component(predictor)
        count = min(max(len(predictor.stored_names), _MIN_HINT_EXAMPLES), _MAX_HINT_EXAMPLES)
        if predictor.output_type == "json":
            drafts = (prediction.output for prediction in self._predictions.values())
            rows = build_placeholder_demonstrations(drafts)[:_PLACEHOLDER_EXAMPLE_COUNT]
            yield hint_block.with_demonstrations(rows)
        if predictor.output_type == "class-set":
            outputs = dict.fromkeys(row.output for row in self._predictions.values() if row.output)
            categories = [OutputCategory(output) for output in outputs][:count]
            rows = await source.generator.generate_for_categories(categories, self._budget)
        else:
            await source.ensure_examples(count, self._context.progress, self._budget)
            sample = (await source.sample_block(source.preferred)).demonstrations
            rows = copy_shuffled(
                self._context.random, self._context.spec.select_balanced(sample, count)
            )
        if self._context.dataset.has_tool_results:
            # An episode's own history shows replies. A model would repeat generated ones.
            rows = [row for row in rows if row.source != "writer" or parse_tool_calls(row.output)]
        self._plain_block = PromptBlock.from_demonstrations(rows)
        for layout in list_layouts(self._context.dataset):
            yield replace(self._plain_block.with_component(predictor), layout=layout)
        per_class = min(
            _MAX_SELECTION_EXAMPLES // len(predictor.stored_names or [""]), DEFAULT_RETRIEVAL_COUNT
        )
        if predictor.output_type == "class" and per_class:
            categories = list(self._context.spec.categories) * per_class
            rows = await source.get_unused_examples(categories, (), self._budget)
            yield EMPTY_BLOCK.with_component(structs.replace(predictor, demonstrations=tuple(rows)))

    async def _find_promising_block(self) -> PromptBlock | None:
        """Return the best block without the predictor, if it may lead where that is uncertain."""
        context = self._context
        count = min(round(len(self._cases) * _UNCERTAIN_FRACTION), _MAX_UNCERTAIN_CASES)
        cases = sorted(self._cases, key=lambda case: self._predictions[case].confidence)[:count]
        context.random.shuffle(cases)
        if not cases or self._get_predictor_score(cases) + _MIN_MODEL_LEAD >= 1:
            return await self._find_equal_static_block()
        if await self._is_model_far_behind(cases[:FIRST_RUNG_SIZE]):
            return None
        initial_blocks = await build_initial_candidates(context, self._source, sample_count=1)
        blocks = list(filter(None, (item.without_component(Predictor) for item in initial_blocks)))
        if self._followed_block.layout == "dialogue":
            blocks = [replace(block, layout="dialogue") for block in blocks]
        if not (blocks := await context.constraints.filter_valid(blocks)):
            return None
        context.progress.step = "Comparing the model with the predictor"
        for block in blocks:
            if await self._can_calibration_lead(block, cases):
                return block
        best = blocks[0]
        for rung in (cases[:FIRST_RUNG_SIZE], cases):
            async for leader in run_race(context.objective, blocks, rung, self._budget):
                best = leader
            scores = await context.objective.evaluate(best, rung, self._budget)
            lead = GainEstimate.from_gains(
                [score - self._predictions[case].score for case, score in scores.items()]
            )
            if lead.mean + lead.standard_error < _MIN_MODEL_LEAD:
                break
        return best if lead.mean >= _MIN_MODEL_LEAD else None

    async def _is_model_far_behind(self, cases: Sequence[EvaluationCase]) -> bool:
        """Return whether it is pointless to write JSON examples, which take many long calls."""
        if self._predictor.output_type != "json" or self._source.has_enough_real_examples:
            return False
        block = self._followed_block.without_component(Predictor)
        score = await self._context.evaluator.evaluate_mean(block, cases, self._budget)
        return score < _FAR_BEHIND_FRACTION * self._get_predictor_score(cases)

    async def _find_equal_static_block(self) -> PromptBlock | None:
        """Return the demonstrations alone if they make no error, since they cost less to serve."""
        if not (block := replace(self._plain_block, layout=self._followed_block.layout)):
            return None
        for rung in iter_rungs(self._cases, FIRST_RUNG_SIZE // 2):
            scores = await self._context.objective.evaluate(block, rung, self._budget)
            if min(scores.values(), default=0) < 1:
                return None
        return block

    async def _can_calibration_lead(
        self, block: PromptBlock, cases: Sequence[EvaluationCase]
    ) -> bool:
        from optimizer.methods.auto.calibration import estimate_calibrated_accuracy

        if block.dynamic_components or not self._improver.max_steps:
            return False
        with suppress(BackendError):
            accuracy = await estimate_calibrated_accuracy(self._context, block, cases, self._budget)
            return accuracy >= self._get_predictor_score(cases) + _MIN_MODEL_LEAD
        return False

    async def _combine_with_predictor(self, block: PromptBlock) -> list[PromptBlock]:
        """Return `block` with hints above the confidence at which they start to help."""
        context, predictor = self._context, self._predictor
        hinted = block.with_component(predictor)
        if not await context.constraints.filter_valid([hinted]):
            return []
        context.progress.step = "Choosing where the predictor gives way to the model"
        plain_scores = await context.objective.evaluate(block, self._cases, self._budget)
        if min(plain_scores.values(), default=1) == 1:
            return []
        cases = list(plain_scores)
        gains = [self._predictions[case].score - plain_scores[case] for case in cases]
        try:
            slope, intercept = linear_regression(
                [self._predictions[case].confidence for case in cases], gains
            )
        except StatisticsError:
            return [hinted]
        # A fitted line varies much less between samples than the best empirical threshold.
        threshold = round(-intercept / slope, 2) if slope > 0 else 0
        if threshold >= 1:
            return [hinted]
        thresholded = structs.replace(predictor, min_confidence=max(threshold, 0.0))
        # A model that overrides some hints may do best with all of them.
        predictors = [thresholded] if self._is_followed_blindly() else [thresholded, predictor]
        has_many_classes = len(predictor.stored_names) > 2 * _SHORTLIST_SIZE
        if threshold > 0 and predictor.output_type == "class" and has_many_classes:
            predictors.append(structs.replace(thresholded, shortlist_size=_SHORTLIST_SIZE))
        return list(map(block.with_component, predictors))

    async def _select_best(self, blocks: Sequence[PromptBlock]) -> PromptBlock:
        """Return the best on all cases: a race would drop blocks that differ on few of them."""
        objective, utilities = self._context.objective, {}
        for block in await self._context.constraints.filter_valid(blocks):
            if block == self._followed_block and self._is_followed_blindly():
                scores = objective.get_cached(block, self._cases)
                score = fmean(
                    scores.get(case, self._predictions[case].score) for case in self._cases
                )
            else:
                scores = await objective.evaluate(block, self._cases, self._budget)
                score = fmean(scores.values() or [0])
            utilities[block] = score - objective.get_cost_penalty(block)
        return max(utilities, key=utilities.__getitem__)

    async def _race_challengers(
        self, incumbent: PromptBlock, challengers: Sequence[PromptBlock]
    ) -> AsyncGenerator[PromptBlock]:
        context = self._context
        blocks = await context.constraints.filter_valid(list(filter(None, challengers)))
        async for leader in run_race(
            context.objective, [incumbent, *blocks], self._cases, self._budget
        ):
            yield leader

    def _is_followed_blindly(self) -> bool:
        scores = self._context.objective.get_cached(self._followed_block, self._cases)
        return all(score <= self._predictions[case].score for case, score in scores.items())

    def _get_predictor_score(self, cases: Sequence[EvaluationCase]) -> float:
        return fmean(self._predictions[case].score for case in cases)
