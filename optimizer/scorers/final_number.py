"""The final-number scorer: compares concluding numbers or expressions by value, and no steps."""

import re
from collections.abc import Callable
from fractions import Fraction

import regex

from optimizer.scorers.base import ScorerInput
from optimizer.scorers.expressions import are_expressions_equal

_NUMBER_PATTERN = (
    r"(?:(?<![A-Za-z\d)])[-\u2212])?[$€£]?"
    r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+|/[1-9]\d*)?"
)
_NUMBER = re.compile(_NUMBER_PATTERN)
_RESULT_MARKER = re.compile(
    rf"####(?= *{_NUMBER_PATTERN}\.? *$)|\\boxed|\banswer\W*?(?::|=|\bis\b)"
    r"|\bresult\W*?(?::|=|\bis\b)(?=.{0,500}+\s*\Z)",
    re.IGNORECASE | re.MULTILINE,
)
_LEADING_MARKUP = re.compile(r"\A(?:[\s:*]|\$\$|\\\[)*")
_NEGATED_NUMBER = re.compile(rf"(?:\bnot|n't)\W+{_NUMBER_PATTERN}", re.IGNORECASE)
_STANDALONE_NUMBER = re.compile(rf"(?:[^\d:\uff1a]{{1,24}}[:\uff1a])?\W*?{_NUMBER_PATTERN}\W*")
# (pattern, replacement) for LaTeX thousands separators, LaTeX fractions and decimal commas.
_NOTATION_REWRITES = (
    (r"\{,\}", ","),
    (r"(?<=\d)(?=\\[dt]?frac)", " "),
    (r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2"),
    (r"(?<=\d),(?=\d\d?(?![\d,]))", "."),
)
_MAX_NUMBER_CHARACTERS = 100
_MIXED_NUMBER = re.compile(r"(?<![\d.,/])(\d{1,9}) (\d{1,4})/([1-9]\d{0,3})\b")
_BOXED = regex.compile(r"\\boxed\s*(\{(?:[^{}]++|(?1))*\})")
_PLAIN_NUMBER = re.compile(rf"\\?{_NUMBER_PATTERN}(?:\\?%|[\\, ]*\\text\{{[^{{}}]*\}})?")
_EXPRESSION_SYNTAX = re.compile(
    r"\\(?!text|math|mbox)[a-z]{2}|(?<!m)\^|[√π]|\bsqrt\b|\d ?\*? ?pi\b|\d[eE][-+]?\d"
    r"|(?<![A-Za-z])[xyzn] ?[-+*/] ?\w|\w ?[-+*/] ?\d*[xyzn]\b|\A\W?[(\[]-?[\d./]+, ?-?\d"
)
# A time, a ratio or a date.
_COMPOUND_NUMBER = re.compile(r"\d+(?::\d+)+|\d+([-/.])\d+(?:\1\d+)+(?:[ T]\d+(?::\d+)+)?")
_VALUE_SEPARATOR = re.compile(r",? (?:and|or) |[,;] ")
_NAMED_VALUE = re.compile(rf"(?:(\w+) ?= ?)?({_NUMBER_PATTERN})")
# Currencies, and the units that have one usual spelling.
_UNITS = (
    re.compile(r"[$€£¥](?=\d)"),
    re.compile(
        r"(?<=\d) ?(thousand|million|billion|[ap]m|[kcm]?m|[km]?g|m?l|[kmgt]b|°[cf])(?![\w/^])"
    ),
)
_CALCULATION = re.compile(r"\d ?[-+*/x\u00d7÷] ?\$?[\d.,]{1,20} ?= ?\$?-?\d")
_ASKS_FOR_CALCULATION = re.compile(r"\b(?:solve|calculat|comput(?:e\b|ing)|math)", re.IGNORECASE)
_MATH_DELIMITERS = re.compile(r"\A(?:\$+|\\[(\[])|(?:\$+|\\[)\]]|\*\*)?\.?\Z")
_MAX_BARE_EXPRESSION_WORDS = 9
_PROSE = re.compile(r"(?<![\\A-Za-z])(?!sqrt)[A-Za-z]{4}")


def score_final_number(
    scorer_input: ScorerInput, are_equal: Callable[[str, str], bool] = are_expressions_equal
) -> float:
    # If the reference has a result marker such as "Answer:", the application parses that marker.
    # A truncated output also needs one, because its last number may be an intermediate step.
    needs_marker = (
        _find_result_line(scorer_input.references[0]) is not None or scorer_input.is_truncated
    )
    if needs_marker and _find_result_line(scorer_input.output) is None:
        return 0
    if (actual := _extract_result(scorer_input.output)) is None:
        return 0

    def matches_reference(reference: str) -> bool:
        if _have_different_units(reference, scorer_input.output):
            return False
        expected_values, actual_values = map(_extract_values, (reference, scorer_input.output))
        if expected_values and actual_values:
            return expected_values == actual_values
        expected = _extract_result(reference)
        if (expected_values and isinstance(actual, Fraction)) or (
            actual_values and isinstance(expected, Fraction)
        ):
            return False
        if isinstance(actual, Fraction) and isinstance(expected, Fraction):
            return actual == expected
        texts = str(expected), str(actual)
        is_literal = any(map(_COMPOUND_NUMBER.fullmatch, texts))
        return expected is not None and (actual == expected if is_literal else are_equal(*texts))

    return float(any(map(matches_reference, scorer_input.references)))


def _extract_values(text: str) -> list[Fraction | None] | None:
    """Return the values of a result that has several, such as "2 or 3" or "x = 1, y = 2".

    They are sorted by name if the names differ, and otherwise by value.
    """
    line = _MATH_DELIMITERS.sub("", (_find_result_line(text) or "")[:_MAX_NUMBER_CHARACTERS])
    parts = _VALUE_SEPARATOR.split(line.strip())
    matches = [match for part in parts if (match := _NAMED_VALUE.fullmatch(part.strip()))]
    if len(parts) < 2 or len(matches) < len(parts):
        return None
    matches.sort(key=lambda match: (match[1] or "", extract_final_number(match[2]) or 0))
    return [extract_final_number(match[2]) for match in matches]


def _have_different_units(expected: str, actual: str) -> bool:
    """Return whether both results state a unit and share none. An omitted unit is accepted."""
    lines = [
        (_find_result_line(text) or text.strip().rpartition("\n")[2]).lower()
        for text in (expected, actual)
    ]
    unit_sets = ([set(pattern.findall(line)) for line in lines] for pattern in _UNITS)
    return any(first and second and first.isdisjoint(second) for first, second in unit_sets)


def is_worked_calculation(label: str, instruction: str) -> bool:
    """Return whether `label` calculates in prose, with its result in the last sentence."""
    is_calculation = _CALCULATION.search(label) or (
        _ASKS_FOR_CALCULATION.search(instruction) and len(_NUMBER.findall(label)) > 1
    )
    return bool(is_calculation) and extract_final_number(label) is not None


def has_result_marker(text: str) -> bool:
    return _find_result_line(text) is not None


def has_mathematical_result(output: str) -> bool:
    """Return whether `output` ends in a number, or in an expression that has more than letters."""
    result = _extract_expression(output)
    return has_numeric_result(output) or bool(result and re.search(r"[\d\\]", result))


def _extract_result(text: str) -> Fraction | str | None:
    return _extract_expression(text) or extract_final_number(text)


def _extract_expression(text: str) -> str | None:
    """Return the result of `text` if it is more than a number."""
    if box := _BOXED.match(text, max(text.rfind("\\boxed"), 0)):
        result = box[1][1:-1].strip()
        return None if _PLAIN_NUMBER.fullmatch(_rewrite_notation(result)) else result
    if (line := _find_result_line(text)) is None:
        line = text.strip()
        if len(line.split()) > _MAX_BARE_EXPRESSION_WORDS or _PROSE.search(line):
            return None
    result = _MATH_DELIMITERS.sub("", line.rpartition("=")[2].strip()).strip()
    if compound := _COMPOUND_NUMBER.match(result):
        return compound[0]
    return result if _EXPRESSION_SYNTAX.search(_rewrite_notation(result)) else None


def _rewrite_notation(text: str) -> str:
    for pattern, replacement in _NOTATION_REWRITES:
        text = re.sub(pattern, replacement, text)
    return _MIXED_NUMBER.sub(
        lambda match: f"{int(match[1]) * int(match[3]) + int(match[2])}/{match[3]}", text
    )


def extract_final_number(text: str) -> Fraction | None:
    """Return the first number after the result marker, or else the last in the last sentence."""
    text = _rewrite_notation(text)
    if (line := _find_result_line(text)) is not None:
        numbers = _NUMBER.findall(_NEGATED_NUMBER.sub("", line.rpartition("=")[2]))[:1]
    else:
        last_sentence = re.split(r"\n|(?<=[.!?])\s+", text.strip())[-1]
        numbers = _NUMBER.findall(_NEGATED_NUMBER.sub("", last_sentence))[-1:]
    if not numbers or len(numbers[0]) > _MAX_NUMBER_CHARACTERS:
        return None
    return Fraction(re.sub(r"[$€£,]", "", numbers[0]).replace("\u2212", "-"))


def has_numeric_result(output: str) -> bool:
    """Return whether `output` ends in a standalone or marked number, and not merely in prose."""
    last_line = output.strip().split("\n")[-1]
    is_explicit = _find_result_line(output) is not None or _STANDALONE_NUMBER.fullmatch(last_line)
    return bool(is_explicit) and extract_final_number(output) is not None


def _find_result_line(text: str) -> str | None:
    """Return the line of text after the last result marker, or None if there is no marker."""
    *preceding_parts, remainder = _RESULT_MARKER.split(text)
    return _LEADING_MARKUP.sub("", remainder).partition("\n")[0] if preceding_parts else None
