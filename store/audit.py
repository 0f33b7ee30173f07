"""Queries on the audit log."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import event
from sqlmodel import Session, col, func, select

from store.pagination import Page, PageRequest, fetch_page
from store.tables import AuditEntry
from store.tasks import has_prefix

OPTIMIZER_ACTOR_NAME = "optimizer"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AuditActor:
    name: str
    """The name of an API key, or `OPTIMIZER_ACTOR_NAME`."""
    reason: str | None = None


def add_entry(
    session: Session, actor: AuditActor, task_id: str | None, action: str, **details: Any
) -> None:
    """Append an audit entry, and write it to the process's log once it is committed.

    `details` must contain no user text, since erasure skips both logs.
    """
    session.add(
        AuditEntry(
            task=task_id, action=action, details=details, actor=actor.name, reason=actor.reason
        )
    )

    def log_entry(_session: Session) -> None:
        # The actor's reason is omitted, because it is free text.
        fields = {"event": action, "task": task_id, "by": actor.name, "details": details}
        arguments = task_id, action, actor.name, json.dumps(details, default=str)
        logger.info("Task %s: %s by %s %s", *arguments, extra={"fields": fields})

    event.listen(session, "after_commit", log_entry)


def list_page(
    session: Session, task_id: str | None, prefix: str, page_request: PageRequest
) -> Page[AuditEntry]:
    query = select(AuditEntry).filter_by(task=task_id) if task_id else select(AuditEntry)
    query = query.where(has_prefix(AuditEntry.task, prefix))
    return fetch_page(session, query, AuditEntry.id, page_request, newest_first=True)


def count_by_task(session: Session, actions: Sequence[str]) -> dict[tuple[str, str], int]:
    """Return the entry count per `(task_id, action)`, in the order of their first entries."""
    group_columns = col(AuditEntry.task), col(AuditEntry.action)
    query = select(*group_columns, func.count()).where(col(AuditEntry.action).in_(actions))
    query = query.group_by(*group_columns).order_by(func.min(AuditEntry.id))
    return {(task_id or "", action): count for task_id, action, count in session.exec(query)}


def list_by_actions(session: Session, task_id: str, actions: Sequence[str]) -> Sequence[AuditEntry]:
    """Return the task's entries that have one of `actions`, oldest first."""
    query = select(AuditEntry).filter_by(task=task_id).where(col(AuditEntry.action).in_(actions))
    return session.exec(query.order_by(col(AuditEntry.id))).all()
