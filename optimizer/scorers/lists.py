"""The scorers for lists: `set` ignores the order of the items, and `ordered-list` does not."""

import re
from collections import Counter

from rapidfuzz.distance import Levenshtein

from core.text.normalization import normalize_text
from optimizer.scorers.base import ScorerInput
from optimizer.scorers.list_format import ListFormat
from optimizer.scorers.token_f1 import compute_f1

_BULLET_OR_NUMBER = re.compile(r"\A(?:[-*•]|\d{1,3}[.)])\s+")


def score_set(scorer_input: ScorerInput) -> float:
    """Return the F1 of the distinct items."""
    actual, references = _split_all(scorer_input)
    if actual is None:
        return 0
    return max((compute_f1(Counter({*actual}), Counter({*row})) for row in references), default=0)


def score_ordered_list(scorer_input: ScorerInput) -> float:
    """Return 1 minus the edit distance in items, relative to the longer list."""
    actual, references = _split_all(scorer_input)
    if actual is None:
        return 0
    return max((Levenshtein.normalized_similarity(actual, row) for row in references), default=0)


def split_items(text: str, list_format: ListFormat) -> list[str] | None:
    """Return the normalized items of `text`, or None if it is not in `list_format`."""
    if (items := list_format.split_label(text)) is None:
        return None
    return [normalize_text(_BULLET_OR_NUMBER.sub("", item)).removesuffix(".") for item in items]


def _split_all(scorer_input: ScorerInput) -> tuple[list[str] | None, list[list[str]]]:
    list_format = scorer_input.label_format.list_format
    references = (split_items(text, list_format) for text in scorer_input.references)
    actual = split_items(scorer_input.output, list_format)
    return actual, [row for row in references if row is not None]
