"""Queries on worker heartbeats."""

import time
from collections.abc import Collection

from sqlmodel import Session, col, delete, func, select

from store.server_tables import WorkerHeartbeat

_MAX_HEARTBEAT_AGE_SECONDS = 30


def record_heartbeat(session: Session, worker_id: str) -> dict[str, float]:
    """Write a heartbeat and return each worker's latest heartbeat time, by that worker's clock."""
    session.merge(WorkerHeartbeat(id=worker_id, seen_at=time.time()))
    return dict(session.exec(select(WorkerHeartbeat.id, WorkerHeartbeat.seen_at)).all())


def delete_by_ids(session: Session, worker_ids: Collection[str]) -> None:
    session.exec(delete(WorkerHeartbeat).where(col(WorkerHeartbeat.id).in_(worker_ids)))


def count_alive(session: Session) -> int:
    """Return the number of workers with a heartbeat in the last `_MAX_HEARTBEAT_AGE_SECONDS`."""
    is_alive = WorkerHeartbeat.seen_at > time.time() - _MAX_HEARTBEAT_AGE_SECONDS
    return session.exec(select(func.count()).where(is_alive)).one()
