"""Checks the depth and the value count of untrusted JSON before a decoder allocates its values."""

import re
from array import array
from collections.abc import Iterator
from itertools import accumulate

from core.errors import InvalidRequestError, TooLargeError

# Far enough below Python's recursion limit that stored JSON can be decoded at any stack depth.
MAX_DEPTH = 256
# Other threads can take the GIL between chunks, and the scan's memory is proportional to one.
SCAN_CHUNK_BYTES = 64 * 1024
# Read as signed bytes, an opening bracket becomes +1 and a closing bracket -1.
_BRACKET_TO_DEPTH_DELTA = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NON_BRACKET_BYTES = bytes(set(range(256)) - set(b"[{]}"))
_NON_MEMBER_BYTES = bytes(set(range(256)) - set(b"[{:]}"))
_BRACKET_OR_COLONS = re.compile(rb":+|.")
# An object's member has two quotation marks for its key, and two if its value is a string.
_MAX_QUOTES_PER_VALUE = 4


def validate_json_structure(data: bytes, max_values: int) -> int:
    """Return an upper bound on the number of array elements and object members in `data`.

    Raise `TooLargeError` if it exceeds `max_values`, and `InvalidRequestError` if `data` is nested
    more than `MAX_DEPTH` deep. Syntax errors are left to the decoder.
    """
    if len(data) <= max_values:
        # replace() finds rare bytes many times faster than count() does.
        container_count = len(data) - len(data.replace(b"[", b"").replace(b"{", b""))
        if container_count <= MAX_DEPTH:
            return len(data)
    depth = value_count = 0
    for syntax, quote_count in _strip_strings(data):
        depth_deltas = syntax.translate(_BRACKET_TO_DEPTH_DELTA, _NON_BRACKET_BYTES)
        container_count = depth_deltas.count(1)
        if depth + container_count > MAX_DEPTH and (
            max(accumulate(array("b", depth_deltas), initial=depth)) > MAX_DEPTH
        ):
            raise InvalidRequestError(f"The JSON is nested over {MAX_DEPTH} levels deep.")
        depth += 2 * container_count - len(depth_deltas)
        value_count += container_count + syntax.count(b",")
        if max(value_count, quote_count // _MAX_QUOTES_PER_VALUE - 1) > max_values:
            raise TooLargeError(
                f"The JSON has over {max_values:,} values. Every array element and object member "
                "counts, at any depth: messages, content parts, tools, items and their fields."
            )
        if depth < 0:
            # The decoder stops at the unmatched bracket.
            break
    return value_count


def count_wide_objects(data: bytes, max_members: int) -> int:
    """Return how many objects in `data` have over `max_members` members.

    `data` must have passed `validate_json_structure`.
    """
    member_counts: list[int] = []
    wide_count = 0
    for syntax, _ in _strip_strings(data):
        for token in _BRACKET_OR_COLONS.findall(syntax.translate(None, _NON_MEMBER_BYTES)):
            if token in b"[{":
                member_counts.append(0)
            elif member_counts and token in b"]}":
                wide_count += member_counts.pop() > max_members
            elif member_counts:
                member_counts[-1] += len(token)
            if not member_counts:
                return wide_count
    # The decoder allocates the members of an unclosed object too.
    return wide_count + sum(count > max_members for count in member_counts)


def _strip_strings(data: bytes) -> Iterator[tuple[bytes, int]]:
    """Yield each chunk's bytes outside strings, and the number of unescaped quotes so far."""
    quote_count, pending_escape = 0, b""
    for start in range(0, len(data), SCAN_CHUNK_BYTES):
        chunk = pending_escape + data[start : start + SCAN_CHUNK_BYTES]
        if b"\\" in chunk and (b'"' in chunk or chunk.endswith(b"\\")):
            chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
        pending_escape = b"\\" if chunk.endswith(b"\\") else b""
        segments = chunk.split(b'"') if b'"' in chunk else [chunk]
        syntax = b"".join(segments[quote_count % 2 :: 2])
        quote_count += len(segments) - 1
        yield syntax, quote_count
