"""Fits the predictors that suit a task's labels, and selects one by cross-validation."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from core.prompt.block import EMPTY_BLOCK
from core.prompt.components.predictor import OutputType, Predictor
from optimizer.dataset.cases import EvaluationCase
from optimizer.dataset.label_space import find_keys
from optimizer.evaluation.predictor_scores import ScoredPrediction
from optimizer.methods.base import SearchContext
from optimizer.scorers.exact_match import canonicalize_output
from optimizer.scorers.list_format import infer_class_set_format

# A predictor must remove this fraction of the errors of always giving the commonest label.
_MIN_ERROR_REDUCTION = 0.05


@dataclass(frozen=True)
class PredictorSelection:
    predictor: Predictor
    predictions: Mapping[EvaluationCase, ScoredPrediction]
    """Cross-fitted, for each comparison case."""

    @property
    def score(self) -> float:
        return fmean(prediction.score for prediction in self.predictions.values())


async def select_predictor(context: SearchContext) -> PredictorSelection | None:
    """Return the best predictor, or None if none has learned anything from the inputs."""
    dataset, selections = context.dataset, []
    if dataset.has_unlabelled_cases:
        # A predictor is selected by its agreement with the labels of the comparison cases.
        return None
    for output_type in _list_output_types(context):
        context.progress.step = "Fitting a predictor"
        if predictor := await context.fitter.create_predictor(output_type, dataset.training):
            predictions = await context.predictor_scorer.score_predictions(
                EMPTY_BLOCK.with_component(predictor), dataset.comparison_cases
            )
            selections.append(PredictorSelection(predictor, predictions))
    best = max(selections, key=lambda selection: selection.score, default=None)
    label_counts = Counter(canonicalize_output(case.label) for case in dataset.training)
    majority_error = 1 - max(label_counts.values()) / label_counts.total()
    return best if best and 1 - best.score < (1 - _MIN_ERROR_REDUCTION) * majority_error else None


def _list_output_types(context: SearchContext) -> list[OutputType]:
    spec = context.spec
    if any(category.tool for category in spec.categories):
        return ["tool-call"]
    labels = [case.label for case in context.dataset.training]
    is_applicable: dict[OutputType, object] = {
        "class": spec.public_classes,
        "class-set": infer_class_set_format(labels),
        "json": 2 * sum(bool(find_keys(label)) for label in labels) > len(labels),
    }
    return [output_type for output_type, applies in is_applicable.items() if applies]
