"""Reads input and output records from delimited text or an Excel workbook."""

import csv
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from statistics import median_low
from typing import Any

from core.errors import ApiError, InvalidRequestError, TooLargeError
from core.text.csv_escaping import unescape_formula
from proxy.uploads.column_detection import (
    UploadOptions,
    find_columns,
    make_missing_columns_error,
    replace_identifier_column,
)
from proxy.uploads.read_report import ReadReport
from proxy.uploads.row_mapping import Record, is_auxiliary_column, map_located_row
from proxy.uploads.workbook import Sheet, list_sheets

Row = tuple[str, list[str]]
"""A location in the file, and the cells there."""
_DELIMITERS = ",;\t|"
_MAX_HEADER_SEARCH_ROWS = 30
_OPENING_FENCE = re.compile(r'(?:[^"\n]{0,500}\n){0,8}? *```\w* *\n')
_HORIZONTAL_RULE = re.compile(r"[-=_:\s]{3,}")
# Excel's maximum, which also applies to the CSV files that it exports.
_MAX_TEXT_COLUMNS = 16_384
_MAX_TEXT_LINES = 5_000_000
_LINE = re.compile(r"[^\n]*\n|[^\n]+")

# The size of the file already limits the size of a field.
csv.field_size_limit(sys.maxsize)


def read_delimited_text(text: str, options: UploadOptions, report: ReadReport) -> Iterator[Record]:
    """Return the records of CSV-like `text`, whose delimiter is detected."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = _remove_code_fence(text)
    if text.count("\n") > _MAX_TEXT_LINES:
        raise TooLargeError(f"There are over {_MAX_TEXT_LINES:,} lines. Send them in parts.")

    def read_first_rows(delimiter: str) -> list[Row]:
        reader = csv.reader(_iter_lines(text), delimiter=delimiter)
        rows = islice(filter(None, reader), _MAX_HEADER_SEARCH_ROWS)
        return [("", cells[:_MAX_TEXT_COLUMNS]) for cells in rows]

    def score_delimiter(delimiter: str) -> tuple[bool, int, int]:
        """Return a sort key that prefers a detected header, then equal row widths, then tabs."""
        rows = read_first_rows(delimiter)
        has_header = not options.column_indexes and _find_header(rows, options) is not None
        widths = [len(cells) for _, cells in rows if len(cells) > 1]
        return has_header, max(map(widths.count, widths), default=0), delimiter == "\t"

    return _iter_records(_split_rows(text, max(_DELIMITERS, key=score_delimiter)), options, report)


def read_workbook(data: bytes, options: UploadOptions, report: ReadReport) -> Iterator[Record]:
    try:
        sheet = _select_sheet(list_sheets(data), options)
        yield from _iter_records(_iter_sheet_rows(sheet), options, report)
    except (ApiError, MemoryError):
        raise
    except Exception:
        # A corrupt archive or its XML can raise almost any exception type.
        raise InvalidRequestError(
            "The file is not a readable workbook. Save it as .xlsx or CSV."
        ) from None


def _remove_code_fence(text: str) -> str:
    """Return the table inside a code fence, on its own line numbers. A quoted cell is not one."""
    opening, closing_index = _OPENING_FENCE.match(text), text.rfind("\n```")
    if opening is None:
        return text
    end = closing_index + 1 if closing_index >= opening.end() - 1 else len(text)
    return "\n" * opening[0].count("\n") + text[opening.end() : end]


def _split_rows(text: str, delimiter: str) -> Iterator[Row]:
    rows = _read_csv_rows(text, delimiter, csv.QUOTE_MINIMAL)
    if delimiter != "\t" or '"' not in text:
        return rows
    # TSV files are often written without quoting, even if cells contain quotation marks. Use the
    # quoted parse unless it fails or merges several rows into one cell.
    quoting: int = csv.QUOTE_NONE
    with suppress(InvalidRequestError):
        if not any("\t" in cell and "\n" in cell for _, cells in rows for cell in cells):
            quoting = csv.QUOTE_MINIMAL
    return _read_csv_rows(text, delimiter, quoting)


def _iter_lines(text: str) -> Iterator[str]:
    """Yield the lines of `text`. `io.StringIO` would copy it at four bytes per character."""
    return (match[0] for match in _LINE.finditer(text))


def _read_csv_rows(text: str, delimiter: str, quoting: Any) -> Iterator[Row]:
    lines, line_number = _iter_lines(text), 1
    reader = csv.reader(
        lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True
    )
    try:
        for cells in reader:
            if len(cells) > _MAX_TEXT_COLUMNS:
                raise TooLargeError(
                    f"line {line_number}: the row has over {_MAX_TEXT_COLUMNS:,} cells."
                )
            if any(cells):
                yield (
                    f"line {line_number}",
                    [cell and unescape_formula(cell.strip()) for cell in cells],
                )
            line_number = reader.line_num + 1
    except csv.Error:
        raise InvalidRequestError(
            f'line {line_number}: a quotation mark is unclosed, or not doubled ("") inside a value.'
        ) from None


def _select_sheet(sheets: Sequence[Sheet], options: UploadOptions) -> Sheet:
    """Return the sheet that `options.sheet` names, or the only visible one with a header.

    Falls back to the first sheet if none has a header.
    """

    def has_header(sheet: Sheet) -> bool:
        rows = _iter_sheet_rows(sheet)
        return bool(
            options.column_indexes
            or _find_header(list(islice(rows, _MAX_HEADER_SEARCH_ROWS)), options)
        )

    if options.sheet:
        matching_sheets = [
            sheet for sheet in sheets if sheet.title.casefold() == options.sheet.casefold()
        ]
    else:
        matching_sheets = [sheet for sheet in sheets if sheet.is_visible and has_header(sheet)] or [
            sheets[0]
        ]
    if len(matching_sheets) != 1:
        names = ", ".join(repr(sheet.title) for sheet in matching_sheets or sheets)
        raise InvalidRequestError(f"Set `sheet` to the one that has the labels: {names}.")
    return matching_sheets[0]


def _iter_sheet_rows(sheet: Sheet) -> Iterator[Row]:
    return ((f"row {row_number}", cells) for row_number, cells in sheet.iter_rows())


def _find_header(rows: Sequence[Row], options: UploadOptions) -> tuple[int, tuple[int, int]] | None:
    """Return the header's index in `rows` and the input and output column indexes, or None."""
    for index, (_, cells) in enumerate(rows):
        columns = find_columns(cells, options)
        if columns and not _is_data_row(rows, index, columns[1], options):
            return index, columns
    # No row has two recognized names, so try the first multi-column row by elimination.
    for index, (_, cells) in enumerate(rows):
        if _count_filled_cells(cells) > 1:
            columns = find_columns(cells, options, by_elimination=True)
            rows_below = [row for _, row in rows[index + 1 :]]
            # A label value such as "question" recurs in later rows, but a column name does not.
            has_recurring_cell = any(set(cells) & (set(row) - {""}) for row in rows_below)
            if not columns or has_recurring_cell:
                return None
            complete_rows = [row for row in rows_below if len(row) > max(columns)]
            inputs, outputs = ({row[column] for row in complete_rows} for column in columns)
            # Fewer distinct inputs than outputs means that the roles are swapped: the recognized
            # name, such as "response", belongs to the users' text.
            return None if len(inputs) < len(outputs) else (index, columns)
    return None


def _count_filled_cells(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


def _is_data_row(
    rows: Sequence[Row], index: int, output_index: int, options: UploadOptions
) -> bool:
    """Return whether `rows[index]` is data that only resembles a header, such as `Request,Answer`.

    Rows above it that have fewer filled cells are titles, and are ignored.
    """
    cells = rows[index][1]
    rows_above = [
        row for _, row in rows[:index] if _count_filled_cells(row) >= _count_filled_cells(cells)
    ]
    has_standard_names = {"input", "output"} <= {cell.strip().casefold() for cell in cells}
    if not rows_above or has_standard_names or options.input_column or options.output_column:
        return False
    outputs_below = {
        row[output_index]
        for _, row in rows[index + 1 :]
        if len(row) > output_index and row != cells
    }
    outputs_above = {
        row[output_index] for row in rows_above if len(row) > output_index and row != cells
    } - {""}
    if cells[output_index] in outputs_above | outputs_below or outputs_above & outputs_below:
        return True
    if any(find_columns(row, options, by_elimination=True) for row in rows_above[:-1]):
        raise InvalidRequestError(
            "More than one row could be the header. Delete the rows above it, or name its columns "
            "with input_column and output_column."
        )
    return False


def _iter_records(
    all_rows: Iterable[Row], options: UploadOptions, report: ReadReport
) -> Iterator[Record]:
    """Yield the input and output of each data row, skipping repeated headers and rules."""
    rows = (row for row in all_rows if any(row[1]))
    first_rows = list(islice(rows, _MAX_HEADER_SEARCH_ROWS))
    if options.column_indexes and first_rows:
        header_cells, columns = first_rows[0][1], options.column_indexes
    elif header := _find_header(first_rows, options):
        header_index, columns = header
        header_cells = first_rows[header_index][1]
        first_rows = first_rows[header_index + 1 :]
        sample = [cells for _, cells in first_rows]
        columns = replace_identifier_column(header_cells, columns, sample, options, report)
    else:
        raise make_missing_columns_error(
            max((cells for _, cells in first_rows[:5]), key=len, default=[])
        )
    names = _name_read_columns([] if options.column_indexes else header_cells, columns)
    keys = names[columns[0]], names[columns[1]]
    # Some programs end every data row, but not the header, with a delimiter.
    typical_width = median_low([len(cells) for _, cells in first_rows] or [0])
    for location, cells in chain(first_rows, rows):
        is_repeated_header = cells == header_cells and not options.column_indexes
        if is_repeated_header or all(map(_HORIZONTAL_RULE.fullmatch, filter(None, cells))):
            continue
        # In delimited text, extra cells indicate an unquoted delimiter inside a value.
        if location.startswith("line") and (
            any(cells[len(header_cells) :])
            or len(cells) > max(typical_width, len(header_cells)) > max(columns) + 1
        ):
            raise InvalidRequestError(
                f"{location}: the row has {len(cells)} cells, but the header has "
                f"{len(header_cells)}. Quote any value that contains the delimiter."
            )
        row = {name: cells[index] if index < len(cells) else "" for index, name in names.items()}
        if record := map_located_row(location, row, options, report, keys):
            yield record


def _name_read_columns(header_cells: Sequence[str], columns: tuple[int, int]) -> dict[int, str]:
    """Return a distinct name for the input, the output and each auxiliary column, by index."""
    names = {index: name for index, name in enumerate(header_cells) if is_auxiliary_column(name)}
    for index in columns:
        is_named = header_cells.count(header_cells[index]) == 1 if header_cells else False
        names[index] = header_cells[index] if is_named else f"column {index + 1}"
    return names
