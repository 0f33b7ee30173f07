"""Lists, searches and edits a task's examples."""

from dataclasses import dataclass

from sqlmodel import Session

from core.errors import ConflictError
from core.protocol.chat_request import ChatRequest
from core.text.normalization import compute_digest
from optimizer.services.context import ServiceContext
from optimizer.services.example_editor import ExampleEditor
from optimizer.services.label_checks import LabelRules, TypedLabel, load_label_rules
from optimizer.services.schemas.base import ListResponse
from optimizer.services.schemas.examples import (
    ExampleResponse,
    UpdateExampleRequest,
)
from store import audit, examples, row_search, tasks, versions
from store.audit import AuditActor
from store.pagination import PageRequest
from store.row_search import ExampleFilter, SearchPage
from store.tables import Example, Task


@dataclass(frozen=True)
class ExampleSearch:
    page: SearchPage[ExampleResponse]
    example_count: int
    """The number of all of the task's examples."""


@dataclass(frozen=True)
class ExampleReport:
    example: ExampleResponse
    request: ChatRequest
    rules: LabelRules
    digest: str
    """It changes with the example's output or sharing, to detect a concurrent edit."""
    quoting_versions: list[int]
    """The served versions whose block quotes the example or was derived from it."""


def list_examples(
    context: ServiceContext, task_id: str, page_request: PageRequest, *, only_excluded: bool
) -> ListResponse[ExampleResponse]:
    with context.database.read() as session:
        task = tasks.get_task(session, task_id)
        page = examples.list_page(session, task_id, page_request, only_excluded=only_excluded)
        return ListResponse[ExampleResponse].from_page(
            page, lambda example: ExampleResponse.from_example(example, task)
        )


def search_examples(
    context: ServiceContext, task_id: str, text: str, row_filter: ExampleFilter, start: int | None
) -> ExampleSearch:
    with context.database.read() as session:
        task = tasks.get_task(session, task_id)
        page = row_search.search_examples(session, task, text, row_filter, start)
        rows = [ExampleResponse.from_example(example, task) for example in page.rows]
        return ExampleSearch(SearchPage(rows, page.next_start), task.example_count)


def get_example_report(context: ServiceContext, task_id: str, example_id: int) -> ExampleReport:
    with context.database.read() as session:
        task = tasks.get_task(session, task_id)
        example = examples.get_example(session, task_id, example_id)
        request = ChatRequest.parse(example.request)
        return ExampleReport(
            example=ExampleResponse.from_example(example, task),
            request=request,
            rules=load_label_rules(session, task, request),
            digest=_compute_example_digest(example, task),
            quoting_versions=_find_quoting_versions(session, task, example_id),
        )


def correct_example(
    context: ServiceContext,
    task_id: str,
    example_id: int,
    label: TypedLabel,
    actor: AuditActor,
    *,
    expected_digest: str,
) -> ExampleResponse:
    """Check `label` against the task's classes, schema or tools, and store it as the output."""
    with context.database.read() as session:
        task = tasks.get_task(session, task_id)
        example = examples.get_example(session, task_id, example_id)
        rules = load_label_rules(session, task, ChatRequest.parse(example.request))
    request = UpdateExampleRequest(output=rules.validate_label(label, example.output))
    return update_example(
        context, task_id, example_id, request, actor, expected_digest=expected_digest
    )


def update_example(
    context: ServiceContext,
    task_id: str,
    example_id: int,
    request: UpdateExampleRequest,
    actor: AuditActor,
    *,
    expected_digest: str | None = None,
) -> ExampleResponse:
    """Apply `request`. Editing or unsharing the example stops it from being served."""
    with context.open_transaction() as session:
        task = tasks.get_task(session, task_id)
        example = examples.get_example(session, task_id, example_id)
        if expected_digest not in (None, _compute_example_digest(example, task)):
            raise ConflictError(
                f"Label {example_id} was changed after the page was loaded. Nothing was saved."
            )
        output = request.output or example.output
        is_edited = output != example.output
        task.label_changes += is_edited
        editor = ExampleEditor(session, task)
        if editor.update_example(example, output, request.shareable):
            details = {"id": example.id, "edited": is_edited, "shareable": example.shareable}
            audit.add_entry(session, actor, task_id, "example-changed", **details)
        example.teacher = example.teacher if request.output is None else None
        example.from_positive_feedback &= request.output is None
        editor.propagate_changes(actor)
        return ExampleResponse.from_example(example, task)


def _compute_example_digest(example: Example, task: Task) -> str:
    return compute_digest(f"{example.is_shareable(task)} {example.output}".encode())


def _find_quoting_versions(session: Session, task: Task, example_id: int) -> list[int]:
    numbers = [task.active_version or 0, *versions.get_numbers_by_model(session, task).values()]
    return [
        version.number
        for version in versions.list_by_numbers(session, task.id, numbers)
        if example_id in version.block.source_example_ids
    ]
