"""The ROUGE-L F1 scorer for summaries and other free text, against the closest reference."""

from rapidfuzz.distance import Indel

from core.text.tokenization import split_words
from optimizer.scorers.base import ScorerInput


def score_rouge(scorer_input: ScorerInput) -> float:
    # The normalized Indel similarity is the F1 of the longest common subsequence.
    words = split_words(scorer_input.output)
    return max(
        Indel.normalized_similarity(words, split_words(text)) if words else 0
        for text in scorer_input.references
    )
