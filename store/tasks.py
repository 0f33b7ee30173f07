"""Queries on tasks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, true
from sqlmodel import Session, case, col, func, or_, select

from core.errors import ConflictError, NotFoundError
from store.pagination import Page, PageRequest, fetch_page
from store.tables import Task, Version

MAX_TASKS = 10_000
DAY_SECONDS = 24 * 3600


class ServingRow(NamedTuple):
    task_id: str
    active_id: str | None
    ab_test_version_id: str | None
    ab_test_fraction: float
    holdout_fraction: float
    log_sample_rate: float


def get_task(session: Session, task_id: str) -> Task:
    if (task := session.get(Task, task_id)) is None:
        raise NotFoundError(
            f"There is no task {task_id!r}. A tagged request, an upload or a PATCH creates it."
        )
    return task


def get_or_create_task(session: Session, task_id: str) -> Task:
    if (task := session.get(Task, task_id)) is None:
        if session.exec(select(func.count()).select_from(Task)).one() >= MAX_TASKS:
            raise ConflictError(f"There are {MAX_TASKS:,} tasks, which is the limit. Delete some.")
        session.add(task := Task(id=task_id))
        session.flush()
    return task


def has_prefix(task_id: Any, prefix: str) -> ColumnElement[bool]:
    """Return a case-sensitive prefix condition on the column `task_id`. SQLite's LIKE is not."""
    return func.substr(task_id, 1, len(prefix)) == prefix if prefix else true()


def list_page(session: Session, prefix: str, page_request: PageRequest) -> Page[Task]:
    query = select(Task).where(has_prefix(Task.id, prefix))
    return fetch_page(session, query, Task.id, page_request, newest_first=False)


def get_retention_seconds(session: Session) -> dict[str, float]:
    """Return each task's retention period, keyed by task id."""
    rows = session.exec(select(Task.id, Task.retention_days))
    return {task_id: days * DAY_SECONDS for task_id, days in rows}


def get_min_retention_seconds(session: Session) -> float:
    days = session.exec(select(func.min(Task.retention_days))).one()
    return float(days or Task.model_fields["retention_days"].default) * DAY_SECONDS


def list_schedulable_ids(session: Session, min_labels: int) -> Sequence[str]:
    """Return the unpaused tasks with `min_labels` examples, a version, a teacher or a rubric."""
    has_work = or_(
        Task.example_count >= min_labels,
        col(Task.active_version).is_not(None),
        col(Task.teacher).is_not(None),
        col(Task.rubric).is_not(None),
    )
    return session.exec(select(Task.id).filter_by(paused=False).where(has_work)).all()


def count_with_labels(session: Session, min_labels: int) -> int:
    return session.exec(select(func.count()).where(Task.example_count >= min_labels)).one()


def get_revision(session: Session) -> object:
    """Return a value that changes whenever any task changes, except for its label counts."""
    return session.connection().exec_driver_sql("SELECT sum(stamp) FROM task").scalar()


def list_serving_rows(session: Session) -> list[ServingRow]:
    """Return each task's serving configuration, oldest task first."""

    def select_version_id(number: Any) -> Any:
        conditions = Version.task_id == Task.id, Version.number == number
        return select(Version.id).where(*conditions).scalar_subquery()

    ab_test_version = case((or_(Task.paused, Task.pinned), None), else_=Task.ab_test_version)
    query = select(
        Task.id, select_version_id(Task.active_version), select_version_id(ab_test_version)
    ).add_columns(col(Task.ab_test_fraction), col(Task.holdout_fraction), col(Task.log_sample_rate))
    rows = session.connection().execute(query.order_by(col(Task.created_at)))
    return [ServingRow(*row) for row in rows]


def list_summaries(session: Session, limit: int) -> Sequence[tuple[str, int, int | None]]:
    """Return `(id, example_count, active_version)` for the oldest `limit` tasks."""
    query = select(Task.id, Task.example_count, col(Task.active_version))
    return session.exec(query.order_by(col(Task.created_at)).limit(limit)).all()


def count_examples(session: Session) -> int:
    return session.exec(select(func.sum(Task.example_count))).one() or 0


def list_with_holdout(session: Session) -> Sequence[Task]:
    return session.exec(select(Task).where(Task.holdout_fraction > 0)).all()


def bump_revision(task: Task) -> None:
    """Make relays reload `task`, after a change to a row other than its own."""
    task.revision += 1


def list_by_name(session: Session, prefix: str, text: str) -> Sequence[tuple[str, int, float]]:
    """Return `(id, example_count, created_at)` of the tasks whose id contains `text`."""
    query = select(Task.id, Task.example_count, Task.created_at).where(
        has_prefix(Task.id, prefix), col(Task.id).icontains(text, autoescape=True)
    )
    return session.exec(query).all()


def list_by_ids(session: Session, task_ids: Sequence[str]) -> Sequence[Task]:
    return session.exec(select(Task).where(col(Task.id).in_(task_ids))).all()
