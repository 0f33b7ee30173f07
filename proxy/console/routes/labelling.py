"""The page for labelling logged completions one at a time."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response

from optimizer.services import labelling
from optimizer.services.labelling import LabellingCursor
from proxy.api.dependencies import ActorDep, CallerDep, ContextDep, TaskIdDep
from proxy.console.forms import FormDep, parse_typed_label
from proxy.console.rendering import redirect_to_task, render_page

router = APIRouter(prefix="/console/tasks/{task}/label")


async def _parse_cursor(
    skipped: Annotated[int, Query(ge=0)] = 0, start: str = "", before: str = "", run: str = ""
) -> LabellingCursor:
    return LabellingCursor(skipped, start, before, run)


def _format_cursor(cursor: LabellingCursor) -> dict[str, object]:
    return {
        "skipped": cursor.skipped_request_count,
        "start": cursor.window_start_id,
        "before": cursor.last_skipped_id,
        "run": cursor.run_id,
    }


CursorDep = Annotated[LabellingCursor, Depends(_parse_cursor)]


@router.get("")
def show_next_completion(
    request: Request,
    context: ContextDep,
    task_id: TaskIdDep,
    cursor: CursorDep,
    completion_id: Annotated[str | None, Query(alias="completion")] = None,
    saved_id: Annotated[str | None, Query(alias="saved")] = None,
    outcome: str = "",
) -> Response:
    state = labelling.get_labelling_state(
        context, task_id, cursor, completion_id=completion_id, saved_id=saved_id
    )
    return render_page(
        request,
        "label",
        state=state,
        outcome=outcome,
        cursor=_format_cursor(state.cursor),
        skip_cursor=_format_cursor(state.skip_cursor),
    )


@router.post("")
def save_label(
    request: Request,
    context: ContextDep,
    caller: CallerDep,
    task_id: TaskIdDep,
    cursor: CursorDep,
    form: FormDep,
) -> Response:
    result = labelling.save_label(
        context,
        caller,
        task_id,
        form.get("completion_id", ""),
        parse_typed_label(form),
        expected_digest=form.get("label_digest"),
    )
    return redirect_to_task(
        request,
        task_id,
        "/label",
        **_format_cursor(cursor),
        saved=result.completion_id,
        outcome=result.example_outcome,
    )


@router.post("/undo")
def retract_label(
    request: Request,
    context: ContextDep,
    task_id: TaskIdDep,
    actor: ActorDep,
    cursor: CursorDep,
    completion_id: Annotated[str, Query(alias="completion")],
    digest: str,
) -> Response:
    labelling.retract_label(context, task_id, completion_id, actor, expected_digest=digest)
    return redirect_to_task(request, task_id, "/label", **_format_cursor(cursor), outcome="undone")
