"""Converts a span of the input into a value in the labels' form."""

import re
from collections.abc import Callable
from functools import partial

_NUMBER_WORDS = (
    *("zero", "one", "two", "three", "four", "five", "six"),
    *("seven", "eight", "nine", "ten", "eleven", "twelve"),
)
_DECIMAL = re.compile(r"-?\d{1,18}(\.\d{1,18})?")
NUMBER_PATTERN = re.compile(
    r"\d{1,3}(?:[ ,.'\xa0\u202f]\d{3}(?!\d))+(?:[.,]\d+)?|\d+(?:[.,]\d+)?|"
    rf"\b(?:{'|'.join(_NUMBER_WORDS)})\b",
    re.IGNORECASE,
)


def _parse_number(span: str, group_separator: str) -> int | float | None:
    if span.lower() in _NUMBER_WORDS:
        return _NUMBER_WORDS.index(span.lower())
    digits = re.sub(rf"[\s'{group_separator}](?=\d{{2,3}}\b)", "", span).replace(",", ".")
    if not (match := _DECIMAL.fullmatch(digits)):
        return None
    return float(digits) if match[1] else int(digits)


# Stored models have these keys. A conversion returns None if the span is invalid for it.
NUMBER_CONVERSIONS: dict[str, Callable[[str], str | float | None]] = {
    "decimal-point": partial(_parse_number, group_separator=","),
    "decimal-comma": partial(_parse_number, group_separator="."),
}
CONVERSIONS: dict[str, Callable[[str], str | float | None]] = {
    "text": lambda span: " ".join(span.split()),
    "lower": lambda span: " ".join(span.split()).lower(),
    "upper": lambda span: " ".join(span.split()).upper(),
    "title": lambda span: " ".join(span.split()).title(),
    "unspaced": lambda span: "".join(span.split()),
    "unspaced-upper": lambda span: "".join(span.split()).upper(),
    **NUMBER_CONVERSIONS,
}
