"""Reports what an operator needs to know about a task: its effect, its reach and its next step."""

from collections import Counter
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal

from sqlmodel import Session

from core.prompt.skip_reason import SkipReason
from optimizer.methods import get_methods
from optimizer.scorers import list_scorer_names
from optimizer.services import previews
from optimizer.services import tasks as task_service
from optimizer.services.context import ServiceContext
from optimizer.services.run_reports import RunHistory, RunSummary, load_run_history, summarize_runs
from optimizer.services.schemas.audit import AuditEntryResponse
from optimizer.services.schemas.tasks import TaskDetailResponse, TaskResponse, UpdateTaskRequest
from optimizer.services.schemas.versions import VersionResponse
from optimizer.services.version_states import VersionSummary, summarize_versions
from store import audit, completions, runs, tasks, versions
from store.pagination import Page, PageRequest
from store.run_state import RunState
from store.tables import Task

TaskOrder = Literal["attention", "name", "labels", "newest"]

TASKS_PER_PAGE = 50
_MAX_COVERAGE_REQUESTS = 100
_MAX_RECENT_ROWS = 5
_MIN_COVERAGE_FRACTION = 0.5
_INTENDED_SKIP_REASONS = (SkipReason.HOLDOUT, SkipReason.BYPASSED)


class Attention(StrEnum):
    """Why a task needs its operator, in order of priority."""

    LABELS = "needs labels"
    APPROVAL = "awaits approval"
    FAILURE = "run failed"


@dataclass(frozen=True)
class Coverage:
    """The newest logged requests since the active version last changed."""

    request_count: int
    served_count: int
    skip_counts: list[tuple[str, int]]
    """The requests without a block by skip reason, the commonest first."""

    @property
    def served_fraction(self) -> float | None:
        return self.served_count / self.request_count if self.request_count else None

    @property
    def is_low(self) -> bool:
        """Whether most requests got no block, apart from those that were meant to get none."""
        counts = [
            count for reason, count in self.skip_counts if reason not in _INTENDED_SKIP_REASONS
        ]
        return self.served_count < _MIN_COVERAGE_FRACTION * (self.served_count + sum(counts))


@dataclass(frozen=True)
class TaskListItem:
    task: TaskResponse
    attention: Attention | None
    coverage: Coverage | None


@dataclass(frozen=True)
class TaskList:
    items: list[TaskListItem]
    match_count: int


@dataclass(frozen=True)
class TaskOverview:
    task: TaskDetailResponse
    coverage: Coverage
    active_version: VersionResponse | None
    messages: list[dict[str, Any]]
    """The active version as the model sees it."""
    versions: list[VersionSummary]
    """The newest versions, the served ones and the proposed one."""
    run_history: RunHistory
    proposal: RunSummary | None
    """The run that awaits labels, an A/B test or approval."""


@dataclass(frozen=True)
class SettingsReport:
    values: dict[str, Any]
    """The stored settings, by their field names in `UpdateTaskRequest`."""
    defaults: dict[str, Any]
    """What applies if a setting is reset: its default, or the value inferred from traffic."""
    choices: dict[str, list[str]]
    scorer_reason: str
    changes: Page[AuditEntryResponse]


def search_tasks(
    context: ServiceContext, task_prefix: str, text: str, order: TaskOrder, offset: int
) -> TaskList:
    with context.database.read() as session:
        attention_by_task = _load_attention(session)
        priorities = {attention: index for index, attention in enumerate([*Attention, None])}

        def get_sort_key(row: tuple[str, int, float]) -> tuple[float, str]:
            task_id, example_count, created_at = row
            keys = {"name": 0, "labels": -example_count, "newest": -created_at}
            return keys.get(order, priorities[attention_by_task.get(task_id)]), task_id.lower()

        matches = sorted(tasks.list_by_name(session, task_prefix, text), key=get_sort_key)
        task_ids = [row[0] for row in matches[offset : offset + TASKS_PER_PAGE]]
        rows = sorted(tasks.list_by_ids(session, task_ids), key=lambda row: task_ids.index(row.id))
        summaries = task_service.summarize_tasks(session, context.settings, rows)
        items = [
            TaskListItem(
                summaries[task.id],
                attention_by_task.get(task.id),
                _load_coverage(session, task) if task.active_version else None,
            )
            for task in rows
        ]
        return TaskList(items, len(matches))


def get_task_overview(context: ServiceContext, task_id: str) -> TaskOverview:
    detail = task_service.get_task(context, task_id)
    number = detail.active_version
    messages = previews.get_version_messages(context, task_id, number).messages if number else []
    with context.database.read() as session:
        task = tasks.get_task(session, task_id)
        history = load_run_history(session, task, PageRequest(_MAX_RECENT_ROWS))
        proposal = history.pending_proposal
        if not proposal and (
            run_id := runs.get_ids_awaiting_approval(session, task_id).get(task_id)
        ):
            (proposal,) = summarize_runs(session, task, [runs.get_run(session, task_id, run_id)])
        listed_numbers = [
            *versions.list_latest_numbers(session, task_id, None, _MAX_RECENT_ROWS),
            *detail.active_versions.values(),
            number,
            proposal.run.version if proposal else None,
        ]
        active = versions.find_version(session, task_id, number)
        return TaskOverview(
            task=detail,
            coverage=_load_coverage(session, task),
            active_version=VersionResponse.from_version(active, task) if active else None,
            messages=messages,
            versions=list(summarize_versions(session, task, listed_numbers).values()),
            run_history=history,
            proposal=proposal,
        )


def get_settings_report(
    context: ServiceContext, task_id: str, page_request: PageRequest
) -> SettingsReport:
    detail = task_service.get_task(context, task_id)
    with context.database.read() as session:
        task = tasks.get_task(session, task_id)
        page = audit.list_page(session, task_id, "", page_request)
        changes = Page(list(map(AuditEntryResponse.from_entry, page.rows)), page.has_more)
    values = {name: getattr(task, name) for name in UpdateTaskRequest.model_fields}
    defaults = {
        name: getattr(detail, name, None)
        if value is None
        else task_service.get_default_setting(name)
        for name, value in values.items()
    }
    defaults["budget_tokens"] = context.settings.optimizer.budget_tokens
    choices = {"scorer": list_scorer_names(context.settings), "method": list(get_methods())}
    return SettingsReport(values, defaults, choices, detail.scorer_reason, changes)


def _load_attention(session: Session) -> dict[str, Attention]:
    awaiting_ids = [
        run.task_id
        for run in runs.list_pending_proposals(session)
        if run.state is RunState.AWAITING_LABELS
    ]
    failed_ids = runs.get_task_ids_by_latest_state(session, RunState.FAILED)
    return (
        dict.fromkeys(failed_ids, Attention.FAILURE)
        | dict.fromkeys(runs.get_ids_awaiting_approval(session), Attention.APPROVAL)
        | dict.fromkeys(awaiting_ids, Attention.LABELS)
    )


def _load_coverage(session: Session, task: Task) -> Coverage:
    outcomes = completions.list_recent_outcomes(
        session, task.id, task.activated_at, _MAX_COVERAGE_REQUESTS
    )
    if task.active_version:
        # These were imported, or arrived before their relay had polled the activation.
        outcomes = [
            (number, reason)
            for number, reason in outcomes
            if number or reason not in (None, SkipReason.NO_ACTIVE_VERSION)
        ]
    skip_counts = Counter(
        reason or SkipReason.NO_ACTIVE_VERSION.value for number, reason in outcomes if not number
    )
    return Coverage(len(outcomes), len(outcomes) - skip_counts.total(), skip_counts.most_common())
