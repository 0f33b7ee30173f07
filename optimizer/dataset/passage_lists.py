"""Replaces a list of retrieved passages in a pattern with one placeholder for any number."""

import re
from collections.abc import Sequence
from itertools import groupby, takewhile
from statistics import fmean

from core.text.patterns import Pattern, extract_placeholders
from core.text.tokenization import count_words

MIN_PASSAGE_WORDS = 8
"""Less variable text than this is a name or a plan, which any other request can stand in for."""

_MAX_COUNTED_CHARACTERS = 1000
_SAMPLE_COUNT = 40
_MIN_REPEATING_FRACTION = 0.1
# The placeholders for a passage and for any other value, while a pattern is one string.
_PASSAGE, _VALUE = "\1", "\0"
_PLACEHOLDER = re.compile(f"[{_PASSAGE}{_VALUE}]")
_DIGITS = re.compile(r"\d+")
_DIGITS_OR_LETTER = re.compile(r"\d+|\b[A-Z]\b")
_LETTER_HEADING = re.compile(r"^.{0,30}\b[A-Z][).:\]]", re.MULTILINE)
_FIRST_NUMBER = re.compile(r"(?<!\d)[01](?!\d)")
_LETTER = re.compile(r"[^\W\d_]")


def compute_mean_word_counts(pattern: Pattern, texts: Sequence[str]) -> list[float]:
    """Return the mean length of each placeholder's values. It is empty if no text matches."""
    rows = [row for text in texts if (row := extract_placeholders(pattern, text)) is not None]
    return [
        fmean(count_words(value[:_MAX_COUNTED_CHARACTERS]) for value in values)
        for values in zip(*rows, strict=True)
    ]


def merge_passage_lists(pattern: Pattern, texts: Sequence[str], *, has_input: bool) -> Pattern:
    """Return `pattern` without the headings and separators of its passages.

    With `has_input`, a last line that has only a placeholder is the user's input, not a passage.
    """
    texts = texts[:_SAMPLE_COUNT]
    word_counts = compute_mean_word_counts(pattern, texts)
    if max(word_counts, default=0) < MIN_PASSAGE_WORDS or _PLACEHOLDER.search("".join(pattern)):
        return pattern
    pattern = _merge_repeated_items(pattern, texts, has_input)
    text = _join_pattern(pattern, compute_mean_word_counts(pattern, texts))
    masked_texts = [f"\n{_DIGITS.sub('#', item)}" for item in texts]

    def is_list_line(line: str) -> bool:
        heading = _PLACEHOLDER.split(line)[0]
        if not heading.strip() or (_PASSAGE in line and _FIRST_NUMBER.search(heading)):
            return True
        line_start = f"\n{_DIGITS.sub('#', heading)}"
        return fmean(item.count(line_start) > 1 for item in masked_texts) >= _MIN_REPEATING_FRACTION

    sections = [
        _merge_section(section, has_input) if is_list and _PASSAGE in section else section
        for is_list, lines in groupby(text.splitlines(keepends=True), is_list_line)
        for section in ["".join(lines)]
    ]
    return tuple(_PLACEHOLDER.split("".join(sections)))


def _merge_section(section: str, has_input: bool) -> str:
    content = section.strip()
    if "\n" not in content and _LETTER.search(content.partition(_PASSAGE)[2]):
        # The line has other text of the application, or is a list of its own.
        return section
    passages, _, last_line = content.rpartition("\n")
    if has_input and last_line in (_PASSAGE, _VALUE) and _PASSAGE in passages:
        content = passages.rstrip()
    return section.replace(content, _PASSAGE, 1)


def _merge_repeated_items(pattern: Pattern, texts: Sequence[str], has_input: bool) -> Pattern:
    """Merge consecutive passages that have the same text around them, on one line or several."""
    word_counts = compute_mean_word_counts(pattern, texts)
    before, *gaps = _join_pattern(pattern, word_counts).split(_PASSAGE)
    item_counts = {len(_LETTER_HEADING.findall(text)) for text in texts}
    # A fixed number of lettered items is usually the options of a question.
    numbering = _DIGITS_OR_LETTER if len(item_counts) > 1 else _DIGITS
    kept, masked_gaps = [before], [numbering.sub("#", gap) for gap in gaps]
    for index, gap in enumerate(gaps[:-1]):
        masked_gap = masked_gaps[index]
        after = next((other for other in masked_gaps[index:] if other != masked_gap), "")
        remainder = _strip_item_markup(numbering.sub("#", kept[-1]), masked_gap, after)
        # Without markup, the first or the last of the texts may be the user's input.
        may_border_input = has_input and index in (0, len(gaps) - 2) and gaps.count(gap) == 1
        if _LETTER.search(remainder) or (may_border_input and not _LETTER.search(gap)):
            kept.append(gap)
    return tuple(_PLACEHOLDER.split(_PASSAGE.join([*kept, *gaps[-1:]])))


def _strip_item_markup(before: str, gap: str, after: str) -> str:
    """Return `gap` without the end of `before`, which opens an item, and the start of `after`."""
    rest = _remove_common_prefix(gap.rstrip()[::-1], before.rstrip()[::-1])[::-1]
    return _remove_common_prefix(rest.lstrip(" ."), after.lstrip(" ."))


def _remove_common_prefix(text: str, other: str) -> str:
    return text[sum(takewhile(bool, map(str.__eq__, text, other))) :]


def _join_pattern(pattern: Pattern, word_counts: Sequence[float]) -> str:
    markers = (_PASSAGE if count >= MIN_PASSAGE_WORDS else _VALUE for count in word_counts)
    return pattern[0] + "".join(map(str.__add__, markers, pattern[1:]))


def strip_passage_margins(pattern: Pattern, texts: Sequence[str]) -> Pattern:
    """Remove the whitespace around passages, which a request without any may not have."""
    literals = list(pattern)
    for index, count in enumerate(compute_mean_word_counts(pattern, texts[:_SAMPLE_COUNT])):
        if count >= MIN_PASSAGE_WORDS:
            literals[index] = literals[index].rstrip()
            literals[index + 1] = literals[index + 1].lstrip()
    return tuple(literals)
