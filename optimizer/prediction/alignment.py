"""Finds the values of a label in its input."""

from collections import defaultdict
from functools import cached_property
from itertools import accumulate

from core.prediction.span_conversion import NUMBER_CONVERSIONS, NUMBER_PATTERN
from core.prediction.tagger import MAX_SPAN_WORDS, find_word_offsets
from core.text.normalization import normalize_text

_MAX_OCCURRENCES = 8


class WordIndex:
    """An occurrence is the indexes of its first word and of its last."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._offsets: list[list[int]] = find_word_offsets(text).tolist()
        words = [text[start:end] for start, end in self._offsets]
        folded_by_word = {word: _fold_text(word) for word in set(words)}
        words = [folded_by_word[word] for word in words]
        self._folded_text = "".join(words)
        bounds = accumulate(map(len, words), initial=0)
        self._word_by_folded_offset = {offset: index for index, offset in enumerate(bounds)}

    def find_occurrences(self, value: object) -> list[tuple[int, int]]:
        """Return where a number, or a string in any case and spacing, occurs as whole words."""
        if isinstance(value, int | float) and not isinstance(value, bool):
            return self._occurrences_by_number.get(value, [])[:_MAX_OCCURRENCES]
        if not isinstance(value, str) or not (folded := _fold_text(value)):
            return []
        occurrences: list[tuple[int, int]] = []
        offset = self._folded_text.find(folded)
        while offset >= 0 and len(occurrences) < _MAX_OCCURRENCES:
            first = self._word_by_folded_offset.get(offset)
            end = self._word_by_folded_offset.get(offset + len(folded))
            if first is not None and end is not None and end - first <= MAX_SPAN_WORDS:
                occurrences.append((first, end - 1))
            offset = self._folded_text.find(folded, offset + 1)
        return occurrences

    def get_span_text(self, occurrence: tuple[int, int]) -> str:
        first, last = occurrence
        return self._text[self._offsets[first][0] : self._offsets[last][1]]

    @cached_property
    def _occurrences_by_number(self) -> dict[object, list[tuple[int, int]]]:
        word_by_start = {start: index for index, (start, _) in enumerate(self._offsets)}
        word_by_end = {end: index for index, (_, end) in enumerate(self._offsets)}
        occurrences: dict[object, list[tuple[int, int]]] = defaultdict(list)
        for match in NUMBER_PATTERN.finditer(self._text):
            start, end = match.span()
            for offset in (start, start - 1) if self._text[start - 1 : start] == "-" else (start,):
                if offset in word_by_start and end in word_by_end:
                    span = self._text[offset:end]
                    for number in {convert(span) for convert in NUMBER_CONVERSIONS.values()}:
                        occurrences[number].append((word_by_start[offset], word_by_end[end]))
        return occurrences


def _fold_text(text: str) -> str:
    return normalize_text(text).replace(" ", "")
