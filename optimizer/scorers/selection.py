"""Selects the scorer that suits a task's labels, and passes its self-test on them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import fmean, median
from typing import NamedTuple

from core.protocol.json_codec import parse_json_container
from core.protocol.tool_calls import parse_tool_calls
from core.text.clipping import clip_middle
from core.text.tokenization import count_words, split_words
from optimizer.scorers.base import LabelFormat, find_code_block, strip_code_fence
from optimizer.scorers.code import resembles_code, resembles_sql
from optimizer.scorers.exact_match import canonicalize_output
from optimizer.scorers.final_number import (
    has_mathematical_result,
    has_result_marker,
    is_worked_calculation,
)
from optimizer.scorers.json_format import infer_json_format
from optimizer.scorers.list_format import find_list_format
from optimizer.scorers.self_test import find_scorer_weakness
from optimizer.scorers.verdict import extract_verdict, split_verdict
from optimizer.scorers.verdict_inference import (
    OPTION_LETTER,
    infer_verdict_patterns,
    is_answer_pattern,
)

_MAJORITY_FRACTION = 0.8
_MINORITY_FRACTION = 0.1
_SHORT_LABEL_WORDS, _MAX_ITEM_WORDS, _MAX_EXACT_WORDS = 3, 4, 30
_MIN_PHRASE_FRACTION = 0.3
# Numbers that repeat less often are results of a calculation, unlike the points of a scale.
_MIN_EXAMPLES_PER_NUMBER = 4
_PARSED_LABEL_COUNT = 24
_MAX_END_CHARACTERS = 1000
_ORDER_WORDS = re.compile(
    r"\b(?:(?:re)?rank(?:s|ed|ing)?|sort(?:ed)? (?:by|from|them|these)"
    r"|(?:in|by) (?:the |(?!any |alphabetical |whatever )\w+ )?order(?! to\b)"
    r"|order(?:ed)? (?:by|from|them|these|the)|sequence|(?:most|best)\b[\w ]{0,20} first)\b",
    re.IGNORECASE,
)
_NUMERIC_WORD = re.compile(r"\W{0,2}\d")
_ZERO_PADDED_NUMBER = re.compile(r"0\d+")
_ORDERED_SEPARATORS = (" -> ", " → ", " > ")
_NUMBER_OR_DATE_COMMA = re.compile(r"\d,\d{3}\b|\d, \d{4}\b")


class ScorerSelection(NamedTuple):
    scorer: str
    reason: str
    is_trusted: bool = True
    """False if no scorer passed the self-test."""


_EXACT_FALLBACK = ScorerSelection("exact", "The labels differ in so little that all must match.")


def infer_label_format(labels: Sequence[str], instruction: str) -> LabelFormat:
    bare_labels = list(map(strip_code_fence, labels))
    fenced_count = sum(bare != label for bare, label in zip(bare_labels, labels, strict=True))
    has_code_in_prose = _has_code_in_prose(labels, instruction)
    if has_code_in_prose:
        bare_labels = list(map(LabelFormat(has_code_in_prose=True).extract_content, labels))
    asks_for_order = bool(_ORDER_WORDS.search(instruction))
    clipped = [clip_middle(label, end_length=_MAX_END_CHARACTERS) for label in bare_labels]
    patterns = infer_verdict_patterns(clipped, instruction)
    return LabelFormat(
        allows_code_fence=has_code_in_prose or 0 < fenced_count >= _MINORITY_FRACTION * len(labels),
        list_format=find_list_format(clipped)[0],
        verdict_patterns=patterns,
        has_verdict_sets=not asks_for_order
        and any(_has_verdict_sets(pattern, clipped) for pattern in patterns),
        has_code_in_prose=has_code_in_prose,
        json_format=infer_json_format(bare_labels, asks_for_order=asks_for_order),
    )


def _has_code_in_prose(labels: Sequence[str], instruction: str) -> bool:
    """Return whether `labels` explain a code block, and do not conclude something from it."""
    blocks = [(label, block) for label in labels if (block := find_code_block(label))]
    if len(blocks) < _MAJORITY_FRACTION * len(labels) or all(
        strip_code_fence(label) != label for label, _ in blocks
    ):
        return False
    prose = [
        clip_middle(label.replace(block, ""), end_length=_MAX_END_CHARACTERS)
        for label, block in blocks
    ]
    has_result = fmean(map(has_mathematical_result, prose)) >= _MAJORITY_FRACTION
    return not has_result and not infer_verdict_patterns(prose, instruction)


def _has_verdict_sets(pattern: str, labels: Sequence[str]) -> bool:
    rows = [split_verdict(extract_verdict(label, pattern)) for label in labels]
    is_permutation = len(set(map(frozenset, rows))) == 1
    has_several = fmean(len(row) > 1 for row in rows) >= _MINORITY_FRACTION
    return has_several and not is_permutation and _has_movable_items(rows)


def _has_outer_verdict(patterns: Sequence[str], label: str) -> bool:
    """Return whether the first or last line of `label` is not indented, and has a verdict."""
    lines = label.strip().split("\n")
    return any(
        extract_verdict(line[-_MAX_END_CHARACTERS:], pattern)
        for line in (lines[0], lines[-1])
        for pattern in patterns
        if not line[:1].isspace() and (is_answer_pattern(pattern) or pattern.startswith("<"))
    )


def _has_textual_verdicts(labels: Sequence[str], patterns: Sequence[str]) -> bool:
    """Return whether the verdicts decide, though a label may also end with a number."""
    if not patterns or (
        all(map(has_result_marker, labels)) and not any(map(is_answer_pattern, patterns))
    ):
        return False
    values = [extract_verdict(label, patterns[0]) for label in labels]
    is_textual = [
        bool(OPTION_LETTER.match(value)) or not has_mathematical_result(f"Answer: {value}")
        for value in values
    ]
    return len(patterns) > 1 or fmean(is_textual) >= _MAJORITY_FRACTION


def select_scorer(
    pairs: Sequence[tuple[str, str]],
    is_classification: bool,
    instruction: str,
    label_format: LabelFormat,
) -> ScorerSelection:
    """Select a scorer from `pairs` of a user's text and its label."""
    if not pairs:
        return ScorerSelection("exact", "There are no labels yet.")
    bare_pairs = [(text, label_format.extract_content(label)) for text, label in pairs]
    weaknesses: dict[str, str] = {}
    for selection in _iter_candidates(bare_pairs, is_classification, instruction, label_format):
        if not (weakness := find_scorer_weakness(selection.scorer, pairs, label_format)):
            return selection
        weaknesses[selection.scorer] = weakness
    reason = (
        f"No built-in scorer tells correct outputs from wrong ones: "
        f"{', and '.join(weaknesses.values())}. "
        "Set the task's `scorer`: to `judge`, to your own, or to a built-in one that you accept."
    )
    return ScorerSelection(next(iter(weaknesses)), reason, is_trusted=False)


def _iter_candidates(
    pairs: Sequence[tuple[str, str]],
    is_classification: bool,
    instruction: str,
    label_format: LabelFormat,
) -> Iterator[ScorerSelection]:
    """Yield the scorers that suit the form of the labels, the most suitable first."""
    labels = [label for _, label in pairs]
    distinct_count = len(set(map(canonicalize_output, labels)))
    has_many_values = distinct_count * _MIN_EXAMPLES_PER_NUMBER > len(labels)

    def has_majority(predicate: Callable[[str], object], count: int = len(labels)) -> bool:
        return fmean(bool(predicate(label)) for label in labels[:count]) >= _MAJORITY_FRACTION

    if fmean(bool(parse_tool_calls(label)) for label in labels) >= _MINORITY_FRACTION:
        yield ScorerSelection("tool-call", "The labels include tool calls.")
        return
    list_scorers = _list_item_scorers(labels, is_classification, instruction)
    if has_majority(lambda label: parse_json_container(label) is not None):
        json_fields = ScorerSelection("json-fields", "The labels are JSON.")
        ordered = [row for row in list_scorers if row.scorer == "ordered-list"]
        is_ordered = list_scorers[:1] == ordered
        yield from (*ordered, json_fields) if is_ordered else (json_fields, *ordered)
        yield _EXACT_FALLBACK
        return
    if has_majority(resembles_sql, _PARSED_LABEL_COUNT):
        yield ScorerSelection("sql", "The labels are SQL.")
    verdict = ScorerSelection("verdict", "The labels state verdicts or fields after a marker.")
    is_code = not is_classification and has_majority(resembles_code)
    patterns = label_format.verdict_patterns
    # Code has keys too. Tags and a rationale's formulas only resemble code.
    has_marker = has_majority(partial(_has_outer_verdict, patterns), _PARSED_LABEL_COUNT)
    if (has_marker or not is_code) and _has_textual_verdicts(
        labels[:_PARSED_LABEL_COUNT], patterns
    ):
        yield verdict
    # A postal code or an account number is no quantity.
    has_leading_zeros = any(map(_ZERO_PADDED_NUMBER.fullmatch, labels))
    if (
        not has_leading_zeros
        and (has_many_values or not is_classification)
        and has_majority(
            lambda label: (
                has_mathematical_result(label)
                or (not is_code and is_worked_calculation(label, instruction))
            )
        )
    ):
        yield ScorerSelection("final-number", "The labels end with a number as their result.")
    if is_code:
        yield ScorerSelection("code", "The labels are code.")
    yield from list_scorers
    if patterns:
        yield verdict
    if is_classification:
        yield ScorerSelection("exact", f"The labels are {distinct_count} classes.")
    yield from _iter_text_candidates(pairs)


def _iter_text_candidates(pairs: Sequence[tuple[str, str]]) -> Iterator[ScorerSelection]:
    word_counts = [count_words(label) for _, label in pairs]
    long_fraction = fmean(count > 2 * _SHORT_LABEL_WORDS for count in word_counts)
    words = [word for _, label in pairs for word in label.split()]
    if long_fraction <= _MINORITY_FRACTION and 2 * sum(
        bool(_NUMERIC_WORD.match(word)) for word in words
    ) >= len(words):
        yield ScorerSelection("exact", "The labels are values, such as dates or quantities.")
    if long_fraction <= 2 * _MINORITY_FRACTION and median(word_counts) <= _SHORT_LABEL_WORDS:
        if fmean(count > 1 for count in word_counts) >= _MIN_PHRASE_FRACTION:
            yield ScorerSelection("token-f1", "The labels are short answers.")
        yield ScorerSelection("exact", "The labels are a few words each.")
    yield _select_free_text_scorer(pairs)
    if median(word_counts) <= _MAX_EXACT_WORDS:
        yield _EXACT_FALLBACK


def _list_item_scorers(
    labels: Sequence[str], is_classification: bool, instruction: str
) -> list[ScorerSelection]:
    """Return the scorers for lists, or none if the labels only happen to have a separator."""
    list_format, rows = find_list_format(labels)
    items = [item for row in rows for item in row]
    if not items or fmean(count_words(item) <= _MAX_ITEM_WORDS for item in items) < 0.95:
        return []
    lengths = set(map(len, rows))
    if not list_format.is_json_array:
        has_value_commas = fmean(bool(_NUMBER_OR_DATE_COMMA.search(label)) for label in labels)
        if has_value_commas >= _MINORITY_FRACTION:
            return []
        is_long = fmean(len(row) > 2 for row in rows) >= 1 / 2
        if not _has_movable_items(rows) and (is_classification or not is_long):
            return []
    ordered = ScorerSelection("ordered-list", "The labels are lists whose order matters.")
    is_permutation = len(lengths) == 1 and len(set(items)) == min(lengths)
    is_ordered = list_format.separator in _ORDERED_SEPARATORS or _ORDER_WORDS.search(instruction)
    if is_ordered or is_permutation:
        return [ordered]
    return [ScorerSelection("set", "The labels are sets of items."), ordered]


def _has_movable_items(rows: Sequence[Sequence[str]]) -> bool:
    """Return whether items occur at several positions, unlike the parts of "Paris, France"."""
    positions: defaultdict[str, set[tuple[int, int]]] = defaultdict(set)
    for row in rows:
        for index, item in enumerate(row):
            positions[item].add((index, len(row)))
    movable_count = sum(len(positions[item]) > 1 for row in rows for item in row)
    return movable_count >= sum(map(len, rows)) / 2


def _select_free_text_scorer(pairs: Sequence[tuple[str, str]]) -> ScorerSelection:
    word_sets = [(set(split_words(text)), set(split_words(label))) for text, label in pairs]
    precision = median(len(source & target) / (len(target) or 1) for source, target in word_sets)
    recall = median(len(source & target) / (len(source) or 1) for source, target in word_sets)
    length_ratios = [len(label.encode()) / (len(text.encode()) or 1) for text, label in pairs]
    keeps_length = fmean(0.6 <= ratio <= 1.7 for ratio in length_ratios) >= _MAJORITY_FRACTION
    if precision >= 0.7 and recall >= 0.5 and median(length_ratios) >= 0.5:
        return ScorerSelection(
            "sari", "The labels are edits of their inputs, so copying must not score."
        )
    if precision <= 0.3 and keeps_length:
        return ScorerSelection(
            "chrf", "The labels are as long as their inputs, in other words: translations."
        )
    return ScorerSelection("rouge", "The labels are free text.")
