"""Compares the form of uploaded labels with that of a task's other labels and logged outputs."""

import ast
import json
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from core.errors import InvalidRequestError
from core.protocol.json_codec import parse_json_container
from core.protocol.tool_calls import parse_tool_calls
from core.text.normalization import normalize_text
from core.text.tokenization import pad_tokens
from optimizer.dataset.task_type import MAX_CLASS_NAME_CHARACTERS
from optimizer.scorers.base import strip_code_fence
from optimizer.scorers.list_format import ListFormat, infer_class_set_format

_MAJORITY_FRACTION = 0.8
_SAMPLE_COUNT = 200
_MAX_LITERAL_CHARACTERS = 20_000
# What data frames and data sets write for a row that has no label.
_MISSING_VALUES = {"nan", "<na>", "#n/a", "nat"}
_PLACEHOLDERS = {
    *_MISSING_VALUES,
    "-1",
    "-1.0",
    "-100",
    "null",
    "?",
    "-",
    "tbd",
    "todo",
    "unlabeled",
}
_EDGE_PUNCTUATION = re.compile(r"""\A["'“]+(?=\w)|(?<=[^\W\d])[.,;:!"'”。]+\Z""")
_ASKS_FOR_JSON = re.compile(r"\bjson\b|\barray\b|\[\s*[\"']", re.IGNORECASE)
# NumPy prints an array without commas.
_MISSING_COMMA = re.compile(r"""(?<=['"])\s+(?=['"])""")


@dataclass(frozen=True)
class TaskOutputs:
    """What a task already shows about its outputs."""

    labels: Sequence[str]
    logged_outputs: Sequence[str]
    declared_classes: Sequence[str]
    instruction: str
    has_json_format: bool

    @cached_property
    def is_json(self) -> bool | None:
        """None if nothing shows it. A model may fail to write the JSON that it is asked for."""
        asks_for_json = self.has_json_format or _ASKS_FOR_JSON.search(self.instruction)
        texts = (
            self.labels or self.declared_classes or (() if asks_for_json else self.logged_outputs)
        )
        if texts := [text for text in texts if text.strip() and not parse_tool_calls(text)]:
            fraction = fmean(map(_is_json, texts))
            return (
                None if 1 - _MAJORITY_FRACTION < fraction < _MAJORITY_FRACTION else fraction > 0.5
            )
        return True if asks_for_json else None


@dataclass(frozen=True)
class LabelConversion:
    replacements: dict[str, str | None]
    """By uploaded label. None stands for a row without a label, which is left out."""
    warnings: list[str]


def convert_labels(labels: Sequence[str], task: TaskOutputs) -> LabelConversion:
    """Return how to store `labels` in the task's form. Raise if they are only placeholders."""
    counts = Counter(labels)
    _reject_placeholders(counts, task)
    replacements: dict[str, str | None] = {}
    messages: list[str] = []
    for convert in (_drop_missing, _convert_literals, _flatten_lists, _unify_spellings):
        step = convert(counts, task)
        if not step.replacements:
            messages += step.warnings
            continue
        converted = Counter[str]()
        for label, count in counts.items():
            if (new_label := step.replacements.get(label, label)) is not None:
                converted[new_label] += count
        chained = {
            old: new and step.replacements.get(new, new) for old, new in replacements.items()
        }
        counts, replacements = converted, step.replacements | chained
        messages += step.warnings
    if not counts:
        raise InvalidRequestError(f"No row has a label. {' '.join(messages)}")
    return LabelConversion(replacements, [*messages, *_compare_forms(counts, task)])


def _reject_placeholders(counts: Counter[str], task: TaskOutputs) -> None:
    label = next(iter(counts))
    if len(counts) == 1 and normalize_text(label) in _PLACEHOLDERS and not _is_known(label, task):
        raise InvalidRequestError(
            f"Every label is {label!r}, which usually stands for a row without a label. Upload a "
            "labelled split or, if it is a class, list it in the task's `classes`."
        )


def _is_known(label: str, task: TaskOutputs) -> bool:
    return label in (
        *task.labels,
        *task.declared_classes,
        *task.instruction.replace(",", " ").split(),
    )


def _drop_missing(counts: Counter[str], task: TaskOutputs) -> LabelConversion:
    missing = [
        label
        for label in counts
        if len(label) < 5 and label.lower() in _MISSING_VALUES and not _is_known(label, task)
    ]
    message = f"were left out: {missing[0]!r} stands for no label." if missing else ""
    return _build_conversion(counts, dict.fromkeys(missing), message)


def _convert_literals(counts: Counter[str], task: TaskOutputs) -> LabelConversion:
    """Convert Python's spelling of a dictionary or a list, in which pandas exports a cell."""
    literals = {label: text for label in counts if (text := _convert_literal(label))}
    if not literals or any(map(_convert_literal, [*task.labels, *task.logged_outputs])):
        return LabelConversion({}, [])
    is_list = all(text.startswith("[") for text in literals.values())
    if task.is_json or (task.is_json is False and is_list) or any(map(_is_json, counts)):
        return _build_conversion(counts, dict(literals), "had a Python literal, read as JSON.")
    warning = (
        f"{sum(map(counts.__getitem__, literals)):,} labels look like Python literals, which are "
        "not JSON, and were stored as typed. If the task's outputs are JSON, set its `instruction` "
        "and upload the file again."
    )
    return LabelConversion({}, [warning])


def _convert_literal(label: str) -> str | None:
    if not label.startswith(("{", "[")) or len(label) > _MAX_LITERAL_CHARACTERS or _is_json(label):
        return None
    text = _MISSING_COMMA.sub(", ", label) if label.startswith("[") and "," not in label else label
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.dumps(ast.literal_eval(text), ensure_ascii=False, allow_nan=False)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None


def _flatten_lists(counts: Counter[str], task: TaskOutputs) -> LabelConversion:
    if task.is_json is not False:
        return LabelConversion({}, [])
    separator = (
        infer_class_set_format(task.labels or task.logged_outputs) or ListFormat()
    ).separator
    replacements = {
        label: separator.join(items) or None
        for label in counts
        if (items := ListFormat(is_json_array=True).split_label(label)) is not None
    }
    message = "had a JSON list, but the task's outputs are plain text. Each list was joined"
    empty_count = sum(counts[label] for label, text in replacements.items() if text is None)
    suffix = f", and {empty_count:,} empty ones were left out." if empty_count else "."
    return _build_conversion(counts, replacements, message + suffix)


def _unify_spellings(counts: Counter[str], task: TaskOutputs) -> LabelConversion:
    """Give a class one spelling where punctuation, which `exact` does not ignore, differs."""
    spellings: dict[str, str] = {}
    by_frequency = sorted(counts, key=lambda label: (-counts[label], len(label)))
    known = [label for label, _ in Counter(task.labels).most_common()]
    replacements: dict[str, str | None] = {}
    for label in (*task.declared_classes, *known, *by_frequency):
        if len(label) <= MAX_CLASS_NAME_CHARACTERS:
            first = spellings.setdefault(normalize_text(_EDGE_PUNCTUATION.sub("", label)), label)
            is_variant = first is not label and normalize_text(first) != normalize_text(label)
            if is_variant and label in counts and label not in task.declared_classes:
                replacements[label] = first
    # In free text, such as a task that adds punctuation, a full stop may be the point.
    if not replacements or (
        len(spellings) > counts.total() / 2 + len(known) and len(spellings) > 10
    ):
        return LabelConversion({}, [])
    variant, spelling = next(iter(replacements.items()))
    message = f"differed from a class only in punctuation: {variant!r} was stored as {spelling!r}."
    return _build_conversion(counts, replacements, message)


def _compare_forms(counts: Counter[str], task: TaskOutputs) -> list[str]:
    labels = [label for label in list(counts)[:_SAMPLE_COUNT] if not parse_tool_calls(label)]
    if not labels:
        return []
    json_fraction = fmean(map(_is_json, labels))
    if task.is_json and json_fraction < _MAJORITY_FRACTION:
        return [f"The task's outputs are JSON, but {1 - json_fraction:.0%} of the labels are not."]
    if task.is_json is False and json_fraction > 1 - _MAJORITY_FRACTION:
        return [
            f"The task's outputs are plain text, but {json_fraction:.0%} of the labels are JSON."
        ]
    others = task.declared_classes or task.labels or task.logged_outputs
    vocabulary = pad_tokens(task.instruction)
    if (
        others
        and all(label.lstrip("-").isdecimal() for label in labels)
        and not any(re.search(r"\d", text) for text in others)
        and not any(pad_tokens(label) in vocabulary for label in labels)
    ):
        return ["The labels are numbers, but the task's outputs are not. Are they class indexes?"]
    declared = set(map(normalize_text, task.declared_classes))
    if declared and declared.isdisjoint(map(normalize_text, labels)):
        return [f"No label is one of the task's `classes`. The first is {labels[0][:40]!r}."]
    return []


def _build_conversion(
    counts: Counter[str], replacements: dict[str, str | None], message: str
) -> LabelConversion:
    row_count = sum(map(counts.__getitem__, replacements))
    return LabelConversion(replacements, [f"{row_count:,} rows {message}"] if row_count else [])


def _is_json(text: str) -> bool:
    return parse_json_container(strip_code_fence(text)) is not None
