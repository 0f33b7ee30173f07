"""Queries on the outputs that a run's prompt block improved or regressed."""

from collections.abc import Sequence

from sqlmodel import Session, col, delete, select

from store.tables import Example, OutputDiff, Run


def list_by_run(session: Session, run_id: str) -> Sequence[tuple[OutputDiff, Example]]:
    query = select(OutputDiff, Example).join(Example).where(OutputDiff.run_id == run_id)
    return session.exec(query.order_by(col(OutputDiff.id))).all()


def delete_by_task(session: Session, task_id: str) -> None:
    run_ids = select(Run.id).where(Run.task_id == task_id)
    session.exec(delete(OutputDiff).where(col(OutputDiff.run_id).in_(run_ids)))
