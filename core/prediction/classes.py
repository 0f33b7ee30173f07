"""Models whose output is a class, or a set of classes."""

import json

import msgspec
import numpy as np

from core.prediction.base import OutputModel, Prediction
from core.prediction.features import EncodedText
from core.prediction.linear import Classifier

_MAX_RANKED_CLASSES = 5


class ClassModel(OutputModel, frozen=True, tag="class"):
    classes: tuple[str | None, ...] = msgspec.field(name="classes")
    """None stands for all private classes, for which nothing is predicted."""
    classifier: Classifier = msgspec.field(name="classifier")

    def predict(self, text: EncodedText) -> Prediction:
        probabilities = self.classifier.predict_probabilities(text)
        indices = (-probabilities).argsort()[:_MAX_RANKED_CLASSES].tolist()
        ranked = [self.classes[i] for i in indices]
        if ranked[0] is None:
            return Prediction((), 0)
        return Prediction(tuple(filter(None, ranked)), float(probabilities[indices[0]]))

    @property
    def uses_embeddings(self) -> bool:
        return self.classifier.uses_embeddings

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(filter(None, self.classes))


class ClassSetModel(OutputModel, frozen=True, tag="class-set"):
    classes: tuple[str, ...] = msgspec.field(name="classes")
    """In the order in which a label lists them."""
    classifier: Classifier = msgspec.field(name="classifier")
    separator: str = msgspec.field(name="separator")
    is_json_array: bool = msgspec.field(name="json_array")
    can_be_empty: bool = msgspec.field(name="can_be_empty")

    def predict(self, text: EncodedText) -> Prediction:
        probabilities = self.classifier.predict_probabilities(text)
        is_member = probabilities > 0.5
        if not self.can_be_empty:
            is_member[probabilities.argmax()] = True
        members = [self.classes[index] for index in np.flatnonzero(is_member)]
        output = self.separator.join(members)
        if self.is_json_array:
            output = json.dumps(members, ensure_ascii=False, separators=(self.separator, ":"))
        confidence = np.where(is_member, probabilities, 1 - probabilities).prod()
        return Prediction((output,), float(confidence))

    @property
    def uses_embeddings(self) -> bool:
        return self.classifier.uses_embeddings

    @property
    def names(self) -> tuple[str, ...]:
        return self.classes
