"""Feature hashing of a text's terms. Stored weights depend on it, so it must not change."""

import math
from collections.abc import Collection
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float32]

_SIGNS = np.array([-1.0, 1.0])


def list_word_terms(tokens: list[str]) -> list[str]:
    """Return the tokens and their bigrams. The first token forms one with the start."""
    return [*tokens, *map(" ".join, pairwise(["", *tokens]))]


def count_signed_hashes(hashes: Collection[int], bucket_count: int) -> FloatArray:
    """Return the sum in each bucket. The highest of a hash's 32 bits is its sign."""
    values = np.fromiter(hashes, np.int64, len(hashes))
    return np.bincount(values % bucket_count, _SIGNS[values >> 31], bucket_count).astype(np.float32)


def normalize_vector(vector: FloatArray) -> FloatArray:
    return vector / np.float32(math.sqrt(vector.dot(vector)) or 1)
