"""Checks uploaded labels against their task, and stores them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from msgspec import structs
from sqlmodel import Session

from core.prompt.request_template import format_field
from core.protocol.chat_response import strip_thinking
from optimizer.dataset.case_builder import CaseBuilder
from optimizer.dataset.label_forms import TaskOutputs, convert_labels
from optimizer.dataset.row_sampling import limit_total_length
from optimizer.dataset.task_type import MAX_LABEL_SAMPLE_CHARACTERS
from optimizer.dataset.traffic_profile import TrafficProfile, infer_traffic_profile
from optimizer.services.context import ServiceContext
from optimizer.services.labels import Label, store_labels
from optimizer.services.schemas.examples import PreviewRowResponse, UploadResponse
from store import audit, completions, examples, versions
from store.audit import AuditActor
from store.tables import Task

_SAMPLE_COUNT = 200
_PREVIEW_ROW_COUNT, _MAX_PREVIEW_CHARACTERS = 5, 2000


@dataclass(frozen=True)
class LabelFile:
    labels: Sequence[Label]
    warnings: Sequence[str]
    columns: Mapping[str, str]
    """The column or key that was read as `input` and as `output`."""


class _DryRunRollbackError(Exception):
    """Ends a dry run's transaction without a commit."""


def upload_examples(
    context: ServiceContext,
    task_id: str,
    label_file: LabelFile,
    actor: AuditActor,
    *,
    shareable: bool | None,
    is_dry_run: bool = False,
) -> UploadResponse:
    """Store all of the labels or none. A dry run only reports what would happen."""
    with context.database.read() as session:
        task = session.get(Task, task_id) or Task(id=task_id)
        labels, warnings = check_against_task(session, task, label_file.labels)
    with (
        suppress(_DryRunRollbackError),
        context.open_transaction(task_ids=[task_id], is_bulk=True) as session,
    ):
        servable_ids = versions.get_servable_ids(session, task_id) if is_dry_run else {}
        counts = Counter[str](store_labels(session, task_id, labels, actor, shareable))
        audit.add_entry(session, actor, task_id, "uploaded", **counts, shareable=shareable)
        if is_dry_run:
            warnings += _describe_version_changes(session, task, servable_ids)
            raise _DryRunRollbackError
    response = UploadResponse(
        added_count=counts["added"],
        updated_count=counts["updated"],
        unchanged_count=counts["unchanged"],
    )
    if is_dry_run:
        response.is_dry_run, response.columns = True, dict(label_file.columns)
        response.rows = list(map(_preview_label, labels[:_PREVIEW_ROW_COUNT]))
    else:
        context.relay.record_labels(task_id, "upload", counts["added"] + counts["updated"])
    if shareable and (denied_count := sum(label.sharing == "denied" for label in labels)):
        warnings.append(
            f"{denied_count:,} rows have `shareable: false`, and were marked as private."
        )
    if warnings := [*label_file.warnings, *warnings]:
        response.warnings = warnings
    return response


def _describe_version_changes(
    session: Session, task: Task, previous_ids: Mapping[int, str]
) -> list[str]:
    """Return a warning for each version in `previous_ids` that the upload has changed."""
    current_ids = versions.get_servable_ids(session, task.id)
    return [
        f"Version {number}{', which is active,' if number == task.active_version else ''} would "
        f"{'lose demonstrations' if number in current_ids else 'be withdrawn'}: it quotes rows "
        "that this upload corrects or marks as private."
        for number, version_id in previous_ids.items()
        if current_ids.get(number) != version_id
    ]


def check_against_task(
    session: Session, task: Task, labels: Sequence[Label]
) -> tuple[list[Label], list[str]]:
    """Return `labels` in the form of the task's outputs, and warnings about any differences."""
    traffic = infer_traffic_profile(session, task)
    conversion = convert_labels(
        [label.output for label in labels], _load_task_outputs(session, task, traffic)
    )
    converted = [
        label if output is label.output else structs.replace(label, output=output)
        for label in labels
        if (output := conversion.replacements.get(label.output, label.output)) is not None
    ]
    return converted, [*conversion.warnings, *_find_unusable_rows(task, traffic, converted)]


def _load_task_outputs(session: Session, task: Task, traffic: TrafficProfile) -> TaskOutputs:
    labels = examples.iter_newest_outputs(session, task.id, _SAMPLE_COUNT)
    logged = completions.iter_newest_outputs(session, task.id, _SAMPLE_COUNT)
    request = traffic.scanned_requests[0] if traffic.scanned_requests else None
    return TaskOutputs(
        labels=list(map(strip_thinking, limit_total_length(labels, MAX_LABEL_SAMPLE_CHARACTERS))),
        logged_outputs=list(
            map(strip_thinking, limit_total_length(logged, MAX_LABEL_SAMPLE_CHARACTERS))
        ),
        declared_classes=task.classes or (),
        instruction=traffic.instruction or (request.system_text if request else ""),
        has_json_format=bool(request and "json" in format_field(request, "response_format")),
    )


def _find_unusable_rows(task: Task, traffic: TrafficProfile, labels: Sequence[Label]) -> list[str]:
    """Return a warning for each reason why runs would leave out some of a sample of `labels`."""
    if traffic.template is None:
        return []
    builder = CaseBuilder(task, traffic, traffic.model or "")
    sample = labels[:: len(labels) // _SAMPLE_COUNT + 1]
    counts = Counter(builder.check_upload(label.input.parse_request()) for label in sample)
    scale = len(labels) / len(sample)
    return [
        f"No run will use {'about ' if scale > 1 else ''}{round(count * scale):,} rows. "
        f"For each: {reason}"
        for reason, count in counts.items()
        if reason
    ]


def _preview_label(label: Label) -> PreviewRowResponse:
    return PreviewRowResponse(
        input=label.input.parse_request().input[:_MAX_PREVIEW_CHARACTERS],
        output=label.output[:_MAX_PREVIEW_CHARACTERS],
    )
