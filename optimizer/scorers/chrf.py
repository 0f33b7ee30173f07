"""The chrF scorer for translations: an F-score over character n-grams."""

from optimizer.scorers.base import ScorerInput


def score_chrf(scorer_input: ScorerInput) -> float:
    from sacrebleu.metrics.chrf import CHRF

    return float(CHRF().sentence_score(scorer_input.output, scorer_input.references).score) / 100
