"""Queries on the usage of runs, including the runs of deleted tasks."""

import time
from collections import Counter

from sqlalchemy import Subquery, union_all
from sqlmodel import Session, col, func, or_, select

from store.server_tables import ArchivedUsage
from store.tables import Run
from store.tasks import DAY_SECONDS

_TOTAL_ROW_ID = "total"
# A float sum depends on the order of its terms, and Prometheus takes any decrease for a reset.
_SUM_DECIMALS = 3


def archive_task_usage(session: Session, task_id: str) -> None:
    """Copy the usage of the task's runs to `archived_usage`, in the transaction that deletes it.

    Rows that no longer count in the daily quota are merged into one, which bounds the table.
    """
    now = time.time()
    query = select(Run.id, col(Run.finished_at), Run.usage).where(Run.task_id == task_id)
    session.add_all(
        ArchivedUsage(id=run_id, task_id=task_id, finished_at=finished_at or now, usage=dict(usage))
        for run_id, finished_at, usage in session.exec(query).all()
        if usage
    )
    totals = Counter[str]()
    expired = select(ArchivedUsage).where(ArchivedUsage.finished_at < now - DAY_SECONDS)
    for row in session.exec(expired).all():
        totals.update({k: v for k, v in row.usage.items() if isinstance(v, int | float)})
        session.delete(row)
    session.flush()
    if totals:
        session.add(ArchivedUsage(id=_TOTAL_ROW_ID, task_id="", finished_at=0, usage=dict(totals)))


def sum_usage(session: Session, measure: str) -> float:
    total = session.exec(select(func.sum(_select_amounts(measure, since=0).c.amount))).one()
    return round(float(total or 0), _SUM_DECIMALS)


def sum_tokens_by_task(session: Session, since: float) -> dict[str, int]:
    """Return the tokens used by the runs that had not finished at `since`."""
    amounts = _select_amounts("tokens", since).c
    query = select(amounts.task_id, func.sum(amounts.amount)).group_by(amounts.task_id)
    return {task_id: int(total or 0) for task_id, total in session.exec(query)}


def _select_amounts(measure: str, since: float) -> Subquery:
    """Read both tables in one statement, so that a concurrent deletion cannot change the sum."""
    queries = (
        select(col(table.task_id), col(table.usage)[measure].as_float().label("amount")).where(
            or_(col(table.finished_at).is_(None), col(table.finished_at) >= since)
        )
        for table in (Run, ArchivedUsage)
    )
    return union_all(*queries).subquery()
