"""The token F1 scorer for short answers, which ignores case, punctuation and English articles."""

from collections import Counter
from typing import TypeVar

import regex

from core.text.normalization import normalize_text
from core.text.tokenization import UNSPACED_SCRIPTS
from optimizer.scorers.base import ScorerInput

Item = TypeVar("Item")

# A number keeps its sign and its inner punctuation, so that 3.5, -3 and 2024-01-05 are one token.
_TOKEN = regex.compile(
    rf"[[{UNSPACED_SCRIPTS}]&&\w]|(?:(?<!\w)-)?\d+(?:[-.,:/]\d+)*|[\w--[{UNSPACED_SCRIPTS}]]+[+#]*",
    regex.V1,
)
_THOUSANDS_SEPARATOR = regex.compile(r"(?<=\d),(?=\d{3}\b)")
_ARTICLES = ("a", "an", "the")


def score_token_f1(scorer_input: ScorerInput) -> float:
    actual = _count_tokens(scorer_input.output)
    return max(compute_f1(actual, _count_tokens(text)) for text in scorer_input.references)


def compute_f1(actual: Counter[Item], expected: Counter[Item]) -> float:
    """Return the F1 of two multisets. It is 1 if both are empty."""
    item_count = actual.total() + expected.total()
    return 2 * (actual & expected).total() / item_count if item_count else 1


def _count_tokens(text: str) -> Counter[str]:
    text = _THOUSANDS_SEPARATOR.sub("", normalize_text(text))
    tokens = _TOKEN.findall(text)
    # Only a leading one is surely an article: "vitamin A" and "plan A" end with a name.
    has_article = len(tokens) > 1 and tokens[0] in _ARTICLES
    return Counter(tokens[has_article:] or [text])
