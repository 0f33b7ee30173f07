"""Fits a linear classifier by kernel ridge regression on one-hot targets.

It is as accurate as logistic regression on a few hundred labels, and a fit is one linear solve.
Cross-validation selects the features, the penalty and the class weights, and calibrates the
probabilities. The closed form of leave-one-out is no substitute: its class weights count the row
that is left out, which biases it against balancing when classes are small.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve

from core.prediction.features import TERM_BUCKET_COUNT, EncodedText
from core.prediction.linear import Classifier, Matrix
from core.retrieval.hashing import FloatArray

_MAX_VALIDATION_ROWS = 500
_FOLD_COUNT = 6
_MAX_TIED_ERROR_FRACTION = 0.05
# The weights of the embedding, the first token and the terms in the kernel. Terms alone suit a
# language that the embedding model does not know.
_TERMS_ONLY = (0, 0, 1)
_FEATURE_WEIGHTS = ((0.5, 0, 0.5), (0.8, 0, 0.2), (0.4, 0.15, 0.45), (0.2, 0, 0.8), _TERMS_ONLY)
_PENALTIES = (0.5, 0.15, 1.5)
_LOGIT_SCALES = np.geomspace(1, 40, 24)
_MULTILABEL_THRESHOLDS = (0.5, 0.45, 0.4, 0.35, 0.3, 0.25, 0.2)
# Accuracy is smoothed over margins of this fraction of the mean margin, to lower its variance.
_MARGIN_SMOOTHING = 0.3


class _Hyperparameters(NamedTuple):
    feature_weights: tuple[float, float, float]
    penalty: float
    is_balanced: bool


def fit_classifier(
    texts: Sequence[EncodedText],
    targets: NDArray[np.bool_],
    *,
    is_multilabel: bool = False,
    name_row_count: int = 0,
) -> Classifier:
    """Fit a classifier to `targets`, which has a row for each text and a column for each class.

    The last `name_row_count` texts are class names, which are learned from but never validated on.
    Memory is quadratic in the number of texts.
    """
    features = np.array([text.to_dense_features() for text in texts])
    label_count = len(texts) - name_row_count
    sample = np.random.default_rng(0).permutation(label_count)[:_MAX_VALIDATION_ROWS]
    rows = np.concatenate([sample, np.arange(label_count, len(texts))])
    chosen, scores = _select_hyperparameters(
        features[rows], targets[rows], len(sample), is_multilabel
    )
    scale, threshold = _calibrate_scores(scores, targets[sample], is_multilabel)

    column_weights = np.repeat(chosen.feature_weights, _get_group_widths(features))
    column_scales = np.sqrt(column_weights, dtype=np.float32)
    features *= column_scales
    dual = _solve_dual(features @ features.T + 1, targets, chosen)
    weights = np.vstack([column_scales[:, None] * (features.T @ dual), dual.sum(0) - threshold])
    if chosen.feature_weights == _TERMS_ONLY:
        weights = weights[-1 - TERM_BUCKET_COUNT :]
    return Classifier(Matrix.from_array(scale * weights), is_multilabel)


def _get_group_widths(features: FloatArray) -> tuple[int, int, int]:
    embedding_width = (features.shape[1] - TERM_BUCKET_COUNT) // 2
    return embedding_width, embedding_width, TERM_BUCKET_COUNT


def _solve_dual(
    kernel: FloatArray, targets: NDArray[np.bool_], options: _Hyperparameters
) -> FloatArray:
    """Return the dual coefficients. `kernel` is overwritten."""
    # A row's weight in the loss is the inverse of its penalty.
    penalties = np.full(len(targets), options.penalty, np.float32)
    if options.is_balanced:
        class_sizes = targets.sum(axis=0)
        penalties *= targets @ class_sizes / class_sizes[class_sizes > 0].mean()
    kernel[np.diag_indices_from(kernel)] += penalties
    return np.asarray(cho_solve(cho_factor(kernel, overwrite_a=True), targets.astype("f")), "f")


def _select_hyperparameters(
    features: FloatArray, targets: NDArray[np.bool_], label_count: int, is_multilabel: bool
) -> tuple[_Hyperparameters, FloatArray]:
    """Return the best hyperparameters, and their cross-validated scores of the labelled rows."""
    widths = _get_group_widths(features)
    kernels = np.array([group @ group.T for group in np.split(features, np.cumsum(widths[:2]), 1)])
    grid = product(
        _FEATURE_WEIGHTS if widths[0] else [_TERMS_ONLY],
        _PENALTIES,
        [False] if is_multilabel else [True, False],
    )
    scores_by_option = {}
    for options in map(_Hyperparameters._make, grid):
        kernel = np.tensordot(np.array(options.feature_weights, np.float32), kernels, 1) + 1
        scores_by_option[options] = _cross_validate(kernel, targets, label_count, options)
    labels = targets[:label_count]

    def measure_quality(options: _Hyperparameters) -> float:
        scores = scores_by_option[options]
        if is_multilabel or labels.shape[1] < 2:
            return -float(np.square(scores.clip(0, 1) - labels).mean())
        margins = scores[labels] - np.where(labels, -np.inf, scores).max(axis=1)
        width = _MARGIN_SMOOTHING * np.abs(margins).mean() or 1
        return float(np.tanh(margins / width).mean())

    def count_errors(options: _Hyperparameters) -> int:
        scores = scores_by_option[options]
        predicted = scores > 0.5 if is_multilabel else scores == scores.max(axis=1, keepdims=True)
        return int((predicted != labels).any(axis=1).sum())

    best = max(scores_by_option, key=measure_quality)
    # Terms alone are served many times faster. With few errors, a tie is not sampling noise.
    cheapest = max(
        (row for row in scores_by_option if row.feature_weights == _TERMS_ONLY), key=measure_quality
    )
    if count_errors(cheapest) <= min(count_errors(best), _MAX_TIED_ERROR_FRACTION * label_count):
        best = cheapest
    return best, scores_by_option[best]


def _cross_validate(
    kernel: FloatArray, targets: NDArray[np.bool_], label_count: int, options: _Hyperparameters
) -> FloatArray:
    """Return each labelled row's scores from a fit on the other folds."""
    scores = np.zeros((label_count, targets.shape[1]), np.float32)
    for fold in np.array_split(np.arange(label_count), min(_FOLD_COUNT, label_count)):
        training = np.delete(np.arange(len(targets)), fold)
        columns = kernel[:, training]
        scores[fold] = columns[fold] @ _solve_dual(columns[training], targets[training], options)
    return scores


def _calibrate_scores(
    scores: FloatArray, labels: NDArray[np.bool_], is_multilabel: bool
) -> tuple[float, float]:
    """Return the scale and the threshold that convert `scores` into logits."""

    def compute_f1(threshold: float) -> float:
        predicted = scores > threshold
        return float((predicted & labels).sum() / (predicted.sum() + labels.sum() or 1))

    threshold = max(_MULTILABEL_THRESHOLDS, key=compute_f1) if is_multilabel else 0

    def compute_log_loss(scale: float) -> float:
        logits = scale * (scores - threshold)
        if is_multilabel:
            return float(np.logaddexp(0, np.where(labels, -logits, logits)).sum())
        return float((np.logaddexp.reduce(logits, axis=1) - logits[labels]).sum())

    return float(min(_LOGIT_SCALES, key=compute_log_loss)), threshold
