"""Sufficient statistics of feedback scores."""

from typing import NamedTuple


class ScoreMoments(NamedTuple):
    """The moments of one A/B test arm. Each assignment unit contributes its mean score once."""

    unit_count: int = 0
    total: float = 0
    total_of_squares: float = 0
