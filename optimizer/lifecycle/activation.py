"""The only code that changes a task's active version, so that every change is audited."""

import time

from sqlmodel import Session

from core.errors import ConflictError
from optimizer.lifecycle.notifications import notify_version_change
from optimizer.lifecycle.runs import drop_proposal, transition_run
from store import audit, runs, tasks, versions
from store.audit import AuditActor
from store.run_state import RunState
from store.tables import Run, Task, Version


def activate_version(
    session: Session,
    task: Task,
    number: int | None,
    actor: AuditActor,
    *,
    is_rollback: bool = False,
    model: str | None = None,
) -> None:
    """Serve version `number`, or no block for None.

    With `model`, or for a version of another model than the task's setting, only that model's
    version changes. Activating an older version of the same model is a rollback: no run promotes
    the deactivated block again.
    """
    version = None if number is None else versions.get_version(session, task.id, number)
    if version and version.is_revoked:
        raise ConflictError(
            f"Version {number} is withdrawn: it quotes an example that is no longer shareable."
        )
    # A predecessor that an earlier release recorded may be for another model.
    must_replace_active = is_rollback and not model
    if (
        not must_replace_active
        and version
        and version.model
        and task.model not in (None, version.model)
    ):
        model = version.model
    active = versions.find_version(session, task.id, task.active_version)
    if active and model == active.model:
        model = None
    others = {row.model: row for row in versions.list_active_for_models(session, task.id)}
    new_model = model or (version.model if version else None)
    is_model_change = active and active.model and new_model not in (None, active.model)
    is_same_model = must_replace_active or not (model or is_model_change)
    previous = (active or others.get(new_model)) if is_same_model else others.get(new_model)
    # No block, and a hand-written one, apply to every model. A rollback concerns only one.
    displaced = (
        others.values() if new_model is None and not is_rollback else [others.get(new_model)]
    )
    for other in filter(None, displaced):
        other.is_active_for_model = False
        tasks.bump_revision(task)
        if new_model is None:
            action = "promoted" if version else "rolled-back"
            _record_model_change(session, task, version, other, actor, action)
    if previous is not version:
        is_rollback = _link_versions(previous, version, is_rollback=is_rollback)
    action = "rolled-back" if is_rollback else "promoted"
    if model:
        _set_model_version(session, task, version, previous, actor, action)
    elif number != task.active_version:
        if active and not is_same_model:
            active.is_active_for_model = True
        set_active_version(session, task, number, actor, action)


def _link_versions(previous: Version | None, version: Version | None, *, is_rollback: bool) -> bool:
    """Record that `version` replaces `previous`, and return whether that is a rollback."""
    if previous and (is_rollback or not version or version.number < previous.number):
        previous.rolled_back = is_rollback = True
    if version:
        version.rolled_back = False
        if not is_rollback:
            version.predecessor_number = previous.number if previous else None
    return is_rollback


def _set_model_version(
    session: Session,
    task: Task,
    version: Version | None,
    previous: Version | None,
    actor: AuditActor,
    action: str,
) -> None:
    if version:
        version.is_active_for_model = True
    tasks.bump_revision(task)
    if version is not previous:
        _record_model_change(session, task, version, previous, actor, action)
        if (proposal := runs.find_pending_proposal(session, task.id)) and proposal.model:
            _close_proposal(session, proposal, version.number if version else None)


def _record_model_change(
    session: Session,
    task: Task,
    version: Version | None,
    previous: Version | None,
    actor: AuditActor,
    action: str,
) -> None:
    before, after = (row.number if row else None for row in (previous, version))
    audit.add_entry(session, actor, task.id, action, before=before, after=after, other_model=True)
    model = next(row.model for row in (previous, version) if row)
    notify_version_change(session, actor, task.id, action, before, after, model)


def roll_back_version(
    session: Session, task: Task, actor: AuditActor, model: str | None = None
) -> None:
    if (number := versions.get_served_number(session, task, model)) is None:
        scope = f" for {model!r}" if model else ""
        raise ConflictError(
            f"Task {task.id!r} serves no version{scope}, so there is none to roll back."
        )
    if model and number == task.active_version:
        if versions.get_version(session, task.id, number).model is None:
            raise ConflictError(
                f"Version {number} is served for every model, not only for {model!r}. "
                "Roll it back without `model`."
            )
        model = None
    predecessor = versions.find_predecessor(session, task.id, number)
    # A hand-written version is for every model, so one model's rollback cannot restore it.
    target = predecessor.number if predecessor and (predecessor.model or not model) else None
    activate_version(session, task, target, actor, is_rollback=True, model=model)


def switch_model(session: Session, task: Task, model: str | None, actor: AuditActor) -> bool:
    """Make the version that is served for `model` the task's `active_version`, if it has one."""
    number = versions.get_served_number(session, task, model)
    if number in (None, task.active_version):
        return False
    activate_version(session, task, number, actor)
    return True


def set_active_version(
    session: Session, task: Task, number: int | None, actor: AuditActor, action: str
) -> None:
    """Record the change as `action`, and close any proposal that was tested against the old one."""
    audit.add_entry(session, actor, task.id, action, before=task.active_version, after=number)
    notify_version_change(session, actor, task.id, action, task.active_version, number)
    task.active_version, task.activated_at = number, time.time()
    if proposal := runs.find_pending_proposal(session, task.id):
        _close_proposal(session, proposal, number)


def _close_proposal(session: Session, proposal: Run, served_number: int | None) -> None:
    if proposal.version == served_number:
        transition_run(session, proposal, RunState.PROPOSED)
    else:
        drop_proposal(session, proposal, "The active version changed.")
