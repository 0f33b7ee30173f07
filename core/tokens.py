"""Estimates token counts from byte counts. `BackendInfo.count_tokens` gives exact ones."""

BYTES_PER_TOKEN = 3
# Digits, code and non-Latin scripts take more tokens per byte than the average.
_OUTPUT_LIMIT_MARGIN = 1.5
_PROSE_BYTES = b"abcdefghijklmnopqrstuvwxyz "
_MIN_PROSE_BYTES_PER_TOKEN = 2.5


def estimate_tokens(byte_count: float) -> float:
    """Return the expected number of tokens in `byte_count` bytes of UTF-8 text."""
    return byte_count / BYTES_PER_TOKEN


def estimate_output_limit(text: str) -> int:
    """Return a `max_tokens` that lets a model generate a text as long as `text`."""
    return int(estimate_tokens(len(text.encode()) * _OUTPUT_LIMIT_MARGIN))


def estimate_token_ceiling(data: bytes) -> int:
    """Return a high estimate of the tokens in the UTF-8 text `data`.

    Only lowercase ASCII letters and spaces are assumed to merge. Any other byte counts as a token.
    """
    other_byte_count = len(data.translate(None, _PROSE_BYTES))
    return other_byte_count + int((len(data) - other_byte_count) / _MIN_PROSE_BYTES_PER_TOKEN)
