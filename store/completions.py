"""Queries on logged completions."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any
from zlib import crc32

from msgspec import Struct, structs
from sqlalchemy import Connection
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import class_mapper, defer
from sqlalchemy.sql.base import ExecutableOption
from sqlmodel import Session, col, delete, func, select

from core import ids
from core.errors import ConflictError, NotFoundError
from core.score_moments import ScoreMoments
from store import tasks
from store.database import Database, bulk_insert
from store.erasure_queries import drop_erased_rows
from store.pagination import Page, PageRequest, chunk_keys, fetch_page
from store.tables import Completion
from store.user_keys import belongs_to_user

_CHECKSUM_PREFIX_CHARACTERS = 500
_ROWS_PER_FETCH = 25
_REQUEST_BYTES = func.coalesce(func.length(Completion.request), 0)


class CompletionRow(Struct, gc=False):
    """A queued `Completion`. Constructing the ORM object would cost more than the relaying."""

    id: str
    task_id: str
    created_at: float
    status: str
    outputs: list[str]
    is_truncated: bool = False
    response_id: str | None = None
    reference_id: str | None = None
    episode_id: str | None = None
    version: int | None = None
    skip_reason: str | None = None
    arm: str | None = None
    assignment_key: str | None = None
    user_key: str | None = None
    safety_key: str | None = None
    input_checksum: int | None = None
    request: bytes | None = None
    uses_stored_history: bool = False


def compute_input_checksum(input_: str) -> int:
    """Return a 31-bit checksum of the start of `input_`, for the `input_checksum` attribute."""
    return crc32(input_[:_CHECKSUM_PREFIX_CHARACTERS].encode()) >> 1


def insert_rows(database: Database, rows: Sequence[CompletionRow]) -> int:
    """Insert `rows`, creating missing tasks. Return how many were dropped due to `MAX_TASKS`."""
    rows = drop_erased_rows(database, rows)
    with suppress(IntegrityError):
        _bulk_insert(database, rows)
        return 0
    existing_task_ids = set()
    with database.write() as session:
        for task_id in dict.fromkeys(row.task_id for row in rows):
            with suppress(ConflictError):
                existing_task_ids.add(tasks.get_or_create_task(session, task_id).id)
    accepted_rows = [row for row in rows if row.task_id in existing_task_ids]
    _bulk_insert(database, accepted_rows)
    return len(rows) - len(accepted_rows)


def _bulk_insert(database: Database, rows: Sequence[CompletionRow]) -> None:
    with database.append() as connection:
        insert_in_transaction(connection, rows)


def insert_in_transaction(connection: Connection, rows: Sequence[CompletionRow]) -> None:
    request_bytes = sum([len(row.request) for row in rows if row.request])
    values = [*map(structs.astuple, rows)]
    bulk_insert(connection, Completion, CompletionRow.__struct_fields__, values, request_bytes)


def get_by_ids(session: Session, public_ids: Sequence[str]) -> dict[str, Completion]:
    """Return the completions that exist, keyed by their ids as given in `public_ids`.

    A completion's `request` is read on first access. `iter_requests` reads many of them.
    """
    query = select(Completion).options(_defer_request())
    stored_ids = {public_id: ids.to_stored_id(public_id) for public_id in public_ids}
    rows = {
        row.id: row
        for chunk in chunk_keys(list(stored_ids.values()))
        for row in session.exec(query.where(col(Completion.id).in_(chunk)))
    }
    return {
        public_id: rows[stored_id]
        for public_id, stored_id in stored_ids.items()
        if stored_id in rows
    }


def get_task_ids(session: Session, public_ids: Sequence[str]) -> set[str]:
    query = select(Completion.task_id).distinct()
    return {
        task_id
        for chunk in chunk_keys(list(map(ids.to_stored_id, public_ids)))
        for task_id in session.exec(query.where(col(Completion.id).in_(chunk)))
    }


def iter_requests(session: Session, stored_ids: Sequence[str]) -> Iterator[bytes | None]:
    """Yield the request of each of `stored_ids`, with only a few in memory at a time."""
    for start in range(0, len(stored_ids), _ROWS_PER_FETCH):
        chunk = stored_ids[start : start + _ROWS_PER_FETCH]
        query = select(Completion.id, Completion.request).where(col(Completion.id).in_(chunk))
        with session.no_autoflush:
            requests_by_id = dict(session.exec(query).all())
        yield from map(requests_by_id.get, chunk)


def get_completion(session: Session, task_id: str, public_id: str) -> Completion:
    completion = session.get(Completion, ids.to_stored_id(public_id))
    if completion is None or completion.task_id != task_id:
        raise NotFoundError(f"Task {task_id!r} has no completion {public_id!r}.")
    return completion


def list_by_input_checksum(session: Session, task_id: str, checksum: int) -> Sequence[Completion]:
    return session.exec(
        select(Completion).filter_by(task_id=task_id, input_checksum=checksum)
    ).all()


def list_by_user(session: Session, user: str, prefix: str) -> Sequence[Completion]:
    return session.exec(select(Completion).where(belongs_to_user(Completion, user, prefix))).all()


def list_by_reference(session: Session, task_id: str, reference_id: str) -> Sequence[Completion]:
    query = select(Completion).filter_by(task_id=task_id, reference_id=reference_id)
    # With ORDER BY, SQLite would choose the index that scans all of the task's rows.
    return sorted(session.exec(query), key=lambda completion: completion.id)


def list_by_episode(
    session: Session, task_id: str, episode_id: str, limit: int
) -> list[Completion]:
    """Return the episode's completed steps, oldest first, without their requests."""
    query = select(Completion).filter_by(task_id=task_id, episode_id=episode_id, status="completed")
    rows = session.exec(query.options(_defer_request()).limit(limit))
    return sorted(rows, key=lambda completion: completion.id)


def _defer_request() -> ExecutableOption:
    return defer(class_mapper(Completion).attrs.request.class_attribute)


def list_page(session: Session, task_id: str, page_request: PageRequest) -> Page[Completion]:
    query = select(Completion).filter_by(task_id=task_id)
    page_request = replace(
        page_request, after=page_request.after and ids.to_stored_id(str(page_request.after))
    )
    return fetch_page(
        session, query, Completion.id, page_request, newest_first=True, row_size=_REQUEST_BYTES
    )


def get_accepted_sizes(session: Session, task_id: str, limit: int) -> dict[str, int]:
    """Return the request sizes of the newest completions that the backend did not reject."""
    return _get_request_sizes(session, task_id, limit, Completion.status != "failed")


def get_completed_sizes(session: Session, task_id: str, limit: int) -> dict[str, int]:
    return _get_request_sizes(session, task_id, limit, Completion.status == "completed")


def get_negative_feedback_sizes(session: Session, task_id: str, limit: int) -> dict[str, int]:
    """Return the request sizes of the newest completions with a score below 0.5 and no label."""
    is_negative = col(Completion.score) < 0.5, col(Completion.label).is_(None)
    return _get_request_sizes(
        session, task_id, limit, Completion.status == "completed", *is_negative
    )


def _get_request_sizes(
    session: Session, task_id: str, limit: int, *conditions: Any
) -> dict[str, int]:
    """Return sizes in bytes by completion id, newest first. 0 means that no request is stored."""
    query = select(Completion.id, _REQUEST_BYTES)
    query = query.where(Completion.task_id == task_id, *conditions)
    return dict(session.exec(query.order_by(col(Completion.id).desc()).limit(limit)).all())


def list_by_stored_ids(session: Session, stored_ids: Iterable[str]) -> list[Completion]:
    """Return the completions that exist, newest first."""
    query = select(Completion).order_by(col(Completion.id).desc())
    return [
        completion
        for chunk in chunk_keys(sorted(stored_ids, reverse=True))
        for completion in session.exec(query.where(col(Completion.id).in_(chunk)))
    ]


def list_completed_ids(session: Session, task_id: str, since: float, limit: int) -> Sequence[str]:
    """Return the newest `limit` completions that succeeded after the Unix time `since`."""
    is_newer = Completion.id >= ids.get_min_id_at(ids.COMPLETION_PREFIX, since)
    query = select(Completion.id).filter_by(task_id=task_id, status="completed").where(is_newer)
    return session.exec(query.order_by(col(Completion.id).desc()).limit(limit)).all()


def count_completed_before(session: Session, task_id: str, before: float, limit: int) -> int:
    """Return how many completions succeeded before the Unix time `before`, up to `limit`."""
    is_older = Completion.id < ids.get_min_id_at(ids.COMPLETION_PREFIX, before)
    query = select(Completion.id).filter_by(task_id=task_id, status="completed").where(is_older)
    return len(session.exec(query.limit(limit)).all())


def list_recent_skipped_ids(session: Session, task_id: str, limit: int, reason: str) -> list[str]:
    """Return those of the newest `limit` completions that succeeded with this skip `reason`."""
    query = select(Completion.id, col(Completion.skip_reason), Completion.status).filter_by(
        task_id=task_id
    )
    rows = session.exec(query.order_by(col(Completion.id).desc()).limit(limit))
    return [id_ for id_, *outcome in rows if outcome == [reason, "completed"]]


def list_recent_skip_reasons(session: Session, task_id: str, limit: int) -> Sequence[str | None]:
    query = select(Completion.skip_reason).where(Completion.task_id == task_id)
    return session.exec(query.order_by(col(Completion.id).desc()).limit(limit)).all()


def get_score_moments(session: Session, task_id: str, since: float, *arms: str) -> ScoreMoments:
    """Return the moments of the per-unit mean scores in `arms`, from the Unix time `since`."""
    unit_means = (
        select(func.avg(Completion.score).label("score"))
        .where(Completion.task_id == task_id, col(Completion.score).is_not(None))
        .where(Completion.id >= ids.get_min_id_at(ids.COMPLETION_PREFIX, since))
        .where(col(Completion.arm).in_(arms))
        .group_by(col(Completion.assignment_key))
        .subquery()
    )
    score = unit_means.c.score
    count, *sums = session.exec(
        select(func.count(), func.sum(score), func.sum(score * score))
    ).one()
    return ScoreMoments(count, *sums) if count else ScoreMoments()


_IS_UNLABELLED = col(Completion.label).is_(None), col(Completion.score).is_(None)


def list_unlabelled_ids(
    session: Session, task_id: str, after_id: str, before: float, limit: int
) -> Sequence[str]:
    """Return the ids of completions with no label and no score, oldest first.

    The range is from `after_id`, inclusive, to the Unix time `before`.
    """
    is_in_range = col(Completion.id).between(
        after_id, ids.get_min_id_at(ids.COMPLETION_PREFIX, max(before, 0))
    )
    query = select(Completion.id).where(Completion.task_id == task_id, is_in_range, *_IS_UNLABELLED)
    return session.exec(query.order_by(col(Completion.id)).limit(limit)).all()


def delete_unlabelled(session: Session, completion_ids: Sequence[str]) -> None:
    session.exec(delete(Completion).where(col(Completion.id).in_(completion_ids), *_IS_UNLABELLED))


def delete_by_ids(session: Session, completion_ids: Sequence[str]) -> int:
    conditions = (col(Completion.id).in_(chunk) for chunk in chunk_keys(completion_ids))
    return sum(
        session.exec(delete(Completion).where(condition)).rowcount for condition in conditions
    )


def list_newest_sizes(
    session: Session, task_id: str, start_id: str | None, limit: int
) -> dict[str, int]:
    """Return the request sizes of the completions from `start_id` down, by id, newest first."""
    conditions = [Completion.id <= start_id] if start_id else []
    return _get_request_sizes(session, task_id, limit, *conditions)


def list_recent_outcomes(
    session: Session, task_id: str, since: float, limit: int
) -> Sequence[tuple[int | None, str | None]]:
    """Return the version and skip reason of the newest completions after the Unix time `since`."""
    is_newer = Completion.id >= ids.get_min_id_at(ids.COMPLETION_PREFIX, since)
    query = select(col(Completion.version), col(Completion.skip_reason))
    query = query.where(Completion.task_id == task_id, is_newer)
    return session.exec(query.order_by(col(Completion.id).desc()).limit(limit)).all()


def iter_newest_outputs(session: Session, task_id: str, limit: int) -> Iterator[str]:
    """Yield the first output of each of the task's newest completed completions."""
    query = select(Completion.outputs).filter_by(task_id=task_id, status="completed")
    query = query.order_by(col(Completion.id).desc()).limit(limit)
    return (outputs[0] for outputs in session.exec(query).all() if outputs)
