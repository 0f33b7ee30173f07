"""The pages that show, edit, activate and roll back a task's versions."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from optimizer.services import block_edits, version_reports, versions
from optimizer.services.schemas.base import MAX_INT32
from proxy.api.dependencies import ActorDep, ContextDep, ExpectedVersion, IntegerId, TaskIdDep
from proxy.console.forms import FormDep, validate_fields
from proxy.console.rendering import redirect_to_task, render_page

router = APIRouter(prefix="/console/tasks/{task}")


@router.get("/versions")
def show_versions(
    request: Request,
    context: ContextDep,
    task_id: TaskIdDep,
    start: Annotated[int | None, Query(ge=1, le=MAX_INT32)] = None,
) -> Response:
    history = version_reports.get_version_history(context, task_id, start)
    return render_page(request, "versions", history=history)


@router.get("/editor")
def show_block_editor(
    request: Request,
    context: ContextDep,
    task_id: TaskIdDep,
    number: Annotated[int | None, Query(alias="version", ge=1, le=MAX_INT32)] = None,
) -> Response:
    editable = block_edits.get_editable_block(context, task_id, number)
    return render_page(request, "editor", version=editable.version, digest=editable.digest)


@router.post("/versions")
def save_block_edit(
    request: Request, context: ContextDep, task_id: TaskIdDep, actor: ActorDep, form: FormDep
) -> Response:
    names = ("base_number", "base_digest", "instruction", "layout")
    fields = {name: form[name] for name in names if name in form} | {
        "demonstrations": list(zip(form.getlist("input"), form.getlist("output"), strict=False)),
        "kept_component_types": form.getlist("component"),
    }
    edit = validate_fields(block_edits.BlockEdit, fields)
    number = block_edits.save_block_edit(context, task_id, edit, actor)
    return redirect_to_task(request, task_id, f"/versions/{number}", against=edit.base_number)


@router.get("/versions/{number}")
def show_version(
    request: Request,
    context: ContextDep,
    task_id: TaskIdDep,
    number: IntegerId,
    base_number: Annotated[int | None, Query(alias="against", ge=1, le=MAX_INT32)] = None,
) -> Response:
    report = version_reports.get_version_report(context, task_id, number, base_number)
    return render_page(request, "version", report=report)


@router.post("/versions/{number}/approve")
def approve_version(
    request: Request,
    context: ContextDep,
    task_id: TaskIdDep,
    number: IntegerId,
    actor: ActorDep,
    expected_version: ExpectedVersion = None,
    run: str | None = None,
) -> Response:
    versions.activate_version(
        context, task_id, number, actor, expected_version=expected_version, proposing_run_id=run
    )
    return redirect_to_task(request, task_id)


@router.post("/rollback")
def roll_back_version(
    request: Request,
    context: ContextDep,
    task_id: TaskIdDep,
    actor: ActorDep,
    expected_version: ExpectedVersion = None,
    expected_model_version: ExpectedVersion = None,
    model: str | None = None,
) -> Response:
    versions.roll_back_version(
        context,
        task_id,
        actor,
        expected_version=expected_version,
        model=model,
        expected_model_version=expected_model_version,
    )
    return redirect_to_task(request, task_id)
