import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from core.errors import InvalidRequestError, TooLargeError
from core.protocol.json_limits import MAX_DEPTH, SCAN_CHUNK_BYTES, validate_json_structure
from core.text.normalization import normalize_text

json_strings = st.text('[]{},"\\a\n', max_size=12).map(json.dumps)
# These paddings put each of the bytes that follow them at a chunk boundary.
paddings = st.integers(SCAN_CHUNK_BYTES - 30, SCAN_CHUNK_BYTES).map(" ".__mul__) | st.just("")


@given(paddings, json_strings)
def test_depth_limit_ignores_brackets_inside_strings(padding, json_string):
    def make_nested(depth):
        return (padding + f"[{json_string}," * depth + json.dumps("[" * 999) + "]" * depth).encode()

    validate_json_structure(make_nested(MAX_DEPTH), 10_000)
    with pytest.raises(InvalidRequestError, match="256 levels"):
        validate_json_structure(make_nested(MAX_DEPTH + 1), 10_000)


@given(paddings, st.lists(json_strings, min_size=2, max_size=6))
def test_value_limit_ignores_commas_inside_strings(padding, strings):
    data = f"{padding}[{','.join(strings)}]".encode()
    assert validate_json_structure(data, len(strings)) == len(strings)
    with pytest.raises(TooLargeError):
        validate_json_structure(data, len(strings) - 1)


@given(
    st.text("aE\u0301\u00a8\ufdfa\u00df \n\u3000", min_size=1, max_size=30), st.integers(0, 5000)
)
def test_long_text_is_normalized_like_short_text(phrase, space_count):
    text = f"{phrase} " * 500 + " " * space_count + "X" * 5000 + f" {phrase}"
    expected = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    assert normalize_text(text) == expected
