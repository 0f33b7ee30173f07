"""The result of a run: a decision, with its reason and what was measured."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from core.prompt.block import PromptBlock
from core.redactable_text import RedactableText, TextPart
from optimizer.dataset.cases import EvaluationCase
from optimizer.evaluation.recommendations import Recommendation
from optimizer.stats.paired_test import PairedComparison, SignificanceTest
from store.breakdowns import Breakdown
from store.evidence import GateEvidence


@dataclass(frozen=True)
class OutputPair:
    case: EvaluationCase
    baseline_output: str
    candidate_output: str


@dataclass(frozen=True)
class Promote:
    block: PromptBlock


@dataclass(frozen=True)
class Rollback:
    target_version: int | None
    """The active version's predecessor, or None for no block."""


@dataclass(frozen=True)
class AwaitLabels:
    """The proposal takes effect only if labels for `requests` confirm it."""

    proposal: Promote | Rollback
    requests: Sequence[OutputPair]


@dataclass(frozen=True)
class AwaitABTest:
    """The block is promoted only if end users' scores confirm it."""

    block: PromptBlock


@dataclass(frozen=True)
class AcceptProposal:
    """The requested labels confirm the proposal that the run has already stored."""


@dataclass(frozen=True)
class Reject:
    """The candidate did not replace the baseline."""


@dataclass(frozen=True)
class Retain:
    """The active version was tested for drift, and stays."""


@dataclass(frozen=True)
class Unfinished:
    """A limit ended the run before its test did. It has no evidence, so it spends no alpha."""


Decision = (
    Promote | Rollback | AwaitLabels | AwaitABTest | AcceptProposal | Reject | Retain | Unfinished
)


@dataclass(frozen=True)
class RunResult:
    decision: Decision
    reason: RedactableText
    baseline_score: float | None = None
    score: float | None = None
    evidence: GateEvidence | None = None
    """Present only if a block was tested on labels that no search had seen."""
    changed_outputs: Sequence[OutputPair] = ()
    recommendation: Recommendation | None = None
    breakdown: Breakdown | None = None

    def with_decision(self, decision: Decision, *reason_suffix: TextPart | RedactableText) -> Self:
        return replace(self, decision=decision, reason=RedactableText(self.reason, *reason_suffix))

    def with_evidence_fields(self, **fields: object) -> Self:
        return replace(self, evidence=self.evidence and self.evidence.model_copy(update=fields))


def reject_underpowered(
    test: SignificanceTest, comparison: PairedComparison, held_out_count: int
) -> RunResult:
    """Return the rejection of a gain that `held_out_count` labels are too few to show."""
    required_count = max(test.estimate_sample_size(comparison), held_out_count + 10)
    reason = (
        f"{held_out_count} held-out labels cannot show a gain of "
        f"{comparison.mean_gain * 100:.1f} points; about {required_count} would."
    )
    # Only half of all labels are held out.
    label_count = 2 * (required_count - held_out_count)
    return RunResult(
        Reject(),
        RedactableText(reason),
        comparison.baseline_score,
        comparison.score,
        recommendation=Recommendation("more-labels", comparison.mean_gain, label_count),
    )
