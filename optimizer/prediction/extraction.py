"""Infers the schema of JSON labels or of tool calls, and fits the models that fill it."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import combinations, product
from typing import Any

import msgspec
import numpy as np

from core.prediction.extraction import (
    EmptyForm,
    ExtractionModel,
    Extractor,
    Field,
    JsonStyle,
    Scalar,
    Schema,
    ToolCallModel,
)
from core.prediction.features import EncodedText
from core.prediction.span_conversion import CONVERSIONS
from core.protocol.json_codec import parse_json_container
from core.protocol.tool_calls import parse_tool_calls
from optimizer.prediction.alignment import WordIndex
from optimizer.prediction.tagger import Mention, fit_tagger
from optimizer.prediction.term_weighting import fit_term_weighted_classifier
from optimizer.prediction.training import FitOptions, TrainingRow
from optimizer.scorers.base import strip_code_fence
from optimizer.scorers.json_fields import count_json_leaves

_MAX_ROWS = 1500
_MAX_TOTAL_CHARACTERS = 600_000
_MAX_LIST_ITEMS = 100
_MAX_DEPTH = 6
_MAX_KEYS_PER_OBJECT = 100
_MAX_TAGS = 128
_MAX_CHOICE_COLUMNS = 256
_MAX_CHOICES_PER_FIELD = 64
_MIN_CHOICE_ROWS = 2
# A field is left out unless spans or choices cover this fraction of its values.
_MIN_COVERED_FRACTION = 0.25
# From this fraction on spans are preferred, because they also cover values that no label has.
_PREFERRED_SPAN_FRACTION = 0.5
# A field is an enum if choices cover this fraction of its values. Spans must then cover more.
_MIN_ENUM_FRACTION = 0.98
_PREFERRED_ENUM_SPAN_FRACTION = 0.9
_STYLE_SAMPLE_ROWS = 20
_STYLES = [
    JsonStyle(is_compact, indent, has_code_fence)
    for has_code_fence, indent, is_compact in product((False, True), (None, 2, 4), (False, True))
]

# The index of a row, and a part of its label.
_RowValue = tuple[int, Any]


def fit_extraction_model(
    rows: Sequence[TrainingRow], options: FitOptions, is_public: Callable[[str], bool]
) -> ExtractionModel | None:
    """Fit a model on the rows whose label is a JSON container. Return None if it has no field.

    It stores only the keys and the choices for which `is_public` is true.
    """
    rows = _sample_rows(
        [row for row in rows if count_json_leaves(strip_code_fence(row.label)) is not None]
    )
    if not rows:
        return None
    values = [parse_json_container(strip_code_fence(row.label)) for row in rows]
    builder = _SchemaBuilder([row.text for row in rows], is_public)
    schema = builder.build_schema(list(enumerate(values)))
    extractor = builder.fit_extractor()
    if not extractor.classifier:
        return None
    sample = list(zip(rows, values, strict=True))[:_STYLE_SAMPLE_ROWS]
    style = max(
        _STYLES,
        key=lambda style: sum(
            style.format_value(value) == row.label.strip() for row, value in sample
        ),
    )
    return ExtractionModel(schema, extractor, style)


def fit_tool_call_model(
    rows: Sequence[TrainingRow], options: FitOptions, is_public: Callable[[str], bool]
) -> ToolCallModel | None:
    """Fit a model on each label's first call. Return None if no label calls a public tool."""
    rows = _sample_rows(rows)
    calls = [parse_tool_calls(row.label)[:1] for row in rows]
    names = [(call[0].name if is_public(call[0].name) else None) if call else "" for call in calls]
    tools = tuple(name for name, _ in Counter(names).most_common())
    if not any(tools):
        return None
    texts = [row.text for row in rows]
    builder = _SchemaBuilder(texts, is_public)
    schemas = {
        tool: builder.build_schema(
            [(row, calls[row][0].arguments) for row, name in enumerate(names) if name == tool]
        )
        for tool in filter(None, tools)
    }
    classifier = fit_term_weighted_classifier(
        texts, np.array([[name == tool for tool in tools] for name in names])
    )
    return ToolCallModel(tools, classifier, schemas, builder.fit_extractor())


def _sample_rows(rows: Sequence[TrainingRow]) -> list[TrainingRow]:
    """Return a shuffled sample within `_MAX_ROWS` and, but for its last row, the size limit."""
    sample, character_count = [], 0
    for index in np.random.default_rng(0).permutation(len(rows))[:_MAX_ROWS]:
        if character_count < _MAX_TOTAL_CHARACTERS:
            sample.append(rows[index])
            character_count += len(rows[index].text.text) + len(rows[index].label)
    return sample


class _SchemaBuilder:
    """Builds schemas, and collects the training targets of the one `Extractor` that they share."""

    def __init__(self, texts: list[EncodedText], is_public: Callable[[str], bool]) -> None:
        self._texts, self._is_public = texts, is_public
        self._word_indexes = [WordIndex(text.text) for text in texts]
        self._mentions: list[list[Mention]] = [[] for _ in texts]
        # Arguments of different tools share a tag if they have the same path.
        self._tags: dict[tuple[str, ...], int] = {}
        self._rows_by_choice_column: list[set[int]] = []
        self._schema_rows: set[int] = set()
        self._covered_count = 0

    def build_schema(self, labels: list[_RowValue]) -> Schema:
        self._schema_rows, self._covered_count = {row for row, _ in labels}, 0
        root = self._build_field(("",), labels) or Field("", False, "null")
        if root.children or root.is_list:
            root = msgspec.structs.replace(root, empty_form="blank")
        value_count = sum(_count_values(label) for _, label in labels)
        return Schema(root, max(value_count - self._covered_count, 0) / len(labels))

    def fit_extractor(self) -> Extractor:
        tag_count = len(self._tags)
        targets = np.zeros((len(self._texts), tag_count + len(self._rows_by_choice_column)), bool)
        for row, mentions in enumerate(self._mentions):
            targets[row, [mention.tag for mention in mentions]] = True
        for column, rows in enumerate(self._rows_by_choice_column, tag_count):
            targets[list(rows), column] = True
        tagger = classifier = None
        if tag_count:
            tagger = fit_tagger(list(zip(self._texts, self._mentions, strict=True)), tag_count)
        if targets.size:
            classifier = fit_term_weighted_classifier(self._texts, targets, is_multilabel=True)
        return Extractor(tagger, tag_count, classifier)

    def _build_field(self, path: tuple[str, ...], values: list[_RowValue]) -> Field | None:
        """Return the field at `path`, or None if it cannot be predicted.

        `values` has an entry for each parent object, with `msgspec.UNSET` if it lacks the key.
        """
        present = [(row, value) for row, value in values if _count_values(value)]
        empty_forms = Counter(
            _get_empty_form(value) for _, value in values if not _count_values(value)
        )
        is_list = _is_mostly(list, present or values)
        field = Field(
            path[-1], is_list, max(empty_forms, key=empty_forms.__getitem__, default="omitted")
        )
        if not present:
            return field if field.empty_form == "null" or is_list else None
        if is_list:
            lists = [(row, items) for row, items in present if isinstance(items, list)]
            present = [(row, item) for row, items in lists for item in items[:_MAX_LIST_ITEMS]]
        if not _is_mostly(dict, present):
            scalars = [
                (row, value) for row, value in present if isinstance(value, str | int | float)
            ]
            return self._build_scalar_field(field, path, scalars)
        if len(path) > _MAX_DEPTH:
            return None
        objects = [
            entry for entry in (present if is_list else values) if isinstance(entry[1], dict)
        ]
        key_counts = Counter(key for _, value in objects for key in value)
        # The most frequent keys are built first, since tags and choice columns are limited.
        children = {}
        for key, _ in key_counts.most_common(_MAX_KEYS_PER_OBJECT):
            child_values = [(row, value.get(key, msgspec.UNSET)) for row, value in objects]
            if self._is_public(key) and (child := self._build_field((*path, key), child_values)):
                children[key] = child
        keys = _order_keys(sorted(children), (value for _, value in objects))
        ordered_children = tuple(children[key] for key in keys)
        return msgspec.structs.replace(field, children=ordered_children) if children else None

    def _build_scalar_field(
        self, field: Field, path: tuple[str, ...], values: list[_RowValue]
    ) -> Field | None:
        aligned = [
            (row, value, occurrences)
            for row, value in values
            if (occurrences := self._word_indexes[row].find_occurrences(value))
        ]
        if path not in self._tags and len(self._tags) >= _MAX_TAGS:
            aligned = []
        rows_by_choice = self._find_choices(values)
        choice_count = sum(value in rows_by_choice for _, value in values)
        is_enum = choice_count >= _MIN_ENUM_FRACTION * len(values)
        span_fraction = _PREFERRED_ENUM_SPAN_FRACTION if is_enum else _PREFERRED_SPAN_FRACTION
        if len(aligned) >= span_fraction * len(values):
            choice_count = 0
        covered_count = max(len(aligned), choice_count)
        if covered_count <= _MIN_COVERED_FRACTION * len(values):
            return None
        self._covered_count += covered_count
        if choice_count > len(aligned):
            if other_rows := self._schema_rows.difference(*rows_by_choice.values()):
                rows_by_choice[None] = other_rows
            first_column = len(self._rows_by_choice_column)
            self._rows_by_choice_column += rows_by_choice.values()
            choices = tuple(rows_by_choice)
            return msgspec.structs.replace(field, choices=choices, first_column=first_column)
        tag = self._tags.setdefault(path, len(self._tags))
        for row, _, occurrences in aligned:
            self._mentions[row].append(Mention(tag, occurrences))
        pairs = [
            (self._word_indexes[row].get_span_text(occurrences[0]), value)
            for row, value, occurrences in aligned
        ]
        conversion = max(
            CONVERSIONS,
            key=lambda name: sum(CONVERSIONS[name](span) == value for span, value in pairs),
        )
        return msgspec.structs.replace(field, tag=tag, conversion=conversion)

    def _find_choices(self, values: list[_RowValue]) -> dict[Scalar, set[int]]:
        """Return the rows of each frequent public value, the most frequent first."""
        rows_by_value: dict[Scalar, set[int]] = {}
        for row, value in values:
            # MessagePack cannot store a larger integer.
            if not isinstance(value, int) or value.bit_length() < 64:
                rows_by_value.setdefault(value, set()).add(row)
        free_column_count = max(_MAX_CHOICE_COLUMNS - len(self._rows_by_choice_column), 0)
        ranked = sorted(rows_by_value, key=lambda value: -len(rows_by_value[value]))
        return {
            value: rows_by_value[value]
            for value in ranked[: min(_MAX_CHOICES_PER_FIELD, free_column_count)]
            if isinstance(value, bool)
            or (len(rows_by_value[value]) >= _MIN_CHOICE_ROWS and self._is_public(str(value)))
        }


def _count_values(value: Any, depth: int = 0) -> int:
    """Count the scalars in `value` that are not null or "". A container too deep counts as 1."""
    if isinstance(value, dict | list) and depth <= _MAX_DEPTH:
        children = value.values() if isinstance(value, dict) else value
        return sum(_count_values(child, depth + 1) for child in children)
    return value not in (None, "", msgspec.UNSET)


def _get_empty_form(value: Any) -> EmptyForm:
    return "omitted" if value is msgspec.UNSET else "null" if value is None else "blank"


def _is_mostly(value_type: type, values: list[_RowValue]) -> bool:
    return 2 * sum(isinstance(value, value_type) for _, value in values) > len(values)


def _order_keys(keys: list[str], objects: Iterable[dict[str, Any]]) -> list[str]:
    """Sort `keys` greedily, so that each follows the keys that precede it in `objects`."""
    indexes = {key: index for index, key in enumerate(keys)}
    orders = Counter(tuple(indexes[key] for key in value if key in indexes) for value in objects)
    precedence_counts = np.zeros((len(keys), len(keys)))
    for order, count in orders.items():
        for pair in combinations(order, 2):
            precedence_counts[pair] += count
    remaining, ordered_keys = list(range(len(keys))), []
    while remaining:
        violation_counts = precedence_counts[np.ix_(remaining, remaining)].sum(axis=0)
        ordered_keys.append(keys[remaining.pop(violation_counts.argmin())])
    return ordered_keys
