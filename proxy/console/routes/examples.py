"""The pages that search, edit, delete and upload a task's labels."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from optimizer.services import erasure, examples, uploads
from optimizer.services.schemas.base import MAX_INT32
from optimizer.services.schemas.examples import UpdateExampleRequest
from proxy.api.dependencies import ActorDep, ContextDep, IntegerId, TaskIdDep, UploadDep
from proxy.console.forms import FormDep, parse_typed_label
from proxy.console.rendering import redirect_to_task, render_page
from proxy.uploads.parser import parse_labels
from store.row_search import ExampleFilter

router = APIRouter(prefix="/console/tasks/{task}")


@router.get("/examples")
def show_examples(
    request: Request,
    context: ContextDep,
    task_id: TaskIdDep,
    text: Annotated[str, Query(alias="q")] = "",
    row_filter: Annotated[ExampleFilter, Query(alias="filter")] = "all",
    start: Annotated[int | None, Query(ge=0, le=MAX_INT32)] = None,
    upload_counts: Annotated[tuple[int, int, int] | None, Query(alias="uploaded")] = None,
    deleted_id: Annotated[int | None, Query(alias="deleted")] = None,
) -> Response:
    return render_page(
        request,
        "examples",
        search=examples.search_examples(context, task_id, text, row_filter, start),
        text=text,
        row_filter=row_filter,
        start=start,
        upload_counts=upload_counts,
        deleted_id=deleted_id,
    )


@router.get("/upload")
def show_upload_form(request: Request, _task_id: TaskIdDep) -> Response:
    return render_page(request, "upload", preview=None)


@router.post("/examples")
def upload_examples(
    request: Request, context: ContextDep, task_id: TaskIdDep, upload: UploadDep, actor: ActorDep
) -> Response:
    result = uploads.upload_examples(
        context,
        task_id,
        parse_labels(upload.content, upload.options),
        actor,
        shareable=upload.shareable,
        is_dry_run=upload.is_dry_run,
    )
    if result.is_dry_run:
        return render_page(request, "upload", preview=result, is_shareable=upload.shareable)
    counts = result.added_count, result.updated_count, result.unchanged_count
    return redirect_to_task(request, task_id, "/examples", uploaded=counts)


@router.get("/examples/{example_id}")
def show_example(
    request: Request,
    context: ContextDep,
    task_id: TaskIdDep,
    example_id: IntegerId,
    is_saved: Annotated[bool, Query(alias="saved")] = False,
) -> Response:
    report = examples.get_example_report(context, task_id, example_id)
    return render_page(request, "example", report=report, is_saved=is_saved)


@router.post("/examples/{example_id}")
def correct_example(
    request: Request,
    context: ContextDep,
    task_id: TaskIdDep,
    example_id: IntegerId,
    actor: ActorDep,
    form: FormDep,
    digest: str,
) -> Response:
    examples.correct_example(
        context, task_id, example_id, parse_typed_label(form), actor, expected_digest=digest
    )
    return redirect_to_task(request, task_id, f"/examples/{example_id}", saved=True)


@router.post("/examples/{example_id}/sharing")
def set_example_sharing(
    request: Request,
    context: ContextDep,
    task_id: TaskIdDep,
    example_id: IntegerId,
    actor: ActorDep,
    shareable: bool,
    digest: str,
) -> Response:
    update = UpdateExampleRequest(shareable=shareable)
    examples.update_example(context, task_id, example_id, update, actor, expected_digest=digest)
    return redirect_to_task(request, task_id, f"/examples/{example_id}", saved=True)


@router.post("/examples/{example_id}/delete")
def erase_example(
    request: Request,
    context: ContextDep,
    task_id: TaskIdDep,
    example_id: IntegerId,
    actor: ActorDep,
) -> Response:
    erasure.erase_example(context, task_id, example_id, actor)
    return redirect_to_task(request, task_id, "/examples", deleted=example_id)
