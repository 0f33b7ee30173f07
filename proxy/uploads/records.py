"""Detects an uploaded file's format and encoding, and reads its records."""

import json
import re
from collections.abc import Generator, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from core.errors import InvalidRequestError
from core.protocol.json_limits import validate_json_structure
from proxy.uploads import tabular
from proxy.uploads.chat_formats import read_messages
from proxy.uploads.column_detection import (
    UploadOptions,
    find_columns,
    replace_identifier_column,
)
from proxy.uploads.read_report import ReadReport
from proxy.uploads.row_mapping import Record, Row, map_located_row, unwrap_row

MAX_ROWS = 200_000
_MAX_FILE_VALUES = 50 * MAX_ROWS
# An object with one of these is a row, and not a wrapper of rows.
_SINGLE_ROW_KEYS = (
    "messages",
    "input",
    "output",
    "prompt",
    "conversations",
    "contents",
    "vars",
    "annotations",
)
_SAMPLE_ROW_COUNT = 30
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"
_ZIP_SIGNATURE = b"PK\x03\x04"
_JSON_START = re.compile(r"\s*(\{\s*[\"}]|\[\s*[\[{\"\]]|[\[{]\s*\Z)")
# Code fences and comments. No line of valid JSON starts with these prefixes.
_NON_JSON_LINE = re.compile(r"^[ \t]*(```|//|# ).*", re.MULTILINE)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1a]")
# About 8% of the bytes of compressed data are such control characters.
_BINARY_SAMPLE_CHARACTERS, _MAX_CONTROL_FRACTION = 4096, 0.04
_WHITESPACE = re.compile(r"\s*")


def is_workbook(data: bytes) -> bool:
    return data.startswith(_ZIP_SIGNATURE)


def read_records(
    data: bytes, options: UploadOptions, report: ReadReport
) -> Generator[Record, None, None]:
    """Yield the records of a CSV, TSV, Excel, JSON or JSONL file, and fill in `report`."""
    if not data:
        raise InvalidRequestError(
            "The file is empty. Send one with an input and an output per row."
        )
    if data.startswith(_OLE_SIGNATURE):
        raise InvalidRequestError(
            "The workbook is in the old .xls format or encrypted. Save it as .xlsx or CSV."
        )
    if is_workbook(data):
        records = tabular.read_workbook(data, options, report)
    else:
        text = _decode_text(data, options, report)
        if "\0" in text[:2]:
            raise InvalidRequestError(
                "The file looks like UTF-16 without a byte order mark. Set `encoding`."
            )
        if _is_binary(text):
            raise InvalidRequestError(
                "The file is not text or a workbook. Send a CSV, TSV, Excel, JSON or JSONL file."
            )
        if _JSON_START.match(json_text := _NON_JSON_LINE.sub("", text)):
            records = _read_json_records(json_text, options, report)
        else:
            records = tabular.read_delimited_text(text, options, report)
    yield from records


def _is_binary(text: str) -> bool:
    sample = text[:_BINARY_SAMPLE_CHARACTERS]
    control_count = len(_CONTROL_CHARACTER.findall(sample))
    return text.startswith("%PDF-") or control_count > max(_MAX_CONTROL_FRACTION * len(sample), 4)


def _decode_text(data: bytes, options: UploadOptions, report: ReadReport) -> str:
    """Decode `data`, and warn if the detected encoding is uncertain."""
    from bs4 import UnicodeDammit

    if options.encoding:
        try:
            return data.decode(options.encoding).removeprefix("\ufeff")
        except LookupError:
            raise InvalidRequestError(
                f"encoding {options.encoding!r} is unknown. Use the name of a Python text codec, "
                "such as utf-8, utf-16, windows-1252 or shift_jis.",
                param="encoding",
            ) from None
        except ValueError:
            raise InvalidRequestError(
                f"The file cannot be decoded as {options.encoding!r}."
            ) from None
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    is_unicode = (decoded.original_encoding or "").startswith("utf")
    if not is_unicode or decoded.contains_replacement_characters:
        report.add_warning(
            f"The file was decoded as {decoded.original_encoding}. To override, set `encoding`."
        )
    return decoded.unicode_markup or ""


def _read_json_records(text: str, options: UploadOptions, report: ReadReport) -> Iterator[Record]:
    """Yield the records of JSONL, a JSON array, or an object with columns or one record list."""
    validate_json_structure(text.encode(errors="surrogatepass"), _MAX_FILE_VALUES)
    records = list(islice(_iter_json_values(text), MAX_ROWS + 1))
    document = records[0][1] if len(records) == 1 else None
    if isinstance(document, dict) and (rows := _transpose_columns(document)):
        document = rows
    elif isinstance(document, dict) and not any(map(document.get, _SINGLE_ROW_KEYS)):
        record_lists = [
            value
            for value in document.values()
            if isinstance(value, list) and dict in map(type, value)
        ]
        # The Hugging Face viewer lists `features` beside `rows`, and promptfoo has `tests`.
        named_lists = [
            value for value in record_lists if value in map(document.get, ("rows", "tests"))
        ]
        record_lists = named_lists or record_lists
        document = record_lists[0] if len(record_lists) == 1 else document
    if isinstance(document, list):
        records = [(f"body[{index}]", item) for index, item in enumerate(document[: MAX_ROWS + 1])]
    unwrapped = ((location, _unwrap_item(location, item, options)) for location, item in records)
    first_rows = list(islice(unwrapped, _SAMPLE_ROW_COUNT))
    options = _check_input_key([row for _, row in first_rows], options, report)
    for location, row in chain(first_rows, unwrapped):
        if record := map_located_row(location, row, options, report):
            yield record


def _transpose_columns(document: dict[str, Any]) -> list[dict[str, Any]]:
    """Convert column-oriented JSON to rows, or return [] if `document` has another shape.

    This is how data frames are exported: each column is a list, or an object keyed by row number.
    """
    columns = [
        dict(enumerate(column)) if isinstance(column, list) else column
        for column in document.values()
    ]
    if (
        len(columns) < 2
        or "messages" in document
        or any(map(read_messages, document.values()))
        or not all(isinstance(column, dict) for column in columns)
    ):
        return []
    row_keys = list(columns[0])
    has_matching_keys = all(list(column) == row_keys for column in columns)
    if not has_matching_keys or not all(str(row_key).isdigit() for row_key in row_keys):
        return []
    return [
        dict(zip(document, (column[row_key] for column in columns), strict=True))
        for row_key in row_keys[: MAX_ROWS + 1]
    ]


def _iter_json_values(text: str) -> Iterator[Record]:
    """Yield each of the concatenated JSON values in `text`, with the line that it starts on."""
    decode = json.JSONDecoder().raw_decode
    start = end = 0
    line_number = 1
    while (whitespace := _WHITESPACE.match(text, end)) and whitespace.end() < len(text):
        line_number += text.count("\n", start, whitespace.end())
        start = whitespace.end()
        try:
            value, end = decode(text, start)
        except ValueError as error:
            raise InvalidRequestError(
                f"Invalid JSON from line {line_number} on. {error}."
            ) from None
        yield f"line {line_number}", value


def _unwrap_item(location: str, item: Any, options: UploadOptions) -> Row:
    if not isinstance(item, dict):
        raise InvalidRequestError(f"{location}: expected an object with input and output.")
    return unwrap_row(item, options)


def _check_input_key(rows: list[Row], options: UploadOptions, report: ReadReport) -> UploadOptions:
    """Return `options` with another input key, if the detected one holds identifiers."""
    names = list(rows[0]) if rows else []
    try:
        columns = find_columns(names, options)
    except InvalidRequestError:
        # Mapping a row resolves the ambiguity, or reports it with the row's location.
        return options
    if columns is None or "messages" in names:
        return options
    values = [[row.get(name) for name in names] for row in rows]
    input_index, _ = replace_identifier_column(names, columns, values, options, report)
    return (
        options if input_index == columns[0] else replace(options, input_column=names[input_index])
    )
