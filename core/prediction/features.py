"""The features of an input. Stored weights depend on them, so they must not change."""

import zlib
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from core.retrieval import embedding
from core.retrieval.hashing import (
    FloatArray,
    count_signed_hashes,
    list_word_terms,
    normalize_vector,
)
from core.text.tokenization import split_words_and_punctuation

TERM_BUCKET_COUNT = 4096
_CHARACTER_NGRAM_LENGTH = 4
_MAX_CACHED_TOKEN_CHARACTERS = 20
_NO_VECTOR = np.zeros(0, np.float32)
_NO_TOKENS = np.zeros((0, 0), np.float16), np.zeros((0, 2), np.int32)


@dataclass(frozen=True, eq=False)
class EncodedText:
    """Without an embedding model, every embedding has zero dimensions and there are no tokens."""

    text: str
    embedding: FloatArray
    """The mean of the first window's token vectors, with unit length."""
    first_token_embedding: FloatArray
    """With unit length. The first word often decides the type of a question or a command."""
    term_buckets: NDArray[np.int16]
    term_values: FloatArray
    """With `term_buckets`, a sparse unit vector of hashed words, bigrams and character n-grams."""
    token_vectors: NDArray[np.float16]
    """A row for each token that is not special. Empty unless `encode_text` was asked for them."""
    token_offsets: NDArray[np.int32]
    """The start and end in `text` of each row of `token_vectors`."""

    def to_dense_features(self) -> FloatArray:
        """Return both embeddings and the term vector, concatenated."""
        terms = np.zeros(TERM_BUCKET_COUNT, np.float32)
        terms[self.term_buckets] = self.term_values
        return np.concatenate([self.embedding, self.first_token_embedding, terms])


def encode_text(embedding_model: str, text: str, *, with_tokens: bool) -> EncodedText:
    """Encode `text`. With `with_tokens`, the time is linear in its length, else it is bounded."""
    mean_vector = first_vector = _NO_VECTOR
    token_vectors, token_offsets = _NO_TOKENS
    if embedding_model:
        windows = embedding.load_token_encoder(embedding_model)(text)
        first_window = next(windows)
        mean_vector = normalize_vector(first_window.vectors.mean(axis=0))
        first_vector = normalize_vector(first_window.vectors[:2][-1])
        if with_tokens:
            vectors, offsets = map(np.concatenate, zip(first_window, *windows, strict=True))
            is_text = offsets[:, 0] < offsets[:, 1]
            token_vectors, token_offsets = vectors[is_text].astype(np.float16), offsets[is_text]
    terms = _hash_terms(text)
    (buckets,) = (terms != 0).nonzero()
    return EncodedText(
        text,
        mean_vector,
        first_vector,
        buckets.astype(np.int16),
        terms[buckets],
        token_vectors,
        token_offsets,
    )


def _hash_terms(text: str) -> FloatArray:
    tokens = split_words_and_punctuation(text)
    hashes = set(map(zlib.crc32, map(str.encode, list_word_terms(tokens))))
    for token in tokens:
        is_cacheable = len(token) <= _MAX_CACHED_TOKEN_CHARACTERS
        hashes.update(_hash_cached_ngrams(token) if is_cacheable else _hash_ngrams(token))
    return normalize_vector(count_signed_hashes(hashes, TERM_BUCKET_COUNT))


def _hash_ngrams(token: str) -> tuple[int, ...]:
    padded, length = f" {token} ", _CHARACTER_NGRAM_LENGTH
    starts = range(len(padded) + 1 - length)
    return tuple(zlib.crc32(f"#{padded[start : start + length]}".encode()) for start in starts)


_hash_cached_ngrams = lru_cache(20_000)(_hash_ngrams)
