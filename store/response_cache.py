"""Queries on the response cache, which lets a run reuse the model responses of earlier runs."""

import time
from collections.abc import Mapping

from sqlmodel import Session, col, delete, insert, select

from store.tables import CachedResponse

# Entries expire because a run's sample of them can miss a small change of the model's weights.
RETENTION_SECONDS = 7 * 24 * 3600
MAX_RESPONSES_PER_TASK = 50_000


def get_by_task(session: Session, task_id: str) -> dict[str, bytes]:
    query = select(CachedResponse.key, CachedResponse.content).where(
        CachedResponse.task_id == task_id
    )
    return dict(session.exec(query).all())


def insert_responses(session: Session, task_id: str, contents: Mapping[str, bytes]) -> None:
    common_columns = {"task_id": task_id, "created_at": time.time()}
    rows = [common_columns | {"key": key, "content": content} for key, content in contents.items()]
    if rows:
        session.connection().execute(insert(CachedResponse), rows)


def evict_oldest(session: Session, task_id: str) -> None:
    """Delete all but the task's newest `MAX_RESPONSES_PER_TASK` responses."""
    ids_newest_first = (
        select(CachedResponse.id)
        .where(CachedResponse.task_id == task_id)
        .order_by(col(CachedResponse.id).desc())
    )
    session.exec(
        delete(CachedResponse).where(
            col(CachedResponse.id).in_(ids_newest_first.offset(MAX_RESPONSES_PER_TASK))
        )
    )


def delete_by_task(session: Session, task_id: str) -> None:
    session.exec(delete(CachedResponse).where(col(CachedResponse.task_id) == task_id))


def delete_expired(session: Session) -> None:
    cutoff = time.time() - RETENTION_SECONDS
    session.exec(delete(CachedResponse).where(col(CachedResponse.created_at) < cutoff))
