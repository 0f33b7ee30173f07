"""Queries on examples."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import bindparam
from sqlmodel import Session, col, delete, func, or_, select, update
from sqlmodel.sql.expression import SelectOfScalar

from core.errors import NotFoundError
from store.database import bulk_insert
from store.pagination import Page, PageRequest, chunk_keys, fetch_page
from store.runs import remove_from_breakdowns
from store.tables import Example, Task
from store.user_keys import belongs_to_user

Value = TypeVar("Value")
_ROWS_PER_FETCH = 20
_ROW_BYTES = func.length(Example.request) + func.length(Example.output)


class ExampleSize(NamedTuple):
    id: int
    byte_count: int
    """The approximate size of its request and its output."""
    is_upload: bool
    labelled_at: float


def get_example(session: Session, task_id: str, example_id: int) -> Example:
    example = session.get(Example, example_id)
    if example is None or example.task_id != task_id:
        raise NotFoundError(f"Task {task_id!r} has no example {example_id}.")
    return example


def get_by_messages_digests(
    session: Session, task_id: str, digests: Sequence[str]
) -> dict[str, Example]:
    query = select(Example).filter_by(task_id=task_id)
    return {
        example.messages_digest: example
        for chunk in chunk_keys(digests)
        for example in session.exec(query.where(col(Example.messages_digest).in_(chunk)))
    }


def list_by_input_fingerprint(
    session: Session, task_id: str, fingerprint: str
) -> Sequence[Example]:
    query = select(Example).filter_by(task_id=task_id, input_fingerprint=fingerprint)
    return session.exec(query).all()


def list_by_user(session: Session, user: str, prefix: str) -> Sequence[Example]:
    return session.exec(select(Example).where(belongs_to_user(Example, user, prefix))).all()


def insert_rows(session: Session, task: Task, rows: Sequence[dict[str, Any]]) -> None:
    """Insert `rows`, each keyed by the attribute names of `Example`. Its defaults do not apply."""
    if rows:
        names = list(rows[0])
        values = list(map(itemgetter(*names), rows))
        total_bytes = sum(len(row["request"]) + len(row["output"]) for row in rows)
        bulk_insert(session.connection(), Example, names, values, total_bytes)
        task.example_count += len(rows)


def delete_by_ids(session: Session, task: Task, ids: Sequence[int]) -> int:
    conditions = (col(Example.id).in_(chunk) for chunk in chunk_keys(ids))
    count = sum(session.exec(delete(Example).where(condition)).rowcount for condition in conditions)
    task.example_count -= count
    remove_from_breakdowns(session, task.id, set(ids))
    return count


def list_page(
    session: Session, task_id: str, page_request: PageRequest, *, only_excluded: bool
) -> Page[Example]:
    query = select(Example).filter_by(task_id=task_id)
    if only_excluded:
        # With a plain filter, SQLite reads every row to avoid sorting the few that match.
        excluded_ids = select(Example.id).where(*_build_excluded_filter(task_id))
        query = query.where(col(Example.id).in_(excluded_ids.correlate(None)))
    return fetch_page(
        session, query, Example.id, page_request, newest_first=False, row_size=_ROW_BYTES
    )


def set_exclusion_reasons(
    session: Session, task_id: str, ids_by_reason: Mapping[str, Sequence[int]]
) -> None:
    """Mark the examples in `ids_by_reason` as excluded, and clear the task's other exclusions."""
    session.exec(
        update(Example).where(*_build_excluded_filter(task_id)).values(exclusion_reason=None)
    )
    for reason, ids in ids_by_reason.items():
        for chunk in chunk_keys(ids):
            session.exec(
                update(Example).where(col(Example.id).in_(chunk)).values(exclusion_reason=reason)
            )


def count_excluded(session: Session, task_id: str) -> int:
    return session.exec(select(func.count()).where(*_build_excluded_filter(task_id))).one()


def _build_excluded_filter(task_id: str) -> tuple[Any, Any]:
    return Example.task_id == task_id, col(Example.exclusion_reason).is_not(None)


def list_newest_sizes(session: Session, task_id: str, limit: int) -> list[ExampleSize]:
    is_upload = col(Example.completion_id).is_(None)
    query = select(Example.id, _ROW_BYTES, is_upload, Example.labelled_at)
    query = query.where(Example.task_id == task_id).order_by(col(Example.id).desc()).limit(limit)
    return [ExampleSize(*row) for row in session.exec(query)]


def list_by_ids(session: Session, ids: Iterable[int]) -> list[Example]:
    """Return the examples that exist, newest first."""
    query = select(Example).order_by(col(Example.id).desc())
    return [
        example
        for chunk in chunk_keys(sorted(ids, reverse=True))
        for example in session.exec(query.where(col(Example.id).in_(chunk)))
    ]


def iter_newest_outputs(session: Session, task_id: str, limit: int) -> Iterator[str]:
    query = select(Example.output).where(Example.task_id == task_id)
    return _stream_values(session, query.order_by(col(Example.id).desc()).limit(limit))


def iter_newest_requests(session: Session, task_id: str, limit: int) -> Iterator[bytes]:
    query = select(Example.request).where(Example.task_id == task_id)
    return _stream_values(session, query.order_by(col(Example.id).desc()).limit(limit))


def iter_oldest_usable_outputs(session: Session, task_id: str, limit: int) -> Iterator[str]:
    """Yield the outputs of the examples that the latest run did not exclude."""
    query = select(Example.output).filter_by(task_id=task_id, exclusion_reason=None)
    return _stream_values(session, query.order_by(col(Example.id)).limit(limit))


def _stream_values(session: Session, query: SelectOfScalar[Value]) -> Iterator[Value]:
    with session.exec(query.execution_options(yield_per=_ROWS_PER_FETCH)) as values:
        yield from values


def set_conversation_keys(session: Session, keys_by_id: Mapping[int, str]) -> None:
    """Set the key of each example that still exists and has none. A key is never replaced."""
    if keys_by_id:
        statement = update(Example).where(
            col(Example.id) == bindparam("example_id"), col(Example.conversation_key).is_(None)
        )
        session.connection().execute(
            statement.values(conversation_key=bindparam("key")),
            [{"example_id": example_id, "key": key} for example_id, key in keys_by_id.items()],
        )


def get_input_fingerprints(session: Session, task_id: str) -> set[str]:
    return set(session.exec(select(Example.input_fingerprint).where(Example.task_id == task_id)))


def get_shareable_ids(session: Session, task: Task) -> set[int]:
    return set(session.exec(select(Example.id).where(*_build_shareable_filter(task))))


def has_shareable(session: Session, task: Task) -> bool:
    query = select(Example.id).where(*_build_shareable_filter(task))
    return session.exec(query.limit(1)).first() is not None


def _build_shareable_filter(task: Task) -> tuple[Any, ...]:
    """Return the SQL equivalent of `Example.is_shareable`."""
    is_allowed = or_(col(Example.shareable), task.share_examples)
    return Example.task_id == task.id, ~col(Example.is_marked_private), is_allowed


def filter_private_fingerprints(
    session: Session, task_id: str, fingerprints: Sequence[str]
) -> set[str]:
    """Return those of `fingerprints` that are the input of an example with `is_marked_private`."""
    query = select(Example.input_fingerprint).filter_by(task_id=task_id, is_marked_private=True)
    return {
        fingerprint
        for chunk in chunk_keys(fingerprints)
        for fingerprint in session.exec(query.where(col(Example.input_fingerprint).in_(chunk)))
    }


def list_by_other_digests(
    session: Session, task_id: str, fingerprints: Sequence[str], digests: Set[str]
) -> list[Example]:
    """Return the examples with one of the input `fingerprints` but none of the `digests`."""
    query = select(Example.id, Example.messages_digest).filter_by(task_id=task_id)
    return [
        session.get_one(Example, example_id)
        for chunk in chunk_keys(fingerprints)
        for example_id, digest in session.exec(
            query.where(col(Example.input_fingerprint).in_(chunk))
        ).all()
        if digest not in digests
    ]


def list_without_private_mark(
    session: Session, task_id: str, fingerprints: Sequence[str]
) -> list[Example]:
    query = select(Example).filter_by(task_id=task_id, is_marked_private=False)
    return [
        example
        for chunk in chunk_keys(fingerprints)
        for example in session.exec(query.where(col(Example.input_fingerprint).in_(chunk)))
    ]


def get_unmarked_ids(session: Session, task_id: str) -> set[int]:
    """Return the ids of examples that are shareable only if the task sets `share_examples`."""
    query = select(Example.id).filter_by(task_id=task_id, shareable=False, is_marked_private=False)
    return set(session.exec(query))


def get_outputs_by_id(session: Session, task_id: str) -> dict[int, str]:
    return dict(session.exec(select(Example.id, Example.output).filter_by(task_id=task_id)).all())


def get_fingerprints_by_ids(session: Session, ids: Iterable[int]) -> dict[int, str]:
    query = select(Example.id, Example.input_fingerprint)
    chunks = (query.where(col(Example.id).in_(chunk)) for chunk in chunk_keys(sorted(ids)))
    return {
        example_id: fingerprint
        for chunk in chunks
        for example_id, fingerprint in session.exec(chunk)
    }


def count_by_teacher(session: Session, task_id: str, teacher: str) -> int:
    """Return the number of the teacher's labels that the latest run did not exclude."""
    query = select(func.count()).where(Example.task_id == task_id, Example.teacher == teacher)
    return session.exec(query.where(col(Example.exclusion_reason).is_(None))).one()


def filter_labelled_fingerprints(
    session: Session, task_id: str, fingerprints: Sequence[str], teacher: str | None
) -> set[str]:
    """Return those of `fingerprints` that have a label from a person or from `teacher`."""
    is_current = or_(col(Example.teacher).is_(None), Example.teacher == teacher)
    query = select(Example.input_fingerprint).where(Example.task_id == task_id, is_current)
    return {
        fingerprint
        for chunk in chunk_keys(fingerprints)
        for fingerprint in session.exec(query.where(col(Example.input_fingerprint).in_(chunk)))
    }


def filter_labelled_digests(session: Session, task_id: str, digests: Sequence[str]) -> set[str]:
    """Return those of `digests` that are the `messages_digest` of one of the task's examples."""
    query = select(Example.messages_digest).filter_by(task_id=task_id)
    return {
        digest
        for chunk in chunk_keys(digests)
        for digest in session.exec(query.where(col(Example.messages_digest).in_(chunk)))
    }
