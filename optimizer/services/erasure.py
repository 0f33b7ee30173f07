"""The erasure protocol. Each function returns only when no table or file holds the text."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sqlmodel import Session

from core.errors import UnavailableError
from optimizer.lifecycle.erasure import erase_targets
from optimizer.lifecycle.erasure_targets import (
    ErasureTargets,
    find_related_requests,
    find_targets_by_text,
    find_targets_by_user,
)
from optimizer.lifecycle.heartbeat import LEASE_SECONDS
from optimizer.lifecycle.runs import cancel_and_reschedule_run, cancel_run
from optimizer.services.context import ServiceContext
from optimizer.services.schemas.erasure import (
    DeletionResponse,
    ErasureCountsResponse,
    ErasureResponse,
)
from store import audit, completions, erasure_queries, examples, runs, tasks, usage
from store.audit import AuditActor
from store.tables import Completion, Example
from store.user_keys import compute_user_key

_WORKER_POLL_SECONDS = 0.1


def erase_task(context: ServiceContext, task_id: str, actor: AuditActor) -> DeletionResponse:
    with context.database.write() as session:
        erasure_queries.add_tombstone(session, task_id)
    with _guard_erasure(context):
        with context.open_transaction() as session:
            cancel_and_reschedule_run(
                session, tasks.get_task(session, task_id), "The task was deleted."
            )
            for run in runs.list_unfinished_evaluations(session, task_id):
                cancel_run(session, run, "The task was deleted.")
        _wait_for_workers(context)
        with context.open_transaction() as session:
            usage.archive_task_usage(session, task_id)
            session.delete(tasks.get_task(session, task_id))
            audit.add_entry(session, actor, task_id, "deleted")
    return DeletionResponse(id=task_id, is_deleted=True)


def erase_example(
    context: ServiceContext, task_id: str, example_id: int, actor: AuditActor
) -> ErasureResponse:
    return _erase_text(
        context,
        example_id,
        lambda session: examples.get_example(session, task_id, example_id),
        actor,
    )


def erase_completion(
    context: ServiceContext, task_id: str, completion_id: str, actor: AuditActor
) -> ErasureResponse:
    def get_row(session: Session) -> Completion:
        return completions.get_completion(session, task_id, completion_id)

    return _erase_text(context, completion_id, get_row, actor)


def erase_user(
    context: ServiceContext, user: str, task_prefix: str, actor: AuditActor
) -> ErasureResponse:
    """Erase the end user's text from every task whose id starts with `task_prefix`."""
    with context.database.write() as session:
        erasure_queries.add_tombstone(session, task_prefix, compute_user_key(user))
    with _guard_erasure(context):
        return _erase_rows(
            context, user, lambda session: find_targets_by_user(session, user, task_prefix), actor
        )


def _erase_text(
    context: ServiceContext,
    subject_id: str | int,
    get_row: Callable[[Session], Completion | Example],
    actor: AuditActor,
) -> ErasureResponse:
    """Erase the row that `get_row` returns, its duplicates, its later turns and its episode."""
    with _guard_erasure(context):
        with context.database.read() as session:
            related_requests = find_related_requests(session, get_row(session))

        def find_targets(session: Session) -> dict[str, ErasureTargets]:
            row = get_row(session)
            return {row.task_id: find_targets_by_text(session, row, related_requests)}

        return _erase_rows(context, subject_id, find_targets, actor)


def _erase_rows(
    context: ServiceContext,
    subject_id: str | int,
    find_targets: Callable[[Session], dict[str, ErasureTargets]],
    actor: AuditActor,
) -> ErasureResponse:
    """Erase the rows that `find_targets` returns by task id."""
    row_counts = Counter[str]()
    with context.open_transaction() as session:
        for task_id, targets in find_targets(session).items():
            row_counts.update(erase_targets(session, task_id, targets, actor))
    _wait_for_workers(context)
    counts = ErasureCountsResponse(
        completion_count=row_counts["completions"],
        example_count=row_counts["examples"],
        version_count=row_counts["versions"],
    )
    return ErasureResponse(id=subject_id, is_deleted=True, counts=counts)


@contextmanager
def _guard_erasure(context: ServiceContext) -> Iterator[None]:
    """Flush the completion log before the erasure, and truncate the write-ahead log after it."""
    # This also lets other relays write the completions that they have queued.
    time.sleep(erasure_queries.TOMBSTONE_DELAY_SECONDS)
    if not context.relay.flush_completion_log():
        raise UnavailableError(
            "Some completions are not logged yet. Nothing was erased. Try again."
        )
    try:
        yield
    finally:
        # This also runs after NotFoundError, which the retry of a failed truncation raises.
        if not context.database.purge_deleted_rows():
            raise UnavailableError(
                "Another program is reading the database, so its journal may still have the text. "
                "Try again."
            )


def _wait_for_workers(context: ServiceContext) -> None:
    """Block until no run that has read the erased text is still calling the backend."""
    # A worker that has not read its run's row for LEASE_SECONDS has paused its calls.
    deadline = time.monotonic() + LEASE_SECONDS
    while time.monotonic() < deadline:
        with context.database.read() as session:
            if not runs.is_any_unaware_of_erasure(session, time.time() - LEASE_SECONDS):
                return
        time.sleep(_WORKER_POLL_SECONDS)
