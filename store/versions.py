"""Queries on versions."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from sqlalchemy import Text, cast
from sqlalchemy.orm import class_mapper, defer
from sqlmodel import Session, and_, col, func, or_, select

from core import ids
from core.errors import ConflictError, NotFoundError
from core.prompt.block import PromptBlock
from core.prompt.request_template import RequestTemplate
from store.evidence import Evidence
from store.pagination import Page, PageRequest, fetch_page
from store.tables import Task, Version
from store.tasks import has_prefix

_MAX_SCOPE_COUNT = 50


class VersionScope(NamedTuple):
    """The requests that a version was validated for."""

    model: str
    template: RequestTemplate


def find_version(session: Session, task_id: str, number: int | None) -> Version | None:
    return session.exec(select(Version).filter_by(task_id=task_id, number=number)).first()


def get_version(session: Session, task_id: str, number: int) -> Version:
    if (version := find_version(session, task_id, number)) is None:
        raise NotFoundError(f"Task {task_id!r} has no version {number}.")
    return version


def get_unrevoked_version(session: Session, task_id: str, number: int) -> Version:
    """Return the version, or raise `ConflictError` if it is revoked."""
    if (version := get_version(session, task_id, number)).is_revoked:
        raise ConflictError(f"Version {number} is withdrawn.")
    return version


def add_version(
    session: Session, task_id: str, block: PromptBlock, scope: VersionScope | None = None
) -> Version:
    """Store `block` under the next number. Without `scope` it is served to any request."""
    query = select(func.max(Version.number)).where(Version.task_id == task_id)
    version = Version(
        id=ids.generate_id(ids.VERSION_PREFIX),
        task_id=task_id,
        number=(session.exec(query).one() or 0) + 1,
        block=block,
    )
    if scope:
        version.model, version.template = scope
    session.add(version)
    return version


def list_page(session: Session, task_id: str, page_request: PageRequest) -> Page[Version]:
    query = select(Version).filter_by(task_id=task_id)
    return fetch_page(session, query, Version.number, page_request, newest_first=False)


def list_latest_numbers(
    session: Session, task_id: str, start: int | None, limit: int
) -> Sequence[int]:
    """Return the task's version numbers from `start` down."""
    query = select(Version.number).where(Version.task_id == task_id)
    query = query if start is None else query.where(Version.number <= start)
    return session.exec(query.order_by(col(Version.number).desc()).limit(limit)).all()


def list_by_numbers(session: Session, task_id: str, numbers: Iterable[int]) -> Sequence[Version]:
    """Return the versions, newest first. A version's `block` is read on first access."""
    query = select(Version).filter_by(task_id=task_id).where(col(Version.number).in_(numbers))
    query = query.options(defer(class_mapper(Version).attrs.block.class_attribute))
    return session.exec(query.order_by(col(Version.number).desc())).all()


def get_servable_ids(session: Session, task_id: str) -> dict[int, str]:
    """Return the id of each version that is not revoked, by number. It changes with the block."""
    query = select(Version.number, Version.id).filter_by(task_id=task_id, is_revoked=False)
    return dict(session.exec(query).all())


def iter_by_task(session: Session, task_id: str) -> Iterator[Version]:
    """Load the versions one at a time, since each may hold a large corpus."""
    version_ids = session.exec(select(Version.id).where(Version.task_id == task_id)).all()
    return (session.get_one(Version, version_id) for version_id in version_ids)


def list_rolled_back(session: Session, task_id: str) -> Sequence[Version]:
    return session.exec(select(Version).filter_by(task_id=task_id, rolled_back=True)).all()


def find_predecessor(session: Session, task_id: str, number: int | None) -> Version | None:
    """Return the version that version `number` replaced, if it can still be served."""
    query = select(Version.predecessor_number).filter_by(task_id=task_id, number=number)
    version = find_version(session, task_id, session.exec(query).first())
    return version if version and not version.is_revoked and not version.rolled_back else None


def get_validated_scopes(session: Session, task_id: str) -> dict[int, VersionScope]:
    """Return the scopes of the latest versions that have one, by number, newest first."""
    query = select(Version.number, col(Version.model), col(Version.template)).where(
        Version.task_id == task_id
    )
    rows = session.exec(query.order_by(col(Version.number).desc()).limit(_MAX_SCOPE_COUNT))
    return {
        number: VersionScope(model or "", template) for number, model, template in rows if template
    }


def find_active_scope(session: Session, task: Task) -> VersionScope | None:
    """Return the scope of the task's active version, or None unless it was validated."""
    return get_validated_scopes(session, task.id).get(task.active_version or 0)


def find_servable_id(session: Session, task_id: str, number: int) -> str | None:
    query = select(Version.id).filter_by(task_id=task_id, number=number)
    return session.exec(query.where(~col(Version.is_revoked))).first()


def get_active_evidence(session: Session, task_ids: Sequence[str]) -> dict[str, Evidence]:
    """Return the evidence of each task's active version, for those that were validated."""
    query = select(Task.id, col(Version.evidence)).where(col(Task.id).in_(task_ids))
    query = query.where(Version.task_id == Task.id, Version.number == Task.active_version)
    return {task_id: evidence for task_id, evidence in session.exec(query) if evidence}


IS_APPROVABLE = and_(
    Version.number > func.coalesce(Task.active_version, 0),
    ~col(Version.rolled_back),
    ~col(Version.is_revoked),
    ~col(Version.is_active_for_model),
)
"""The version is newer than its task's active one, and not revoked or rolled back."""


def is_awaiting_approval(session: Session, task_id: str, number: int | None) -> bool:
    query = select(Version.id).filter_by(task_id=task_id, number=number)
    return session.exec(query.join(Task).where(IS_APPROVABLE)).first() is not None


def find_task_ids_by_source_user(session: Session, user_key: str, task_prefix: str) -> set[str]:
    """Return the tasks that have a version whose provenance names `user_key`."""
    has_user = cast(Version.provenance, Text).contains(user_key)
    query = select(Version.task_id).where(has_user, has_prefix(Version.task_id, task_prefix))
    return set(session.exec(query))


def list_needing_refit(session: Session) -> Sequence[tuple[str, str]]:
    """Return the task id and the id of each such version, the newest first."""
    query = select(Version.task_id, Version.id).where(col(Version.needs_refit))
    return session.exec(query.order_by(col(Version.number).desc())).all()


def list_outdated_fits(
    session: Session, min_count: int, min_fraction: float
) -> Sequence[tuple[Task, str]]:
    """Return the tasks whose active version lacks this many of their labels, with its id."""
    change_count = Task.label_changes - col(Version.fitted_label_changes)
    query = select(Task, Version.id).where(
        Version.task_id == Task.id,
        Version.number == Task.active_version,
        change_count >= min_count,
        change_count >= min_fraction * col(Task.example_count),
    )
    return session.exec(query).all()


def list_active_for_models(session: Session, task_id: str) -> Sequence[Version]:
    """Return the versions that are served for other models than that of `active_version`."""
    return session.exec(select(Version).filter_by(task_id=task_id, is_active_for_model=True)).all()


def get_numbers_by_model(session: Session, task: Task) -> dict[str, int]:
    """Return the number of each served version that is for one model."""
    is_served = or_(col(Version.is_active_for_model), Version.number == task.active_version)
    query = select(col(Version.model), Version.number).where(Version.task_id == task.id, is_served)
    return {model: number for model, number in session.exec(query) if model}


def get_served_number(session: Session, task: Task, model: str | None) -> int | None:
    """Return the version for `model`, or `active_version` for None.

    An `active_version` without a model is served for every model that has no version of its own.
    """
    if model is None:
        return task.active_version
    numbers = get_numbers_by_model(session, task)
    is_for_any_model = task.active_version not in numbers.values()
    return numbers.get(model, task.active_version if is_for_any_model else None)


def list_ids_for_other_models(session: Session) -> Sequence[tuple[str, str]]:
    """Return the task id and the id of every version with `is_active_for_model`."""
    return session.exec(
        select(Version.task_id, Version.id).where(col(Version.is_active_for_model))
    ).all()
