"""Builds workbooks from raw XML, in shapes that openpyxl would be too slow to write."""

import io
from zipfile import ZIP_DEFLATED, ZipFile

from openpyxl import Workbook
from openpyxl.xml.constants import ARC_CONTENT_TYPES, ARC_SHARED_STRINGS, SHARED_STRINGS

_SHEET_PATH = "xl/worksheets/sheet1.xml"
_XMLNS = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
_SHEET_START = f'<worksheet {_XMLNS}><dimension ref="A1"/><sheetData>'
_STRINGS_OVERRIDE = f'<Override PartName="/{ARC_SHARED_STRINGS}" ContentType="{SHARED_STRINGS}"/>'


def format_row(*texts, extra_cells=""):
    cells = "".join(f'<c t="inlineStr"><is><t>{text}</t></is></c>' for text in texts)
    return f"<row>{cells}{extra_cells}</row>"


def build_workbook(xml_chunks, shared_strings_xml=""):
    """Return a workbook whose sheet has an `input`, `output` header and then `xml_chunks`."""
    template, result = io.BytesIO(), io.BytesIO()
    Workbook().save(template)
    with ZipFile(template) as source, ZipFile(result, "w", ZIP_DEFLATED) as archive:
        for name in set(source.namelist()) - {_SHEET_PATH, ARC_CONTENT_TYPES, ARC_SHARED_STRINGS}:
            archive.writestr(name, source.read(name))
        manifest = source.read(ARC_CONTENT_TYPES).decode()
        archive.writestr(
            ARC_CONTENT_TYPES, manifest.replace("</Types>", f"{_STRINGS_OVERRIDE}</Types>")
        )
        archive.writestr(ARC_SHARED_STRINGS, f"<sst {_XMLNS}>{shared_strings_xml}</sst>")
        with archive.open(_SHEET_PATH, "w") as sheet:
            sheet.write((_SHEET_START + format_row("input", "output")).encode())
            sheet.writelines(chunk.encode() for chunk in xml_chunks)
            sheet.write(b"</sheetData></worksheet>")
    return result.getvalue()


def build_sparse_workbook(row_count):
    """Return a workbook in which each row has an empty cell in Excel's last column."""
    return build_workbook(
        format_row(f"ticket {number}", "billing", extra_cells=f'<c r="XFD{number}"/>')
        for number in range(2, row_count + 2)
    )
