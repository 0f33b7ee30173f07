"""The interface of a predictor's fitted model."""

from abc import abstractmethod
from typing import ClassVar, NamedTuple

import msgspec

from core.abstract_struct import AbstractStructMeta
from core.prediction.features import EncodedText


class Prediction(NamedTuple):
    outputs: tuple[str, ...]
    """In the labels' form, the likeliest first. Empty if there is none; "" is no tool call."""
    confidence: float
    """An estimate of the score of the first output, from 0 to 1."""


class OutputModel(
    msgspec.Struct,
    metaclass=AbstractStructMeta,
    frozen=True,
    dict=True,
    forbid_unknown_fields=True,
    tag_field="type",
):
    """Stored as MessagePack. A subclass sets `tag` and its field names, which must never change."""

    needs_tokens: ClassVar[bool] = False
    """Whether `predict` reads `EncodedText.token_vectors`."""

    @property
    def uses_embeddings(self) -> bool:
        return True

    @abstractmethod
    def predict(self, text: EncodedText) -> Prediction: ...

    @property
    @abstractmethod
    def names(self) -> tuple[str, ...]:
        """Every text that it stores. A prediction has only these, and spans of its own input."""
