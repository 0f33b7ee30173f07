"""The SARI scorer (Xu et al., 2016) for rewrites: correctly added, kept and deleted n-grams."""

from collections import Counter
from statistics import fmean

from core.text.tokenization import split_words_and_punctuation
from optimizer.scorers.base import ScorerInput

NgramCounts = Counter[tuple[str, ...]]
_MAX_NGRAM_SIZE = 4


def score_sari(scorer_input: ScorerInput) -> float:
    # An empty output makes every expected deletion, which the formula would reward.
    if not scorer_input.output.strip():
        return 0
    # The formula would give only 1/3 for correctly leaving the input unchanged.
    if {scorer_input.output, *scorer_input.references} == {scorer_input.input.strip()}:
        return 1
    return fmean(_score_ngrams(scorer_input, size) for size in range(1, _MAX_NGRAM_SIZE + 1))


def _score_ngrams(scorer_input: ScorerInput, ngram_size: int) -> float:
    """Return the mean of addition F1, keep F1 and deletion precision for one n-gram size."""
    # The input and the output count once per reference, to match the summed reference counts.
    reference_count = len(scorer_input.references)
    source = _count_ngrams([scorer_input.input] * reference_count, ngram_size)
    output = _count_ngrams([scorer_input.output] * reference_count, ngram_size)
    references = _count_ngrams(list(scorer_input.references), ngram_size)

    added = Counter(output.keys() - source.keys())
    expected_added = Counter(references.keys() - source.keys())
    addition_f1 = _compute_f1(added, expected_added)
    keep_f1 = _compute_f1(source & output, source & references)
    deleted = source - output
    deletion_precision = _compute_mean_ratio(deleted - references, deleted)
    return (addition_f1 + keep_f1 + deletion_precision) / 3


def _count_ngrams(texts: list[str], ngram_size: int) -> NgramCounts:
    return Counter(
        tuple(tokens[start : start + ngram_size])
        for tokens in map(split_words_and_punctuation, texts)
        for start in range(len(tokens) - ngram_size + 1)
    )


def _compute_mean_ratio(subset: NgramCounts, totals: NgramCounts) -> float:
    return fmean(subset[ngram] / count for ngram, count in totals.items()) if totals else 0


def _compute_f1(actual: NgramCounts, expected: NgramCounts) -> float:
    correct = actual & expected
    precision, recall = _compute_mean_ratio(correct, actual), _compute_mean_ratio(correct, expected)
    return 2 * precision * recall / (precision + recall) if precision else 0
