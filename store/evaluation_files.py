"""The rows of a file that is being evaluated. They are no examples, so no search can read them."""

from collections.abc import Sequence, Set

import msgspec
from sqlmodel import Session, col, delete, select

from store.tables import EvaluationFile, Run
from store.tasks import has_prefix


class FileRow(msgspec.Struct, array_like=True):
    request: bytes
    output: str
    references: Sequence[str]
    input_fingerprint: str
    user_keys: Sequence[str]


def save_rows(session: Session, run_id: str, rows: Sequence[FileRow]) -> None:
    session.flush()
    session.add(EvaluationFile(run_id=run_id, content=msgspec.msgpack.encode(rows)))


def load_rows(session: Session, run_id: str) -> list[FileRow]:
    stored = session.get(EvaluationFile, run_id)
    return msgspec.msgpack.decode(stored.content, type=list[FileRow]) if stored else []


def has_matching_row(
    session: Session, run_id: str, input_fingerprints: Set[str], user_key: str | None
) -> bool:
    return any(
        row.input_fingerprint in input_fingerprints or user_key in row.user_keys
        for row in load_rows(session, run_id)
    )


def find_task_ids_by_user(session: Session, user_key: str, task_prefix: str) -> set[str]:
    """Return the tasks with an unfinished evaluation whose file has a row of `user_key`."""
    query = select(Run.id, Run.task_id).join(EvaluationFile)
    return {
        task_id
        for run_id, task_id in session.exec(query.where(has_prefix(Run.task_id, task_prefix))).all()
        if has_matching_row(session, run_id, frozenset(), user_key)
    }


def delete_rows(session: Session, run_id: str) -> None:
    session.exec(delete(EvaluationFile).where(col(EvaluationFile.run_id) == run_id))
