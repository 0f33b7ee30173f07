"""The request and response models of evaluations."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from optimizer.lifecycle.runs import MAX_TIME_LIMIT_SECONDS, MAX_TOKENS
from optimizer.services.schemas.base import MAX_INT32, RequestModel, ResponseModel
from store.evaluations import EvaluationResult
from store.tables import Run

VersionSelector = Annotated[int, Field(ge=1, le=MAX_INT32)] | Literal["active", "none"] | None


def _validate_selector(value: object, handler: ValidatorFunctionWrapHandler) -> object:
    """Raise one error for the whole union, whose first error names only the integer."""
    try:
        return handler(value)
    except ValidationError:
        raise ValueError("must be a version number, 'active' or 'none'") from None


class EvaluationRequest(RequestModel):
    versions: list[Annotated[VersionSelector, WrapValidator(_validate_selector)]] = Field(
        ["active"], min_length=1, max_length=16
    )
    models: list[Annotated[str, Field(min_length=1, max_length=500)]] = Field([], max_length=8)
    budget_tokens: int | None = Field(None, ge=1, le=MAX_TOKENS)
    time_limit_seconds: float | None = Field(None, gt=0, le=MAX_TIME_LIMIT_SECONDS)


class EvaluationResponse(ResponseModel):
    """An evaluation of versions on models."""

    id: str
    """This identifies the evaluation."""
    task_id: str = Field(serialization_alias="task")
    """The evaluation belongs to this task."""
    created_at: float
    """It was queued at this Unix time."""
    finished_at: float | None
    """It finished at this Unix time."""
    status: str
    """This is `queued`, `running`, `completed`, `failed` or `cancelled`."""
    reason: str | None
    """This explains the status of a finished evaluation."""
    progress: str | None
    """This describes the current step."""
    notes: list[str]
    """These are remarks on its examples."""
    source: str
    """The examples are the task's `labels`, those and logged `requests`, or those of a `file`."""
    scorer: str | None
    """This scorer compared outputs with labels."""
    budget_tokens: int
    """It may use this many tokens."""
    usage: dict[str, Any] = Field(serialization_alias="spent")
    """These are the tokens, calls and seconds used so far."""
    results: list[EvaluationResult]
    """Once it is completed, there is one for each model and version."""

    @classmethod
    def from_run(cls, run: Run) -> Self:
        assert run.evaluation is not None
        return cls(
            id=run.id,
            task_id=run.task_id,
            created_at=run.created_at,
            finished_at=run.finished_at,
            status=run.state.status,
            reason=None if run.reason is None else str(run.reason),
            progress=run.progress,
            notes=list(map(str, run.notes)),
            source=run.evaluation.source,
            scorer=run.evaluation.scorer,
            budget_tokens=run.budget_tokens,
            usage=run.usage,
            results=run.evaluation.results,
        )
