"""Creates the runs that are due, and explains what the other tasks are waiting for."""

import logging
import math
import time
from collections import Counter
from contextlib import suppress

from sqlmodel import Session

from core.errors import ConflictError
from core.prompt.skip_reason import MISMATCH_REASONS, SkipReason
from core.protocol.chat_request import ChatRequest
from core.settings import OptimizerSettings
from core.text.counts import format_count
from core.text.normalization import compute_digest
from optimizer.dataset.pattern_inference import COMMON_FRACTION
from optimizer.dataset.snapshot import MAX_RECENT_COMPLETIONS
from optimizer.dataset.traffic_profile import MIN_REQUESTS, TrafficProfile, infer_traffic_profile
from optimizer.lifecycle.daily_quota import DailyQuota
from optimizer.lifecycle.proposals import describe_requirement, is_ready_to_resolve
from optimizer.lifecycle.runs import RunRequest, create_run, is_awaiting_approval
from optimizer.lifecycle.teacher_labels import TARGET_LABEL_COUNT, count_unlabelled_inputs
from store import completions, examples, label_requests, runs, tasks, usage, versions
from store.database import DATABASE_ERRORS, Database
from store.run_state import UNFINISHED_STATES, RunState, RunTrigger
from store.tables import Run, Task

WAITING_FOR_TICK = "The scheduler's next tick, which starts a run."
_MIN_NEW_LABEL_FRACTION = 0.1
_LABELS_PER_DRIFT_CHECK = 100
_RECENT_REQUEST_COUNT = 1000
_RETRY_SECONDS = 3600
_MAX_TEACHER_RETRY_HOURS = 24
# After this, a proposal that nobody has attended to no longer blocks new searches.
_PROPOSAL_TIMEOUT_SECONDS = 7 * 24 * 3600
# Requests arrive without anyone's effort, so their count alone would start runs continually.
_RUBRIC_SEARCH_INTERVAL_SECONDS = 7 * 24 * 3600
_PRIORITY_WINDOW_SECONDS = 30 * 24 * 3600

logger = logging.getLogger(__name__)


def get_blocking_reason(session: Session, task: Task, quota: DailyQuota) -> str | None:
    """Return what the task's next search waits for, apart from a request template."""
    settings = quota.settings
    if task.paused:
        return "Its setting paused to be turned off."
    if unfinished := runs.find_unfinished(session, task.id):
        return f"Run {unfinished.id} to end. It is {unfinished.state}."
    if (proposal := runs.find_pending_proposal(session, task.id)) and _blocks_scheduling(
        session, task, proposal
    ):
        return describe_requirement(session, task, proposal)
    reason = _describe_missing_labels(session, task, settings)
    if task.teacher:
        teacher_reason = _describe_teacher_requirement(session, task, settings)
        if teacher_reason is None or task.example_count < settings.min_labels:
            reason = teacher_reason
    if reason and task.rubric:
        reason = _describe_rubric_wait(session, task, settings)
    return reason or quota.get_blocking_reason(task)


def _describe_rubric_wait(session: Session, task: Task, settings: OptimizerSettings) -> str | None:
    """Return what a search on logged requests waits for: twice as many as the last one had."""
    search = None if task.needs_run else runs.find_latest_search(session, task.id)
    if search and search.state is RunState.FAILED:
        if retry_wait := _describe_retry_wait(search):
            return retry_wait
        search = None
    since = search.created_at if search else 0
    known_count = completions.count_completed_before(
        session, task.id, since, MAX_RECENT_COMPLETIONS
    )
    required_count = max(settings.min_labels, known_count)
    new_count = len(completions.list_completed_ids(session, task.id, since, required_count))
    if new_count < required_count:
        missing_requests = format_count(required_count - new_count, "more request")
        return f"{missing_requests} to score with the rubric, or labels."
    is_recent = time.time() < since + _RUBRIC_SEARCH_INTERVAL_SECONDS
    if is_recent and known_count == MAX_RECENT_COMPLETIONS:
        return "A week to pass since the last run, or labels."
    return None


def _describe_missing_labels(
    session: Session, task: Task, settings: OptimizerSettings
) -> str | None:
    if (label_count := task.example_count) < settings.min_labels:
        missing_labels = format_count(settings.min_labels - label_count, "more label")
        return f"{missing_labels}. It has {label_count}."
    if task.needs_run or (search := runs.find_latest_search(session, task.id)) is None:
        return None
    required_count = max(settings.min_new_labels, math.ceil(label_count * _MIN_NEW_LABEL_FRACTION))
    missing_count = required_count - (task.label_changes - search.label_changes)
    if is_proposal_open := is_awaiting_approval(session, search):
        # The labels that a proposal requested must not start a search that competes with it.
        missing_count += label_requests.count_answers_since(session, task.id, search.created_at)
    if missing_count > 0 and search.state is not RunState.FAILED:
        new_labels = f"{format_count(missing_count, 'new label')} since the last run."
        if is_proposal_open:
            return f"A decision on the proposed version {search.version}, or {new_labels}"
        return new_labels
    return _describe_retry_wait(search) if missing_count > 0 else None


def _describe_retry_wait(failed_search: Run) -> str | None:
    if time.time() < (failed_search.finished_at or 0) + _RETRY_SECONDS:
        return f"A retry, an hour after the last run failed. {failed_search.reason}"
    return None


def _describe_teacher_requirement(
    session: Session, task: Task, settings: OptimizerSettings
) -> str | None:
    """Return what the teacher's next labelling waits for, or None if it is due."""
    known_count = examples.count_by_teacher(session, task.id, str(task.teacher))
    if known_count >= TARGET_LABEL_COUNT:
        return f"More labels. The teacher has given its {TARGET_LABEL_COUNT}."
    search = None if task.needs_run else runs.find_latest_search(session, task.id)
    since = 0.0
    if search:
        has_failed = search.state is RunState.FAILED
        # If the teacher adds no label, each search repeats the last one, so back off.
        repeat_count = runs.count_searches(session, task.id, search.label_changes) - 1
        hours = 1 if has_failed else min(2**repeat_count, _MAX_TEACHER_RETRY_HOURS)
        is_retry = has_failed or repeat_count or not known_count
        if is_retry and time.time() < (search.finished_at or 0) + hours * _RETRY_SECONDS:
            return f"A retry of the teacher's labelling, within {hours} h. {search.reason}"
        # The requests that a failed run did not label still count.
        since = 0 if has_failed else search.created_at
    # Each search then has about twice the labels of the one before it.
    required_count = max(settings.min_labels, known_count)
    missing_count = required_count - count_unlabelled_inputs(session, task, since, required_count)
    if not missing_count:
        return None
    missing_requests = format_count(missing_count, "more request")
    return f"{missing_requests} with new inputs for the teacher to label, or labels."


def _find_unserved_model(session: Session, task: Task) -> str | None:
    """Return another model with much of the task's traffic, if a search for it is due."""
    skipped_ids = completions.list_recent_skipped_ids(
        session, task.id, _RECENT_REQUEST_COUNT, SkipReason.MODEL_MISMATCH
    )
    if len(skipped_ids) < MIN_REQUESTS:
        return None
    rows = completions.list_by_stored_ids(session, skipped_ids[:MIN_REQUESTS])
    models = Counter(ChatRequest.parse(row.request).model for row in rows if row.request)
    handled_models = {"", task.teacher, task.model, *versions.get_numbers_by_model(session, task)}
    for model, count in models.most_common():
        if count >= MIN_REQUESTS / 4 and model not in handled_models:
            latest = runs.find_latest_for_model(session, task.id, model)
            new_count = task.label_changes - latest.label_changes if latest else math.inf
            if new_count >= max(MIN_REQUESTS, task.example_count * _MIN_NEW_LABEL_FRACTION):
                return model
    return None


def create_due_runs(database: Database, settings: OptimizerSettings) -> None:
    with database.read() as session:
        quota = DailyQuota.load(session, settings)
        # If the quota is short, the tasks that have used the least go first.
        used_tokens = usage.sum_tokens_by_task(
            session, since=time.time() - _PRIORITY_WINDOW_SECONDS
        )
        task_ids = tasks.list_schedulable_ids(session, settings.min_labels)
    for task_id in sorted(task_ids, key=lambda task_id: used_tokens.get(task_id, 0)):
        try:
            if not _schedule_task(database, task_id, quota):
                return
        except DATABASE_ERRORS:
            raise
        except Exception:
            logger.exception("Skipping task %s, so that it does not block the others", task_id)


def _schedule_task(database: Database, task_id: str, quota: DailyQuota) -> bool:
    """Create a run for the task if one is due. Return False once the quota is all reserved."""
    with database.read() as session:
        task, latest_run_id = session.get(Task, task_id), runs.find_latest_id(session, task_id)
        if task is None:
            return True
        trigger, other_model = _find_trigger(session, task, quota), None
        if trigger is None and _can_search_for_other_model(session, task, quota):
            other_model = _find_unserved_model(session, task)
        if not (trigger := RunTrigger.SCHEDULE if other_model else trigger):
            return True
        traffic = infer_traffic_profile(session, task)
        can_detect_change = traffic.template and not other_model
        change_digest = _find_new_change(session, task, traffic) if can_detect_change else None
    with database.write() as session:
        # The inference above is too slow for the write lock, so check that nothing has changed.
        task = session.get(Task, task_id)
        if task is None or task.paused or runs.find_latest_id(session, task_id) != latest_run_id:
            return True
        task.lacks_template = traffic.template is None
        if task.lacks_template or (trigger is RunTrigger.TASK_CHANGE and not change_digest):
            return True
        settings, reserved_tokens = quota.settings, runs.sum_reserved_tokens(session)
        if DailyQuota.load(session, settings).get_blocking_reason(task, reserved_tokens):
            return False
        with suppress(ConflictError):
            trigger = RunTrigger.TASK_CHANGE if change_digest else trigger
            create_run(session, task, RunRequest(model=other_model), settings, trigger)
            task.revalidated_change = change_digest or task.revalidated_change
    return True


def _find_trigger(session: Session, task: Task, quota: DailyQuota) -> RunTrigger | None:
    if get_blocking_reason(session, task, quota) is None:
        return RunTrigger.SCHEDULE
    latest = runs.find_latest(session, task.id)
    if not latest or latest.state in UNFINISHED_STATES or quota.get_blocking_reason(task):
        return None
    if (scope := versions.find_active_scope(session, task)) is None:
        return None
    if task.model not in (None, scope.model) or _has_mismatched_traffic(session, task):
        return RunTrigger.TASK_CHANGE
    has_new_labels = task.label_changes - latest.label_changes >= _LABELS_PER_DRIFT_CHECK
    proposal = runs.find_pending_proposal(session, task.id)
    is_rollback_pending = proposal and proposal.rollback_of_version
    is_due = has_new_labels and not task.pinned and not is_rollback_pending
    return RunTrigger.DRIFT_CHECK if is_due else None


def _can_search_for_other_model(session: Session, task: Task, quota: DailyQuota) -> bool:
    return bool(task.active_version) and not (
        task.pinned
        or task.example_count < quota.settings.min_labels
        or runs.find_unfinished(session, task.id)
        or runs.find_pending_proposal(session, task.id)
        or quota.get_blocking_reason(task)
    )


def _has_mismatched_traffic(session: Session, task: Task) -> bool:
    reasons = completions.list_recent_skip_reasons(session, task.id, MIN_REQUESTS)
    # Requests to the teacher are expected until the application switches to the task's model.
    mismatches = (SkipReason.TEMPLATE_MISMATCH,) if task.teacher else MISMATCH_REASONS
    return sum(reason in mismatches for reason in reasons) >= COMMON_FRACTION * MIN_REQUESTS


def _find_new_change(session: Session, task: Task, traffic: TrafficProfile) -> str | None:
    """Return a digest of how traffic has left the active version's scope, unless it had a run."""
    if (scope := versions.find_active_scope(session, task)) is None:
        return None
    matches_template = (
        not traffic.reference_request
        or scope.template.matches_request(traffic.reference_request)
        or not _has_mismatched_traffic(session, task)
    )
    if matches_template and traffic.model in (None, scope.model):
        return None
    # A pattern with placeholders is inferred slightly differently each time, so it is left out.
    template = traffic.require_template()
    patterns = template.system_pattern, template.user_pattern
    stable_parts = not matches_template and [template.fields, *(p for p in patterns if len(p) == 1)]
    change_digest = compute_digest(f"{task.active_version} {traffic.model} {stable_parts}".encode())
    return None if change_digest == task.revalidated_change else change_digest


def _blocks_scheduling(session: Session, task: Task, proposal: Run) -> bool:
    is_testing = (
        proposal.state is RunState.AWAITING_AB_TEST
        and task.ab_test_fraction > 0
        and not task.pinned
    )
    if task.needs_run:
        # A due search replaces a proposal, unless that is about to be decided.
        return is_testing or is_ready_to_resolve(session, proposal)
    return is_testing or time.time() < (proposal.finished_at or 0) + _PROPOSAL_TIMEOUT_SECONDS
