"""JSON encoding and field-level decoding, tolerant of what clients and backends actually send."""

import io
import json
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from core.offload import yield_gil

T = TypeVar("T")
JsonFields = dict[str, Raw]

# The exceptions that msgspec raises for invalid JSON, or for JSON of the wrong type.
DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

JSON_NULL = Raw(b"null")

decode_fields = msgspec.json.Decoder(JsonFields).decode

decode_raw_list = msgspec.json.Decoder(list[Raw]).decode

encode_json = msgspec.json.Encoder().encode


_COPY_CHUNK_BYTES = 1024 * 1024


def encode_fields(fields: JsonFields) -> bytes:
    """Return `encode_json(fields)`, but let other threads run while large values are copied."""
    if max(map(len, fields.values()), default=0) <= _COPY_CHUNK_BYTES:
        return encode_json(fields)
    buffer = io.BytesIO()
    for index, (name, value) in enumerate(fields.items()):
        buffer.write(b"%b%b:" % (b"," if index else b"{", encode_json(name)))
        for start in range(0, len(value), _COPY_CHUNK_BYTES):
            buffer.write(memoryview(value)[start : start + _COPY_CHUNK_BYTES])
            yield_gil()
    buffer.write(b"}")
    return buffer.getvalue()


def encode_raw(value: Any) -> Raw:
    return Raw(encode_json(value))


BYTE_ORDER_MARK = b"\xef\xbb\xbf"
# Converting an integer from and to text takes time quadratic in its length.
_MAX_INTEGER_DIGITS = 400


def decode_object(body: bytes) -> tuple[JsonFields, bool]:
    """Return the fields of the JSON object `body`, and whether it is strictly valid JSON.

    NaN and unpaired surrogates are accepted, because backends accept and emit them. Raise one of
    `DECODE_ERRORS` for any other invalid body.
    """
    try:
        return decode_fields(body), True
    except DECODE_ERRORS as error:
        try:
            items = json.loads(body, parse_int=_parse_integer, object_hook=_pass_object).items()
            # encode() raises for an unpaired surrogate in a field name.
            return {
                name.encode().decode(): _encode_leniently(value) for name, value in items
            }, False
        except (ValueError, RecursionError, AttributeError):
            raise error from None


def _pass_object(value: dict[str, Any]) -> dict[str, Any]:
    """Return `value`. Without this hook, `json.loads` holds the GIL for the whole body."""
    yield_gil()
    return value


def _encode_leniently(value: Any) -> Raw:
    yield_gil()
    return Raw(json.dumps(value))


def _parse_integer(literal: str) -> int:
    if len(literal) > _MAX_INTEGER_DIGITS:
        raise ValueError(f"An integer has over {_MAX_INTEGER_DIGITS} digits.")
    return int(literal)


def decode_field(fields: JsonFields, name: str, value_type: type[T]) -> T | None:
    """Return the value of field `name`, or None if it is absent or not a `value_type`."""
    if name not in fields:
        return None
    try:
        return msgspec.json.decode(fields[name], type=value_type, strict=False)
    except DECODE_ERRORS:
        return None


def parse_json_container(text: str) -> dict[str, Any] | list[Any] | None:
    """Return the JSON object or array in `text`, or None if `text` is anything else."""
    try:
        value = msgspec.json.decode(text)
    except DECODE_ERRORS:
        return None
    return value if isinstance(value, dict | list) else None
