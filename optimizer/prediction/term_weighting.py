"""Fits a classifier for long inputs, whose few informative terms the other terms would outweigh."""

import dataclasses
from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from core.prediction.features import TERM_BUCKET_COUNT, EncodedText
from core.prediction.linear import Classifier, Matrix
from core.retrieval.hashing import FloatArray
from optimizer.prediction.classifier import fit_classifier

_MIN_Z_SCORE = 3.5
# Multiplied by the fraction of buckets that an input fills, since short inputs gain nothing.
_WEIGHT_PER_Z_SCORE = 5


def fit_term_weighted_classifier(
    texts: Sequence[EncodedText],
    targets: NDArray[np.bool_],
    *,
    is_multilabel: bool = False,
    name_row_count: int = 0,
) -> Classifier:
    """Call `fit_classifier` with more weight on the terms that correlate with a target column."""
    terms = np.array([text.to_dense_features()[-TERM_BUCKET_COUNT:] for text in texts])
    covariances = _standardize_columns(terms).T @ _standardize_columns(targets.astype(np.float32))
    z_scores = np.abs(covariances).max(axis=1) / len(texts) ** 0.5
    filled_fraction = int(np.count_nonzero(terms)) / terms.size
    scales = 1 + _WEIGHT_PER_Z_SCORE * filled_fraction * (z_scores - _MIN_Z_SCORE).clip(0)
    scales /= np.linalg.norm(terms * scales) / len(texts) ** 0.5 or 1
    scaled_texts = [
        dataclasses.replace(text, term_values=text.term_values * scales[text.term_buckets])
        for text in texts
    ]
    classifier = fit_classifier(
        scaled_texts, targets, is_multilabel=is_multilabel, name_row_count=name_row_count
    )
    weights = classifier.weights.array.copy()
    weights[-1 - TERM_BUCKET_COUNT : -1] *= scales[:, None]
    return msgspec.structs.replace(classifier, weights=Matrix.from_array(weights))


def _standardize_columns(matrix: FloatArray) -> FloatArray:
    return np.asarray((matrix - matrix.mean(axis=0)) / (matrix.std(axis=0) + 1e-9), np.float32)
