"""The routes of tasks, their settings and their logged completions."""

from optimizer.services import completions, log_import, tasks
from optimizer.services.schemas.base import ListResponse
from optimizer.services.schemas.completions import CompletionResponse, LogImportResponse
from optimizer.services.schemas.tasks import TaskDetailResponse, TaskResponse, UpdateTaskRequest
from proxy.api.dependencies import (
    ActorDep,
    BodyDep,
    CallerDep,
    ContextDep,
    StringCursorDep,
    TaskIdDep,
    UploadDep,
    parse_body,
)
from proxy.api.routing import create_router

router = create_router("/v1/tasks")


@router.get("")
def list_tasks(
    context: ContextDep, caller: CallerDep, page_request: StringCursorDep
) -> ListResponse[TaskResponse]:
    """List the tasks that the key can access."""
    return tasks.list_tasks(context, caller.task_prefix, page_request)


@router.get("/{task}")
def get_task(context: ContextDep, task_id: TaskIdDep) -> TaskDetailResponse:
    """Return the task, including the values that were inferred from its traffic."""
    return tasks.get_task(context, task_id)


@router.patch("/{task}")
def update_task(
    context: ContextDep, task_id: TaskIdDep, body: BodyDep, actor: ActorDep
) -> TaskDetailResponse:
    """Change any of the task's settings, creating the task if it does not exist. A `null` resets a
    setting to its default.
    """
    return tasks.update_task(context, task_id, parse_body(UpdateTaskRequest, body), actor)


@router.get("/{task}/completions")
def list_completions(
    context: ContextDep, task_id: TaskIdDep, page_request: StringCursorDep
) -> ListResponse[CompletionResponse]:
    """List the logged completions, newest first."""
    return completions.list_completions(context, task_id, page_request)


@router.post("/{task}/completions")
def import_completions(
    context: ContextDep, task_id: TaskIdDep, upload: UploadDep, actor: ActorDep
) -> LogImportResponse:
    """Add requests that another system logged, as JSONL or a JSON list of `{request, response}`.
    `response` is optional. Either every row is stored, or none.
    """
    return log_import.import_completions(context, task_id, upload.content, actor)
