"""Escaping against CSV injection, where a spreadsheet evaluates a cell's text as a formula."""

import re

# A cell also starts after any separator that a spreadsheet in another locale would split on.
_CELL_START = r"(?:\A|(?<=[;\t\n\r]))"
_FORMULA_PREFIX = r"""['" ]*(?![-+]?[\d.]+\Z)[-=+@]"""
_FORMULA_START = re.compile(f"{_CELL_START}(?={_FORMULA_PREFIX})")
_ESCAPE_QUOTE = re.compile(f"{_CELL_START}'(?={_FORMULA_PREFIX})")


def escape_formula(text: str) -> str:
    return _FORMULA_START.sub("'", text)


def unescape_formula(cell: str) -> str:
    return _ESCAPE_QUOTE.sub("", cell) if "'" in cell else cell
