"""A classifier's label logits, read from the logprobs of its first output token.

An edit of a block shifts the logits about equally for all inputs. So a few calls measure the
shift, and adding it to the block's known logits predicts the edit's loss on all other inputs.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from core.protocol.chat_response import TopLogprob
from core.text.normalization import normalize_text

Logits = NDArray[np.float64]
"""A row for each case, a column for each label, and a last column for any other output."""

# Smoothing, so that one wrong label cannot outweigh many correct ones.
_MIN_PROBABILITY = 0.002
# An edit's effect beyond its shift is shrunk by half if it was observed on this many cases.
_SHRINKAGE_CASE_COUNT = 16
# The probability mass that must be on first tokens which identify a single label.
_MIN_DISCRIMINATIVE_MASS = 0.05


def can_identify_labels(
    labels: Sequence[str], first_tokens: Sequence[Sequence[TopLogprob]]
) -> bool:
    """Return whether `first_tokens` distinguish `labels`, which must be normalized."""
    mass = sum(
        math.exp(token.logprob)
        for tokens in first_tokens
        for token in tokens
        if len(_find_labels_starting_with(labels, token)) == 1
    )
    return mass >= _MIN_DISCRIMINATIVE_MASS * len(first_tokens)


def compute_logits(
    labels: Sequence[str], priors: NDArray[np.float64], first_tokens: Sequence[Sequence[TopLogprob]]
) -> Logits:
    """Return a row for each item of `first_tokens`. The row of an empty item is NaN."""
    probabilities = [
        _compute_label_probabilities(labels, priors + _MIN_PROBABILITY, tokens)
        for tokens in first_tokens
    ]
    return np.asarray(np.log(np.array(probabilities) + _MIN_PROBABILITY))


def compute_cross_entropy(logits: Logits, label_indices: NDArray[np.int_]) -> float:
    return float(-log_softmax(logits, axis=1)[np.arange(len(label_indices)), label_indices].mean())


def estimate_edit_loss(
    logits: Logits, label_indices: NDArray[np.int_], rows: list[int], observed: Logits
) -> float:
    """Estimate an edit's cross entropy on all cases from `observed`, its logits on `rows`."""
    shifted = logits + (observed - logits[rows]).mean(axis=0)
    observed_loss = compute_cross_entropy(observed, label_indices[rows])
    residual = observed_loss - compute_cross_entropy(shifted[rows], label_indices[rows])
    weight = len(rows) / (len(rows) + _SHRINKAGE_CASE_COUNT) if len(rows) < len(logits) else 1
    return compute_cross_entropy(shifted, label_indices) + weight * residual


def _find_labels_starting_with(labels: Sequence[str], token: TopLogprob) -> list[int]:
    prefix = normalize_text(token.token)
    return [index for index, label in enumerate(labels) if prefix and label.startswith(prefix)]


def _compute_label_probabilities(
    labels: Sequence[str], priors: NDArray[np.float64], tokens: Sequence[TopLogprob]
) -> list[float]:
    """Split each token's probability among its labels by `priors`. Without tokens, return NaN."""
    probabilities = [0.0 if tokens else math.nan] * len(labels)
    for token in tokens:
        for index in (indices := _find_labels_starting_with(labels, token)):
            probabilities[index] += math.exp(token.logprob) * priors[index] / priors[indices].sum()
    return [*probabilities, max(1 - sum(probabilities), 0)]
