"""Streams the rows of an Excel workbook as text.

openpyxl locates the sheets and interprets dates. Its own cell reader is several times slower, and
holds a whole row in memory before the row's size can be checked.
"""

import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime, time
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder, XMLParser
from zipfile import ZipFile

from core.errors import TooLargeError

_MAX_UNCOMPRESSED_BYTES = 512 * 1024 * 1024
# Excel's own limits.
_MAX_ROWS, _MAX_ROW_CELLS = 1_048_576, 16_384
_MAX_READ_COLUMNS = 256
_READ_CHUNK_BYTES = 16 * 1024
_NAMESPACE = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"
_VALUE_TAG, _INLINE_STRING_TAG, _TEXT_TAG, _RUN_TAG = (
    _NAMESPACE + name for name in ("v", "is", "t", "r")
)
_FIXED_DIGITS_FORMAT = re.compile(r"0+(?:\.(0+))?")

NumberFormatter = Callable[[float], str]


@dataclass(frozen=True)
class _CellFormatter:
    shared_strings: list[str]
    number_formatters: list[NumberFormatter]
    """By style index."""

    def format_cell(self, cell: Element) -> str:
        """Return the cell's text, approximately as displayed. An error value becomes ""."""
        cell_type = cell.get("t", "n")
        if cell_type == "inlineStr":
            string = cell.find(_INLINE_STRING_TAG)
            return "" if string is None else _join_text(string).strip()
        value = cell.findtext(_VALUE_TAG)
        if not value or cell_type == "e":
            return ""
        if cell_type == "s":
            return self.shared_strings[int(value)]
        if cell_type == "b":
            return "TRUE" if int(value) else "FALSE"
        if cell_type == "d":
            from openpyxl.utils.datetime import from_ISO8601

            return _format_date(from_ISO8601(value))
        if cell_type != "n":
            return value.strip()
        return self.number_formatters[int(cell.get("s") or 0)](float(value))


@dataclass(frozen=True)
class Sheet:
    title: str
    is_visible: bool
    _archive: ZipFile
    _path: str
    _formatter: _CellFormatter

    def iter_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the number and cells of each row that has text, up to its last text.

        Only the first `_MAX_READ_COLUMNS` columns are read.
        """
        row_number = 0
        for row, is_complete in _iter_children(self._archive, self._path, "sheetData"):
            number = int(float(row.get("r") or row_number + 1))
            if len(row) > _MAX_ROW_CELLS:
                raise TooLargeError(f"row {number}: the row has over {_MAX_ROW_CELLS:,} cells.")
            if number > _MAX_ROWS:
                return
            if is_complete:
                row_number = number
                if texts := self._format_row(row):
                    yield row_number, texts

    def _format_row(self, row: Element) -> list[str]:
        texts: list[str] = []
        column = 0
        for cell in row:
            reference = cell.get("r")
            column = _parse_column(reference) if reference else column + 1
            if column <= _MAX_READ_COLUMNS and (text := self._formatter.format_cell(cell)):
                texts += [""] * (column - len(texts))
                texts[column - 1] = text
        return texts


def list_sheets(data: bytes) -> list[Sheet]:
    """Return the worksheets of the workbook `data`. A corrupt one can raise any exception."""
    from openpyxl.reader.excel import ExcelReader
    from openpyxl.xml.constants import SHARED_STRINGS

    reader: Any = ExcelReader(io.BytesIO(data), keep_links=False)
    archive: ZipFile = reader.archive
    if sum(member.file_size for member in archive.infolist()) > _MAX_UNCOMPRESSED_BYTES:
        raise TooLargeError(
            f"The workbook is over {_MAX_UNCOMPRESSED_BYTES >> 20} MiB when uncompressed. "
            "Save it as CSV."
        )
    reader.read_manifest()
    reader.read_workbook()
    strings_part = reader.package.find(SHARED_STRINGS)
    strings = _iter_children(archive, strings_part.PartName[1:], "sst") if strings_part else ()
    formatter = _CellFormatter(
        # `_x005F_` is an escaped underscore.
        [
            _join_text(item).replace("_x005F_", "_").strip()
            for item, is_complete in strings
            if is_complete
        ],
        [_build_number_formatter(code, reader.wb.epoch) for code in _read_number_formats(archive)],
    )
    return [
        Sheet(sheet.name, sheet.state == "visible", archive, relationship.target, formatter)
        for sheet, relationship in reader.parser.find_sheets()
        if relationship.target in reader.valid_files and "chartsheet" not in relationship.Type
    ]


def _iter_children(archive: ZipFile, path: str, parent_name: str) -> Iterator[tuple[Element, bool]]:
    """Yield and then discard each child of the element `parent_name`, with whether it is complete.

    The child that is still being parsed is yielded after each chunk, so its size can be checked.
    """
    builder = TreeBuilder()
    # An enclosing element gives access to the partial tree, without a callback for each element.
    document = builder.start("document", {})
    parser, parent = XMLParser(target=builder), None
    with archive.open(path) as file:
        while chunk := file.read(_READ_CHUNK_BYTES):
            parser.feed(chunk)
            if parent is None:
                parent = next(document.iter(_NAMESPACE + parent_name), None)
            if parent is not None and len(parent):
                yield from ((child, True) for child in parent[:-1])
                del parent[:-1]
                yield parent[0], False
    parser.close()
    # The parser can defer the last chunks until it is closed.
    for parent in document.iter(_NAMESPACE + parent_name):
        yield from ((child, True) for child in parent)


def _join_text(string: Element) -> str:
    """Return the text of a plain or rich string, without its phonetic annotations."""
    runs = (run.findtext(_TEXT_TAG, "") for run in string.findall(_RUN_TAG))
    return string.findtext(_TEXT_TAG, "") + "".join(runs)


def _parse_column(reference: str) -> int:
    """Return the column number, from 1, of a cell reference such as `AB12`."""
    column = 0
    for letter in reference.rstrip("0123456789")[:4]:
        column = 26 * column + int(letter, 36) - 9
    return column


def _read_number_formats(archive: ZipFile) -> list[str]:
    """Return the number format of each cell style."""
    from openpyxl.styles.numbers import BUILTIN_FORMATS
    from openpyxl.xml.constants import ARC_STYLE

    def read_styles(parent_name: str) -> Iterator[Element]:
        children = _iter_children(archive, ARC_STYLE, parent_name)
        return (child for child, is_complete in children if is_complete)

    if ARC_STYLE not in archive.namelist():
        return [""]
    codes_by_id = BUILTIN_FORMATS | {
        int(style.get("numFmtId", 0)): style.get("formatCode", "")
        for style in read_styles("numFmts")
    }
    format_ids = [int(style.get("numFmtId", 0)) for style in read_styles("cellXfs")]
    return [codes_by_id.get(format_id, "") for format_id in format_ids] or [""]


def _build_number_formatter(format_code: str, epoch: datetime) -> NumberFormatter:
    from openpyxl.styles.numbers import is_date_format, is_timedelta_format
    from openpyxl.utils.datetime import from_excel

    def format_serial_date(value: float) -> str:
        try:
            return _format_date(from_excel(value, epoch, is_timedelta_format(format_code)))
        except (OverflowError, ValueError):
            return ""

    if is_date_format(format_code):
        return format_serial_date
    if digits := _FIXED_DIGITS_FORMAT.fullmatch(format_code):
        return f"{{:0{len(digits[0])}.{len(digits[1] or '')}f}}".format
    return "{:.15g}".format


def _format_date(value: object) -> str:
    is_midnight = isinstance(value, datetime) and value.time() == time()
    return str(value).removesuffix(" 00:00:00") if is_midnight else str(value)
