"""The state machine of runs. Only `transition_run` changes a run's state."""

import secrets
import time
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from sqlmodel import Session

from core import ids
from core.errors import ConflictError, InvalidRequestError, describe_validation_error
from core.redactable_text import RedactableText
from core.settings import OptimizerSettings
from optimizer.lifecycle.daily_quota import DailyQuota
from optimizer.lifecycle.notifications import notify_run_result
from optimizer.lifecycle.run_queue import enqueue_run
from optimizer.methods import get_methods, validate_method_name
from store import audit, evaluation_files, label_requests, runs, tasks, versions
from store.audit import OPTIMIZER_ACTOR_NAME, AuditActor
from store.database import Database
from store.evaluations import Evaluation
from store.run_state import AWAITING_STATES, UNFINISHED_STATES, RunKind, RunState, RunTrigger
from store.tables import Run, Task

MAX_TOKENS = 10**15
MAX_TIME_LIMIT_SECONDS = 7 * 24 * 3600
_MAX_ATTEMPTS = 5
# A search that reaches its time limit still has a result, but an evaluation fails.
_EVALUATION_TIME_FACTOR = 10

# A state that is not a key here is final.
TRANSITIONS: dict[RunState, set[RunState]] = {
    RunState.QUEUED: {RunState.RUNNING, RunState.FAILED, RunState.CANCELLED},
    # From RUNNING to RUNNING is a takeover by another worker.
    RunState.RUNNING: set(RunState) - {RunState.QUEUED},
    RunState.STOPPING: {RunState.CANCELLED},
    RunState.AWAITING_LABELS: {
        RunState.QUEUED,
        RunState.PROPOSED,
        RunState.REJECTED,
        RunState.CANCELLED,
    },
    RunState.AWAITING_AB_TEST: {RunState.PROMOTED, RunState.PROPOSED, RunState.REJECTED},
}
_KIND_BY_TRIGGER = {
    RunTrigger.DRIFT_CHECK: RunKind.DRIFT_CHECK,
    RunTrigger.TASK_CHANGE: RunKind.REVALIDATION,
}


class RunRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    method: Annotated[str, AfterValidator(validate_method_name)] | None = None
    budget_tokens: int | None = Field(None, ge=1, le=MAX_TOKENS)
    time_limit_seconds: float | None = Field(None, gt=0, le=MAX_TIME_LIMIT_SECONDS)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    params: dict[str, Any] | None = None
    model: str | None = Field(None, min_length=1, max_length=500)
    version: int | None = Field(None, ge=1, lt=2**31)


def transition_run(
    session: Session, run: Run, state: RunState, reason: RedactableText | str | None = None
) -> None:
    """Move `run` to `state`, and apply the side effects of the old and the new state."""
    if state not in TRANSITIONS.get(run.state, ()):
        raise ValueError(f"Run {run.id} cannot change from {run.state} to {state}.")
    task = tasks.get_task(session, run.task_id)
    if run.state is RunState.AWAITING_AB_TEST:
        task.ab_test_version = None
        actor = AuditActor(
            OPTIMIZER_ACTOR_NAME, str(reason) if state is RunState.REJECTED else None
        )
        audit.add_entry(session, actor, task.id, "trial-ended", version=run.version)
    if state is RunState.QUEUED:
        run.kind, run.attempts = RunKind.LABEL_RESOLUTION, 0
        enqueue_run(session, run)
    elif state is RunState.RUNNING:
        run.attempts += 1
    elif state is not RunState.AWAITING_LABELS:
        label_requests.delete_by_run(session, run.id)
        evaluation_files.delete_rows(session, run.id)
    is_failed_revalidation = run.trigger is RunTrigger.TASK_CHANGE and (run.state, state) == (
        RunState.RUNNING,
        RunState.REJECTED,
    )
    if state is RunState.ROLLED_BACK or is_failed_revalidation:
        mark_run_due(task)
    run.state = state
    if reason is not None:
        run.reason, run.progress, run.finished_at = RedactableText(reason), None, time.time()
        notify_run_result(session, run, run.reason)


def mark_run_due(task: Task) -> None:
    """Let the scheduler start a search without waiting for new labels."""
    task.needs_run = True


def create_run(
    session: Session,
    task: Task,
    request: RunRequest,
    settings: OptimizerSettings,
    trigger: RunTrigger,
) -> Run:
    method_name = request.method or task.method
    if (method := get_methods().get(method_name)) is None:
        raise ConflictError(
            f"The method {method_name!r} of task {task.id!r} is not installed. "
            f"Installed methods: {', '.join(get_methods())}."
        )
    try:
        params = method.params_type.model_validate(request.params or {})
    except ValidationError as error:
        message = describe_validation_error(error, method.params_type, within="params")
        raise InvalidRequestError(message, param="params") from None
    if task.paused:
        raise ConflictError(f"Task {task.id!r} is paused. Set paused to false to allow runs.")
    if request.version:
        versions.get_unrevoked_version(session, task.id, request.version)
    active = versions.find_active_scope(session, task)
    task_model = task.model or (active.model if active else None)
    other = runs.find_unfinished(session, task.id)
    if other and trigger is RunTrigger.REQUEST and _is_waiting_scheduled_search(other):
        transition_run(session, other, RunState.CANCELLED, "Superseded by a requested run.")
        session.flush()
    elif other:
        raise ConflictError(f"Run {other.id} is still {other.state}. Wait for it, or cancel it.")
    if trigger is not RunTrigger.DRIFT_CHECK:
        close_pending_proposal(session, task.id, "Superseded by a later run.")
    run = Run(
        id=ids.generate_id(ids.RUN_PREFIX),
        task_id=task.id,
        kind=_KIND_BY_TRIGGER.get(trigger, RunKind.SEARCH),
        trigger=trigger,
        method=method_name,
        params=params.model_dump(),
        seed=secrets.randbits(31) if request.seed is None else request.seed,
        budget_tokens=request.budget_tokens or task.budget_tokens or settings.budget_tokens,
        time_limit_seconds=request.time_limit_seconds or settings.time_limit_seconds,
        label_changes=task.label_changes,
        model=None if request.model == task_model else request.model,
        candidate_version=request.version,
    )
    # The run's method and budget are now fixed, so any later change needs another search.
    task.needs_run &= run.kind is not RunKind.SEARCH or bool(run.model or request.version)
    session.add(run)
    enqueue_run(session, run)
    return run


def create_evaluation(
    session: Session,
    task: Task,
    evaluation: Evaluation,
    budget_tokens: int | None,
    time_limit_seconds: float | None,
    settings: OptimizerSettings,
) -> Run:
    result_count = len(evaluation.versions) * max(len(evaluation.models), 1)
    run = Run(
        id=ids.generate_id(ids.EVALUATION_PREFIX),
        task_id=task.id,
        kind=RunKind.EVALUATION,
        trigger=RunTrigger.REQUEST,
        method="",
        params={},
        seed=0,
        budget_tokens=budget_tokens
        or result_count * (task.budget_tokens or settings.budget_tokens),
        time_limit_seconds=time_limit_seconds
        or result_count * _EVALUATION_TIME_FACTOR * settings.time_limit_seconds,
        label_changes=task.label_changes,
        evaluation=evaluation,
    )
    session.add(run)
    enqueue_run(session, run)
    return run


def _is_waiting_scheduled_search(run: Run) -> bool:
    is_scheduled_search = run.kind is RunKind.SEARCH and run.trigger is not RunTrigger.REQUEST
    return is_scheduled_search and run.state is RunState.QUEUED


def claim_run(session: Session, run_id: str, settings: OptimizerSettings) -> Run | None:
    """Start an attempt of the run. Return None if it has ended, or if it must fail instead."""
    run = session.get(Run, run_id)
    if run is None or run.state not in UNFINISHED_STATES:
        return None
    reserved_tokens = runs.sum_unspent_tokens(session, other_than=run.id)
    remaining_tokens = DailyQuota.load(session, settings).remaining_tokens
    available_tokens = max(remaining_tokens - reserved_tokens, 0) + run.usage.get("tokens", 0)
    if run.attempts >= _MAX_ATTEMPTS or not available_tokens:
        reason = (
            f"The worker stopped during this run {run.attempts} times."
            if run.attempts >= _MAX_ATTEMPTS
            else "The runs of the last 24 hours have spent daily_budget_tokens, or hold the rest."
        )
        transition_run(session, run, RunState.FAILED, reason)
        return None
    if available_tokens < run.budget_tokens:
        run.budget_tokens = available_tokens
        run.notes = [
            RedactableText(f"Only {available_tokens} tokens were left of daily_budget_tokens.")
        ]
    transition_run(session, run, RunState.RUNNING)
    if run.kind is not RunKind.LABEL_RESOLUTION:
        run.label_changes = tasks.get_task(session, run.task_id).label_changes
    return run


def cancel_run(session: Session, run: Run, reason: str = "Cancelled on request.") -> bool:
    """Cancel an unfinished run, or drop its pending proposal. Return False if it has neither."""
    if run.state in UNFINISHED_STATES:
        state = RunState.STOPPING if run.state is RunState.RUNNING else RunState.CANCELLED
        transition_run(session, run, state, reason)
    elif run.state in AWAITING_STATES:
        drop_proposal(session, run, "The proposal was dropped on request.")
    else:
        return False
    return True


def cancel_and_reschedule_run(session: Session, task: Task, reason: str) -> None:
    """Cancel the task's unfinished run, if it has one, and make another run due."""
    if run := runs.find_unfinished(session, task.id):
        cancel_run(session, run, reason)
        mark_run_due(task)


def cancel_abandoned_runs(database: Database, stopped_before: float) -> None:
    """End the stopping runs whose worker died before it could."""
    with database.read() as session:
        task_ids = [run.task_id for run in runs.list_stopping(session, stopped_before)]
    for task_id in task_ids:
        with database.write([task_id]) as session:
            for run in runs.list_stopping(session, stopped_before):
                if run.task_id == task_id:
                    transition_run(session, run, RunState.CANCELLED)


def drop_proposal(session: Session, run: Run, reason: str) -> None:
    # A rollback whose labels never came did not validate the active version, so it is not RETAINED.
    state = RunState.REJECTED if run.rollback_of_version is None else RunState.CANCELLED
    transition_run(session, run, state, reason)


def close_pending_proposal(session: Session, task_id: str, reason: str) -> None:
    if run := runs.find_pending_proposal(session, task_id):
        drop_proposal(session, run, reason)


def is_awaiting_approval(session: Session, run: Run) -> bool:
    """Return whether the operator can still approve the version that `run` proposed."""
    is_proposal = run.state in (RunState.PROPOSED, *AWAITING_STATES)
    return is_proposal and versions.is_awaiting_approval(session, run.task_id, run.version)
