"""Queries that find where a text is stored, and tombstones for requests that are in flight."""

import re
import time
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeVar

from sqlmodel import Session, col, delete, func, select

from core import ids
from store.database import Database
from store.server_tables import Tombstone
from store.tables import Completion, Example

TOMBSTONE_DELAY_SECONDS = 0.3
"""An erasure waits this long after its tombstone, so a younger request cannot have missed it."""
_TOMBSTONE_RETENTION_SECONDS = 24 * 3600
_MAX_COMPLETION_SAMPLE = 1000
_ROWS_PER_FETCH = 20
# Every JSON encoder writes these characters unescaped.
_PLAIN_RUN = re.compile(r"[A-Za-z0-9 ]{1,200}")


class LoggedRow(Protocol):
    id: str
    task_id: str
    user_key: str | None
    safety_key: str | None


Row = TypeVar("Row", bound=LoggedRow)


def iter_requests(session: Session, task_id: str) -> Iterator[tuple[bytes, frozenset[str]]]:
    """Yield the body and user keys of the latest completions, and then of every example."""
    for table, limit in ((Completion, _MAX_COMPLETION_SAMPLE), (Example, None)):
        query = select(col(table.request), col(table.user_key), col(table.safety_key))
        query = query.filter_by(task_id=task_id).order_by(col(table.id).desc()).limit(limit)
        with session.exec(query.execution_options(yield_per=_ROWS_PER_FETCH)) as rows:
            for body, *user_keys in rows:
                if body:
                    yield body, frozenset(filter(None, user_keys))


def iter_rows_that_may_contain(
    session: Session, task_id: str, text: str
) -> Iterator[Completion | Example]:
    """Yield a superset of the task's completions and examples whose request contains `text`."""
    needle = max(_PLAIN_RUN.findall(text), key=len, default="").encode()
    is_sqlite = session.get_bind().dialect.name == "sqlite"
    find_bytes = func.instr if is_sqlite else func.pg_catalog.position
    for table in (Completion, Example):
        query: Any = select(table).filter_by(task_id=task_id)
        if needle:
            query = query.where(find_bytes(table.request, needle) > 0)
        yield from session.exec(query.execution_options(yield_per=_ROWS_PER_FETCH))


def list_episode_rows(
    session: Session, task_id: str, episode_id: str
) -> list[Completion | Example]:
    return [
        *session.exec(select(Completion).filter_by(task_id=task_id, episode_id=episode_id)),
        *session.exec(select(Example).filter_by(task_id=task_id, episode_id=episode_id)),
    ]


def add_tombstone(session: Session, task_id: str, user_key: str | None = None) -> None:
    session.add(Tombstone(task_id=task_id, user_key=user_key))


def delete_expired_tombstones(session: Session) -> None:
    cutoff_time = time.time() - _TOMBSTONE_RETENTION_SECONDS
    session.exec(delete(Tombstone).where(col(Tombstone.created_at) < cutoff_time))


def drop_erased_rows(database: Database, rows: Sequence[Row]) -> Sequence[Row]:
    """Return `rows` without those whose user or task was erased after their request arrived."""
    oldest_id = min([row.id for row in rows])
    if oldest_id > ids.get_min_id_at(ids.COMPLETION_PREFIX, time.time() - TOMBSTONE_DELAY_SECONDS):
        return rows
    with database.read() as session:
        is_later = Tombstone.created_at >= (ids.get_issue_time(oldest_id) or 0)
        for tombstone in session.exec(select(Tombstone).where(is_later)):
            rows = [row for row in rows if not _is_covered(row, tombstone)]
    return rows


def _is_covered(row: LoggedRow, tombstone: Tombstone) -> bool:
    if row.id > ids.get_min_id_at(ids.COMPLETION_PREFIX, tombstone.created_at):
        return False
    if tombstone.user_key is None:
        return row.task_id == tombstone.task_id
    is_same_user = tombstone.user_key in (row.user_key, row.safety_key)
    return is_same_user and row.task_id.startswith(tombstone.task_id)
