"""The results of evaluating a block."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from core.demonstration import Demonstration
from core.errors import BackendError
from core.protocol.chat_response import Usage
from core.redactable_text import RedactableText
from optimizer.dataset.cases import EvaluationCase
from optimizer.evaluation.call_stats import summarize_calls
from optimizer.scorers.base import ScorerInput
from optimizer.stats.paired_test import PairedComparison, compute_standard_error
from store.evaluations import CallStats


@dataclass(frozen=True)
class CaseResult:
    score: float | None = None
    """None if the case counts neither as correct nor as incorrect."""
    scorer_input: ScorerInput | None = None
    """None if the model produced no output."""
    demonstrations: Sequence[Demonstration] = ()
    """Those that the prompt contained."""
    request_error: RedactableText | None = None
    """Why the backend rejects the request even without a block."""
    block_error: RedactableText | None = None
    """Why the request got no block, so that the other fields are those of no block."""
    usage: Usage | None = None
    latency_seconds: float | None = None


class GainEstimate(NamedTuple):
    mean: float
    standard_error: float

    @classmethod
    def from_gains(cls, gains: Sequence[float]) -> "GainEstimate":
        return cls(fmean(gains), compute_standard_error(gains)) if gains else cls(0, 1)


@dataclass(frozen=True)
class EvaluationBatch:
    results: Mapping[EvaluationCase, CaseResult]

    @cached_property
    def scores(self) -> dict[EvaluationCase, float]:
        return {case: row.score for case, row in self.results.items() if row.score is not None}

    @cached_property
    def outputs(self) -> dict[EvaluationCase, str]:
        return {
            case: row.scorer_input.output for case, row in self.results.items() if row.scorer_input
        }

    @property
    def mean_score(self) -> float:
        return fmean(self.scores.values() or [0])

    @property
    def block_error(self) -> RedactableText | None:
        """Why most requests got no block, or None if they got it."""
        errors = [row.block_error for row in self.results.values() if row.block_error]
        return errors[0] if 2 * len(errors) > len(self.results) else None

    @property
    def call_stats(self) -> CallStats | None:
        return summarize_calls((row.usage, row.latency_seconds) for row in self.results.values())

    def raise_if_all_rejected(self) -> None:
        errors = [row.request_error for row in self.results.values() if row.request_error]
        if errors and not self.scores:
            raise BackendError("No example could be scored. ", errors[-1])

    def get_gains(self, baseline: "EvaluationBatch") -> dict[EvaluationCase, float]:
        """Return this batch's score minus that of `baseline`, for each case that both scored."""
        return {
            case: self.scores[case] - baseline_score
            for case, baseline_score in baseline.scores.items()
            if case in self.scores
        }

    def estimate_gain(self, baseline: "EvaluationBatch") -> GainEstimate:
        return GainEstimate.from_gains(list(self.get_gains(baseline).values()))

    def compare_by_conversation(self, baseline: "EvaluationBatch") -> PairedComparison | None:
        """Return the paired comparison, or None if the batches scored no case in common."""
        rows = [
            (case.conversation_key, baseline.scores[case], self.scores[case])
            for case in self.get_gains(baseline)
        ]
        return PairedComparison.from_scores(rows) if rows else None
