"""The scorers for SQL and for other code, which compare syntax trees or tokens.

Code is never executed. Unequal code gets at most half a point, since one wrong operator breaks it.
"""

import ast
import logging
import re
import warnings
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from rapidfuzz.distance import Indel

from optimizer.scorers.base import ScorerInput

_MAX_PARTIAL_SCORE = 0.5
_MAX_PARSED_CHARACTERS = 20_000
_SQL_DIALECTS = (None, "mysql", "tsql")
# An escaped quotation mark opens no string, which keeps the scan linear. A comment has no group.
_TOKEN = re.compile(
    r"""(?:^|(?<=[;{}]))[ \t]{0,80}// .*"""
    r"""|((?<!\\)(?:"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')|\w+|[<>=!]=|\S)""",
    re.MULTILINE,
)
_SQL_START = re.compile(
    r"\s*\(?(?:select\b.+?\bfrom|with\b.+?\bselect|insert\s+into|update\b.+?\bset|delete\s+from"
    r"|(?:create|alter|drop)\s+(?:table|view|index))\b",
    re.IGNORECASE | re.DOTALL,
)
_CODE_SYNTAX = re.compile(
    r"\w\((?!s\))|[=!<>]=|=>|&&|\|\||\w\[\w*\]|[{};]$|\s--?[a-z]"
    r"|\w ?[=<>] ?[\w\"'\[]|\\[dws]|\]\W?[+*{]",
    re.MULTILINE,
)
_PROSE_WORD = re.compile(r"(?<!\S)[^\W\d_]+[.,!?]?(?!\S)")
_MAX_PROSE_FRACTION = 0.7
_SAMPLE_CHARACTERS = 1000


def score_sql(scorer_input: ScorerInput) -> float:
    return _score_normalized(scorer_input, _normalize_sql)


def score_code(scorer_input: ScorerInput) -> float:
    return _score_normalized(scorer_input, _normalize_python)


def resembles_sql(text: str) -> bool:
    start = text[:_SAMPLE_CHARACTERS]
    return bool(_SQL_START.match(start)) and _normalize_sql(text) is not None


def resembles_code(text: str) -> bool:
    start = text[:_SAMPLE_CHARACTERS]
    is_prose = len(_PROSE_WORD.findall(start)) > _MAX_PROSE_FRACTION * len(start.split())
    return not is_prose and bool(_CODE_SYNTAX.search(start))


def _score_normalized(scorer_input: ScorerInput, normalize: Callable[[str], str | None]) -> float:
    def compare_with(reference: str) -> float:
        expected, actual = normalize(reference), normalize(scorer_input.output)
        is_parsed = expected is not None
        if expected is None or actual is None:
            expected, actual = reference, scorer_input.output
        expected_tokens, actual_tokens = _split_tokens(expected), _split_tokens(actual)
        # Where the language is known, whitespace can matter, as Python's indentation does.
        if actual == expected or (not is_parsed and actual_tokens == expected_tokens):
            return 1
        return _MAX_PARTIAL_SCORE * Indel.normalized_similarity(actual_tokens, expected_tokens)

    return max(map(compare_with, scorer_input.references))


def _split_tokens(text: str) -> list[str]:
    return list(filter(None, _TOKEN.findall(text)))


def _normalize_python(text: str) -> str | None:
    if len(text) > _MAX_PARSED_CHARACTERS:
        return None
    try:
        # A warning would quote the code in the log.
        with warnings.catch_warnings(action="ignore"):
            return ast.unparse(ast.parse(text.strip()))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _normalize_sql(text: str) -> str | None:
    return _parse_sql(text) if len(text) <= _MAX_PARSED_CHARACTERS else None


@lru_cache(256)
def _parse_sql(text: str) -> str | None:
    """Return `text` with one spelling of keywords, identifiers, table aliases and conditions."""
    import sqlglot
    from sqlglot import expressions
    from sqlglot.optimizer.normalize_identifiers import normalize_identifiers
    from sqlglot.optimizer.simplify import simplify

    def normalize_statement(statement: expressions.Expr) -> str:
        _unify_dialects(statement, text)
        for identifier in statement.find_all(expressions.Identifier):
            identifier.set("quoted", False)
        statement = normalize_identifiers(statement)
        tables = list(statement.find_all(expressions.Table))
        names = {table.alias: table.name for table in tables if table.alias}
        # A table that occurs twice needs its aliases.
        if len({table.name for table in tables}) == len(tables):
            for table in tables:
                table.set("alias", None)
            for column in statement.find_all(expressions.Column):
                name = names.get(column.table, column.table) if len(tables) > 1 else ""
                column.set("table", expressions.to_identifier(name) if name else None)
        for ordering in statement.find_all(expressions.Ordered):
            ordering.set("desc", ordering.args.get("desc") or None)
        return str(simplify(statement).sql(comments=False))

    # Its warnings quote the query.
    logging.getLogger("sqlglot").setLevel(logging.CRITICAL)
    for dialect in _SQL_DIALECTS:
        try:
            return "; ".join(
                normalize_statement(row) for row in sqlglot.parse(text, dialect) if row
            )
        except Exception:
            # Besides its own errors, it can raise almost any for malformed input.
            continue
    return None


def _unify_dialects(statement: Any, text: str) -> None:
    """Give strings and joins in `statement`, which was parsed from `text`, one spelling."""
    from sqlglot import expressions

    # SQLite and MySQL read the right side of `name = "Bob"` as a string, whose case matters.
    for column in list(statement.find_all(expressions.Column)):
        parent = column.parent
        if (
            isinstance(parent, expressions.Predicate)
            and isinstance(parent.this, expressions.Column)
            and parent.this is not column
            and not column.table
            and f'"{column.name}"' in text
        ):
            column.replace(expressions.Literal.string(column.name))
    for join in statement.find_all(expressions.Join):
        if join.kind in ("INNER", "OUTER"):
            join.set("kind", None)
