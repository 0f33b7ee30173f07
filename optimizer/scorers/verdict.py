"""The verdict scorer: compares the class that an output states, and ignores its rationale."""

import re
from collections import Counter
from statistics import fmean

from core.text.normalization import normalize_text
from optimizer.scorers.base import ScorerInput
from optimizer.scorers.token_f1 import compute_f1

_DECORATION = " \t*_`\"'.,;:!()[]。"
_LAST_LINE = r"^(?:.*:(?=.))?+(.++)\Z"
_ITEM_SEPARATOR = re.compile(r",? and |[,|、]")


def score_verdict(scorer_input: ScorerInput) -> float:
    """Return the fraction of the reference's verdicts that the output has."""
    patterns = scorer_input.label_format.verdict_patterns
    actual = extract_verdicts(scorer_input.output, patterns)

    def compare_verdicts(verdict: str, expected: str) -> float:
        if scorer_input.label_format.has_verdict_sets:
            return compute_f1(
                Counter({*split_verdict(verdict)}), Counter({*split_verdict(expected)})
            )
        return verdict == expected

    def compare_with(reference: str) -> float:
        pairs = zip(actual, extract_verdicts(reference, patterns), strict=True)
        # A reference without the usual marker can only be matched whole.
        matches = [compare_verdicts(verdict, expected) for verdict, expected in pairs if expected]
        return fmean(matches or [normalize_text(scorer_input.output) == normalize_text(reference)])

    return max(map(compare_with, scorer_input.references))


def split_verdict(verdict: str) -> list[str]:
    return [item.strip(_DECORATION) for item in _ITEM_SEPARATOR.split(verdict)]


def extract_verdicts(text: str, patterns: tuple[str, ...]) -> list[str]:
    """Return the verdict for each of `patterns`, or else that of the last line."""
    return [extract_verdict(text, pattern) for pattern in patterns or [_LAST_LINE]]


def extract_verdict(text: str, pattern: str) -> str:
    """Return the last match's group, or "" if there is none.

    A pattern without a group lists the verdicts themselves, and every one that occurs counts.
    """
    compiled = re.compile(pattern, re.IGNORECASE | re.MULTILINE)
    values = [normalize_text(value).strip(_DECORATION) for value in compiled.findall(text.strip())]
    return " ".join(values[-1:] if compiled.groups else sorted(set(values)))
