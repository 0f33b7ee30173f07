"""The response models of runs."""

from typing import Any, Self

from pydantic import Field
from sqlmodel import Session

from optimizer.lifecycle.runs import is_awaiting_approval
from optimizer.services.schemas.base import ResponseModel
from optimizer.services.schemas.completions import parse_input
from store import label_requests
from store.breakdowns import Breakdown
from store.evaluations import TeacherReport
from store.evidence import Evidence
from store.label_requests import LabelRequestRow
from store.run_state import UNFINISHED_STATES, RunKind, RunState
from store.tables import Run


class LabelRequestResponse(ResponseModel):
    """A logged completion whose output a proposed block would change."""

    completion_id: str
    """Send the label as feedback on this completion."""
    input: str | None
    """This is the last user message."""
    baseline_output: str = Field(serialization_alias="before")
    """This is the output without the proposed block."""
    candidate_output: str = Field(serialization_alias="after")
    """This is the output with the proposed block."""
    label: str | None
    """This is the label, once it has arrived."""

    @classmethod
    def from_row(cls, row: LabelRequestRow) -> Self:
        return cls(
            completion_id=row.completion.public_id,
            input=parse_input(row.completion),
            baseline_output=row.label_request.before,
            candidate_output=row.label_request.after,
            label=row.label,
        )


class RunResponse(ResponseModel):
    """An optimization run. Its scores are on held-out examples if it has `evidence`, and otherwise
    on training examples.
    """

    id: str
    """This identifies the run."""
    task_id: str = Field(serialization_alias="task")
    """The run belongs to this task."""
    created_at: float
    """The run was queued at this Unix time."""
    finished_at: float | None
    """The run finished at this Unix time."""
    status: str
    """This is `queued`, `running`, `promoted`, `proposed`, `rejected`, `failed` or `cancelled`."""
    reason: str | None
    """This explains the status of a finished run."""
    progress: str | None
    """This describes the current step."""
    trigger: str
    """This says what started the run."""
    method: str
    """The run uses this optimization method."""
    model: str | None
    """If set, the run is for this model, and not for the task's."""
    candidate_version: int | None
    """If set, the run tests this version's block instead of searching."""
    params: dict[str, Any]
    """These are the method's params, including defaults."""
    seed: int
    """This is the random seed."""
    budget_tokens: int
    """The run may use this many tokens."""
    time_limit_seconds: float
    """The search may take this many seconds. The gate finishes even after that."""
    attempt_count: int = Field(serialization_alias="attempts")
    """A worker has started the run this many times."""
    usage: dict[str, Any] = Field(serialization_alias="spent")
    """These are the tokens, calls and seconds used so far."""
    notes: list[str]
    """These are the run's remarks on its data and its search."""
    recommendations: list[dict[str, Any]] = Field(serialization_alias="advice")
    """These recommend changes that could increase the gain. Each has a `message`."""
    baseline_score: float | None
    """This is the baseline's score."""
    score: float | None
    """This is the best candidate's score."""
    evidence: Evidence | None
    """These are the promotion gate's statistics. It is null if no candidate reached the gate."""
    teacher_report: TeacherReport | None
    """If the task has a teacher, this compares it with the task's model."""
    breakdown: Breakdown | None
    """These are the candidate's results on the held-out examples, by class and by field."""
    version: int | None
    """The run promoted or proposed this version."""
    is_awaiting_approval: bool = Field(serialization_alias="is_open")
    """If true, the proposed version can still be approved."""
    pending_input: str | None = Field(serialization_alias="awaits")
    """The proposal will be decided by `labels` or by an A/B test (`trial`)."""
    label_requests: list[LabelRequestResponse] = Field(serialization_alias="requested_labels")
    """Labels for these completions will decide the proposal."""
    rollback_of_version: int | None = Field(serialization_alias="challenges")
    """This active version scored below an earlier version, or below no block."""
    has_rolled_back: bool = Field(serialization_alias="rolled_back")
    """If true, the run rolled back the version in `challenges`. Its `status` is `promoted`, and
    `version` is the restored version, or null for no block."""

    @classmethod
    def from_run(cls, session: Session, run: Run) -> Self:
        pending_input = _get_pending_input(run)
        request_rows = label_requests.list_by_run(session, run) if pending_input == "labels" else []
        return cls(
            id=run.id,
            task_id=run.task_id,
            created_at=run.created_at,
            finished_at=run.finished_at,
            status=run.state.status,
            reason=None if run.reason is None else str(run.reason),
            progress="Stopping" if run.state is RunState.STOPPING else run.progress,
            trigger=run.trigger.value,
            method=run.method,
            params=run.params,
            seed=run.seed,
            budget_tokens=run.budget_tokens,
            time_limit_seconds=run.time_limit_seconds,
            attempt_count=run.attempts,
            usage=run.usage,
            notes=list(map(str, run.notes)),
            recommendations=run.recommendations,
            baseline_score=run.baseline_score,
            score=run.score,
            evidence=run.evidence,
            model=run.model,
            candidate_version=run.candidate_version,
            teacher_report=run.teacher_report,
            breakdown=run.breakdown,
            version=run.version,
            is_awaiting_approval=is_awaiting_approval(session, run),
            pending_input=pending_input,
            label_requests=list(map(LabelRequestResponse.from_row, request_rows)),
            rollback_of_version=run.rollback_of_version,
            has_rolled_back=run.state is RunState.ROLLED_BACK,
        )


def _get_pending_input(run: Run) -> str | None:
    is_resolving = run.kind is RunKind.LABEL_RESOLUTION and run.state in UNFINISHED_STATES
    if is_resolving or run.state is RunState.AWAITING_LABELS:
        return "labels"
    return "trial" if run.state is RunState.AWAITING_AB_TEST else None
