"""Scores a block's predictor or retrieval on its own, without a call to the backend."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from core.errors import RunError
from core.prompt.block import PromptBlock
from core.prompt.components.base import ComponentUnavailableError, RenderOptions
from core.prompt.components.predictor import Predictor
from core.prompt.components.retrieval import Retrieval
from optimizer.dataset.cases import EvaluationCase
from optimizer.evaluation.cross_fitter import CrossFitter
from optimizer.scorers.base import ScoreFunction, ScorerInput

# The prediction of no tool call is empty, but the model that follows it writes a reply.
_TEXT_RESPONSE_PLACEHOLDER = "(a reply)"


class ScoredPrediction(NamedTuple):
    output: str
    confidence: float
    score: float


@dataclass(frozen=True)
class PredictorScorer:
    cross_fitter: CrossFitter
    score_function: ScoreFunction

    async def score_predictions(
        self, block: PromptBlock, cases: Sequence[EvaluationCase]
    ) -> dict[EvaluationCase, ScoredPrediction]:
        """Score the cross-fitted predictor or, if there is none, the last retrieved output."""
        results = {}
        for case in cases:
            try:
                output, confidence = await self._predict_output(block, case)
            except ComponentUnavailableError as error:
                raise RunError(f"{error} Restore it, or deactivate the version.") from None
            score = 0.0
            if output is not None:
                is_text_response = not output and case.request.has_tools
                text = _TEXT_RESPONSE_PLACEHOLDER if is_text_response else output
                scorer_input = ScorerInput(case.user_text, text, case.references)
                score = await asyncio.to_thread(self.score_function, scorer_input)
                score = 1 - score if case.is_negative else score
            results[case] = ScoredPrediction(output or "", confidence, score)
        return results

    async def _predict_output(
        self, block: PromptBlock, case: EvaluationCase
    ) -> tuple[str | None, float]:
        block = await self.cross_fitter.fit_for_case(block, case)
        if predictor := block.get_component(Predictor):
            prediction = await predictor.predict(case.request)
            return (prediction.outputs[0], prediction.confidence) if prediction else (None, 0)
        if retrieval := block.get_component(Retrieval):
            options = RenderOptions(excluded_example_ids=self.cross_fitter.get_related_ids(case))
            rows = (await retrieval.render(case.request, options)).demonstrations
            return (rows[-1].output if rows else None), 0
        return None, 0
