"""Decodes stored weights, and applies them to a request's input."""

import msgspec

from core.prediction.base import OutputModel, Prediction
from core.prediction.classes import ClassModel, ClassSetModel
from core.prediction.extraction import ExtractionModel, ToolCallModel
from core.prediction.features import encode_text
from core.text.patterns import Pattern, extract_placeholders

MAX_INPUT_CHARACTERS = 4000
_decode_model = msgspec.msgpack.Decoder(
    ClassModel | ClassSetModel | ExtractionModel | ToolCallModel
).decode


def extract_model_input(user_pattern: Pattern, text: str) -> str:
    """Return the start of the part of `text` that is not the application's template."""
    return "\n".join(extract_placeholders(user_pattern, text) or [text])[:MAX_INPUT_CHARACTERS]


class LoadedModel:
    def __init__(self, weights: bytes, embedding_model: str, user_pattern: Pattern) -> None:
        self._model: OutputModel = _decode_model(weights)
        # The decoded float16 weights, and their float32 copy.
        self.byte_count = 3 * len(weights)
        self._embedding_model, self._user_pattern = embedding_model, user_pattern

    def predict(self, text: str) -> Prediction:
        text = extract_model_input(self._user_pattern, text)
        return self._model.predict(
            encode_text(self._embedding_model, text, with_tokens=self._model.needs_tokens)
        )
