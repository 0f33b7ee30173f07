"""Maps a row of an evaluation, annotation or fine-tuning file to the API's own keys."""

import re
from functools import lru_cache
from typing import Any

from core.errors import InvalidRequestError
from proxy.uploads.chat_formats import Messages, read_messages, read_text
from proxy.uploads.column_detection import (
    UploadOptions,
    find_columns,
    find_expected_key,
    is_output_name,
    make_missing_columns_error,
    normalize_name,
)
from proxy.uploads.read_report import ReadReport
from proxy.uploads.row_marks import PREDICTION_NAMES, find_rejection_mark, get_mark_name

Row = dict[str, Any]
Record = tuple[str, Any]
"""A location in the file, such as "line 3", and the value parsed from it."""

_CONVERSATION_KEYS = ("messages", "conversations", "conversation", "contents")
# An object under one of these keys holds the row's own keys.
_ENVELOPE_KEYS = ("item", "row", "vars", "data", "body", "fields", "expectations")
_PREFERRED_KEYS = ("chosen", "preferred_output", "chosen_response")
_SYSTEM_NAMES = ("system", "systemprompt", "systeminstruction", "systemmessage")
_CONTEXT_NAMES = (
    *("context", "contexts", "passage", "passages", "documents", "retrievedcontexts"),
    *("retrievalcontext", "history", "choices", "options"),
)
# Beside a model's output these may be the label, but they have other meanings too.
_POSSIBLE_LABEL_NAMES = ("reference", "target")
_FLAG_NAMES = ("gold", "groundtruth")
_BOOLEAN_TEXTS = ("true", "false")
_API_NAMES = ("instruction", "shareable", "sharing", "user", "safetyidentifier")
_ASSERTION = re.compile(
    r"(equals|i?contains[\w-]*|regex|similar\S*|llm-rubric|javascript|python|fn):\s*"
)
_MAX_WRAPPER_KEYS = 50


@lru_cache(1024)
def is_auxiliary_column(name: str) -> bool:
    """Return whether a column, apart from input and output, affects how its row is read."""
    known_names = (
        *_SYSTEM_NAMES,
        *_CONTEXT_NAMES,
        *_API_NAMES,
        *PREDICTION_NAMES,
        *_POSSIBLE_LABEL_NAMES,
    )
    return bool(get_mark_name(name)) or is_output_name(name) or normalize_name(name) in known_names


def unwrap_row(row: Row, options: UploadOptions) -> Row:
    """Return `row` with the keys that a tool has nested moved to the top level."""
    if "input" in row and "output" in row:
        return row
    for key in () if _has_text_columns(row, options) else _ENVELOPE_KEYS:
        is_requested = key in (options.input_column, options.output_column)
        if isinstance(envelope := row.get(key), dict) and not is_requested:
            row = {name: value for name, value in row.items() if name != key} | envelope
    for key in ("inputs", "outputs"):
        if isinstance(value := row.get(key), dict) and len(value) == 1 and "messages" not in value:
            row = row | {key: next(iter(value.values()))}
    if isinstance(answers := row.get("answers"), dict) and isinstance(answers.get("text"), list):
        row = row | {"answers": answers["text"]}
    return row | _read_annotation(row)


def _has_text_columns(row: Row, options: UploadOptions) -> bool:
    """Return whether `row` has an input and an output outside any envelope."""
    names = tuple(key for key, value in row.items() if not isinstance(value, dict))
    try:
        return bool(_find_column_keys(names, options.input_column, options.output_column, ()))
    except InvalidRequestError:
        return False


def map_located_row(
    location: str,
    row: Row,
    options: UploadOptions,
    report: ReadReport,
    keys: tuple[str, str] | None = None,
) -> Record | None:
    """Return `row` with `input` and `output`, or `messages`. Return None if it is marked as bad.

    `keys` are those of the input and the output, if they are already known.
    """
    try:
        mapped = _map_row(row, options, report, keys)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{location}: {error}") from None
    return None if mapped is None else (location, mapped)


def _map_row(
    row: Row, options: UploadOptions, report: ReadReport, keys: tuple[str, str] | None
) -> Row | None:
    input_key, output_key = keys or _find_keys(row, options)
    if not options.output_column:
        output_key = _choose_output_key(row, input_key, output_key, report)
    input_value, output = row.get(input_key), row.get(output_key)
    messages = read_messages(input_value)
    if input_key == "messages" and messages is None:
        # Validation names what is wrong with them.
        return row
    output_messages = read_messages(output) if output_key != input_key else None
    if output_messages and output_messages[-1]["role"] == "assistant":
        messages, output = _join_messages(input_value, messages, output_messages), None
    last_message = messages[-1] if messages and (output_messages or output_key == input_key) else {}
    if not report.columns:
        report.columns |= {"input": input_key, "output": output_key}
    unread = {key: value for key, value in row.items() if key != input_key}
    if mark := find_rejection_mark(unread, output_key) or find_rejection_mark(
        last_message, "output"
    ):
        report.skipped_counts[mark] = report.skipped_counts.get(mark, 0) + 1
        return None
    mapped = row | {"input": None if messages else input_value, "messages": messages}
    mapped |= {"instruction": None} | _read_output(
        output_key, None if output_key == input_key else output
    )
    unread.pop(output_key, None)
    mapped = _apply_auxiliary_keys(mapped, unread, report)
    if mapped["instruction"] and not messages and input_value in (None, ""):
        # In Alpaca's format, the instruction of such a row is all of its input.
        return mapped | {"input": mapped["instruction"], "instruction": None}
    return mapped


def _choose_output_key(row: Row, input_key: str, output_key: str, report: ReadReport) -> str:
    """Return `output_key`, or the row's other output if that key holds no correction of it."""
    if output_key == input_key:
        return output_key
    if not find_expected_key((output_key,)):
        for key in row:
            is_rival = key not in (input_key, output_key) and row[key] not in (None, "")
            if is_rival and normalize_name(key) in _POSSIBLE_LABEL_NAMES:
                report.add_warning(
                    f"The labels were read from {output_key!r}. If they are in {key!r}, set "
                    "output_column."
                )
        return output_key
    other_keys = [key for key in row if key not in (input_key, output_key) and is_output_name(key)]
    if len(other_keys) != 1:
        return output_key
    expected, other = (str(row.get(key))[:10].lower() for key in (output_key, other_keys[0]))
    # A boolean beside a text is a flag, such as `gold: true`.
    is_flag = expected in _BOOLEAN_TEXTS and other not in _BOOLEAN_TEXTS
    if row.get(output_key) in (None, "") or (is_flag and normalize_name(output_key) in _FLAG_NAMES):
        report.add_warning(f"Where {output_key!r} has no label, {other_keys[0]!r} was read.")
        return other_keys[0]
    report.add_warning(f"The labels were read from {output_key!r}, and not from {other_keys[0]!r}.")
    return output_key


def _find_keys(row: Row, options: UploadOptions) -> tuple[str, str]:
    names = tuple(row)
    preferred_key = next((key for key in _PREFERRED_KEYS if key in row), None)
    output_key = options.output_column or preferred_key
    for key in () if options.input_column else _CONVERSATION_KEYS:
        if row.get(key) is not None and (key == "messages" or read_messages(row[key])):
            return key, output_key or _find_output_beside(row, key)
    if "input" in row and "output" in row and not (options.input_column or output_key):
        # This is the API's own format. Beside an expected output, `output` is a model's.
        expected_key = find_expected_key(names)
        if expected_key and row[expected_key] not in (None, ""):
            return "input", expected_key
        return "input", "output"
    if keys := _find_column_keys(names, options.input_column, output_key, _find_boolean_keys(row)):
        return keys
    if preferred_key and read_messages(row[preferred_key]):
        return preferred_key, preferred_key
    raise make_missing_columns_error(names)


def _find_output_beside(row: Row, conversation_key: str) -> str:
    """Return the key of a conversation's output, which is its own if it ends with one."""
    if (
        (expected_key := find_expected_key(tuple(row)))
        and isinstance(row[expected_key], str)
        and row[expected_key]
    ):
        return expected_key
    if row.get("output") is not None:
        return "output"
    if (messages := read_messages(row[conversation_key])) and messages[-1]["role"] != "assistant":
        keys = _find_column_keys(tuple(row), conversation_key, None, _find_boolean_keys(row))
        return keys[1] if keys else conversation_key
    return conversation_key


def _find_boolean_keys(row: Row) -> tuple[str, ...]:
    return tuple(key for key in ("label",) if isinstance(row.get(key), bool))


@lru_cache(64)
def _find_column_keys(
    names: tuple[str, ...], input_name: str | None, output_name: str | None, grades: tuple[str, ...]
) -> tuple[str, str] | None:
    """`grades` are keys that count as the output only if no other does."""
    for candidates in ([name for name in names if name not in grades], names):
        if columns := find_columns(candidates, UploadOptions(input_name, output_name)):
            return candidates[columns[0]], candidates[columns[1]]
    return None


def _join_messages(input_value: Any, messages: Messages | None, outputs: Messages) -> Messages:
    # Preference data often repeats the prompt in each of its alternatives.
    if any(message["role"] == "user" for message in outputs):
        return outputs
    return [*(messages or [{"role": "user", "content": input_value}]), *outputs]


def _read_output(key: str, output: Any) -> Row:
    if key in ("ideal", "answers") and isinstance(output, list) and output:
        return {"output": output[0], "references": output[1:]}
    if key == "__expected" and isinstance(output, str) and (match := _ASSERTION.match(output)):
        if match[1] != "equals":
            raise InvalidRequestError(f"the assertion {match[1]!r} gives no whole output.")
        return {"output": output[match.end() :]}
    match output:
        case [{"type": "text" | "output_text", "text": str(text)}]:
            return {"output": text}
    return {"output": output}


def _apply_auxiliary_keys(mapped: Row, unread: Row, report: ReadReport) -> Row:
    for key, value in unread.items():
        if value in (None, "", []) or not is_auxiliary_column(key):
            continue
        name, text = normalize_name(key), read_text(value)
        if name in _SYSTEM_NAMES and isinstance(text, str):
            messages = mapped["messages"] or [{"role": "user", "content": mapped["input"]}]
            if messages[0]["role"] != "system" and messages[-1].get("content") not in (None, ""):
                mapped["messages"] = [{"role": "system", "content": text}, *messages]
        elif name in _CONTEXT_NAMES:
            report.add_warning(
                f"{key!r} was not read. If the application sends it with each input, upload "
                "`messages` as the application sends them."
            )
        elif name in _API_NAMES:
            mapped["safety_identifier" if name == "safetyidentifier" else name] = value
    return mapped


def _read_annotation(row: Row) -> Row:
    """Return the label that promptfoo's assertions, or Label Studio's or Prodigy's keys, give."""
    assertions, annotations = row.get("assert"), row.get("annotations")
    if isinstance(assertions, list):
        for assertion in assertions[:_MAX_WRAPPER_KEYS]:
            if isinstance(assertion, dict) and assertion.get("type") == "equals":
                return {"expected": assertion.get("value")}
    match annotations:
        case [*_, {"was_cancelled": True}]:
            return {"label": "", "was_cancelled": True}
        case [*_, {"result": [{"value": {"choices": [*choices]}}]}]:
            return {"label": choices[0] if len(choices) == 1 else choices}
    if row.get("answer") in ("accept", "reject", "ignore") and row.keys() & {
        "label",
        "accept",
        "_task_hash",
    }:
        choices = row.get("accept") or [row.get("label")]
        label = choices[0] if isinstance(choices, list) and len(choices) == 1 else choices
        return {"label": label, "status": row.pop("answer")}
    return {}
