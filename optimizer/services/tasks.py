"""Reads tasks and changes their settings."""

import time
from collections.abc import Sequence
from typing import Any

from sqlmodel import Session

from core.errors import ConflictError, InvalidRequestError, RunError
from core.settings import Settings
from optimizer.dataset import traffic_profile
from optimizer.dataset.case_builder import CaseBuilder
from optimizer.dataset.label_validation import LabelValidator
from optimizer.dataset.privacy_notices import list_privacy_notices
from optimizer.dataset.row_sampling import load_example_sample
from optimizer.dataset.snapshot import index_conversations
from optimizer.dataset.task_spec import TaskSpec
from optimizer.dataset.task_type import TaskType, infer_task_type
from optimizer.lifecycle import ab_tests, scheduler
from optimizer.lifecycle.activation import switch_model
from optimizer.lifecycle.daily_quota import DailyQuota
from optimizer.lifecycle.revocation import remove_examples_from_versions
from optimizer.lifecycle.runs import cancel_and_reschedule_run, mark_run_due
from optimizer.scorers import JUDGE_SCORER_NAME, list_scorer_names
from optimizer.services.context import ServiceContext
from optimizer.services.schemas.base import ListResponse
from optimizer.services.schemas.tasks import (
    LiveComparisonResponse,
    TaskDetailResponse,
    TaskResponse,
    UpdateTaskRequest,
)
from optimizer.stats.sequential_test import SequentialTest
from store import audit, examples, runs, tasks, versions
from store.audit import AuditActor
from store.pagination import PageRequest
from store.run_state import RunState
from store.tables import Task

# Scores from before a change to one of these settings are not comparable with later ones.
_TRAFFIC_SPLIT_SETTINGS = {"trial_share", "holdout_share", "paused", "pinned"}
# A change to one of these settings changes what a search can find, or how it is judged.
_SEARCH_SETTINGS = {
    "model",
    "instruction",
    "classes",
    "scorer",
    "rubric",
    "method",
    "teacher",
    "share_examples",
    "budget_tokens",
    "max_block_tokens",
    "fair_labels",
}
# These may quote a user's text, which the audit log must not hold.
_TEXT_SETTINGS = ("instruction", "classes", "rubric")
_MAX_NOTICE_EXAMPLES, _MAX_NOTICE_BYTES = 1000, 4_000_000


def list_tasks(
    context: ServiceContext, task_prefix: str, page_request: PageRequest
) -> ListResponse[TaskResponse]:
    with context.database.read() as session:
        page = tasks.list_page(session, task_prefix, page_request)
        summaries = summarize_tasks(session, context.settings, page.rows)
        return ListResponse[TaskResponse].from_page(page, lambda task: summaries[task.id])


def summarize_tasks(
    session: Session, settings: Settings, rows: Sequence[Task]
) -> dict[str, TaskResponse]:
    """Return each of `rows` as a list shows it, by task id."""
    quota = DailyQuota.load(session, settings.optimizer)
    gains = _get_active_gains(session, [task.id for task in rows])
    return {
        task.id: TaskResponse.from_task(
            task,
            gains.get(task.id),
            _get_blocking_reason(session, task, quota, task.lacks_template),
        )
        for task in rows
    }


def get_task(context: ServiceContext, task_id: str) -> TaskDetailResponse:
    """Return the task with the values inferred from traffic, which are too costly for a list."""
    with context.database.read() as session:
        task = tasks.get_task(session, task_id)
        profile = traffic_profile.infer_traffic_profile(session, task)
        quota = DailyQuota.load(session, context.settings.optimizer)
        task_type = infer_task_type(session, task, profile)
        summary = TaskResponse.from_task(
            task,
            _get_active_gains(session, [task_id]).get(task_id),
            _get_blocking_reason(session, task, quota, profile.template is None),
        )
        summary.model = profile.model
        summary.instruction = profile.instruction if profile.template else None
        summary.scorer = task_type.scorer if task_type.is_scorer_trusted else None
        if not task_type.is_scorer_trusted:
            summary.blocking_reason = "A scorer. " + task_type.scorer_reason
        return TaskDetailResponse(
            **dict(summary),
            active_versions=versions.get_numbers_by_model(session, task),
            scorer_reason=task_type.scorer_reason,
            recommendations=runs.get_latest_recommendations(session, task_id),
            privacy_notices=_predict_privacy_notices(
                session, context.settings, task, profile, task_type
            ),
            excluded_example_count=examples.count_excluded(session, task_id),
            ab_test=_summarize_ab_test(session, task),
            live_gain=_summarize_holdout(session, task),
        )


def update_task(
    context: ServiceContext,
    task_id: str,
    request: UpdateTaskRequest,
    actor: AuditActor,
    *,
    expected: UpdateTaskRequest | None = None,
) -> TaskDetailResponse:
    """Apply the settings in `request`, creating the task if it does not exist.

    Raise `ConflictError` if a setting in `expected` has neither that value nor the requested one.
    """
    if request.scorer is not None:
        scorer_names = list_scorer_names(context.settings)
        if request.scorer not in scorer_names:
            raise InvalidRequestError(
                f"scorer must be one of: {', '.join(scorer_names)}.", param="scorer"
            )
    with context.open_transaction() as session:
        if expected and expected.model_fields_set:
            _require_settings(tasks.get_task(session, task_id), expected, request)
        task = tasks.get_or_create_task(session, task_id)
        changes = _apply_settings(task, request)
        if task.rubric and task.scorer not in (None, JUDGE_SCORER_NAME):
            raise InvalidRequestError(
                f"With a rubric, scorer must be null or 'judge', not {task.scorer!r}.",
                param="scorer" if "scorer" in changes else "rubric",
            )
        if changes:
            _propagate_changes(session, task, changes, actor)
    return get_task(context, task_id)


def get_default_setting(field_name: str) -> Any:
    """Return the default of the setting that is `field_name` in `UpdateTaskRequest`."""
    return Task.model_fields[field_name].default


def _resolve_settings(request: UpdateTaskRequest) -> dict[str, Any]:
    """Return the request's settings by field name, with the default for each that it resets."""
    return {
        field_name: get_default_setting(field_name) if value in (None, []) else value
        for field_name, value in request.model_dump(exclude_unset=True).items()
    }


def _get_public_name(field_name: str) -> str:
    return UpdateTaskRequest.model_fields[field_name].alias or field_name


def _require_settings(task: Task, expected: UpdateTaskRequest, request: UpdateTaskRequest) -> None:
    requested_values = _resolve_settings(request)
    for field_name, expected_value in _resolve_settings(expected).items():
        allowed_values = expected_value, requested_values[field_name]
        if _split_words(getattr(task, field_name)) not in map(_split_words, allowed_values):
            name = _get_public_name(field_name)
            raise ConflictError(
                f"{name} was changed after the page was loaded. Nothing was saved.", param=name
            )


def _split_words(value: object) -> object:
    """Return text as its words, since an HTML form does not preserve whitespace exactly."""
    text = " ".join(value) if isinstance(value, list) else value
    return text.split() if isinstance(text, str) else text


def _apply_settings(task: Task, request: UpdateTaskRequest) -> dict[str, Any]:
    """Write the request's settings to `task`, and return the changed values by public name."""
    changes = {}
    for field_name, value in _resolve_settings(request).items():
        if value != getattr(task, field_name):
            setattr(task, field_name, value)
            changes[_get_public_name(field_name)] = value
    return changes


def _propagate_changes(
    session: Session, task: Task, changes: dict[str, Any], actor: AuditActor
) -> None:
    """Audit the changed settings, and apply their effects on versions, runs and A/B tests."""
    details = changes | {name: "…" for name in _TEXT_SETTINGS if changes.get(name)}
    audit.add_entry(session, actor, task.id, "settings-changed", **details)
    if changes.get("share_examples") is False:
        remove_examples_from_versions(
            session, task, examples.get_unmarked_ids(session, task.id), actor
        )
    if changes.get("model"):
        switch_model(session, task, task.model, actor)
    if changes.get("paused"):
        cancel_and_reschedule_run(session, task, "The task was paused.")
    if changes.keys() & _SEARCH_SETTINGS:
        mark_run_due(task)
    if changes.keys() & _TRAFFIC_SPLIT_SETTINGS:
        task.split_changed_at = time.time()


def _predict_privacy_notices(
    session: Session,
    settings: Settings,
    task: Task,
    profile: traffic_profile.TrafficProfile,
    task_type: TaskType,
) -> list[str]:
    """Return the privacy notes that a run on the newest examples would have."""
    if profile.template is None:
        return []
    sample = load_example_sample(
        session,
        task.id,
        profile.borrowed_byte_count,
        max_count=_MAX_NOTICE_EXAMPLES,
        max_bytes=_MAX_NOTICE_BYTES,
    )
    validator = LabelValidator(profile, sample.rows, task_type.is_classification)
    conversations, new_keys = index_conversations(profile, sample.rows)
    builder = CaseBuilder(task, profile, profile.model or "", conversations, new_keys)
    split = builder.split_examples(sample, validator)
    try:
        spec = TaskSpec.from_training_cases(
            task, profile, split.training, task_type.is_classification
        )
    except RunError:
        # A run fails for the same reason, and reports it.
        return []
    if sample.unread_count:
        # A run reads more examples, among which a name that is rare here may be common.
        spec = spec.without_rare_names()
    return list_privacy_notices(settings, spec, task.method, task_type.scorer)


def _summarize_ab_test(session: Session, task: Task) -> LiveComparisonResponse | None:
    run = runs.find_pending_proposal(session, task.id)
    if run is None or run.state is not RunState.AWAITING_AB_TEST:
        return None
    summary = ab_tests.load_ab_test(session, task, run).summarize()
    return LiveComparisonResponse(version=run.version, **summary)


def _summarize_holdout(session: Session, task: Task) -> LiveComparisonResponse | None:
    if not task.holdout_fraction or not task.active_version:
        return None
    return LiveComparisonResponse(
        **SequentialTest(*ab_tests.load_holdout_scores(session, task)).summarize()
    )


def _get_active_gains(session: Session, task_ids: list[str]) -> dict[str, float | None]:
    """Return the gain of each task's active version, by task id, where it was validated."""
    evidence_by_task = versions.get_active_evidence(session, task_ids)
    return {task_id: evidence.gain for task_id, evidence in evidence_by_task.items()}


def _get_blocking_reason(
    session: Session, task: Task, quota: DailyQuota, lacks_template: bool
) -> str:
    if blocking_reason := scheduler.get_blocking_reason(session, task, quota):
        return blocking_reason
    return traffic_profile.TEMPLATE_REQUIREMENT if lacks_template else scheduler.WAITING_FOR_TICK
