"""Deletion of data that has outlived its retention period."""

import time

from store import completions, erasure_queries, response_cache, revoked_sessions, tasks
from store.database import Database

_DELETE_BATCH_SIZE = 1000


def delete_expired_data(database: Database) -> None:
    """Delete expired cached responses, session revocations and unlabelled completions."""
    with database.write() as session:
        response_cache.delete_expired(session)
        revoked_sessions.delete_expired(session)
        erasure_queries.delete_expired_tombstones(session)
        retention_seconds_by_task = tasks.get_retention_seconds(session)
    for task_id, retention_seconds in retention_seconds_by_task.items():
        _delete_unlabelled_completions(database, task_id, time.time() - retention_seconds)


def _delete_unlabelled_completions(database: Database, task_id: str, cutoff_time: float) -> None:
    """Delete in batches, so that no transaction holds the write lock for long."""
    cursor = ""
    while True:
        with database.read() as session:
            expired_ids = completions.list_unlabelled_ids(
                session, task_id, cursor, cutoff_time, _DELETE_BATCH_SIZE
            )
        if not expired_ids:
            return
        with database.write() as session:
            completions.delete_unlabelled(session, expired_ids)
        cursor = expired_ids[-1]
