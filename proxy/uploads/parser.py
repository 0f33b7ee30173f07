"""Parses an uploaded file into labels, and reports warnings about them."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, Literal, Self

from msgspec import structs
from pydantic import BaseModel, Field, ValidationError, model_validator

from core.errors import InvalidRequestError, TooLargeError, describe_validation_error
from core.ids import MAX_REFERENCE_LENGTH
from core.offload import MAX_INLINE_BYTES
from core.protocol.chat_request import TOOL_ROLES, ChatRequest, prepend_to_conversation
from core.protocol.chat_response import parse_message_output
from core.protocol.json_codec import (
    DECODE_ERRORS,
    encode_json,
    encode_raw,
)
from core.text.normalization import normalize_text
from optimizer.services.labels import Label, LabelInput
from optimizer.services.schemas.base import LabelText
from optimizer.services.schemas.completions import MAX_COMMENT_CHARACTERS
from optimizer.services.uploads import LabelFile
from proxy.uploads.column_detection import LabelledTurns, UploadOptions
from proxy.uploads.read_report import ReadReport
from proxy.uploads.records import MAX_ROWS, is_workbook, read_records
from proxy.uploads.row_mapping import Record
from proxy.uploads.subprocess_reader import read_records_in_subprocess

# Rows of a workbook can share one string, so the labels can be far larger than the file.
_MAX_TOTAL_LABEL_BYTES = 128 * 1024 * 1024
_STRING_OVERHEAD_BYTES = 100
_FALSE_VALUES = ("false", "f", "no", "n", "off", "0", "0.0")
_MAX_WARNINGS = 10
_MAX_CLASS_NAME_LENGTH = 100


class LabelRow(BaseModel):
    """One uploaded row. Unknown keys are ignored, because exported data sets have extra ones."""

    input: LabelText | None = None
    output: LabelText | None = None
    references: list[LabelText] = Field(default_factory=list, max_length=100)
    messages: list[dict[str, Any]] | None = Field(None, fail_fast=True)
    tools: list[Any] | None = None
    user: Any = None
    safety_identifier: Any = None
    shareable: Any = None
    sharing: Any = None
    completion_id: Any = None
    episode_id: Any = None
    comment: Any = None

    @model_validator(mode="after")
    def _require_input_and_output(self) -> Self:
        if self.messages is None and (self.input is None or self.output is None):
            raise ValueError("give input and output, or messages")
        return self

    def iter_labels(self, labelled_turns: LabelledTurns | None) -> Iterator[Label]:
        """Yield the row's labels. By default only an episode has one for each assistant message.

        An episode has an id or a tool result.
        """
        messages = self.messages or [{"role": "user", "content": self.input}]
        roles = [str(message.get("role")) for message in messages]
        is_episode = self.episode_id is not None or not TOOL_ROLES.isdisjoint(roles)
        if labelled_turns == "all" or (not labelled_turns and is_episode and not self.output):
            first_index = roles.index("user") if "user" in roles else len(roles)
            indexes = [
                index
                for index in range(first_index, len(roles) - bool(self.output))
                if roles[index] == "assistant" and messages[index].get("weight") != 0
            ]
            if indexes and not self.output:
                messages = messages[: indexes.pop() + 1]
            earlier_row = self.model_copy(update={"references": []})
            yield from (earlier_row._build_label(messages[: i + 1], None) for i in indexes)
        yield self._build_label(messages, self.output)

    def _build_label(self, messages: list[dict[str, Any]], output: str | None) -> Label:
        if messages[-1].get("role") == "assistant":
            *messages, assistant_message = messages
            output = output or parse_message_output(encode_json(assistant_message))
        request = ChatRequest.from_fields({"messages": encode_raw(messages)})
        if not request.input.strip() or not (output or "").strip():
            raise ValueError(
                "messages must contain a user message and end with an assistant message"
            )
        if request.has_media:
            raise ValueError("images and other media cannot be examples")
        optional_fields = {
            "tools": self.tools,
            "user": _coerce_id(self.user),
            "safety_identifier": _coerce_id(self.safety_identifier),
        }
        if fields := {name: value for name, value in optional_fields.items() if value}:
            request = request.with_fields(**fields)
        other_references = [reference for reference in self.references if reference != output]
        return Label(
            LabelInput.from_request(request),
            str(output),
            references=tuple(other_references),
            sharing=self._get_sharing(),
            is_exported_feedback=bool(self.completion_id),
            episode_id=(_coerce_id(self.episode_id) or "")[:MAX_REFERENCE_LENGTH] or None,
            comment=(self.comment[:MAX_COMMENT_CHARACTERS] or None)
            if isinstance(self.comment, str)
            else None,
        )

    def _get_sharing(self) -> Literal["denied", "unset"] | None:
        """Return the row's restriction. A row cannot make itself shareable: only the upload can."""
        if str(self.shareable).strip().lower() not in _FALSE_VALUES:
            return None
        return "unset" if self.sharing == "unset" else "denied"


def _coerce_id(value: object) -> str | None:
    return str(value) if isinstance(value, str | int) else None


def parse_labels(data: bytes, options: UploadOptions) -> LabelFile:
    """Parse a CSV, TSV, Excel, JSON or JSONL file. The format is detected from `data`."""
    report = ReadReport()
    # A workbook is compressed, so its size does not bound the cost of reading it.
    is_cheap = len(data) <= MAX_INLINE_BYTES and not is_workbook(data)
    read = read_records if is_cheap else read_records_in_subprocess
    with closing(read(data, options, report)) as records:
        located_labels = _parse_records(records, options.labelled_turns)
    labels = [label for _, label in located_labels]
    warnings = report.warnings + [
        f"{count:,} rows were left out, because {mark[:40]!r} marks them as not to be learned from."
        for mark, count in report.skipped_counts.items()
    ]
    if not labels:
        raise InvalidRequestError(" ".join(["There are no rows.", *warnings]))
    warnings += _limit_warnings(_find_spelling_variants(labels))
    warnings += _limit_warnings(_find_label_conflicts(located_labels))
    return LabelFile(labels, warnings, report.columns)


def _parse_records(
    records: Iterable[Record], labelled_turns: LabelledTurns | None
) -> list[tuple[str, Label]]:
    """Return each record's location and label. Stop reading as soon as a limit is exceeded."""
    located_labels: list[tuple[str, Label]] = []
    instructions: list[str] = []
    total_bytes = 0
    for location, record in records:
        instruction = record.get("instruction") if isinstance(record, dict) else None
        for label in _parse_record(location, record, labelled_turns):
            if len(located_labels) == MAX_ROWS:
                raise TooLargeError(f"There are over {MAX_ROWS:,} rows. Send them in parts.")
            instructions.append(
                sys.intern(instruction.strip()) if isinstance(instruction, str) else ""
            )
            total_bytes += _estimate_label_bytes(label)
            _require_within_limit(location, total_bytes)
            located_labels.append((location, label))
    # One instruction for all rows is the task's. Different ones are part of each input.
    if len(set(instructions)) > 1:
        _require_within_limit(location, total_bytes + sum(map(len, instructions)))
        return [
            (location, _prepend_instruction(label, instruction))
            for (location, label), instruction in zip(located_labels, instructions, strict=True)
        ]
    return located_labels


def _require_within_limit(location: str, total_bytes: int) -> None:
    if total_bytes > _MAX_TOTAL_LABEL_BYTES:
        raise TooLargeError(
            f"{location}: the rows so far hold over {_MAX_TOTAL_LABEL_BYTES >> 20} MiB when "
            "decoded. Send them in parts."
        )


def _prepend_instruction(label: Label, instruction: str) -> Label:
    if not instruction:
        return label
    request = label.input.parse_request()
    messages = prepend_to_conversation(request.get_raw_messages(), instruction)
    return structs.replace(label, input=LabelInput.from_request(request.with_messages(messages)))


def _estimate_label_bytes(label: Label) -> int:
    outputs = [label.output, *label.references]
    text_bytes = len(label.input.body) + sum(map(len, outputs))
    return text_bytes + (1 + len(outputs)) * _STRING_OVERHEAD_BYTES


def _parse_record(
    location: str, record: Any, labelled_turns: LabelledTurns | None
) -> Iterator[Label]:
    try:
        yield from LabelRow.model_validate(record).iter_labels(labelled_turns)
    except ValidationError as error:
        message = describe_validation_error(error, LabelRow)
        raise InvalidRequestError(f"{location}: {message}") from None
    except (*DECODE_ERRORS, ValueError) as error:
        raise InvalidRequestError(f"{location}: {error}") from None


def _find_spelling_variants(labels: Sequence[Label]) -> Iterator[str]:
    """Yield a warning for each class name that appears in several spellings."""
    spellings_by_label: defaultdict[str, list[str]] = defaultdict(list)
    for output in dict.fromkeys(label.output for label in labels):
        if len(output) <= _MAX_CLASS_NAME_LENGTH:
            spellings_by_label[normalize_text(output)].append(output)
    for spellings in spellings_by_label.values():
        if len(spellings) > 1:
            quoted_spellings = " and ".join(map(repr, spellings[:5]))
            yield (
                f"The labels {quoted_spellings} differ only in case or spacing, "
                "and are scored as one."
            )


def _find_label_conflicts(located_labels: Sequence[tuple[str, Label]]) -> Iterator[str]:
    """Yield a warning for each row whose output differs from the last one for the same input."""
    previous_by_digest: dict[str, tuple[str, str]] = {}
    for location, label in located_labels:
        digest, output = label.input.messages_digest, normalize_text(label.output)
        previous_location, previous_output = previous_by_digest.get(digest, (location, output))
        if previous_output != output:
            yield (
                f"{previous_location} and {location} have different labels for the same input. "
                "The later one is used."
            )
        previous_by_digest[digest] = location, output


def _limit_warnings(warnings: Iterable[str]) -> list[str]:
    all_warnings = list(warnings)
    omitted_count = len(all_warnings) - _MAX_WARNINGS
    if omitted_count <= 0:
        return all_warnings
    return [*all_warnings[:_MAX_WARNINGS], f"And {omitted_count:,} similar warnings."]
