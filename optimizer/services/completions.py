"""Reads logged completions and their episodes."""

from dataclasses import dataclass

from core.errors import NotFoundError
from core.protocol.chat_request import ChatRequest
from optimizer.dataset.row_sampling import limit_total_length
from optimizer.services.context import ServiceContext
from optimizer.services.schemas.base import ListResponse
from optimizer.services.schemas.completions import CompletionResponse
from store import completions, row_search, tasks
from store.pagination import PageRequest
from store.row_search import CompletionFilter, SearchPage
from store.tables import Completion

_MAX_EPISODE_STEPS, _MAX_EPISODE_BYTES = 1000, 20_000_000


@dataclass(frozen=True)
class LoggedStep:
    completion: CompletionResponse
    request: ChatRequest | None


@dataclass(frozen=True)
class Episode:
    steps: list[LoggedStep]
    """The first steps, oldest first."""
    step_count: int


def list_completions(
    context: ServiceContext, task_id: str, page_request: PageRequest
) -> ListResponse[CompletionResponse]:
    with context.database.read() as session:
        tasks.get_task(session, task_id)
        page = completions.list_page(session, task_id, page_request)
        return ListResponse[CompletionResponse].from_page(page, CompletionResponse.from_completion)


def search_completions(
    context: ServiceContext,
    task_id: str,
    text: str,
    row_filter: CompletionFilter,
    start: str | None,
) -> SearchPage[CompletionResponse]:
    with context.database.read() as session:
        tasks.get_task(session, task_id)
        page = row_search.search_completions(session, task_id, text, row_filter, start)
        return SearchPage(list(map(CompletionResponse.from_completion, page.rows)), page.next_start)


def get_episode(context: ServiceContext, task_id: str, episode_id: str) -> Episode:
    with context.database.read() as session:
        rows = completions.list_by_episode(session, task_id, episode_id, _MAX_EPISODE_STEPS)
        if not rows:
            raise NotFoundError(f"Task {task_id!r} has no completed step with that episode_id.")
        bodies = limit_total_length((row.request or b"" for row in rows), _MAX_EPISODE_BYTES)
        steps = [convert_to_step(row) for row, _ in zip(rows, bodies, strict=False)]
        return Episode(steps, len(rows))


def convert_to_step(completion: Completion) -> LoggedStep:
    request = ChatRequest.parse(completion.request) if completion.request else None
    return LoggedStep(CompletionResponse.from_completion(completion), request)
