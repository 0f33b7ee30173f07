"""A conditional random field over sets of tagged spans that do not overlap.

A span's score is the start score of its first word, the inside score of each word and the end score
of its last word. Stored weights depend on the features, so they must not change.
"""

import zlib
from functools import reduce
from typing import NamedTuple

import msgspec
import numpy as np
import regex
from numpy.typing import NDArray

from core.prediction.features import EncodedText
from core.prediction.linear import Matrix
from core.retrieval.hashing import FloatArray
from core.text.tokenization import UNSPACED_SCRIPTS

START, INSIDE, END = range(3)
MAX_SPAN_WORDS = 64
_MIN_SPAN_PROBABILITY = 0.15
_MAX_ABSOLUTE_SCORE = 30
# Korean attaches particles to a word, so a value can end after any syllable.
_SYLLABIC_SCRIPTS = UNSPACED_SCRIPTS + r"\p{Hangul}"
_WORD = regex.compile(rf"[[\p{{L}}\p{{M}}]--[{_SYLLABIC_SCRIPTS}]]+|\d+|\S\p{{M}}*", regex.V1)
_TEXT, _SHAPE, _PREFIX, _SUFFIX, _LENGTH = range(5)
# Each hashed feature is a conjunction of (attribute, offset of the word).
_TEMPLATES = (
    (),
    *(((_TEXT, offset),) for offset in range(-3, 3)),
    *(((attribute, 0),) for attribute in (_SHAPE, _PREFIX, _SUFFIX)),
    ((_SHAPE, 0), (_LENGTH, 0)),
    ((_SHAPE, -1), (_SHAPE, 0)),
    ((_SHAPE, 0), (_SHAPE, 1)),
)
_MAX_OFFSET = 3
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Span(NamedTuple):
    start: int
    end: int
    tag: int
    probability: float


class Marginals(NamedTuple):
    probabilities: NDArray[np.float64]
    """With the shape of the scores: that a span starts at, contains or ends at each word."""
    normalizers: NDArray[np.float64]
    """The ratio of the partition function up to each word to that up to the previous word."""
    boundary_probabilities: NDArray[np.float64]
    """That no span continues past each word."""


class Tagger(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Each matrix has groups of columns: one column for each tag, then one that all tags share."""

    hashed_weights: Matrix = msgspec.field(name="hashed_weights")
    """A row for each bucket. The groups are start, inside and end."""
    vector_weights: Matrix = msgspec.field(name="vector_weights")
    """The same groups, then the start of the next word and the end of the previous word."""
    sentence_weights: Matrix = msgspec.field(name="sentence_weights")
    """A row for each dimension of the sentence embedding and the bias. The group is start."""

    def find_spans(self, text: EncodedText, tag_biases: FloatArray) -> list[Span]:
        """Return the likely spans, with character offsets, the likeliest first. They can overlap.

        `tag_biases` is added to the start scores.
        """
        offsets = find_word_offsets(text.text)
        if not len(offsets):
            return []
        hashed_weights = self.hashed_weights.array
        buckets = hash_word_features(text.text, offsets) % len(hashed_weights)
        scores = combine_scores(
            reduce(np.add, (hashed_weights[column] for column in buckets.T)),
            pool_word_vectors(text, offsets) @ self.vector_weights.array,
            np.append(text.embedding, np.float32(1)) @ self.sentence_weights.array,
            np.arange(1, len(offsets) + 1),
        )
        scores[:, START] += tag_biases
        probabilities, normalizers, boundary_probabilities = compute_marginals(scores)
        spans = []
        for first, tag in np.argwhere(probabilities[:, START] > _MIN_SPAN_PROBABILITY).tolist():
            words = slice(first, first + MAX_SPAN_WORDS)
            inside = np.cumsum(scores[words, INSIDE, tag] - np.log(normalizers[words]))
            by_length = np.exp(scores[first, START, tag] + inside + scores[words, END, tag])
            by_length *= boundary_probabilities[words]
            for index in np.flatnonzero(by_length > _MIN_SPAN_PROBABILITY):
                start, end = int(offsets[first, 0]), int(offsets[first + index, 1])
                spans.append(Span(start, end, tag, min(float(by_length[index]), 1)))
        return sorted(spans, key=lambda span: -span.probability)


def find_word_offsets(text: str) -> NDArray[np.intp]:
    """Return the start and end of each run of letters or of digits, and of each other symbol."""
    return np.array([match.span() for match in _WORD.finditer(text)], np.intp).reshape(-1, 2)


def hash_word_features(text: str, offsets: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return a row for each word and a column for each of `_TEMPLATES`."""
    # A word keeps the whitespace character before it, which is a part of its shape.
    words = [
        (text[start - 1 : start].isspace() * text[start - 1], text[start:end])
        for start, end in offsets.tolist()
    ]
    hashes_by_word = {word: _hash_attributes(*word) for word in set(words)}
    attributes = np.zeros((len(words) + 2 * _MAX_OFFSET, _LENGTH + 1), np.uint64)
    attributes[_MAX_OFFSET:-_MAX_OFFSET] = [hashes_by_word[word] for word in words]
    hashes = np.tile(np.arange(1, len(_TEMPLATES) + 1, dtype=np.uint64), (len(words), 1))
    hashes *= _HASH_MULTIPLIER
    for column, template in zip(hashes.T, _TEMPLATES, strict=True):
        for attribute, offset in template:
            column ^= attributes[_MAX_OFFSET + offset :, attribute][: len(words)]
            column *= _HASH_MULTIPLIER
    return (hashes >> np.uint64(33)).astype(np.intp)


def _hash_attributes(whitespace: str, word: str) -> list[int]:
    if word.isdigit():
        shape = "9"
    elif word.isupper():
        shape = "A"
    elif word.lower() != word.upper():
        shape = "Aa" if word[0].isupper() else "a"
    else:
        # The Unicode block approximates the script.
        shape = f"U{ord(word[0]) >> 12}" if word[0].isalpha() else word[0]
    folded = word.casefold()
    attributes = folded, whitespace + shape, folded[:4], folded[-3:], str(min(len(word), 12))
    return [zlib.crc32(attribute.encode(errors="replace")) for attribute in attributes]


def pool_word_vectors(text: EncodedText, offsets: NDArray[np.intp]) -> FloatArray:
    """Return each word's mean token vector, with unit length, minus the mean over the words.

    A row of zeros before the first word and after the last stands for the missing neighbor.
    """
    sums = np.zeros((len(text.token_vectors) + 1, len(text.embedding)), np.float32)
    if len(text.token_vectors):
        np.cumsum(text.token_vectors.astype(np.float32), axis=0, out=sums[1:])
    first_tokens = np.searchsorted(text.token_offsets[:, 1], offsets[:, 0], side="right")
    end_tokens = np.searchsorted(text.token_offsets[:, 0], offsets[:, 1])
    vectors = sums[end_tokens] - sums[first_tokens]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-6
    padded = np.zeros((len(vectors) + 2, vectors.shape[1]), np.float32)
    padded[1:-1] = vectors - vectors.mean(axis=0)
    return padded


def combine_scores(
    hashed_scores: FloatArray,
    vector_scores: FloatArray,
    sentence_scores: FloatArray,
    rows: NDArray[np.intp],
) -> FloatArray:
    """Return scores with the shape (word, START to END, tag).

    `rows` has each word's row of `vector_scores`, where the adjacent rows are its neighbors'.
    """
    width = sentence_scores.shape[-1]
    vector_scores = vector_scores.reshape(-1, 5, width)
    scores = hashed_scores.reshape(-1, 3, width) + vector_scores[rows, :3]
    scores[:, START] += vector_scores[rows - 1, 3] + sentence_scores
    scores[:, END] += vector_scores[rows + 1, 4]
    scores = scores[..., :-1] + scores[..., -1:]
    return scores.clip(-_MAX_ABSOLUTE_SCORE, _MAX_ABSOLUTE_SCORE)


def compute_marginals(scores: FloatArray) -> Marginals:
    """Run the forward-backward algorithm on `scores`, with the shape (word, ..., 3, tag)."""
    start, inside, end = np.exp(np.moveaxis(scores, -2, 0), dtype=np.float64, order="C")
    forward, backward = np.empty_like(start), np.empty_like(start)
    normalizers = np.empty((*start.shape[:-1], 1))
    boundaries = np.empty_like(normalizers)
    open_spans = np.zeros_like(start[0])
    for index in range(len(scores)):
        open_spans = (open_spans + start[index]) * inside[index]
        normalizers[index] = 1 + np.vecdot(open_spans, end[index])[..., None]
        forward[index] = open_spans = open_spans / normalizers[index]
    inside /= normalizers
    open_spans, boundary = np.zeros_like(start[0]), np.ones_like(normalizers[0])
    for index in reversed(range(len(scores))):
        boundaries[index] = boundary
        backward[index] = open_spans + end[index] * boundary
        open_spans = backward[index] * inside[index]
        boundary = boundary / normalizers[index] + np.vecdot(open_spans, start[index])[..., None]
    probabilities = [start * inside * backward, forward * backward, forward * end * boundaries]
    return Marginals(np.stack(probabilities, -2), normalizers[..., 0], boundaries[..., 0])
