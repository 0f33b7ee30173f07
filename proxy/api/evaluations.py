"""The routes of a task's evaluations."""

from typing import Annotated

from fastapi import Query

from optimizer.services import evaluations
from optimizer.services.schemas.base import ListResponse
from optimizer.services.schemas.evaluations import EvaluationRequest, EvaluationResponse
from proxy.api.dependencies import (
    ActorDep,
    BodyDep,
    ContextDep,
    StringCursorDep,
    TaskIdDep,
    UploadDep,
    parse_body,
    parse_fields,
)
from proxy.api.routing import create_router
from proxy.uploads.parser import parse_labels

router = create_router("/v1/tasks/{task}/evaluations")


@router.post("")
def start_evaluation(
    context: ContextDep, task_id: TaskIdDep, body: BodyDep, actor: ActorDep
) -> EvaluationResponse:
    """Queue an evaluation on the task's labels with `{versions, models, budget_tokens,
    time_limit_seconds}`, all optional. A version is a number, `"active"` or `"none"`. The defaults
    are the active version and the task's model.
    """
    request = parse_body(EvaluationRequest, body or b"{}")
    return evaluations.start_evaluation(context, task_id, request, actor)


@router.post("/file")
def start_file_evaluation(
    context: ContextDep,
    task_id: TaskIdDep,
    upload: UploadDep,
    actor: ActorDep,
    versions: Annotated[list[str] | None, Query(alias="version")] = None,
    models: Annotated[list[str] | None, Query(alias="model")] = None,
    budget_tokens: int | None = None,
    time_limit_seconds: float | None = None,
) -> EvaluationResponse:
    """Queue an evaluation on a label file, which is sent as for an upload. Its rows do not become
    examples, and are deleted when the evaluation ends. `?version` and `?model` can be repeated.
    """
    fields = {
        "versions": versions or ["active"],
        "models": models or [],
        "budget_tokens": budget_tokens,
        "time_limit_seconds": time_limit_seconds,
    }
    request = parse_fields(EvaluationRequest, fields)
    label_file = parse_labels(upload.content, upload.options)
    return evaluations.start_evaluation(context, task_id, request, actor, label_file)


@router.get("")
def list_evaluations(
    context: ContextDep, task_id: TaskIdDep, page_request: StringCursorDep
) -> ListResponse[EvaluationResponse]:
    """List the evaluations, newest first."""
    return evaluations.list_evaluations(context, task_id, page_request)


@router.get("/{evaluation_id}")
def get_evaluation(
    context: ContextDep, task_id: TaskIdDep, evaluation_id: str
) -> EvaluationResponse:
    """Return the evaluation."""
    return evaluations.get_evaluation(context, task_id, evaluation_id)


@router.delete("/{evaluation_id}")
def cancel_evaluation(
    context: ContextDep, task_id: TaskIdDep, evaluation_id: str
) -> EvaluationResponse:
    """Cancel the evaluation."""
    return evaluations.cancel_evaluation(context, task_id, evaluation_id)
