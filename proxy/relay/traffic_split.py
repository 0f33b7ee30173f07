"""Splits a task's traffic between the candidate, the active version and the holdout."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from core.prompt.served_version import ExperimentArm, ServedVersion
from core.protocol.chat_request import ChatRequest
from core.text.normalization import compute_digest
from proxy.relay.tags import Tags


@dataclass(frozen=True, slots=True)
class TaskServingConfig:
    """The versions and traffic fractions that the relay uses for one task."""

    active: ServedVersion | None = None
    candidate: ServedVersion | None = None
    ab_test_fraction: float = 0
    holdout_fraction: float = 0
    log_sample_rate: float = 1
    other_models: Mapping[str | None, ServedVersion] = field(default_factory=dict)
    """The versions for other models than that of `active`."""

    def assign_arm(self, request: ChatRequest, tags: Tags) -> tuple[ExperimentArm, str] | None:
        """Return the request's arm and assignment key, or None if no experiment applies.

        Requests with the same assignment key always get the same arm.
        """
        active, candidate = self.active, self.candidate
        is_holdout_eligible = (
            self.holdout_fraction and active and not active.get_skip_reason(request)
        )
        is_ab_test_eligible = (
            self.ab_test_fraction and candidate and not candidate.get_skip_reason(request)
        )
        if not is_holdout_eligible and not is_ab_test_eligible:
            return None
        template = (candidate and candidate.template) or (active and active.template)
        prefix_turn_count = template.prefix_turn_count if template else 0
        user_texts = request.user_texts[prefix_turn_count:]
        first_user_text = user_texts[0] if user_texts else request.input
        assignment_key = compute_digest(
            (tags.episode_id or request.end_user or tags.reference_id or first_user_text).encode()
        )
        if (
            is_holdout_eligible
            and _hash_to_unit_interval(tags.task, assignment_key) < self.holdout_fraction
        ):
            return "holdout", assignment_key
        if is_ab_test_eligible and candidate:
            is_treatment_arm = (
                _hash_to_unit_interval(f"{tags.task} {candidate.number}", assignment_key)
                < self.ab_test_fraction
            )
            return "trial" if is_treatment_arm else "control", assignment_key
        return "active", assignment_key


def _hash_to_unit_interval(salt: str, assignment_key: str) -> float:
    """Return a deterministic, uniformly distributed number in [0, 1)."""
    return int(compute_digest(f"{salt} {assignment_key}".encode())[:8], 16) / 16**8
