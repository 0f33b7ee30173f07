"""Measures what would improve a task most. Its probes quote private text, and are never served."""

from collections.abc import Sequence
from statistics import fmean

from msgspec import structs

from core.prompt.block import EMPTY_BLOCK, PromptBlock
from core.prompt.components.retrieval import Retrieval
from optimizer.dataset.cases import EvaluationCase
from optimizer.evaluation.batch import GainEstimate
from optimizer.evaluation.recommendations import Action, Recommendation
from optimizer.methods.auto.example_source import (
    DEFAULT_OUTPUT_WEIGHT,
    DEFAULT_RETRIEVAL_COUNT,
    ExampleSource,
)
from optimizer.methods.auto.predictor_selection import PredictorSelection
from optimizer.methods.auto.retrieval_quality import estimate_retrieval_gain
from optimizer.methods.base import SearchContext

_SAMPLE_SIZES = (64, 48, 32, 24)
_BUDGET_FRACTION = 0.3
# A call with retrieval costs about as much as this many calls with a cached block.
_RETRIEVAL_COST_FACTOR = 4
_MIN_GAIN = 0.03
_MAX_CORPUS_SIZE = 2000


class GainEstimator:
    def __init__(self, context: SearchContext, source: ExampleSource) -> None:
        self._dataset, self._spec, self._source = context.dataset, context.spec, source
        self._evaluator, self._cost_model = context.evaluator, context.cost_model
        self._renderer, self._budget = context.renderer, context.budget
        self._progress, self._context = context.progress, context
        self._probes: dict[Action, list[PromptBlock]] = {}
        self._last_doubling_gain = 0.0

    async def run_probes(self, incumbent: PromptBlock) -> None:
        dataset, source = self._dataset, self._source
        if dataset.has_only_feedback_scores:
            return
        # New labels would join the corpus only if most labels are shareable.
        if len(dataset.shareable_cases) >= len(dataset.training) / 2:
            if (retrieval := incumbent.get_component(Retrieval)) and self._spec.public_classes:
                self._last_doubling_gain = await self._measure_doubling_gain(retrieval)
            return
        retrieval_cases = self._select_affordable_cases(incumbent, 1 + _RETRIEVAL_COST_FACTOR)
        if not (cases := retrieval_cases or self._select_affordable_cases(incumbent, 1)):
            self._progress.add_note(
                "Too little was left to measure what shareable examples would add."
            )
            return
        self._progress.step = "Measuring what shareable examples would add"
        rows = dataset.to_demonstrations(dataset.training[:_MAX_CORPUS_SIZE])
        fixed_block, retrieval_block = (
            await source.sample_block(rows[len(rows) // 2 :]),
            EMPTY_BLOCK,
        )
        if retrieval_cases and (corpus := await source.build_corpus(rows)):
            retrieval_block = EMPTY_BLOCK.with_component(
                Retrieval(corpus, DEFAULT_RETRIEVAL_COUNT, DEFAULT_OUTPUT_WEIGHT)
            )
        probes = [block for block in (fixed_block, retrieval_block) if block]
        uses_writer = fixed_block and not source.has_enough_real_examples
        self._probes = {
            "stronger-writer": [fixed_block] if uses_writer else [],
            "share-examples": probes,
        }
        for block in (incumbent, *probes):
            await self._evaluator.evaluate_mean(block, cases, self._budget)
        if retrieval_block and not source.corpus:
            self._cost_model.discard_cost_class(retrieval_block)
        self.publish_recommendations(incumbent)

    async def recommend_labels_for(self, selection: PredictorSelection) -> None:
        """Recommend more labels if the predictor is clearly worse with half of them."""
        context, training = self._context, self._dataset.training
        half = await context.fitter.restrict_predictor(
            selection.predictor, training[: len(training) // 2]
        )
        cases = [case for case in training[len(training) // 2 :] if case in selection.predictions]
        predictions = await context.predictor_scorer.score_predictions(
            EMPTY_BLOCK.with_component(half), cases
        )
        gains = [selection.predictions[case].score - predictions[case].score for case in cases]
        # The served fit already has twice as many labels, and each doubling tends to gain less.
        gain = min(GainEstimate.from_gains(gains).mean, 1 - selection.score) / 2
        if gain >= _MIN_GAIN:
            self._progress.add_recommendation(
                Recommendation("more-labels", gain, 2 * len(training))
            )

    def publish_recommendations(self, incumbent: PromptBlock) -> None:
        cases, recommendations = self._dataset.comparison_cases, []
        batch = self._evaluator.get_cached(incumbent, cases)
        for action, probes in self._probes.items():
            gains = [
                self._evaluator.get_cached(probe, cases).estimate_gain(batch) for probe in probes
            ]
            if gains and (best := max(gains)).mean >= max(best.standard_error, _MIN_GAIN):
                recommendations.append(Recommendation(action, best.mean))
        # The next doubling tends to gain less than the last one.
        gain = min(self._last_doubling_gain, 1 - fmean(batch.scores.values() or [1])) / 2
        if incumbent.get_component(Retrieval) and gain >= _MIN_GAIN:
            recommendations.append(
                Recommendation("more-labels", gain, 2 * len(self._dataset.training))
            )
        self._progress.recommendations = recommendations

    def _select_affordable_cases(
        self, incumbent: PromptBlock, calls_per_case: int
    ) -> Sequence[EvaluationCase]:
        similar_block = EMPTY_BLOCK if incumbent.dynamic_components else incumbent
        limit = self._budget.remaining * _BUDGET_FRACTION
        for size in _SAMPLE_SIZES:
            if self._cost_model.estimate_cost(1, size * calls_per_case, similar_block).is_within(
                limit
            ):
                return self._dataset.comparison_cases[:size]
        return ()

    async def _measure_doubling_gain(self, retrieval: Retrieval) -> float:
        """Return how much more often the top match is correct than with half the corpus."""
        half = retrieval.corpus.select_rows(list(range(len(retrieval.corpus.demonstrations) // 2)))
        baseline, cases = structs.replace(retrieval, corpus=half), self._dataset.comparison_cases
        gain = await estimate_retrieval_gain(retrieval, baseline, cases, self._spec, self._renderer)
        return gain.mean
