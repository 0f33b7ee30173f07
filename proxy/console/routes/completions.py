"""The pages of a task's logged requests and episodes."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from optimizer.services import completions
from proxy.api.dependencies import ContextDep, TaskIdDep
from proxy.console.rendering import render_page
from store.row_search import CompletionFilter

router = APIRouter(prefix="/console/tasks/{task}")


@router.get("/completions")
def show_completions(
    request: Request,
    context: ContextDep,
    task_id: TaskIdDep,
    text: Annotated[str, Query(alias="q")] = "",
    row_filter: Annotated[CompletionFilter, Query(alias="filter")] = "all",
    start: str | None = None,
) -> Response:
    page = completions.search_completions(context, task_id, text, row_filter, start)
    return render_page(
        request, "completions", page=page, text=text, row_filter=row_filter, start=start
    )


@router.get("/episode")
def show_episode(
    request: Request,
    context: ContextDep,
    task_id: TaskIdDep,
    episode_id: Annotated[str, Query(alias="id")],
) -> Response:
    episode = completions.get_episode(context, task_id, episode_id)
    return render_page(request, "episode", episode_id=episode_id, episode=episode)
