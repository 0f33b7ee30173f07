"""Queries on the latencies of live requests."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from sqlmodel import Session, col, delete, select

from store.server_tables import LatencySample

RequestTiming = tuple[float, float, str]
"""A live request's end time, duration and task id."""
_RETENTION_SECONDS = 3600


class RecentLatencies(NamedTuple):
    timings: Sequence[RequestTiming] = ()
    active_at: float = 0
    """The last time that any relay had a request, whether finished or in flight."""


def save_timings(session: Session, relay_id: str, timings: Sequence[RequestTiming]) -> None:
    """Replace the timings of `relay_id`, and delete the expired rows of all relays."""
    cutoff = time.time() - _RETENTION_SECONDS
    session.exec(delete(LatencySample).where(col(LatencySample.updated_at) < cutoff))
    session.merge(LatencySample(relay_id=relay_id, updated_at=time.time(), requests=list(timings)))


def get_recent(session: Session) -> RecentLatencies:
    rows = session.exec(
        select(LatencySample).where(LatencySample.updated_at >= time.time() - _RETENTION_SECONDS)
    ).all()
    timings = sorted(timing for row in rows for timing in row.requests)
    return RecentLatencies(timings, max((row.updated_at for row in rows), default=0))
