"""Queries on runs."""

from collections import Counter
from collections.abc import Sequence, Set
from typing import Any

from sqlalchemy.orm import aliased
from sqlmodel import Session, and_, col, exists, func, or_, select

from core.errors import NotFoundError
from store.pagination import Page, PageRequest, fetch_page
from store.run_state import AWAITING_STATES, UNFINISHED_STATES, RunKind, RunState, RunTrigger
from store.tables import Run, Task, Version
from store.versions import IS_APPROVABLE

_IS_UNFINISHED = col(Run.state).in_(UNFINISHED_STATES)
_IS_AWAITING = col(Run.state).in_(AWAITING_STATES)
_IS_EVALUATION = col(Run.kind) == RunKind.EVALUATION
# A search, or a revalidation, for the task's own model.
_IS_SEARCH = and_(
    col(Run.trigger) != RunTrigger.DRIFT_CHECK,
    ~_IS_EVALUATION,
    col(Run.model).is_(None),
    col(Run.candidate_version).is_(None),
)
_HAS_NO_RESULT = col(Run.state).in_(
    (*UNFINISHED_STATES, RunState.STOPPING, RunState.FAILED, RunState.CANCELLED)
)


def get_run(session: Session, task_id: str, run_id: str) -> Run:
    run = session.get(Run, run_id)
    if run is None or run.task_id != task_id or run.kind is RunKind.EVALUATION:
        raise NotFoundError(f"Task {task_id!r} has no run {run_id!r}.")
    return run


def list_page(
    session: Session, task_id: str, page_request: PageRequest, *, of_evaluations: bool = False
) -> Page[Run]:
    query = select(Run).where(
        Run.task_id == task_id, _IS_EVALUATION if of_evaluations else ~_IS_EVALUATION
    )
    return fetch_page(session, query, Run.id, page_request, newest_first=True)


def list_by_task(session: Session, task_id: str) -> Sequence[Run]:
    return session.exec(select(Run).filter_by(task_id=task_id)).all()


def find_latest(session: Session, task_id: str) -> Run | None:
    """Return the unfinished run if there is one, even under clock skew, or else the newest."""
    query = select(Run).where(Run.task_id == task_id, ~_IS_EVALUATION)
    return session.exec(query.order_by(_IS_UNFINISHED.desc(), col(Run.id).desc()).limit(1)).first()


def find_latest_id(session: Session, task_id: str) -> str | None:
    run = find_latest(session, task_id)
    return run.id if run else None


def find_latest_search(session: Session, task_id: str) -> Run | None:
    """Return the newest run that searched for the task's own model."""
    # A requested method that scored nothing must not postpone the task's own method.
    has_scored_nothing = and_(
        col(Run.trigger) == RunTrigger.REQUEST,
        col(Run.state) == RunState.REJECTED,
        col(Run.method) != select(Task.method).where(Task.id == task_id).scalar_subquery(),
        col(Run.baseline_score).is_(None),
    )
    query = select(Run).where(Run.task_id == task_id, _IS_SEARCH, ~has_scored_nothing)
    return session.exec(query.order_by(col(Run.id).desc()).limit(1)).first()


def find_latest_for_model(session: Session, task_id: str, model: str) -> Run | None:
    query = select(Run).filter_by(task_id=task_id, model=model)
    return session.exec(query.order_by(col(Run.id).desc()).limit(1)).first()


def find_unfinished(session: Session, task_id: str) -> Run | None:
    return session.exec(
        select(Run).where(Run.task_id == task_id, _IS_UNFINISHED, ~_IS_EVALUATION)
    ).first()


def list_unfinished_evaluations(session: Session, task_id: str) -> Sequence[Run]:
    query = select(Run).where(Run.task_id == task_id, _IS_UNFINISHED, _IS_EVALUATION)
    return session.exec(query).all()


def list_unfinished_ids(session: Session) -> Sequence[str]:
    return session.exec(select(Run.id).where(_IS_UNFINISHED).order_by(col(Run.id))).all()


def is_any_unaware_of_erasure(session: Session, stopped_since: float) -> bool:
    """Return whether a worker has yet to act on a cancellation or on an erasure notice."""
    is_stopping = and_(Run.state == RunState.STOPPING, col(Run.finished_at) >= stopped_since)
    has_notice = and_(Run.state == RunState.RUNNING, col(Run.pending_erasure).is_not(None))
    query = select(Run.id).where(or_(is_stopping, has_notice))
    return session.exec(query).first() is not None


def list_stopping(session: Session, stopped_before: float) -> Sequence[Run]:
    query = select(Run).where(Run.state == RunState.STOPPING, col(Run.finished_at) < stopped_before)
    return session.exec(query).all()


def list_pending_proposals(session: Session) -> Sequence[Run]:
    """Return the runs of all tasks that await labels or an A/B test."""
    return session.exec(select(Run).where(_IS_AWAITING)).all()


def find_pending_proposal(session: Session, task_id: str) -> Run | None:
    return session.exec(select(Run).where(Run.task_id == task_id, _IS_AWAITING)).first()


def list_by_versions(session: Session, task_id: str, numbers: Sequence[int]) -> Sequence[Run]:
    """Return the runs that created or tested one of the versions `numbers`, newest first."""
    is_creator = and_(col(Run.version).in_(numbers), col(Run.rollback_of_version).is_(None))
    query = select(Run).where(
        Run.task_id == task_id, or_(is_creator, col(Run.candidate_version).in_(numbers))
    )
    return session.exec(query.order_by(col(Run.id).desc())).all()


def get_ids_awaiting_approval(session: Session, task_id: str | None = None) -> dict[str, str]:
    """Return, by task id, the newest run whose version the operator can still approve."""
    query = select(Run.task_id, Run.id).where(
        col(Run.state).in_((RunState.PROPOSED, *AWAITING_STATES)),
        Task.id == Run.task_id,
        Version.task_id == Run.task_id,
        Version.number == Run.version,
        IS_APPROVABLE,
    )
    query = query if task_id is None else query.where(Run.task_id == task_id)
    return dict(sorted((row[0], row[1]) for row in session.exec(query)))


def get_task_ids_by_latest_state(session: Session, state: RunState) -> set[str]:
    """Return the tasks whose newest run, apart from evaluations, has `state`."""
    later = aliased(Run)
    has_later_run = exists().where(
        col(later.task_id) == Run.task_id,
        col(later.id) > Run.id,
        col(later.kind) != RunKind.EVALUATION,
    )
    query = select(Run.task_id).where(Run.state == state, ~_IS_EVALUATION, ~has_later_run)
    return set(session.exec(query))


def get_last_retained_time(session: Session, task: Task) -> float:
    """Return when requested labels last refuted a rollback of the active version, or 0."""
    query = select(func.max(Run.finished_at)).where(
        Run.task_id == task.id,
        Run.state == RunState.RETAINED,
        Run.rollback_of_version == task.active_version,
    )
    return session.exec(query).one() or 0


def count_searches(session: Session, task_id: str, label_changes: int) -> int:
    """Return how many searches have read the task's examples at this `label_changes`."""
    query = select(func.count()).where(
        Run.task_id == task_id, Run.label_changes == label_changes, _IS_SEARCH
    )
    return session.exec(query).one()


def count_rejected_finalists(session: Session, task_id: str) -> int:
    query = select(func.count()).where(
        Run.task_id == task_id, Run.state == RunState.REJECTED, col(Run.evidence).is_not(None)
    )
    return session.exec(query).one()


def count_by_status(session: Session) -> Counter[str]:
    """Return the number of runs for every public status, including those with none."""
    counts = Counter({state.status: 0 for state in RunState if state is not RunState.COMPLETED})
    for state, count in session.exec(
        select(Run.state, func.count()).where(~_IS_EVALUATION).group_by(col(Run.state))
    ):
        counts[RunState(state).status] += count
    return counts


def sum_reserved_tokens(session: Session) -> int:
    return int(session.exec(select(func.sum(Run.budget_tokens)).where(_IS_UNFINISHED)).one() or 0)


def get_latest_recommendations(session: Session, task_id: str) -> list[dict[str, Any]]:
    """Return the recommendations of the newest search that produced a result."""
    query = select(Run.recommendations).where(Run.task_id == task_id, _IS_SEARCH, ~_HAS_NO_RESULT)
    return list(session.exec(query.order_by(col(Run.id).desc()).limit(1)).first() or [])


def remove_from_breakdowns(session: Session, task_id: str, example_ids: Set[int]) -> None:
    """Remove the class and field names that the task's runs took from `example_ids`."""
    has_names = or_(col(Run.breakdown).is_not(None), _IS_EVALUATION)
    query = select(Run).where(Run.task_id == task_id, has_names)
    for run in session.exec(query).all() if example_ids else ():
        run.breakdown = run.breakdown and run.breakdown.without_examples(example_ids)
        run.evaluation = run.evaluation and run.evaluation.without_examples(example_ids)


def sum_unspent_tokens(session: Session, *, other_than: str) -> int:
    """Return what the running runs may still spend, except the run with the id `other_than`."""
    query = select(Run.budget_tokens, Run.usage).where(
        Run.state == RunState.RUNNING, Run.id != other_than
    )
    return sum(max(limit - usage.get("tokens", 0), 0) for limit, usage in session.exec(query))
