"""Fits a `Tagger` by stochastic gradient descent on the softmax-margin loss, with dropout."""

from collections.abc import Sequence
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from core.prediction.features import EncodedText
from core.prediction.linear import Matrix
from core.prediction.tagger import (
    END,
    INSIDE,
    START,
    Tagger,
    combine_scores,
    compute_marginals,
    find_word_offsets,
    hash_word_features,
    pool_word_vectors,
)
from core.retrieval.hashing import FloatArray

_MAX_HASHED_WEIGHTS = 1 << 20
_MAX_BUCKETS = 1 << 14
# A long input is split into segments, and only a sample of those without a value is kept.
_SEGMENT_WORDS = 12
_MAX_EMPTY_SEGMENTS_PER_ROW = 4
_MAX_TRAINING_WORDS = 30_000
_BATCH_WORDS = 192
_MAX_BATCH_ROWS = 24
_EPOCHS = 10
_MIN_STEPS, _MAX_STEPS = 120, 400
_LEARNING_RATE = 0.06
# The learning rate of each group of weights, as a multiple of `_LEARNING_RATE`.
_HASHED_RATE, _HASHED_ONLY_RATE, _VECTOR_RATE, _SHARED_RATE = 0.5, 1.4, 9, 0.25
_DROPOUT_FRACTION = 0.2
_MARGIN = 2
_START_BIAS = -4


class Mention(NamedTuple):
    """A value of a label. Which of its occurrences in the input is the source is latent."""

    tag: int
    occurrences: list[tuple[int, int]]
    """The indexes of the first word and of the last."""


class _Excerpt(NamedTuple):
    """The segments of one input that are trained on, concatenated."""

    segment_lengths: NDArray[np.intp]
    buckets: NDArray[np.intp]
    vectors: FloatArray
    """Each segment also has a row for the word before it, and for the word after it."""
    sentence: FloatArray
    mentions: list[Mention]


def fit_tagger(rows: Sequence[tuple[EncodedText, list[Mention]]], tag_count: int) -> Tagger:
    """Fit a tagger on as many of the first `rows` as `_MAX_TRAINING_WORDS` allows."""
    generator, width = np.random.default_rng(0), tag_count + 1
    bucket_count = min(_MAX_BUCKETS, _MAX_HASHED_WEIGHTS // (3 * width))
    excerpts, word_count = [], 0
    for text, mentions in rows:
        if word_count < _MAX_TRAINING_WORDS and len(offsets := find_word_offsets(text.text)):
            excerpts.append(_build_excerpt(text, offsets, mentions, bucket_count, generator))
            word_count += len(excerpts[-1].buckets)
    dimension = len(rows[0][0].embedding)
    shapes = (bucket_count, 3 * width), (dimension, 5 * width), (dimension + 1, width)
    weights = [np.zeros(shape, np.float32) for shape in shapes]
    weights[-1][-1, -1] = _START_BIAS
    step_count = min(max(_EPOCHS * word_count // _BATCH_WORDS, _MIN_STEPS), _MAX_STEPS)
    batch_size = max(min(round(_BATCH_WORDS * len(excerpts) / word_count), _MAX_BATCH_ROWS), 1)
    order: list[int] = []
    for step in range(step_count):
        if len(order) < batch_size:
            order += generator.permutation(len(excerpts)).tolist()
        batch, order = [excerpts[index] for index in order[:batch_size]], order[batch_size:]
        _update_weights(weights, batch, _LEARNING_RATE * (1 - step / step_count), generator)
    return Tagger(*map(Matrix.from_array, weights))


def _build_excerpt(
    text: EncodedText,
    offsets: NDArray[np.intp],
    mentions: list[Mention],
    bucket_count: int,
    generator: np.random.Generator,
) -> _Excerpt:
    is_mentioned, can_split = np.zeros(len(offsets), bool), np.ones(len(offsets), bool)
    for mention in mentions:
        for first, last in mention.occurrences:
            is_mentioned[first], can_split[first + 1 : last + 1] = True, False
    bounds = [0]
    for index in np.flatnonzero(can_split).tolist():
        if index - bounds[-1] >= _SEGMENT_WORDS:
            bounds.append(index)
    is_kept = np.logical_or.reduceat(is_mentioned, bounds)
    is_kept[generator.permutation(np.flatnonzero(~is_kept))[:_MAX_EMPTY_SEGMENTS_PER_ROW]] = True
    segments = list(compress(pairwise([*bounds, len(offsets)]), is_kept))
    words = np.concatenate([np.arange(start, end) for start, end in segments])
    vector_rows = np.concatenate([np.arange(start, end + 2) for start, end in segments])
    return _Excerpt(
        np.array([end - start for start, end in segments]),
        hash_word_features(text.text, offsets)[words] % bucket_count,
        pool_word_vectors(text, offsets)[vector_rows],
        np.append(text.embedding, np.float32(1)),
        [
            Mention(tag, np.searchsorted(words, occurrences).tolist())
            for tag, occurrences in sorted(mentions, key=lambda mention: len(mention.occurrences))
        ],
    )


def _update_weights(
    weights: list[FloatArray], batch: list[_Excerpt], rate: float, generator: np.random.Generator
) -> None:
    """Take one step of gradient descent, in place."""
    hashed_weights, vector_weights, sentence_weights = weights
    word_counts = np.array([len(excerpt.buckets) for excerpt in batch])
    starts = np.cumsum(word_counts) - word_counts
    lengths = np.concatenate([excerpt.segment_lengths for excerpt in batch])
    segment_indexes = np.repeat(np.arange(len(lengths)), lengths)
    word_indexes = np.arange(lengths.sum()) - (np.cumsum(lengths) - lengths)[segment_indexes]
    rows = np.arange(lengths.sum()) + 2 * segment_indexes + 1

    def sample_dropout(shape: tuple[int, ...]) -> FloatArray:
        is_kept = generator.random(shape, np.float32) > _DROPOUT_FRACTION
        return is_kept * np.float32(1 / (1 - _DROPOUT_FRACTION))

    buckets = np.concatenate([excerpt.buckets for excerpt in batch])
    used_buckets, columns = np.unique(buckets.ravel(), return_inverse=True)
    row_starts = np.arange(len(buckets) + 1) * buckets.shape[1]
    hashed_features = csr_array((sample_dropout(columns.shape), columns, row_starts))
    vectors = np.concatenate([excerpt.vectors for excerpt in batch])
    vectors *= sample_dropout(vectors.shape)
    sentences = np.array([excerpt.sentence for excerpt in batch])
    scores = combine_scores(
        hashed_features @ hashed_weights[used_buckets],
        vectors @ vector_weights,
        np.repeat(sentences @ sentence_weights, word_counts, axis=0),
        rows,
    )
    targets = np.zeros_like(scores)
    for excerpt, start, end in zip(batch, starts, starts + word_counts, strict=True):
        _mark_targets(targets[start:end], scores[start:end], excerpt.mentions)
    scores[:, (START, END)] -= _MARGIN * targets[:, (START, END)]
    padded_scores = np.full((lengths.max(), len(lengths), *scores.shape[1:]), -np.inf, np.float32)
    padded_scores[word_indexes, segment_indexes] = scores
    probabilities = compute_marginals(padded_scores).probabilities[word_indexes, segment_indexes]

    gradient = rate * (probabilities.astype(np.float32) - targets)
    gradient = np.dstack([gradient, _SHARED_RATE * gradient.sum(axis=2)])
    vector_gradient = np.zeros((len(vectors), 5, gradient.shape[2]), np.float32)
    vector_gradient[rows, :3] = gradient
    vector_gradient[rows - 1, 3] = gradient[:, START]
    vector_gradient[rows + 1, 4] = gradient[:, END]
    vector_weights -= vectors.T @ (_VECTOR_RATE * vector_gradient.reshape(len(vectors), -1))
    sentence_gradient = sentences.T @ np.add.reduceat(gradient[:, START], starts)
    # The bias is left to the hashed feature that every word has.
    sentence_weights[:-1] -= _VECTOR_RATE * sentence_gradient[:-1]
    gradient *= _HASHED_RATE if vectors.size else _HASHED_ONLY_RATE
    hashed_weights[used_buckets] -= hashed_features.T @ gradient.reshape(len(gradient), -1)


def _mark_targets(targets: FloatArray, scores: FloatArray, mentions: list[Mention]) -> None:
    """Mark each mention's highest-scoring occurrence that overlaps no marked span."""
    used_words: set[int] = set()
    for tag, occurrences in mentions:
        available = [
            span for span in occurrences if used_words.isdisjoint(range(span[0], span[1] + 1))
        ]
        if not available:
            continue
        first, last = available[0]
        if len(available) > 1:
            totals = [
                scores[i, START, tag] + scores[i : j + 1, INSIDE, tag].sum() + scores[j, END, tag]
                for i, j in available
            ]
            first, last = available[np.argmax(totals)]
        used_words.update(range(first, last + 1))
        targets[first, START, tag] = targets[last, END, tag] = 1
        targets[first : last + 1, INSIDE, tag] = 1
