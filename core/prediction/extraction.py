"""Models whose output is a draft of a JSON value or of a tool call."""

import json
import math
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

import msgspec
import numpy as np

from core.prediction.base import OutputModel, Prediction
from core.prediction.features import EncodedText
from core.prediction.linear import Classifier
from core.prediction.span_conversion import CONVERSIONS
from core.prediction.tagger import Span, Tagger
from core.protocol.tool_calls import ToolCall, format_tool_calls

Scalar = str | bool | int | float | None
EmptyForm = Literal["omitted", "null", "blank"]

# The classifier's probability that a tag is present shifts the tagger's start scores.
_PRESENCE_WEIGHT = 0.6
_MIN_PRESENCE_PROBABILITY = 0.02
_EXCLUDED_TAG_BIAS = -100


class Field(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A node of the labels' schema: an object, a span, a choice, or else a value that is empty."""

    key: str = msgspec.field(name="key")
    is_list: bool = msgspec.field(name="list")
    """The other attributes then describe its items."""
    empty_form: EmptyForm = msgspec.field(name="empty")
    """How labels write it without a value. Blank is "", [] or an object of empty fields."""
    children: tuple["Field", ...] = msgspec.field(name="children", default=())
    tag: int | None = msgspec.field(name="tag", default=None)
    conversion: str = msgspec.field(name="conversion", default="text")
    choices: tuple[Scalar, ...] = msgspec.field(name="choices", default=())
    """None stands for no value, or a private one."""
    first_column: int = msgspec.field(name="first_column", default=0)
    """The index of the first choice among `Extractor.classifier`'s columns for choices."""

    def iter_fields(self, in_list: bool = False) -> Iterator[tuple["Field", bool]]:
        """Yield this field and its descendants, and whether each can have several values."""
        yield self, in_list or self.is_list
        for child in self.children:
            yield from child.iter_fields(in_list or self.is_list)


class Schema(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    root: Field = msgspec.field(name="root")
    unpredictable_count: float = msgspec.field(name="unpredictable_count")
    """The mean number of a label's values that are neither a span nor a choice."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(
            str(name)
            for field, _ in self.root.iter_fields()
            for name in (field.key, *field.choices)
            if name not in (None, "") and not isinstance(name, bool)
        )


class Extractor(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    tagger: Tagger | None = msgspec.field(name="tagger")
    tag_count: int = msgspec.field(name="tag_count")
    classifier: Classifier | None = msgspec.field(name="classifier")
    """Multilabel: a column for the presence of each tag, then one for each choice."""


class _Draft:
    """Fills a schema for one input, and records the probability of each value that it writes."""

    def __init__(self, schema: Schema, extractor: Extractor, text: EncodedText) -> None:
        self._text = text.text
        columns = np.zeros(0, np.float32)
        if extractor.classifier:
            columns = extractor.classifier.predict_probabilities(text)
        presence, self._choice_probabilities = np.split(columns, [extractor.tag_count])
        self._span_fields = {
            field.tag: (field, can_repeat)
            for field, can_repeat in schema.root.iter_fields()
            if field.tag is not None
        }
        tags = list(self._span_fields)
        spans = []
        if extractor.tagger and tags:
            biases = np.full_like(presence, _EXCLUDED_TAG_BIAS)
            biases[tags] = _PRESENCE_WEIGHT * np.log(presence[tags].clip(_MIN_PRESENCE_PROBABILITY))
            spans = self._select_spans(extractor.tagger.find_spans(text, biases))
        missing_tags = sorted(set(tags) - {span.tag for span in spans})
        # Squaring discounts the tags that the classifier doubts and the tagger did not find.
        self.missing_count = schema.unpredictable_count + float((presence[missing_tags] ** 2).sum())
        """The expected number of the label's values that the draft lacks."""
        self.probabilities: list[float] = []
        self.value = self._fill_field(schema.root, spans)

    def _select_spans(self, candidates: list[Span]) -> list[Span]:
        """Return, in the input's order, the likeliest valid spans that do not conflict."""
        spans, is_used = [], np.zeros(len(self._text), bool)
        filled_tags, listed_values = set(), set()
        for span in candidates:
            field, can_repeat = self._span_fields[span.tag]
            value = CONVERSIONS[field.conversion](self._text[span.start : span.end])
            is_repeat = (span.tag, value) in listed_values or span.tag in filled_tags
            if value is None or is_repeat or is_used[span.start : span.end].any():
                continue
            spans.append(span)
            is_used[span.start : span.end] = True
            if not can_repeat:
                filled_tags.add(span.tag)
            elif field.is_list and isinstance(value, str):
                listed_values.add((span.tag, value))
        return sorted(spans)

    def _fill_field(self, field: Field, spans: list[Span]) -> Any:
        """Return the value of `field`, or `msgspec.UNSET` if its key is left out."""
        tags = {descendant.tag for descendant, _ in field.iter_fields()}
        spans = [span for span in spans if span.tag in tags]
        value_count = len(self.probabilities)
        items: list[Any]
        if field.children:
            groups = _group_spans(field, spans) if field.is_list else [spans]
            items = [self._fill_object(field, group) for group in groups]
        elif field.choices:
            items = self._select_choices(field)
        else:
            items = [
                CONVERSIONS[field.conversion](self._text[start:end]) for start, end, *_ in spans
            ]
            self.probabilities += [span.probability for span in spans]
        if len(self.probabilities) > value_count:
            return items if field.is_list else items[0]
        if field.empty_form != "blank":
            return None if field.empty_form == "null" else msgspec.UNSET
        return [] if field.is_list else items[0] if field.children else ""

    def _fill_object(self, field: Field, spans: list[Span]) -> dict[str, Any]:
        values = {child.key: self._fill_field(child, spans) for child in field.children}
        return {key: value for key, value in values.items() if value is not msgspec.UNSET}

    def _select_choices(self, field: Field) -> list[Scalar]:
        probabilities = self._choice_probabilities[field.first_column :][: len(field.choices)]
        indexes = [int(probabilities.argmax())]
        if field.is_list:
            indexes = np.flatnonzero(probabilities > 0.5).tolist() or indexes
        else:
            probabilities = probabilities / (probabilities.sum() or 1)
        indexes = [index for index in indexes if field.choices[index] is not None]
        self.probabilities += probabilities[indexes].tolist()
        if not indexes:
            self.missing_count += 1 - float(probabilities.max())
        return [field.choices[index] for index in indexes]


def _group_spans(field: Field, spans: list[Span]) -> list[list[Span]]:
    """Split `spans` among the objects of a list. An object ends before a scalar field repeats."""
    scalar_tags = {
        descendant.tag
        for child in field.children
        for descendant, can_repeat in child.iter_fields()
        if not can_repeat
    }
    groups: list[list[Span]] = [[]]
    group_tags: set[int] = set()
    for span in spans:
        if span.tag in group_tags and span.tag in scalar_tags:
            groups.append([])
            group_tags.clear()
        groups[-1].append(span)
        group_tags.add(span.tag)
    return groups


class JsonStyle(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    is_compact: bool = msgspec.field(name="compact")
    indent: int | None = msgspec.field(name="indent")
    has_code_fence: bool = msgspec.field(name="code_fence")

    def format_value(self, value: Any) -> str:
        separators = (",", ":") if self.is_compact else None
        text = json.dumps(value, ensure_ascii=False, indent=self.indent, separators=separators)
        return f"```json\n{text}\n```" if self.has_code_fence else text


class ExtractionModel(OutputModel, frozen=True, tag="extraction"):
    needs_tokens: ClassVar[bool] = True

    schema: Schema = msgspec.field(name="schema")
    extractor: Extractor = msgspec.field(name="extractor")
    style: JsonStyle = msgspec.field(name="style")

    def predict(self, text: EncodedText) -> Prediction:
        draft = _Draft(self.schema, self.extractor, text)
        expected_f1 = math.exp(-draft.missing_count)
        if draft.probabilities:
            value_count = 2 * len(draft.probabilities) + draft.missing_count
            expected_f1 = 2 * sum(draft.probabilities) / value_count
        return Prediction((self.style.format_value(draft.value),), expected_f1)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.schema.names))


class ToolCallModel(OutputModel, frozen=True, tag="tool-call"):
    needs_tokens: ClassVar[bool] = True

    tools: tuple[str | None, ...] = msgspec.field(name="tools")
    """The classifier's classes. "" is no call, and None stands for all private tools."""
    classifier: Classifier = msgspec.field(name="classifier")
    schemas: dict[str, Schema] = msgspec.field(name="schemas")
    """The arguments of each tool."""
    extractor: Extractor = msgspec.field(name="extractor")

    def predict(self, text: EncodedText) -> Prediction:
        probabilities = self.classifier.predict_probabilities(text)
        tool, confidence = self.tools[probabilities.argmax()], float(probabilities.max())
        if not tool:
            return Prediction((), 0) if tool is None else Prediction(("",), confidence)
        draft = _Draft(self.schemas[tool], self.extractor, text)
        confidence *= math.prod(draft.probabilities) * math.exp(-draft.missing_count)
        return Prediction((format_tool_calls([ToolCall(tool, draft.value or {})]),), confidence)

    @property
    def names(self) -> tuple[str, ...]:
        argument_names = (name for schema in self.schemas.values() for name in schema.names)
        return tuple(dict.fromkeys([*self.schemas, *argument_names]))
