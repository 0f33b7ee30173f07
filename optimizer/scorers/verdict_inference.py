"""Finds where labels state a verdict, such as a class, beside a rationale."""

import re
from collections import Counter
from collections.abc import Sequence
from statistics import fmean, median

from core.text.tokenization import count_words, pad_tokens, split_words
from optimizer.scorers.json_format import RATIONALE_KEY
from optimizer.scorers.verdict import extract_verdict, split_verdict

_MIN_COVERAGE = 0.8
_MAX_VERDICT_WORDS = 6
_MIN_RATIONALE_WORDS = 3
_MIN_LABELS_PER_VERDICT = 3
_MAX_KEYS, _MAX_NAMED_WORDS = 12, 100
_MIN_LABELS_FOR_WORDS, _MIN_WORD_COVERAGE = 12, 0.95
_KEY = re.compile(
    r"(?:^|(?<=[.!?]) |(?<=。))[ *#>-]{0,8}(\w[\w ]{0,30}?)[* ]{0,3}[:\uff1a]", re.MULTILINE
)
_TAG = re.compile(r"<(\w{1,30})>")
_HEADING = re.compile(r"^#{1,6} (\w[\w ]{0,30})$", re.MULTILINE)
_VALUE = r"[*\s]{0,8}(.{1,200}?)(?=[.;!]\s|$)"
# What follows one of these is the answer, even if no two labels have the same.
_ANSWER_KEY = re.compile(r"answer|verdict|label|decision|result|boxed|####", re.IGNORECASE)
_FINAL_KEY = re.compile(r"answer|final|boxed|####", re.IGNORECASE)
_CLASS_KEY = re.compile(r"categor|class|intent|topic|tags", re.IGNORECASE)
# Equally correct outputs differ in these.
_UNSCORED_KEY = re.compile(
    rf"{RATIONALE_KEY.pattern}|confiden|certainty|regards|sincerely|\\bstep", re.IGNORECASE
)
_MARKERS = (
    r"\\boxed\{(?:\\text\w*\{)?([^{}]{1,200})\}",
    rf"####{_VALUE}",
    rf"\banswer is\b:?{_VALUE}",
    r"\[\[([^\[\]\n]{1,200})\]\]",
    r"(?:=>|->|→)([^\n>→]{1,200})\Z",
)
# The last and the first line, sentence and word. Prose has these too, so they need named values.
_POSITIONS = (
    r"(?:^|(?<=[.!?。]))([^\n.!?。]{1,200})[.!。]?\Z",
    r"\A([^\n.,:;!。\u2013\u2014]{1,200}?)(?=[.,:;!。\u2013\u2014]| - |$)",
    r"\b((?:not |non-)?\w{1,50})\W{0,4}\Z",
    r"\A\W{0,4}(\w{1,50})",
)
_COPULA = r"\b(?:is|are|be|as) "
# The end of a conclusion, such as "So the correct option is (B)."
_CONCLUSION = rf"{_COPULA}((?:(?!{_COPULA})[^\n.!?]){{1,40}})[.!]?\Z"
_CONCLUDING_WORD = re.compile(
    r"\b(?:so|thus|hence|therefore|overall|correct|best|classified|conclu\w+|should)\b"
    r"[^\n.!?]{1,100}\W?\Z",
    re.IGNORECASE,
)
OPTION_LETTER = re.compile(r"[a-j][).:] ")
_UNIVERSAL_VERDICTS = "yes no true false"


def infer_verdict_patterns(labels: Sequence[str], instruction: str) -> tuple[str, ...]:
    """Return a pattern for each verdict that nearly all labels state, if they have a rationale.

    The fields of a record, such as "Name: ...", count as verdicts too.
    """
    labels = [label for label in labels if label.strip()]
    if not labels or median(map(count_words, labels)) <= _MIN_RATIONALE_WORDS:
        return ()
    vocabulary = pad_tokens(f"{instruction} {_UNIVERSAL_VERDICTS}")
    keys = [
        rf"\b{re.escape(key)}[* ]{{0,3}}[:\uff1a]{_VALUE}" for key in _find_common(_KEY, labels)
    ]
    tags = [rf"<{tag}>\s*([^<>]{{1,200}})</{tag}>" for tag in _find_common(_TAG, labels)]
    headings = [
        rf"^#{{1,6}} {re.escape(heading)}\n{_VALUE}" for heading in _find_common(_HEADING, labels)
    ]
    for patterns in (keys, tags, headings, *([marker] for marker in _MARKERS)):
        if selected := _select_patterns(patterns, labels):
            return tuple(selected)
    for pattern in _POSITIONS:
        values = _extract_all(pattern, labels)
        named_fraction = fmean([pad_tokens(value) in vocabulary for value in values] or [0])
        if _is_closed_set(values) and named_fraction > _MIN_WORD_COVERAGE:
            return (pattern,) if _has_rationale(labels, [pattern]) else ()
    if words := find_deciding_words(labels, instruction):
        return (rf"(?<![^\W_])(?:{'|'.join(words)})(?![^\W_])",)
    return (_CONCLUSION,) if _has_conclusions(labels, vocabulary) else ()


def _has_conclusions(labels: Sequence[str], vocabulary: str) -> bool:
    """Return whether `labels` end by stating a class, and not with a stock phrase."""
    values = _extract_all(_CONCLUSION, labels)
    if not _is_closed_set(values) or not _has_rationale(labels, [_CONCLUSION]):
        return False
    return all(pad_tokens(value) in vocabulary for value in values) or (
        fmean(bool(_CONCLUDING_WORD.search(label.strip())) for label in labels) >= _MIN_COVERAGE
    )


def _select_patterns(patterns: Sequence[str], labels: Sequence[str]) -> list[str]:
    """Return those of `patterns` whose values the application reads."""
    verdicts = {
        pattern: values for pattern in patterns if (values := _extract_all(pattern, labels))
    }
    final = [pattern for pattern in verdicts if _FINAL_KEY.search(pattern)]
    if final and all(map(OPTION_LETTER.match, verdicts[final[-1]])):
        return final[-1:]
    fields = [pattern for pattern in verdicts if not _UNSCORED_KEY.search(pattern)]
    if not final and len(fields) > 1 and not _has_rationale(labels, fields):
        return fields
    selected = final[-1:] or [
        pattern
        for pattern in fields
        if _ANSWER_KEY.search(pattern)
        or _CLASS_KEY.search(pattern)
        or _is_closed_set([item for value in verdicts[pattern] for item in split_verdict(value)])
    ]
    return selected if selected and _has_rationale(labels, selected) else []


def find_deciding_words(labels: Sequence[str], instruction: str) -> list[str]:
    """Return words of `instruction` such that nearly every label has exactly one of them."""
    if len(labels) < _MIN_LABELS_FOR_WORDS:
        return []
    word_sets = [set(split_words(label)) for label in labels]
    indexes_by_word = {
        word: indexes
        for word in list(dict.fromkeys(split_words(instruction)))[-_MAX_NAMED_WORDS:]
        if len(word) > 3
        and len(indexes := {index for index, row in enumerate(word_sets) if word in row}) > 1
    }
    words = sorted(indexes_by_word, key=lambda word: -len(indexes_by_word[word]))
    for start in range(len(words)):
        selected, covered = [], set[int]()
        for word in words[start:]:
            if covered.isdisjoint(indexes_by_word[word]):
                selected.append(word)
                covered |= indexes_by_word[word]
        if len(selected) > 1 and len(covered) >= _MIN_WORD_COVERAGE * len(labels):
            return selected
    return []


def is_answer_pattern(pattern: str) -> bool:
    return bool(_ANSWER_KEY.search(pattern))


def _find_common(pattern: re.Pattern[str], labels: Sequence[str]) -> list[str]:
    """Return the matches that nearly all labels have, in the order in which they first occur."""
    counts = Counter(
        name for label in labels for name in dict.fromkeys(map(str.lower, pattern.findall(label)))
    )
    return [name for name in counts if counts[name] >= _MIN_COVERAGE * len(labels)][:_MAX_KEYS]


def _extract_all(pattern: str, labels: Sequence[str]) -> list[str]:
    """Return the labels' verdicts, or none unless nearly all have a short one and they vary."""
    values = [extract_verdict(label, pattern) for label in labels]
    values = [value for value in values if value and count_words(value) <= _MAX_VERDICT_WORDS]
    return values if len(values) >= _MIN_COVERAGE * len(labels) and len(set(values)) > 1 else []


def _is_closed_set(values: Sequence[str]) -> bool:
    return 0 < len(set(values)) * _MIN_LABELS_PER_VERDICT <= len(values)


def _has_rationale(labels: Sequence[str], patterns: Sequence[str]) -> bool:
    remove_verdicts = re.compile("|".join(patterns), re.IGNORECASE | re.MULTILINE).sub
    rationales = (remove_verdicts("", label.strip()) for label in labels)
    return median(map(count_words, rationales)) >= _MIN_RATIONALE_WORDS
