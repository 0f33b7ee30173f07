"""The input of a fit."""

from typing import NamedTuple

from core.prediction.features import EncodedText


class TrainingRow(NamedTuple):
    text: EncodedText
    label: str


class FitOptions(NamedTuple):
    embedding_model: str
    """The model that encoded the rows, or "". A fit can encode names with it."""
