"""Detects the input column and the expected-output column from a header row."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from core.errors import InvalidRequestError
from core.text.normalization import normalize_text
from proxy.uploads.read_report import ReadReport

_INPUT_NAMES = (
    *("input", "text", "prompt", "question", "query", "sentence", "message", "utterance"),
    *("content", "request", "review", "ticket", "description", "body"),
    *("inputtext", "userinput", "usermessage", "instruction"),
)
_OUTPUT_NAMES = (
    *("output", "label", "answer", "completion", "response", "target", "category", "class"),
    *("intent", "sentiment", "expected", "expectedoutput", "outputtext", "groundtruth"),
    *("labeltext", "labelname", "correctanswer", "ideal", "expectedresponse", "expectedanswer"),
    "chosen",
)
_EXPECTED_NAMES = (
    *("expected", "expectedoutput", "expectedresponse", "expectedanswer", "groundtruth", "ideal"),
    *("correctanswer", "correctedoutput", "referenceanswer", "gold", "correction"),
    *(
        f"{adjective}{noun}"
        for adjective in ("true", "gold", "golden", "human", "correct", "corrected", "expected")
        for noun in ("label", "answer", "output", "response", "category", "class", "intent")
    ),
)
_GROUND_TRUTH_NAMES = ("label", *_EXPECTED_NAMES)
MODEL_OUTPUT_NAMES = (
    "output",
    "outputs",
    "response",
    "completion",
    "answer",
    "messages",
    "conversations",
)
"""The columns that may hold a model's output, and not a person's label."""
_IDENTIFIER = re.compile(r"#?[A-Za-z]{0,8}[-_#]?\d[\d-]*|[\da-fA-F-]{12,}")
_METADATA_NAME = re.compile(r"(?i:id|index|number|date|time|\b(no|nr|row)\.?|#|^unnamed.*)$")

LabelledTurns = Literal["all", "last"]


@dataclass(frozen=True)
class UploadOptions:
    """The query parameters that control how an uploaded file is parsed.

    If both columns are given as numbers, counted from 1, the file has no header row.
    """

    input_column: str | None = None
    output_column: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    labelled_turns: LabelledTurns | None = None
    """Which assistant messages of a conversation are labels."""

    @property
    def column_indexes(self) -> tuple[int, int] | None:
        """The zero-based input and output indexes, if both columns are given as numbers."""
        columns = self.input_column or "", self.output_column or ""
        if not all(re.fullmatch(r"[1-9]\d{0,3}", column) for column in columns):
            return None
        return int(columns[0]) - 1, int(columns[1]) - 1


def _find_role_indexes(
    column_names: Sequence[str], options: UploadOptions
) -> tuple[list[int], list[int]]:
    """Return the indexes of the columns that could be the input, and the output."""
    input_indexes = _find_matching_indexes(column_names, options.input_column, _INPUT_NAMES)
    output_indexes = _find_matching_indexes(column_names, options.output_column, _OUTPUT_NAMES)
    if not options.output_column and {"userinput", "reference"} <= {
        *map(normalize_name, column_names)
    }:
        # These are the names of Ragas, whose `response` is a model's.
        output_indexes = _find_matching_indexes(column_names, "reference", ())
    if not options.input_column and len(input_indexes) > 1:
        # Beside another input, an instruction is auxiliary.
        input_indexes = [
            i for i in input_indexes if normalize_name(column_names[i]) != "instruction"
        ]
    if not options.output_column:
        # Next to a ground-truth column, `output` is probably a model's prediction. Unless the other
        # name leaves no doubt, count both and report the ambiguity.
        output_indexes += [
            index
            for index, name in enumerate(column_names)
            if normalize_name(name) in _GROUND_TRUTH_NAMES and index not in output_indexes
        ]
        expected = [i for i in output_indexes if normalize_name(column_names[i]) in _EXPECTED_NAMES]
        output_indexes = expected or output_indexes
    else:
        input_indexes = [index for index in input_indexes if index not in output_indexes]
    output_indexes = [index for index in output_indexes if index not in input_indexes]
    return input_indexes, output_indexes


def find_columns(
    column_names: Sequence[str], options: UploadOptions, *, by_elimination: bool = False
) -> tuple[int, int] | None:
    """Return the input and output column indexes, or None if `column_names` is not a header.

    With `by_elimination`, one recognized name is enough if there are only two named columns. Raises
    `InvalidRequestError` if several columns match one role.
    """
    input_indexes, output_indexes = _find_role_indexes(column_names, options)
    named_indexes = [index for index, name in enumerate(column_names) if name.strip()]
    if by_elimination and len(named_indexes) == 2 and len(input_indexes + output_indexes) == 1:
        remaining_indexes = [
            index for index in named_indexes if index not in input_indexes + output_indexes
        ]
        remaining_indexes = [
            index
            for index in remaining_indexes
            if not _METADATA_NAME.search(column_names[index].strip())
        ]
        input_indexes = input_indexes or ([] if options.input_column else remaining_indexes)
        output_indexes = output_indexes or ([] if options.output_column else remaining_indexes)
    if not input_indexes or not output_indexes:
        return None
    for role, indexes in (("input", input_indexes), ("output", output_indexes)):
        if len(indexes) > 1:
            matching_names = _format_names([column_names[index] for index in indexes])
            raise InvalidRequestError(
                f"The {role} could be any of {matching_names}. Name it with {role}_column."
            )
    return input_indexes[0], output_indexes[0]


@lru_cache(64)
def find_expected_key(names: tuple[str, ...]) -> str | None:
    """Return the name that can only mean the correct output, if there is one."""
    return next((name for name in names if normalize_name(name) in _EXPECTED_NAMES), None)


def is_output_name(name: str) -> bool:
    return normalize_name(name) in _OUTPUT_NAMES


def replace_identifier_column(
    column_names: Sequence[str],
    columns: tuple[int, int],
    rows: Sequence[Sequence[object]],
    options: UploadOptions,
    report: ReadReport,
) -> tuple[int, int]:
    """Return `columns` with the only column of text as the input, if that holds identifiers."""
    input_index, output_index = columns

    def get_values(index: int) -> list[str]:
        return [str(row[index])[:200] for row in rows if index < len(row) and row[index]]

    name, values = column_names[input_index], get_values(input_index)
    is_explicit = options.input_column or normalize_name(name) == "input"
    if is_explicit or not values or not all(map(_IDENTIFIER.fullmatch, values)):
        return columns
    text_indexes = [
        index
        for index, other_name in enumerate(column_names)
        if index not in columns
        and not _METADATA_NAME.search(other_name.strip())
        and 2 * sum(map(_is_text, set(get_values(index)))) > len(values)
    ]
    if not text_indexes:
        return columns
    problem = f"The column {name[:40]!r} holds identifiers"
    text_names = _format_names([column_names[index] for index in text_indexes])
    if len(text_indexes) > 1:
        raise InvalidRequestError(
            f"{problem}. Name the input with input_column: one of {text_names}."
        )
    report.add_warning(f"{problem}, so the inputs were read from {text_names}.")
    return text_indexes[0], output_index


def _is_text(value: str) -> bool:
    return not _IDENTIFIER.fullmatch(value) and any(map(str.isalpha, value))


def make_missing_columns_error(column_names: Sequence[str]) -> InvalidRequestError:
    names = _format_names(column_names) or "no columns"
    return InvalidRequestError(
        f"Cannot tell the input and the output among {names}. Name them input and output, "
        "or set input_column and output_column (to numbers from 1, if there is no header)."
    )


def _find_matching_indexes(
    column_names: Sequence[str], requested_name: str | None, known_names: Sequence[str]
) -> list[int]:
    """Return the indexes of the columns called `requested_name`, or else one of `known_names`.

    The first known name takes precedence over the others. Known names also match in the plural.
    """
    normalized_names = [normalize_name(name) for name in column_names]
    if requested_name:
        expected_name = normalize_name(requested_name)
        return [index for index, name in enumerate(normalized_names) if name == expected_name]
    for expected_names in (known_names[:1], known_names):
        indexes = [
            index
            for index, name in enumerate(normalized_names)
            if name in expected_names or name.removesuffix("s") in expected_names
        ]
        if indexes:
            return indexes
    return []


@lru_cache(1024)
def normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", normalize_text(name[:100]))


def _format_names(column_names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in column_names[:12] if name)
