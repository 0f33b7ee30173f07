"""Ranks a corpus by input similarity, and by how well each output matches the predicted one."""

import zlib
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from core.demonstration import Demonstration
from core.retrieval import embedding
from core.retrieval.corpus import RetrievalCorpus
from core.retrieval.hashing import (
    FloatArray,
    count_signed_hashes,
    list_word_terms,
    normalize_vector,
)
from core.text.entities import extract_entities, extract_tokens
from core.text.patterns import Pattern, extract_placeholders
from core.text.tokenization import split_words, split_words_and_punctuation

_MAX_TEXT_CHARACTERS = 2000
_HASH_BUCKET_COUNT = 640
_WORD_FEATURE_WEIGHT = 0.3
_MAX_OUTPUT_TERMS = 256
_RIDGE_PENALTY = 0.5


def extract_user_text(user_pattern: Pattern, text: str) -> str:
    """Return the part of `text` that is not the application's template."""
    return " ".join(extract_placeholders(user_pattern, text) or [text])[:_MAX_TEXT_CHARACTERS]


class _InputMatrix:
    """The input features of a corpus, as int8 values with two scales for each row."""

    def __init__(self, texts: Sequence[str], embeddings: NDArray[np.int8]) -> None:
        self._embeddings = embeddings
        # With a row for each bucket, so that a query reads only the buckets that it has.
        self._word_counts = np.stack([_count_words(text).astype(np.int8) for text in texts], axis=1)
        dense, sparse = np.hsplit(self.to_dense(), [embeddings.shape[1]])
        self._embedding_scales = _compute_row_scales(dense, embeddings)
        self._word_scales = _compute_row_scales(sparse, self._word_counts.T)
        self.byte_count = self._word_counts.nbytes

    def get_row(self, index: int) -> FloatArray:
        word_counts = self._word_counts[:, index].astype(np.float32)
        return _build_input_features(self._embeddings[index], word_counts)

    def to_dense(self) -> FloatArray:
        return np.array([self.get_row(index) for index in range(len(self._embeddings))])

    def compute_dot_products(self, query: FloatArray) -> FloatArray:
        """Return the product of each row with `query`."""
        width = self._embeddings.shape[1]
        dense, sparse = query[:width], query[width:]
        (buckets,) = sparse.nonzero()
        products: FloatArray = sparse[buckets] @ self._word_counts[buckets].astype(np.float32)
        products *= self._word_scales
        if width:
            products += self._embeddings.astype(np.float32) @ dense * self._embedding_scales
        return products


class RetrievalIndex:
    def __init__(self, corpus: RetrievalCorpus) -> None:
        # An index is cached under a weak reference to its corpus, so it must not hold the corpus.
        self._demonstrations, self._user_pattern = corpus.demonstrations, corpus.user_pattern
        self._has_classes = corpus.has_classes
        self._encode = embedding.load_encoder(corpus.embedding_model)
        row_count = len(corpus.demonstrations)
        flat_embeddings = np.frombuffer(corpus.embeddings, np.int8)
        embeddings = flat_embeddings.reshape(row_count, len(flat_embeddings) // row_count)
        self._inputs = _InputMatrix(
            [extract_user_text(corpus.user_pattern, row.input) for row in corpus.demonstrations],
            embeddings,
        )
        self._output_features = _build_output_features(
            [
                {row.output} if corpus.has_classes else set(split_words(row.output))
                for row in corpus.demonstrations
            ]
        )
        # Ridge regression from input features to output features.
        features, outputs = self._inputs.to_dense(), self._output_features
        if row_count < features.shape[1]:
            self._weights = features.T @ np.linalg.solve(_build_gram_matrix(features.T), outputs)
        else:
            self._weights = np.linalg.solve(_build_gram_matrix(features), features.T @ outputs)
        self.byte_count = self._inputs.byte_count + outputs.nbytes + self._weights.nbytes

    def search(
        self, text: str, count: int, output_weight: float, excluded_index: int | None = None
    ) -> tuple[Demonstration, ...]:
        """Return the `count` best demonstrations for `text`, the best last.

        The result is the same as for a corpus without the row `excluded_index`.
        """
        text = extract_user_text(self._user_pattern, text)
        query = _build_input_features(self._encode(text), _count_words(text))
        prediction = query @ self._weights
        if excluded_index is not None:
            # The closed-form leave-one-out update of ridge regression.
            row = self._inputs.get_row(excluded_index)
            influence = self._inverse_gram_matrix @ row
            residual = self._output_features[excluded_index] - row @ self._weights
            prediction -= residual * (query @ influence) / (1 - row @ influence)
        scores = self._inputs.compute_dot_products(query) + output_weight * (
            self._output_features @ prediction
        )
        top_count = min(count + 1, len(scores))
        top_indices = scores.argpartition(-top_count)[-top_count:]
        ranked = sorted(zip(scores[top_indices].tolist(), top_indices.tolist(), strict=True))
        matches = [self._demonstrations[i] for _, i in ranked if i != excluded_index][-count:]
        return tuple(matches if self._has_classes else self._sort_by_copy_risk(matches, text))

    def _sort_by_copy_risk(
        self, demonstrations: Sequence[Demonstration], text: str
    ) -> list[Demonstration]:
        """Put those with entities that `text` lacks first: a model copies most from the last."""
        request_tokens = extract_tokens(text, *self._user_pattern)

        def is_safe(demonstration: Demonstration) -> bool:
            user_text = extract_user_text(self._user_pattern, demonstration.input)
            output = demonstration.output[:_MAX_TEXT_CHARACTERS]
            return extract_entities(user_text, output) <= request_tokens

        return sorted(demonstrations, key=is_safe)

    @cached_property
    def _inverse_gram_matrix(self) -> FloatArray:
        return np.asarray(np.linalg.inv(_build_gram_matrix(self._inputs.to_dense())), np.float32)


def _build_gram_matrix(features: FloatArray) -> FloatArray:
    """Return the products of the columns of `features`, with the ridge penalty."""
    gram_matrix = features.T @ features
    gram_matrix[np.diag_indices_from(gram_matrix)] += _RIDGE_PENALTY
    return gram_matrix


def _compute_row_scales(scaled: FloatArray, values: NDArray[np.int8]) -> FloatArray:
    """Return the factor by which each row of `scaled` is a multiple of that row of `values`."""
    norms = np.maximum(np.linalg.norm(values.astype(np.float32), axis=1), 1)
    return np.asarray(np.linalg.norm(scaled, axis=1) / norms, np.float32)


def _count_words(text: str) -> FloatArray:
    """Return the hashed unigrams and bigrams."""
    terms = list_word_terms(split_words_and_punctuation(text))
    return count_signed_hashes(set(map(zlib.crc32, map(str.encode, terms))), _HASH_BUCKET_COUNT)


def _build_input_features(
    text_embedding: NDArray[np.int8], word_features: FloatArray
) -> FloatArray:
    """Concatenate the embedding with the word features, as one unit vector."""
    if not len(text_embedding):
        return normalize_vector(word_features)
    dense = normalize_vector(text_embedding.astype(np.float32)) * (1 - _WORD_FEATURE_WEIGHT) ** 0.5
    sparse = normalize_vector(word_features) * _WORD_FEATURE_WEIGHT**0.5
    return normalize_vector(np.concatenate([dense, sparse]))


def _build_output_features(term_sets: Sequence[set[str]]) -> FloatArray:
    """Return a bag-of-terms row for each output, over the most frequent terms."""
    counts = Counter(term for terms in term_sets for term in sorted(terms))
    columns = {term: index for index, (term, _) in enumerate(counts.most_common(_MAX_OUTPUT_TERMS))}
    rows = np.zeros((len(term_sets), len(columns)), np.float32)
    for row, terms in zip(rows, term_sets, strict=True):
        row[[columns[term] for term in terms if term in columns]] = max(len(terms), 1) ** -0.5
    return rows
