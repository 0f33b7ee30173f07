"""The routes of a task's runs."""

from optimizer.lifecycle.runs import RunRequest
from optimizer.services import runs
from optimizer.services.schemas.base import ListResponse
from optimizer.services.schemas.runs import RunResponse
from proxy.api.dependencies import (
    ActorDep,
    BodyDep,
    ContextDep,
    StringCursorDep,
    TaskIdDep,
    parse_body,
)
from proxy.api.routing import create_router

router = create_router("/v1/tasks/{task}/runs")


@router.post("")
def start_run(
    context: ContextDep, task_id: TaskIdDep, body: BodyDep, actor: ActorDep
) -> RunResponse:
    """Queue a run with `{method, budget_tokens, time_limit_seconds, seed, params, model, version}`,
    all optional, and respond immediately. With `model`, it is for that model's own version. With
    `version`, it sends that version's block through the gate instead of searching.
    The status is 409 while another run is unfinished.
    """
    return runs.start_run(context, task_id, parse_body(RunRequest, body or b"{}"), actor)


@router.get("")
def list_runs(
    context: ContextDep, task_id: TaskIdDep, page_request: StringCursorDep
) -> ListResponse[RunResponse]:
    """List the runs, newest first."""
    return runs.list_runs(context, task_id, page_request)


@router.get("/{run_id}")
def get_run(context: ContextDep, task_id: TaskIdDep, run_id: str) -> RunResponse:
    """Return the run."""
    return runs.get_run(context, task_id, run_id)


@router.delete("/{run_id}")
def cancel_run(
    context: ContextDep, task_id: TaskIdDep, run_id: str, actor: ActorDep
) -> RunResponse:
    """Cancel the run, or discard its pending proposal."""
    return runs.cancel_run(context, task_id, run_id, actor)
