"""Creates, lists and activates versions."""

from core.errors import ConflictError
from optimizer.lifecycle import activation
from optimizer.lifecycle.runs import drop_proposal, is_awaiting_approval
from optimizer.services.context import ServiceContext
from optimizer.services.schemas.base import ListResponse
from optimizer.services.schemas.versions import (
    ActiveVersionResponse,
    CreateVersionRequest,
    VersionResponse,
)
from store import audit, runs, tasks, versions
from store.audit import AuditActor
from store.pagination import PageRequest
from store.run_state import AWAITING_STATES
from store.tables import Task


def list_versions(
    context: ServiceContext, task_id: str, page_request: PageRequest
) -> ListResponse[VersionResponse]:
    with context.database.read() as session:
        task = tasks.get_task(session, task_id)
        page = versions.list_page(session, task_id, page_request)
        return ListResponse[VersionResponse].from_page(
            page, lambda version: VersionResponse.from_version(version, task)
        )


def create_version(
    context: ServiceContext,
    task_id: str,
    request: CreateVersionRequest,
    actor: AuditActor,
    *,
    expected_version: int | None,
) -> VersionResponse:
    with context.open_transaction() as session:
        task = tasks.get_or_create_task(session, task_id)
        _require_active_version(task, expected_version)
        version = versions.add_version(session, task_id, request.to_block())
        audit.add_entry(session, actor, task_id, "version-added", version=version.number)
        if request.activate:
            activation.activate_version(session, task, version.number, actor)
        return VersionResponse.from_version(version, task)


def activate_version(
    context: ServiceContext,
    task_id: str,
    number: int | None,
    actor: AuditActor,
    *,
    expected_version: int | None,
    proposing_run_id: str | None = None,
) -> ActiveVersionResponse:
    """Serve version `number`, or no block if it is None.

    With `proposing_run_id`, raise `ConflictError` unless that run still awaits approval.
    """
    with context.open_transaction() as session:
        task = tasks.get_task(session, task_id)
        _require_active_version(task, expected_version)
        run = runs.get_run(session, task_id, proposing_run_id) if proposing_run_id else None
        if run and not is_awaiting_approval(session, run):
            raise ConflictError(f"Run {run.id} no longer proposes version {number}.")
        activation.activate_version(session, task, number, actor)
    return ActiveVersionResponse(task_id=task_id, active_version=task.active_version)


def decline_proposal(context: ServiceContext, task_id: str, run_id: str, actor: AuditActor) -> None:
    """Close the run's proposal. As after a rollback, no run promotes its block again."""
    with context.open_transaction() as session:
        run = runs.get_run(session, task_id, run_id)
        if run.version is None or not is_awaiting_approval(session, run):
            raise ConflictError(f"Run {run.id} no longer proposes a version.")
        versions.get_version(session, task_id, run.version).rolled_back = True
        if run.state in AWAITING_STATES:
            drop_proposal(session, run, "The proposal was declined.")
        audit.add_entry(session, actor, task_id, "version-declined", version=run.version)


def roll_back_version(
    context: ServiceContext,
    task_id: str,
    actor: AuditActor,
    *,
    expected_version: int | None,
    model: str | None = None,
    expected_model_version: int | None = None,
) -> ActiveVersionResponse:
    """Raise `ConflictError` if `expected_model_version` is set and is not served for `model`."""
    with context.open_transaction() as session:
        task = tasks.get_task(session, task_id)
        _require_active_version(task, expected_version)
        if expected_model_version not in (None, versions.get_served_number(session, task, model)):
            raise ConflictError(
                f"Version {expected_model_version} is no longer served. Nothing was changed."
            )
        activation.roll_back_version(session, task, actor, model)
    return ActiveVersionResponse(task_id=task_id, active_version=task.active_version)


def _require_active_version(task: Task, expected_version: int | None) -> None:
    """Raise `ConflictError` unless `expected_version` is active or None. 0 stands for no block."""
    if expected_version not in (None, task.active_version or 0):
        served = f"version {task.active_version}" if task.active_version else "no block"
        raise ConflictError(
            f"expected_version is {expected_version}, but task {task.id!r} now serves {served}. "
            "Nothing was changed.",
            param="expected_version",
        )
