"""Checks a label that an operator has typed against the task's classes, schema or tools."""

from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, NamedTuple

import msgspec
from sqlmodel import Session

from core.errors import InvalidRequestError
from core.prompt.request_template import TEMPLATE_FIELDS, RequestTemplate, format_field
from core.protocol.chat_request import ChatRequest
from core.protocol.chat_response import strip_thinking
from core.protocol.json_codec import DECODE_ERRORS, encode_json, parse_json_container
from core.protocol.tool_calls import format_tool_calls, parse_tool_calls
from core.text.normalization import normalize_text
from core.text.patterns import ANY_TEXT
from core.text.tokenization import pad_tokens
from optimizer.dataset.output_format import OutputFormat
from optimizer.dataset.row_sampling import limit_total_length
from optimizer.dataset.task_type import (
    MAX_CLASS_NAME_CHARACTERS,
    MAX_LABEL_SAMPLE_CHARACTERS,
    is_classification,
)
from optimizer.scorers.base import strip_code_fence
from store import completions, examples
from store.tables import Task

_MAX_SAMPLED_LABELS = 1000
_MAX_CONSTRAINT_CHARACTERS = 300


class UnconfirmedLabelError(InvalidRequestError):
    """The label is probably a mistake. It is accepted if `TypedLabel.is_confirmed` is set."""


class TypedLabel(NamedTuple):
    text: str
    is_confirmed: bool


@dataclass(frozen=True)
class LabelRules:
    output_format: OutputFormat
    classes: list[str]
    """The task's classes in alphabetical order. Empty if its labels are no closed set."""
    instruction: str

    def format_for_editing(self, output: str) -> str:
        """Return `output` with JSON indented, and with a tool call's arguments as an object."""
        calls = parse_tool_calls(output) if self.output_format.tools else []
        text = format_tool_calls(calls) if calls else output
        return text if parse_json_container(text) is None else msgspec.json.format(text, indent=2)

    def validate_label(
        self, label: TypedLabel, original: str, *, is_original_truncated: bool = False
    ) -> str:
        """Return the output to store for `label`, an edit of `original`, in that one's format."""
        text = label.text.strip()
        classes_by_key = {normalize_text(name): name for name in self.classes}
        if class_name := classes_by_key.get(normalize_text(text)):
            return class_name
        is_unchanged = text in (original.strip(), self.format_for_editing(original).strip())
        self._validate_format(text, original)
        if not label.is_confirmed:
            if is_unchanged and is_original_truncated:
                raise UnconfirmedLabelError("This output was cut off. Complete it before saving.")
            self._require_known_class(text)
            if parse_json_container(strip_code_fence(original)) is not None:
                self._require_json(text)
        return original if is_unchanged else self._restore_whitespace(text, original)

    def _validate_format(self, text: str, original: str) -> None:
        output_format = self.output_format
        tools, schema = output_format.tools, output_format.schema
        if tools and (calls := parse_tool_calls(text)):
            for call in calls:
                if call.name not in tools:
                    raise InvalidRequestError(
                        f"The output calls an unknown tool. Use one of: {', '.join(tools)}."
                    )
                subject = f"The arguments of {call.name} do"
                _validate_against_schema(call.arguments, tools[call.name].parameters, subject)
        elif schema is not None:
            value = _decode_json(strip_code_fence(text), InvalidRequestError)
            _validate_against_schema(value, schema, "The output does")
        elif tools and parse_tool_calls(original) and text.startswith(("{", "[")):
            _decode_json(text, InvalidRequestError)
            raise InvalidRequestError(
                'The output is no tool call. Write [{"name": ..., "arguments": {...}}].'
            )
        elif output_format.choices:
            raise InvalidRequestError("The output is none of the request's choices. Select one.")

    def _require_known_class(self, text: str) -> None:
        is_short = len(text) <= MAX_CLASS_NAME_CHARACTERS
        if not self.classes or (is_short and pad_tokens(text) in pad_tokens(self.instruction)):
            return
        matches = get_close_matches(text, self.classes, n=1) if is_short else []
        suggestion = f"Did you mean “{matches[0]}”?" if matches else "Select one of them."
        raise UnconfirmedLabelError(f"The output is none of the task's classes. {suggestion}")

    def _require_json(self, text: str) -> None:
        """Raise unless `text` is JSON, or is a reply in a task that also calls tools."""
        if not self.output_format.tools or text.startswith(("{", "[")):
            _decode_json(strip_code_fence(text), UnconfirmedLabelError)

    def _restore_whitespace(self, text: str, original: str) -> str:
        """Return JSON on one line if `original` is, since a demonstration teaches its format."""
        if "\n" in original or None in map(parse_json_container, (text, original)):
            return text
        is_compact = original == msgspec.json.format(original, indent=-1)
        return msgspec.json.format(text, indent=-1 if is_compact else 0)


def load_label_rules(session: Session, task: Task, request: ChatRequest | None) -> LabelRules:
    """Return the rules for a label of `request`, from a bounded sample of the task's labels."""
    if request is None or not request.model:
        request = _add_application_fields(session, task, request or ChatRequest.from_messages([]))
    fields = {name: format_field(request, name) for name in TEMPLATE_FIELDS}
    output_format = OutputFormat.from_template(RequestTemplate(ANY_TEXT, ANY_TEXT, fields))
    instruction = task.instruction or request.system_text
    classes = list(output_format.choices)
    if not classes and output_format.schema is None and not output_format.tools:
        classes = [*(task.classes or ()), *_infer_classes(session, task, instruction)]
    # The first spelling of a class wins, which is the declared one.
    classes_by_key = {normalize_text(name): name for name in reversed(classes)}
    return LabelRules(
        output_format, [classes_by_key[key] for key in sorted(classes_by_key)], instruction
    )


def _add_application_fields(session: Session, task: Task, request: ChatRequest) -> ChatRequest:
    """Return the newest logged request with the tools of `request`, which is from an upload."""
    newest_ids = completions.get_completed_sizes(session, task.id, 1)
    for completion in completions.list_by_stored_ids(session, newest_ids):
        if completion.request:
            logged = ChatRequest.parse(completion.request)
            return ChatRequest(logged.fields | request.fields, logged.messages)
    return request


def _infer_classes(session: Session, task: Task, instruction: str) -> list[str]:
    samples = (
        examples.iter_oldest_usable_outputs(session, task.id, _MAX_SAMPLED_LABELS),
        examples.iter_newest_outputs(session, task.id, _MAX_SAMPLED_LABELS),
    )
    oldest, newest = (
        list(map(strip_thinking, limit_total_length(sample, MAX_LABEL_SAMPLE_CHARACTERS)))
        for sample in samples
    )
    names = list(dict.fromkeys(oldest + newest))
    if any(parse_json_container(strip_code_fence(name)) is not None for name in names):
        return []
    # A few labels that all differ may as well be free text.
    has_repeats = len(set(newest)) < len(newest)
    return names if task.classes or (has_repeats and is_classification(newest, instruction)) else []


def _decode_json(text: str, error_type: type[InvalidRequestError]) -> Any:
    try:
        return msgspec.json.decode(text)
    except DECODE_ERRORS as error:
        cause = str(error).removeprefix("JSON is malformed: ")
        raise error_type(f"The output is not valid JSON: {cause}. Correct its syntax.") from None


def _validate_against_schema(value: Any, schema: Mapping[str, Any] | None, subject: str) -> None:
    from jsonschema.exceptions import best_match
    from jsonschema.validators import validator_for
    from referencing import Registry

    try:
        # An explicit empty registry prevents a $ref in the caller's schema from fetching a URL.
        validator = validator_for(schema or {})(schema or {}, registry=Registry())
        error = best_match(validator.iter_errors(value))
    except Exception:
        # An invalid schema can raise any exception, and must not prevent labelling.
        return
    if error:
        constraint = encode_json(error.validator_value).decode()[:_MAX_CONSTRAINT_CHARACTERS]
        raise InvalidRequestError(
            f"{subject} not match the schema: {error.json_path} must satisfy "
            f'"{error.validator}": {constraint}.'
        )
