"""The list of tasks, and a task's overview and settings."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from core.ids import validate_task_id
from optimizer.services import previews, task_reports, tasks
from optimizer.services.schemas.base import MAX_INT32
from optimizer.services.schemas.tasks import UpdateTaskRequest
from optimizer.services.schemas.versions import TryRequest
from proxy.api.dependencies import ActorDep, CallerDep, ContextDep, TaskIdDep
from proxy.console.forms import FormDep, validate_fields
from proxy.console.rendering import redirect_to_task, render_page
from proxy.console.settings_form import build_setting_controls, parse_settings_form
from store.pagination import PageRequest

_MAX_LISTED_CHANGES = 20

router = APIRouter()


@router.get("/")
def show_tasks(
    request: Request,
    context: ContextDep,
    caller: CallerDep,
    text: Annotated[str, Query(alias="q", max_length=200)] = "",
    order: Annotated[task_reports.TaskOrder, Query(alias="sort")] = "attention",
    offset: Annotated[int, Query(ge=0)] = 0,
) -> Response:
    scheme = "https" if request.headers.get("x-forwarded-proto") == "https" else "http"
    return render_page(
        request,
        "tasks",
        task_list=task_reports.search_tasks(
            context, caller.task_prefix, text.strip(), order, offset
        ),
        text=text,
        order=order,
        offset=offset,
        page_size=task_reports.TASKS_PER_PAGE,
        origin=f"{scheme}://{request.url.netloc}",
        prefix=caller.task_prefix,
    )


@router.post("/console/tasks")
def create_task(
    request: Request, context: ContextDep, caller: CallerDep, actor: ActorDep, form: FormDep
) -> Response:
    task_id = caller.require_access(validate_task_id(form.get("name", "").strip()))
    tasks.update_task(context, task_id, UpdateTaskRequest(), actor)
    return redirect_to_task(request, task_id)


@router.get("/console/tasks/{task}")
def show_task(request: Request, context: ContextDep, task_id: TaskIdDep) -> Response:
    return render_page(request, "task", overview=task_reports.get_task_overview(context, task_id))


@router.get("/console/tasks/{task}/settings")
def show_settings(
    request: Request,
    context: ContextDep,
    task_id: TaskIdDep,
    saved_names: Annotated[list[str] | None, Query(alias="saved")] = None,
    after: Annotated[int | None, Query(ge=0, le=MAX_INT32)] = None,
) -> Response:
    page_request = PageRequest(_MAX_LISTED_CHANGES, after)
    report = task_reports.get_settings_report(context, task_id, page_request)
    return render_page(
        request,
        "settings",
        groups=build_setting_controls(report),
        changes=report.changes,
        scorer_reason=report.scorer_reason,
        saved_names=saved_names or [],
    )


@router.post("/console/tasks/{task}/settings")
def update_settings(
    request: Request, context: ContextDep, task_id: TaskIdDep, actor: ActorDep, form: FormDep
) -> Response:
    settings = parse_settings_form(form)
    tasks.update_task(context, task_id, settings.changes, actor, expected=settings.originals)
    return redirect_to_task(request, task_id, "/settings", saved=settings.changed_names or "none")


@router.post("/console/tasks/{task}/try")
async def try_input(
    request: Request, context: ContextDep, task_id: TaskIdDep, form: FormDep
) -> Response:
    fields = {"input": form.get("text", ""), "version": form.get("version") or None}
    try_request = validate_fields(TryRequest, fields)
    comparison = await previews.compare_outputs(context, task_id, try_request)
    return render_page(request, "try_result", comparison=comparison)
