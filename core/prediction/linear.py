"""The stored form of weights, and a linear classifier of whole inputs."""

from functools import cached_property
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from core.prediction.features import TERM_BUCKET_COUNT, EncodedText
from core.retrieval.hashing import FloatArray


class Matrix(msgspec.Struct, frozen=True, dict=True, forbid_unknown_fields=True):
    shape: tuple[int, ...] = msgspec.field(name="shape")
    data: bytes = msgspec.field(name="data")
    """Little-endian float16, in row-major order."""

    @classmethod
    def from_array(cls, array: NDArray[Any]) -> Self:
        return cls(array.shape, array.astype("<f2").tobytes())

    @cached_property
    def array(self) -> FloatArray:
        return np.frombuffer(self.data, "<f2").reshape(self.shape).astype(np.float32)


class Classifier(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    weights: Matrix = msgspec.field(name="weights")
    """A row for each of `EncodedText.to_dense_features` and the bias, a column for each class."""
    is_multilabel: bool = msgspec.field(name="multilabel")
    """Each column is then an independent decision, which is positive above a probability of 0.5."""

    @property
    def uses_embeddings(self) -> bool:
        """If not, `weights` has no rows for them."""
        return self.weights.shape[0] > TERM_BUCKET_COUNT + 1

    def predict_probabilities(self, text: EncodedText) -> FloatArray:
        weights = self.weights.array
        term_weights = weights[-1 - TERM_BUCKET_COUNT : -1]
        logits = weights[-1] + text.term_values @ term_weights.take(text.term_buckets, 0)
        if self.uses_embeddings:
            embeddings = np.concatenate([text.embedding, text.first_token_embedding])
            logits += embeddings @ weights[: len(embeddings)]
        if self.is_multilabel:
            return np.asarray((1 + np.tanh(logits / 2)) / 2, np.float32)
        exponentials = np.exp(logits - logits.max())
        return np.asarray(exponentials / exponentials.sum(), np.float32)
