"""The limits on the body of a chat or Responses request, and its top-level decoding."""

from contextlib import suppress

import msgspec

from core.errors import InvalidRequestError, TooLargeError
from core.offload import MAX_INLINE_BYTES, yield_gil
from core.protocol.chat_request import NON_MEDIA_PART_TYPES
from core.protocol.json_codec import (
    BYTE_ORDER_MARK,
    DECODE_ERRORS,
    JSON_NULL,
    JsonFields,
    decode_field,
    decode_fields,
    decode_object,
)
from core.protocol.json_limits import count_wide_objects, validate_json_structure

MAX_VALUES = 200_000
# One call decodes an object's keys and holds the GIL. A body within `MAX_INLINE_BYTES` has too few
# bytes for this many distinct keys.
MAX_OBJECT_MEMBERS = 50_000
MAX_MESSAGES = 20_000
# About 2 million tokens. Text is decoded, copied and logged, unlike media, which is only relayed.
MAX_TEXT_BYTES = 8 * 1024 * 1024
_MIN_MESSAGE_BYTES = len('{"role":"user"},')
_MESSAGE_LIST_FIELDS = ("messages", "input")
_PART_LIST_FIELDS = ("content", "output")
_DECODED_PART_FIELDS = ("type", "text", "refusal")


class _LogitBiasField(msgspec.Struct):
    logit_bias: msgspec.Raw = JSON_NULL


def validate_large_body(body: bytes) -> int:
    """Return an upper bound on the JSON values in `body`. Raise if it exceeds a structure limit."""
    value_count = validate_json_structure(body, MAX_VALUES)
    if value_count > MAX_OBJECT_MEMBERS and (
        wide_count := count_wide_objects(body, MAX_OBJECT_MEMBERS)
    ):
        # `logit_bias` can list a model's whole vocabulary, and its keys are never decoded.
        with suppress(*DECODE_ERRORS):
            field = msgspec.json.decode(body.removeprefix(BYTE_ORDER_MARK), type=_LogitBiasField)
            wide_count -= count_wide_objects(bytes(field.logit_bias), MAX_OBJECT_MEMBERS)
        if wide_count:
            raise TooLargeError(
                f"A JSON object other than logit_bias has over {MAX_OBJECT_MEMBERS:,} members."
            )
    return value_count


def decode_body(body: bytes) -> tuple[JsonFields, bool]:
    """Return the body's top-level fields, and whether its messages can be decoded and logged.

    They cannot if the JSON is not strictly valid, or has over `MAX_TEXT_BYTES` apart from media.
    The caller must have checked `body` against `MAX_VALUES`.
    """
    body = body.removeprefix(BYTE_ORDER_MARK)
    is_large = len(body) > MAX_TEXT_BYTES
    try:
        # The fallback for JSON that is not strictly valid decodes every string.
        fields, is_strict_json = (decode_fields(body), True) if is_large else decode_object(body)
    except DECODE_ERRORS as error:
        constraint = f", and strictly valid if over {MAX_TEXT_BYTES >> 20} MiB" if is_large else ""
        raise InvalidRequestError(f"The body must be a JSON object{constraint}. {error}.") from None
    if len(body) <= MAX_MESSAGES * _MIN_MESSAGE_BYTES:
        return fields, is_strict_json
    yield_gil()
    messages = _decode_objects(fields, _MESSAGE_LIST_FIELDS)
    if len(messages) > MAX_MESSAGES:
        raise TooLargeError(
            f"The request has {len(messages):,} messages, over the limit of {MAX_MESSAGES:,}."
        )
    if is_large:
        return fields, len(body) - sum(map(_count_media_bytes, messages)) <= MAX_TEXT_BYTES
    return fields, is_strict_json


def _decode_objects(fields: JsonFields, names: tuple[str, ...]) -> list[JsonFields]:
    """Return the elements of those of the fields `names` that are arrays of objects."""
    objects: list[JsonFields] = []
    for name in names:
        # The decoder would scan a whole string before it rejects the type.
        if name in fields and memoryview(fields[name])[0] == ord("["):
            objects += decode_field(fields, name, list[JsonFields]) or ()
            if len(fields[name]) > MAX_INLINE_BYTES:
                yield_gil()
    return objects


def _count_media_bytes(message: JsonFields) -> int:
    return sum(
        len(value)
        for part in _decode_objects(message, _PART_LIST_FIELDS)
        if decode_field(part, "type", str) not in NON_MEDIA_PART_TYPES
        for name, value in part.items()
        if name not in _DECODED_PART_FIELDS
    )
