"""The tables whose rows belong to no existing task. A change here needs a migration."""

import time
from typing import Any

from sqlalchemy import JSON
from sqlmodel import Field, SQLModel

import store.tables  # noqa: F401 - sets the naming convention of constraints


class WorkerHeartbeat(SQLModel, table=True):
    __tablename__ = "worker"

    id: str = Field(primary_key=True)
    seen_at: float


class LatencySample(SQLModel, table=True):
    __tablename__ = "pulse"

    relay_id: str = Field(primary_key=True)
    updated_at: float
    """The row is written only while the relay has traffic."""
    requests: list[tuple[float, float, str]] = Field(sa_type=JSON)
    """The end time, duration and task of the relay's latest requests."""


class RevokedSession(SQLModel, table=True):
    """A console session whose owner has signed out, until its token would have expired."""

    __tablename__ = "revoked_session"

    id: str = Field(primary_key=True)
    expires_at: float


class ArchivedUsage(SQLModel, table=True):
    """The usage of a run whose task was deleted. It still counts in the quota and the metrics."""

    __tablename__ = "archived_usage"

    id: str = Field(primary_key=True)
    task_id: str
    finished_at: float
    usage: dict[str, Any] = Field(sa_type=JSON)


class Tombstone(SQLModel, table=True):
    """A recent erasure. A matching request that was in flight at `created_at` is not logged."""

    __tablename__ = "tombstone"

    id: int = Field(default=None, primary_key=True)
    created_at: float = Field(default_factory=time.time)
    task_id: str
    """The deleted task or, with `user_key`, a prefix of the affected tasks' ids."""
    user_key: str | None = None
