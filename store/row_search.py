"""Searches a task's examples or completions, at a cost that does not depend on their number.

A full-text index would be a second copy of users' text for erasure to purge. Instead, one call
scans a bounded range of rows, and returns the cursor of the next range.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from sqlmodel import Session, col, or_, select

from core.protocol.chat_request import ChatRequest
from core.text.normalization import normalize_text
from store import completions, examples
from store.tables import Completion, Example, Task

Row = TypeVar("Row")
ExampleFilter = Literal[
    "all", "uploaded", "feedback", "teacher", "shareable", "private", "excluded", "commented"
]
CompletionFilter = Literal["all", "without-block", "scored", "commented", "episodes"]

MAX_SCANNED_ROWS = 5000
_MAX_SCANNED_BYTES = 20_000_000
_MAX_MATCH_COUNT = 50
_ROWS_PER_FETCH = 25


@dataclass(frozen=True)
class SearchPage(Generic[Row]):
    rows: Sequence[Row]
    """The matches, newest first."""
    next_start: str | int | None
    """The id of the newest row that was not scanned, or None if every row was."""


def search_examples(
    session: Session, task: Task, text: str, row_filter: ExampleFilter, start: int | None
) -> SearchPage[Example]:
    is_shareable = ~col(Example.is_marked_private) & or_(
        col(Example.shareable), task.share_examples
    )
    conditions = {
        "all": [],
        "uploaded": [col(Example.completion_id).is_(None)],
        "feedback": [col(Example.completion_id).is_not(None), col(Example.teacher).is_(None)],
        "teacher": [col(Example.teacher).is_not(None)],
        "shareable": [is_shareable],
        "private": [~is_shareable],
        "excluded": [col(Example.exclusion_reason).is_not(None)],
        "commented": [col(Example.comment).is_not(None)],
    }[row_filter]
    page = _search_ids(session, Example, task.id, conditions, text, start)
    return SearchPage(examples.list_by_ids(session, page.rows), page.next_start)


def search_completions(
    session: Session, task_id: str, text: str, row_filter: CompletionFilter, start: str | None
) -> SearchPage[Completion]:
    conditions = {
        "all": [],
        "without-block": [col(Completion.version).is_(None)],
        "scored": [col(Completion.score).is_not(None)],
        "commented": [col(Completion.comment).is_not(None)],
        "episodes": [col(Completion.episode_id).is_not(None)],
    }[row_filter]
    page = _search_ids(session, Completion, task_id, conditions, text, start)
    return SearchPage(completions.list_by_stored_ids(session, page.rows), page.next_start)


def _search_ids(
    session: Session, table: Any, task_id: str, conditions: Any, text: str, start: object
) -> SearchPage[Any]:
    """Return the ids, from `start` down, of rows whose input, output or comment contains `text`."""
    id_query = select(table.id).where(table.task_id == task_id).order_by(table.id.desc())
    if start is not None:
        id_query = id_query.where(table.id <= start)
    next_start = session.exec(id_query.offset(MAX_SCANNED_ROWS).limit(1)).first()
    if next_start is not None:
        id_query = id_query.where(table.id > next_start)
    output_column: Any = table.output if table is Example else table.outputs
    query = id_query.add_columns(table.request, output_column, table.comment).where(*conditions)
    needle, matching_ids, byte_count = normalize_text(text), list[Any](), 0
    with session.connection().execute(query.execution_options(yield_per=_ROWS_PER_FETCH)) as rows:
        for row_id, body, output, comment in rows:
            if len(matching_ids) == _MAX_MATCH_COUNT or byte_count > _MAX_SCANNED_BYTES:
                return SearchPage(matching_ids, row_id)
            outputs = [output] if isinstance(output, str) else output
            byte_count += len(body or b"") + sum(map(len, outputs))
            texts = [ChatRequest.parse(body).input if body else "", *outputs, comment or ""]
            if not needle or needle in normalize_text("\0".join(texts)):
                matching_ids.append(row_id)
    return SearchPage(matching_ids, next_start)
