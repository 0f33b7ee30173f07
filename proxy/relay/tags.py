"""Extracts Shotcaller's tags from a request's URL, headers and body."""

from dataclasses import dataclass
from typing import Literal

import msgspec

from core.errors import InvalidRequestError
from core.ids import MAX_REFERENCE_LENGTH, validate_task_id
from core.protocol.json_codec import DECODE_ERRORS, JsonFields, decode_fields, encode_raw
from proxy.asgi import RequestContext

TAG_HEADERS = (
    b"x-task-id",
    b"x-reference-id",
    b"x-episode-id",
    b"x-shotcaller-version",
    b"x-shotcaller-log",
)


@dataclass(slots=True)
class Tags:
    """The Shotcaller-specific values that a client attached to a request."""

    task: str
    reference_id: str | None
    episode_id: str | None
    requested_version: int | Literal["none"] | None
    allows_logging: bool


def split_task_path(path: str) -> tuple[str | None, str]:
    """Split `/tasks/{task}/v1/...` into the task id and the route. Other paths have no task."""
    if path.startswith("/tasks/"):
        task, separator, route = path.removeprefix("/tasks/").rpartition("/v1/")
        if separator:
            return validate_task_id(task), separator + route
    return None, path


def extract_tags(context: RequestContext, fields: JsonFields) -> Tags | None:
    """Return the request's tags, or None if it names no task.

    Removes `task_id`, `reference_id` and `episode_id` from the metadata in `fields`.
    """
    headers, metadata = context.headers, _decode_metadata(fields)
    original_key_count = len(metadata)
    task = _resolve_tag("task_id", _get_header(headers, b"x-task-id"), metadata, context.url_task)
    if task is None:
        return None
    reference_id = _resolve_id("reference_id", _get_header(headers, b"x-reference-id"), metadata)
    episode_id = _resolve_id("episode_id", _get_header(headers, b"x-episode-id"), metadata)
    if len(metadata) < original_key_count:
        if metadata:
            fields["metadata"] = encode_raw(metadata)
        else:
            del fields["metadata"]
    task = context.caller.require_access(validate_task_id(task))
    return Tags(
        task, reference_id, episode_id, _parse_version_header(headers), _parse_log_header(headers)
    )


def _decode_metadata(fields: JsonFields) -> JsonFields:
    try:
        return decode_fields(fields["metadata"]) if "metadata" in fields else {}
    except DECODE_ERRORS:
        return {}


def _pop_metadata_value(metadata: JsonFields, name: str) -> str | None:
    try:
        value = msgspec.json.decode(metadata.pop(name), type=str | int | None)
    except DECODE_ERRORS:
        raise InvalidRequestError(f"metadata.{name} must be a string.", param=name) from None
    return None if value is None else str(value)


def _get_header(headers: dict[bytes, bytes], name: bytes) -> str | None:
    return headers[name].decode(errors="replace").strip() if name in headers else None


def _resolve_tag(
    name: str, header_value: str | None, metadata: JsonFields, url_value: str | None = None
) -> str | None:
    """Return the value of tag `name`. Raise if the header, the URL and `metadata` disagree."""
    body_value = _pop_metadata_value(metadata, name) if name in metadata else None
    if url_value is None and body_value is None:
        return header_value
    value, *conflicting_values = {header_value, url_value, body_value} - {None}
    if conflicting_values:
        tag_description = name.replace("_", " ")
        raise InvalidRequestError(
            f"The request has more than one {tag_description}. Send it in one place."
        )
    return value


def _resolve_id(name: str, header_value: str | None, metadata: JsonFields) -> str | None:
    value = _resolve_tag(name, header_value, metadata) if metadata else header_value
    if value and len(value) > MAX_REFERENCE_LENGTH:
        raise InvalidRequestError(
            f"The {name.replace('_', ' ')} is over {MAX_REFERENCE_LENGTH} characters.", param=name
        )
    return value or None


def _parse_version_header(headers: dict[bytes, bytes]) -> int | Literal["none"] | None:
    header_value = headers.get(b"x-shotcaller-version", b"").strip().lower()
    if not header_value:
        return None
    if header_value == b"none":
        return "none"
    if header_value.isdigit() and len(header_value) < 10:
        return int(header_value)
    raise InvalidRequestError("X-Shotcaller-Version must be a version's number, or 'none'.")


def _parse_log_header(headers: dict[bytes, bytes]) -> bool:
    header_value = headers.get(b"x-shotcaller-log", b"true").lower()
    if header_value not in (b"true", b"false"):
        raise InvalidRequestError("X-Shotcaller-Log must be 'true' or 'false'.")
    return header_value == b"true"
