"""Estimates how much each demonstration contributes to a block's score."""

from collections.abc import Hashable, Mapping
from typing import TypeVar

from core.demonstration import Demonstration
from core.prompt.block import PromptBlock

Case = TypeVar("Case", bound=Hashable)

# An effect that was observed on this many cases is shrunk by about half.
_RIDGE_PENALTY = 100


def estimate_contributions(
    scores: Mapping[PromptBlock, Mapping[Case, float]],
) -> dict[Demonstration, float]:
    """Fit a ridge regression of `scores` on each block's demonstrations, centered by case."""
    import numpy as np

    demonstrations = list(dict.fromkeys(row for block in scores for row in block.demonstrations))
    indicators = {
        block: [row in block.demonstrations for row in demonstrations] for block in scores
    }
    # The normal equations are summed by case, since the design matrix can take gigabytes.
    gram_matrix = _RIDGE_PENALTY * np.eye(len(demonstrations))
    moments = np.zeros(len(demonstrations))
    for case in {case for block_scores in scores.values() for case in block_scores}:
        blocks = [block for block, block_scores in scores.items() if case in block_scores]
        features = np.array([indicators[block] for block in blocks], float)
        features -= features.mean(axis=0)
        gram_matrix += features.T @ features
        moments += features.T @ [scores[block][case] for block in blocks]
    return dict(zip(demonstrations, np.linalg.solve(gram_matrix, moments).tolist(), strict=True))
