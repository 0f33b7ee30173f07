"""Selects the next completion for an operator to label, and stores or retracts that label."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from sqlmodel import Session

from core.errors import ConflictError
from core.protocol.chat_request import ChatRequest
from core.protocol.chat_response import strip_thinking
from optimizer.dataset.row_sampling import take_within_bytes
from optimizer.lifecycle.revocation import remove_examples_from_versions
from optimizer.services import feedback
from optimizer.services.completions import LoggedStep, convert_to_step
from optimizer.services.context import ServiceContext
from optimizer.services.feedback_rules import compute_label_digest
from optimizer.services.label_checks import LabelRules, TypedLabel, load_label_rules
from optimizer.services.labels import list_example_digests
from optimizer.services.run_reports import RunSummary, summarize_runs
from optimizer.services.schemas.completions import FeedbackRequest, FeedbackResponse, parse_input
from optimizer.services.schemas.runs import LabelRequestResponse
from store import audit, completions, examples, label_requests, runs, tasks
from store.audit import AuditActor
from store.tables import Completion, Example, Run

_MAX_WINDOW_ROWS, _MAX_WINDOW_BYTES = 500, 8_000_000


@dataclass(frozen=True)
class LabellingCursor:
    skipped_request_count: int = 0
    """The number of the proposal's open label requests that were skipped."""
    window_start_id: str = ""
    """The newest completion that is considered. It keeps new traffic from shifting the queue."""
    last_skipped_id: str = ""
    run_id: str = ""
    """The run whose label requests were shown, so that its decision can be shown too."""


class SavedLabel(NamedTuple):
    completion_id: str
    input: str | None
    output: str
    digest: str


@dataclass(frozen=True)
class LabellingItem:
    step: LoggedStep
    output: str
    """The logged output, without thinking."""
    label_request: LabelRequestResponse | None
    label_digest: str
    rules: LabelRules


@dataclass(frozen=True)
class LabellingState:
    item: LabellingItem | None
    cursor: LabellingCursor
    skip_cursor: LabellingCursor
    example_count: int
    open_request_count: int
    """The number of label requests that have no label yet."""
    waiting_count: int
    """The number of distinct requests without a label, apart from the skipped ones."""
    skipped_count: int
    window_size: int
    """The number of logged requests that the counts are from."""
    older_start_id: str | None
    saved_label: SavedLabel | None
    requesting_run: RunSummary | None


def get_labelling_state(
    context: ServiceContext,
    task_id: str,
    cursor: LabellingCursor,
    *,
    completion_id: str | None,
    saved_id: str | None,
) -> LabellingState:
    """Return the completion `completion_id`, or else the next one, with label requests first."""
    with context.database.read() as session:
        task = tasks.get_task(session, task_id)
        proposal = runs.find_pending_proposal(session, task_id)
        request_rows = label_requests.list_by_run(session, proposal) if proposal else []
        open_rows = [row for row in request_rows if row.label is None]
        window, older_start_id = _load_window(session, task_id, cursor.window_start_id)
        requested_ids = {row.completion.id for row in open_rows}
        queue = _filter_unlabelled(session, task_id, window, requested_ids)
        remaining_rows = open_rows[cursor.skipped_request_count :]
        skipped_id = cursor.last_skipped_id
        remaining = [row for row in queue if not skipped_id or row.id < skipped_id]
        cursor = replace(
            cursor,
            window_start_id=window[0].id if window else "",
            run_id=proposal.id if proposal and open_rows else cursor.run_id,
        )
        completion, label_request, skip_cursor = None, None, cursor
        if completion_id:
            completion = completions.get_completion(session, task_id, completion_id)
        elif remaining_rows:
            completion = remaining_rows[0].completion
            label_request = LabelRequestResponse.from_row(remaining_rows[0])
            skip_cursor = replace(cursor, skipped_request_count=cursor.skipped_request_count + 1)
        elif remaining:
            completion = remaining[0]
            skip_cursor = replace(cursor, last_skipped_id=completion.id)
        item = None
        if completion:
            step = convert_to_step(completion)
            item = LabellingItem(
                step=step,
                output=_get_logged_output(completion),
                label_request=label_request,
                label_digest=compute_label_digest(session, completion),
                rules=load_label_rules(session, task, step.request),
            )
        run = session.get(Run, cursor.run_id) if cursor.run_id and not open_rows else None
        waiting_count = len(remaining_rows) + len(remaining)
        return LabellingState(
            item=item,
            cursor=cursor,
            skip_cursor=skip_cursor,
            example_count=task.example_count,
            open_request_count=len(open_rows),
            waiting_count=waiting_count,
            skipped_count=len(open_rows) + len(queue) - waiting_count,
            window_size=len(window),
            older_start_id=older_start_id,
            saved_label=_load_saved_label(session, task_id, saved_id) if saved_id else None,
            requesting_run=summarize_runs(session, task, [run])[0]
            if run and run.task_id == task_id
            else None,
        )


def save_label(
    context: ServiceContext,
    sender: feedback.FeedbackSender,
    task_id: str,
    completion_id: str,
    label: TypedLabel,
    *,
    expected_digest: str | None,
) -> FeedbackResponse:
    """Check `label` against the task's classes, schema or tools, and store it as feedback."""
    with context.database.read() as session:
        completion = completions.get_completion(session, task_id, completion_id)
        request = ChatRequest.parse(completion.request) if completion.request else None
        rules = load_label_rules(session, tasks.get_task(session, task_id), request)
    output = rules.validate_label(
        label, _get_logged_output(completion), is_original_truncated=completion.is_truncated
    )
    requests = [FeedbackRequest(completion_id=completion_id, output=output)]
    return feedback.store_feedback(
        context, sender, requests, expected_label_digest=expected_digest
    )[0]


def retract_label(
    context: ServiceContext,
    task_id: str,
    completion_id: str,
    actor: AuditActor,
    *,
    expected_digest: str,
) -> None:
    """Delete the completion's label and the example that it added, but keep the completion."""
    with context.open_transaction() as session:
        task = tasks.get_task(session, task_id)
        completion = completions.get_completion(session, task_id, completion_id)
        example = _find_example(session, completion)
        if not example or compute_label_digest(session, completion) != expected_digest:
            raise ConflictError("The label was changed after it was saved. Nothing was undone.")
        completion.label = None
        remove_examples_from_versions(session, task, {example.id}, actor)
        audit.add_entry(session, actor, task_id, "label-retracted", id=example.id)
        examples.delete_by_ids(session, task, [example.id])


def _load_window(
    session: Session, task_id: str, start_id: str
) -> tuple[list[Completion], str | None]:
    """Return a bounded range of completions from `start_id` down, and the next range's start."""
    sizes = completions.list_newest_sizes(session, task_id, start_id, _MAX_WINDOW_ROWS + 1)
    row_ids = take_within_bytes(list(sizes)[:_MAX_WINDOW_ROWS], sizes, _MAX_WINDOW_BYTES)
    older_ids = list(sizes)[list(sizes).index(row_ids[-1]) + 1 if row_ids else _MAX_WINDOW_ROWS :]
    return completions.list_by_stored_ids(session, row_ids), next(iter(older_ids), None)


def _filter_unlabelled(
    session: Session, task_id: str, window: list[Completion], requested_ids: set[str]
) -> list[Completion]:
    """Return the newest completion of each distinct request without an example or label request."""
    rows_by_digest: dict[str, tuple[Completion, list[str]]] = {}
    excluded_digests = set()
    for row in window:
        if row.request and row.status == "completed":
            digests = list_example_digests(ChatRequest.parse(row.request))
            rows_by_digest.setdefault(digests[0], (row, digests))
            if row.label is not None or row.id in requested_ids:
                excluded_digests.add(digests[0])
    all_digests = [digest for _, digests in rows_by_digest.values() for digest in digests]
    excluded_digests |= examples.filter_labelled_digests(session, task_id, all_digests)
    return [row for row, digests in rows_by_digest.values() if excluded_digests.isdisjoint(digests)]


def _load_saved_label(session: Session, task_id: str, completion_id: str) -> SavedLabel | None:
    completion = completions.get_by_ids(session, [completion_id]).get(completion_id)
    if completion is None or completion.task_id != task_id or completion.label is None:
        return None
    digest = compute_label_digest(session, completion)
    return SavedLabel(completion_id, parse_input(completion), completion.label, digest)


def _find_example(session: Session, completion: Completion) -> Example | None:
    """Return the example that has the label of `completion` and came from it."""
    digest = ChatRequest.parse(completion.request).messages_digest if completion.request else ""
    example = examples.get_by_messages_digests(session, completion.task_id, [digest]).get(digest)
    source = completion.public_id, completion.label
    return example if example and (example.completion_id, example.output) == source else None


def _get_logged_output(completion: Completion) -> str:
    return strip_thinking(completion.outputs[0]) if completion.outputs else ""
