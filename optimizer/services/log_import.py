"""Imports requests that another system logged, as a task's completions."""

import io
import json
import time
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw

from core import ids
from core.errors import InvalidRequestError, TooLargeError
from core.protocol.chat_request import ChatRequest
from core.protocol.chat_response import ChatResponse, parse_message_output
from core.protocol.json_codec import (
    BYTE_ORDER_MARK,
    DECODE_ERRORS,
    JsonFields,
    decode_field,
    decode_fields,
    decode_raw_list,
    encode_json,
    parse_json_container,
)
from core.protocol.json_limits import validate_json_structure
from optimizer.services.context import ServiceContext
from optimizer.services.schemas.completions import LogImportResponse
from store import audit, completions, tasks
from store.audit import AuditActor
from store.completions import CompletionRow, compute_input_checksum
from store.user_keys import compute_user_keys

MAX_ROWS = 100_000
_MAX_ROW_VALUES = 200_000
_REQUEST_KEYS = ("request", "body")
_OUTPUT_KEYS = ("response", "output")
_ERROR_RESPONSE_KEYS = {"error", "id", "object", "type", "request_id", "status", "code"}
_RESPONSE_OBJECT_TYPES = ("error", "chat.completion", "response")
# Beside `messages` at the top level of a row, any other key is the log's own.
_CHAT_FIELDS = {
    *("model", "messages", "tools", "tool_choice", "response_format", "structured_outputs", "stop"),
    *("temperature", "top_p", "max_tokens", "max_completion_tokens", "user", "safety_identifier"),
    *("seed", "reasoning_effort", "chat_template_kwargs"),
}


def import_completions(
    context: ServiceContext, task_id: str, data: bytes, actor: AuditActor
) -> LogImportResponse:
    """Store every row of `data`, which is a JSON list or JSONL, or else none."""
    rows: list[CompletionRow] = []
    for location, item in _iter_items(data.removeprefix(BYTE_ORDER_MARK)):
        if len(rows) == MAX_ROWS:
            raise TooLargeError(f"There are over {MAX_ROWS:,} rows. Send them in parts.")
        validate_json_structure(item, _MAX_ROW_VALUES)
        try:
            rows.append(_parse_item(task_id, item))
        except (*DECODE_ERRORS, ValueError) as error:
            raise InvalidRequestError(f"{location}: {error}") from None
    if not rows:
        raise InvalidRequestError("There are no rows.")
    with context.open_transaction(task_ids=[task_id], is_bulk=True) as session:
        tasks.get_or_create_task(session, task_id)
        completions.insert_in_transaction(session.connection(), rows)
        audit.add_entry(session, actor, task_id, "logs-imported", count=len(rows))
    return LogImportResponse(added_count=len(rows))


def _iter_items(data: bytes) -> Iterator[tuple[str, bytes]]:
    if not data.lstrip().startswith(b"["):
        lines = enumerate(io.BytesIO(data), start=1)
        return ((f"line {number}", line) for number, line in lines if line.strip())
    validate_json_structure(data, 50 * MAX_ROWS)
    try:
        items = decode_raw_list(data)
    except DECODE_ERRORS as error:
        raise InvalidRequestError(f"body: Invalid JSON: {error}") from None
    return ((f"body[{index}]", bytes(item)) for index, item in enumerate(items))


def _parse_item(task_id: str, item: bytes) -> CompletionRow:
    fields = decode_fields(item)
    output = next((fields[key] for key in _OUTPUT_KEYS if key in fields), None)
    nested = next((fields[key] for key in _REQUEST_KEYS if key in fields), None)
    request_fields = fields if nested is None else decode_fields(_unquote_json(nested))
    if "messages" not in request_fields:
        raise ValueError(
            "the request has no `messages`. Give `request` with the body of a Chat Completions "
            "request, or its `messages` and `model`"
        )
    request = ChatRequest.from_fields(request_fields)
    metadata = decode_field(request_fields, "metadata", JsonFields) or {}
    if nested is None:
        request = request.without_fields(*(fields.keys() - _CHAT_FIELDS))
    outputs, is_truncated = _parse_output(output)
    if output is None and request.messages and request.messages[-1].role == "assistant":
        *messages, last_message = request.get_raw_messages()
        request, outputs = (
            request.with_messages(messages),
            [parse_message_output(bytes(last_message))],
        )
    if not request.input.strip():
        raise ValueError("the request has no user message")
    user_keys = compute_user_keys(request)
    return CompletionRow(
        id=ids.generate_id(ids.COMPLETION_PREFIX),
        task_id=task_id,
        created_at=time.time(),
        status="completed",
        outputs=outputs,
        is_truncated=is_truncated,
        reference_id=_read_id(fields, "reference_id") or _read_id(metadata, "reference_id"),
        episode_id=_read_id(fields, "episode_id") or _read_id(metadata, "episode_id"),
        input_checksum=compute_input_checksum(request.input),
        request=request.encode() if request.is_replayable else None,
        user_key=user_keys["user_key"],
        safety_key=user_keys["safety_key"],
    )


def _unquote_json(raw_value: Raw) -> bytes:
    """Return the JSON that `raw_value` holds as a string, as in a database's export, or itself."""
    data = bytes(raw_value)
    if not data.startswith(b'"'):
        return data
    data = msgspec.json.decode(data, type=str).encode()
    validate_json_structure(data, _MAX_ROW_VALUES)
    return data


def _read_id(fields: JsonFields, name: str) -> str | None:
    value = decode_field(fields, name, str) or decode_field(fields, name, int)
    return None if value is None else str(value)[: ids.MAX_REFERENCE_LENGTH]


def _parse_output(raw_output: Raw | None) -> tuple[list[str], bool]:
    """Return the outputs of a completion, a message or a text, and whether they are cut off.

    An absent or failed response gives an empty output, which is never used as a label.
    """
    value: Any = None if raw_output is None else msgspec.json.decode(raw_output)
    if isinstance(value, str) and '"choices"' in value:
        parsed = parse_json_container(value)
        value = parsed if _is_chat_completion(parsed) else value
    if isinstance(value, dict) and {"status_code", "body"} <= value.keys():
        # OpenAI's batch output nests the completion.
        value = value["body"] if value["status_code"] == 200 else None
    if value is None or isinstance(value, str):
        return [value or ""], False
    if _is_chat_completion(value):
        response = ChatResponse()
        response.add_chunk(encode_json(value))
        return (response.outputs if response.is_complete else [""]), response.is_truncated
    fields = value if isinstance(value, dict) else {}
    if fields.get("role") == "assistant":
        return [parse_message_output(encode_json(fields))], False
    is_error = fields.get("error") and fields.keys() <= _ERROR_RESPONSE_KEYS
    if is_error or fields.get("object") in _RESPONSE_OBJECT_TYPES:
        return [""], False
    return [json.dumps(value, ensure_ascii=False)], False


def _is_chat_completion(value: object) -> bool:
    """Distinguish it from an application's JSON output that also has the key `choices`."""
    choices = value.get("choices") if isinstance(value, dict) else None
    return isinstance(choices, list) and any(
        isinstance(choice, dict) and choice.keys() & {"message", "delta", "finish_reason"}
        for choice in choices
    )
