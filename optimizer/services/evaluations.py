"""Starts, reads and cancels evaluations."""

from sqlmodel import Session

from core.errors import ConflictError, NotFoundError, TooLargeError
from core.redactable_text import RedactableText, UntrustedText
from optimizer.lifecycle import runs as run_lifecycle
from optimizer.services.context import ServiceContext
from optimizer.services.schemas.base import ListResponse
from optimizer.services.schemas.evaluations import EvaluationRequest, EvaluationResponse
from optimizer.services.uploads import LabelFile, check_against_task
from store import audit, evaluation_files, runs, tasks, versions
from store.audit import AuditActor
from store.evaluation_files import FileRow
from store.evaluations import Evaluation
from store.pagination import PageRequest
from store.tables import Run, Task

_MAX_FILE_ROWS, _MAX_FILE_BYTES = 20_000, 40_000_000


def start_evaluation(
    context: ServiceContext,
    task_id: str,
    request: EvaluationRequest,
    actor: AuditActor,
    label_file: LabelFile | None = None,
) -> EvaluationResponse:
    """Queue an evaluation on `label_file`, or else on the examples and a rubric's requests."""
    rows, warnings = _convert_file(context, task_id, label_file) if label_file else ([], [])
    with context.open_transaction() as session:
        task = tasks.get_task(session, task_id)
        if not rows and not task.example_count and not task.rubric:
            raise ConflictError(
                f"Task {task_id!r} has no labels. Upload some, give a file, or set a rubric."
            )
        evaluation = Evaluation(
            versions=_resolve_versions(session, task, request, task.active_version),
            versions_by_model={
                model: _resolve_versions(session, task, request, number)
                for model, number in versions.get_numbers_by_model(session, task).items()
                if model in request.models or not request.models
            },
            models=list(dict.fromkeys(request.models)),
            source="file" if rows else "requests" if task.rubric else "labels",
        )
        run = run_lifecycle.create_evaluation(
            session,
            task,
            evaluation,
            request.budget_tokens,
            request.time_limit_seconds,
            context.settings.optimizer,
        )
        run.notes = [RedactableText(UntrustedText(warning)) for warning in warnings]
        if rows:
            evaluation_files.save_rows(session, run.id, rows)
        audit.add_entry(session, actor, task_id, "evaluation-requested", evaluation=run.id)
        return EvaluationResponse.from_run(run)


def list_evaluations(
    context: ServiceContext, task_id: str, page_request: PageRequest
) -> ListResponse[EvaluationResponse]:
    with context.database.read() as session:
        tasks.get_task(session, task_id)
        page = runs.list_page(session, task_id, page_request, of_evaluations=True)
        return ListResponse[EvaluationResponse].from_page(page, EvaluationResponse.from_run)


def get_evaluation(context: ServiceContext, task_id: str, evaluation_id: str) -> EvaluationResponse:
    with context.database.read() as session:
        return EvaluationResponse.from_run(_get_run(session, task_id, evaluation_id))


def cancel_evaluation(
    context: ServiceContext, task_id: str, evaluation_id: str
) -> EvaluationResponse:
    with context.open_transaction() as session:
        run = _get_run(session, task_id, evaluation_id)
        run_lifecycle.cancel_run(session, run)
        return EvaluationResponse.from_run(run)


def _get_run(session: Session, task_id: str, evaluation_id: str) -> Run:
    run = session.get(Run, evaluation_id)
    if run is None or run.task_id != task_id or run.evaluation is None:
        raise NotFoundError(f"Task {task_id!r} has no evaluation {evaluation_id[:100]!r}.")
    return run


def _resolve_versions(
    session: Session, task: Task, request: EvaluationRequest, active_number: int | None
) -> list[int | None]:
    """Return the distinct numbers that `request` selects, with None for no block."""
    numbers: list[int | None] = []
    for selector in request.versions:
        if isinstance(selector, int):
            numbers.append(versions.get_unrevoked_version(session, task.id, selector).number)
        else:
            numbers.append(active_number if selector == "active" else None)
    return list(dict.fromkeys(numbers))


def _convert_file(
    context: ServiceContext, task_id: str, label_file: LabelFile
) -> tuple[list[FileRow], list[str]]:
    byte_count = sum(len(label.input.body) + len(label.output) for label in label_file.labels)
    if len(label_file.labels) > _MAX_FILE_ROWS or byte_count > _MAX_FILE_BYTES:
        raise TooLargeError(
            f"An evaluation's file may have {_MAX_FILE_ROWS:,} rows and "
            f"{_MAX_FILE_BYTES // 10**6} MB."
        )
    with context.database.read() as session:
        task = tasks.get_task(session, task_id)
        labels, warnings = check_against_task(session, task, label_file.labels)
    rows = [
        FileRow(
            label.input.body,
            label.output,
            label.references,
            label.input.fingerprint,
            tuple(filter(None, label.input.user_keys.values())),
        )
        for label in labels
    ]
    return rows, [*label_file.warnings, *warnings]
