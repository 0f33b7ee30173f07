"""Inference of the application's fixed text from the n-grams that nearly all requests share."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import groupby
from typing import TypeVar

import regex

from core.text.clipping import clip_middle
from core.text.patterns import ANY_TEXT, Pattern, matches_pattern
from core.text.tokenization import UNSPACED_SCRIPTS

COMMON_FRACTION = 0.9
_NGRAM_SIZE = 4
# The number of texts used to prefilter n-grams, and to derive candidate patterns.
_REFERENCE_TEXT_COUNT = 12
# Candidates come from a subsample of about this size. They are then checked against all texts.
_MAX_TOKENIZED_CHARACTERS = 300_000
_MAX_DATE_CHARACTERS = 80
_PLACEHOLDER = "\0"
_PADDING_TOKEN = ""
_TOKEN = regex.compile(rf"[^\W{UNSPACED_SCRIPTS}]+|\s+|.", regex.DOTALL)
# Equivalent to `_TOKEN` on ASCII text, and faster.
_ASCII_TOKEN = re.compile(r"\w+|\s+|.", re.ASCII | re.DOTALL)
_MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?"
    r"|Sep(?:t|tember)?|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?)\b\.?"
)
_DAY = r"\d{1,2}(?:st|nd|rd|th|\.)?"
# The current date is common to all of a day's requests, but is not part of the request template.
_DATE_PATTERNS = (
    r"\d{1,4}[-/.](?:\d{1,2}|[A-Za-z]{3})[-/.]\d{1,4}(?:T[\d:.+Z-]+)?|\b20\d\d[01]\d[0-3]\d\b",
    r"\d{4}[年년] ?\d{1,2}[月월] ?\d{1,2}[日일]",
    r"\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm]\b)?(?: [A-Z]{2,3}[TC]\b)?",
    rf"\b{_MONTH} (?:\d{{4}}|{_DAY}(?:,? \d{{4}})?)",
    # Any language: an optional weekday, the day, the month name and the year.
    rf"\b(?:[^\W\d]{{4,13}}, )?{_DAY} (?:de |of )?[^\W\d]{{3,10}}[.,]? (?:de )?20\d\d\b",
    rf"\b{_DAY}(?: of)? {_MONTH}",
    r"\b(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day\b|星期.|.曜日|.요일",
    r"\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)\b(?=,? \w|\))",
)
# Each of `_DATE_PATTERNS` starts like this. Testing it first rejects most positions quickly.
_DATE_START = r"(?=[\dA-Z星]|\b\w{4,13}, \d|.[曜요])"
_DATE = re.compile(f"{_DATE_START}(?:{'|'.join(_DATE_PATTERNS)})")

Item = TypeVar("Item", bound=Hashable)
Ngram = tuple[str, ...]


def find_common_items(
    items_per_request: Sequence[Iterable[Item]], users: Sequence[str]
) -> set[Item]:
    """Return the items that occur in at least `COMMON_FRACTION` of both requests and users.

    `users` has the end user of each request. Users are counted separately, with equal weight,
    because one user may send most of the requests.
    """
    requests_by_user = Counter(users)
    request_counts: Counter[Item] = Counter()
    user_weights: dict[Item, float] = {}
    for items, user in zip(items_per_request, users, strict=True):
        for item in set(items):
            request_counts[item] += 1
            user_weights[item] = user_weights.get(item, 0) + 1 / requests_by_user[user]
    return {
        item
        for item, count in request_counts.items()
        if count >= COMMON_FRACTION * len(users)
        and user_weights[item] + 1e-9 >= COMMON_FRACTION * len(requests_by_user)
    }


def infer_common_pattern(
    texts: Sequence[str], users: Sequence[str], clean_pattern: Callable[[Pattern], Pattern] = tuple
) -> Pattern:
    """Return the pattern of common n-grams that matches the most `texts`, preferring the longest.

    `clean_pattern` is applied to each candidate. If none is common enough, return `ANY_TEXT`.
    """
    clipped_texts = [clip_middle(text, _PLACEHOLDER) for text in texts]
    stride = sum(map(len, set(clipped_texts))) // _MAX_TOKENIZED_CHARACTERS + 1
    tokens_by_text = {text: _tokenize_text(text) for text in dict.fromkeys(clipped_texts[::stride])}
    ngram_counts = {text: Counter(_iter_ngrams(tokens)) for text, tokens in tokens_by_text.items()}
    common_pairs = _find_common_ngram_counts(clipped_texts[::stride], users[::stride], ngram_counts)
    common_ngrams = {ngram for ngram, _ in common_pairs}
    complete_texts = [text for text in ngram_counts if common_pairs <= ngram_counts[text].items()]
    reference_texts = (complete_texts or list(ngram_counts))[:_REFERENCE_TEXT_COUNT]
    raw_patterns = (_build_pattern(tokens_by_text[text], common_ngrams) for text in reference_texts)
    candidates = list(dict.fromkeys(map(clean_pattern, raw_patterns)))

    matches_per_text = [
        [pattern for pattern in candidates if matches_pattern(pattern, text)] for text in texts
    ]
    match_counts = Counter(pattern for matches in matches_per_text for pattern in matches)
    common_patterns = find_common_items(matches_per_text, users)
    return max(
        (pattern for pattern in candidates if pattern in common_patterns),
        key=lambda pattern: (match_counts[pattern], len("".join(pattern))),
        default=ANY_TEXT,
    )


def mask_dates(text: str) -> str:
    return _DATE.sub(_PLACEHOLDER, text)


def is_date(text: str) -> bool:
    """Return whether `text` contains only dates, times and punctuation."""
    masked = mask_dates(text) if len(text) <= _MAX_DATE_CHARACTERS else ""
    return _PLACEHOLDER in masked and not re.search(r"\w", masked)


def _find_common_ngram_counts(
    texts: Sequence[str], users: Sequence[str], ngram_counts: dict[str, Counter[Ngram]]
) -> set[tuple[Ngram, int]]:
    """Return the `(ngram, count)` pairs that nearly all `texts` have.

    The count distinguishes a phrase of the template from the same phrase in a user's input.
    """
    # Most n-grams occur in only one text. Prefiltering on a sample avoids most of the work.
    sample = texts[:: max(len(texts) // _REFERENCE_TEXT_COUNT, 1)]
    frequencies = Counter(pair for text in sample for pair in ngram_counts[text].items())
    frequent_pairs = {pair for pair, count in frequencies.items() if count > len(sample) / 3}
    pairs_per_text = [frequent_pairs.intersection(ngram_counts[text].items()) for text in texts]
    return find_common_items(pairs_per_text, users)


def _tokenize_text(text: str) -> list[str]:
    """Split `text` into tokens, with dates masked and padding at both ends."""
    padding = [_PADDING_TOKEN] * (_NGRAM_SIZE - 1)
    token_pattern = _ASCII_TOKEN if text.isascii() else _TOKEN
    return padding + token_pattern.findall(mask_dates(text)) + padding


def _iter_ngrams(tokens: list[str]) -> Iterable[Ngram]:
    return zip(*(tokens[offset:] for offset in range(_NGRAM_SIZE)), strict=False)


def _build_pattern(tokens: list[str], common_ngrams: set[Ngram]) -> Pattern:
    """Keep the tokens that `common_ngrams` cover, and replace the others with placeholders."""
    literal_mask = [token == _PADDING_TOKEN for token in tokens]
    for start, ngram in enumerate(_iter_ngrams(tokens)):
        if ngram in common_ngrams:
            literal_mask[start : start + _NGRAM_SIZE] = [True] * _NGRAM_SIZE
    spans = groupby(zip(tokens, literal_mask, strict=True), key=lambda pair: pair[1])
    masked_text = "".join(
        "".join(token for token, _ in span) if is_literal else _PLACEHOLDER
        for is_literal, span in spans
    )
    # Merge placeholders separated only by commas and spaces: those are part of a date or a name,
    # whose format may vary.
    return tuple(re.split(f"{_PLACEHOLDER}(?:[ ,]*{_PLACEHOLDER})*", masked_text))
