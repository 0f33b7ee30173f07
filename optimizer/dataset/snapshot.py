"""Everything that a run reads from the database, at one point in time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from sqlmodel import Session

from core.errors import RunError
from core.prompt.served_version import ServedVersion
from core.protocol.chat_request import ChatRequest
from optimizer.dataset.case_builder import CaseBuilder
from optimizer.dataset.conversations import ConversationIndex
from optimizer.dataset.row_sampling import ExampleSample, load_example_sample, sample_within_bytes
from optimizer.dataset.task_type import TaskType, infer_task_type
from optimizer.dataset.traffic_profile import TrafficProfile, infer_traffic_profile
from store import (
    completions,
    evaluation_files,
    examples,
    label_requests,
    output_diffs,
    runs,
    tasks,
    versions,
)
from store.evaluation_files import FileRow
from store.label_requests import LabelRequestRow
from store.tables import Completion, Example, OutputDiff, Run, Task

MAX_RECENT_COMPLETIONS = 1000
_MAX_NEGATIVE_COMPLETIONS = 200
_MAX_RECENT_BYTES, _MAX_NEGATIVE_BYTES = 12_000_000, 4_000_000


@dataclass(frozen=True, kw_only=True)
class RunSnapshot:
    run: Run
    task: Task
    traffic: TrafficProfile
    task_type: TaskType
    examples: ExampleSample
    conversations: ConversationIndex
    new_conversation_keys: Mapping[int, str]
    """By example id, for the examples that have none yet. The run must store them first."""
    input_fingerprints: set[str]
    """Of all the task's examples."""
    requested_fingerprints: set[str]
    """Of the examples whose label a run requested."""
    recent_completions: Sequence[Completion]
    is_log_sampled: bool
    """`recent_completions` is a random sample of the newest, because their requests are long."""
    negative_completions: Sequence[Completion]
    """Those with a low score and no correction."""
    label_requests: Sequence[LabelRequestRow]
    output_diffs: Sequence[tuple[OutputDiff, Example]]
    active_version: ServedVersion | None
    predecessor: ServedVersion | None
    rolled_back_versions: Sequence[ServedVersion]
    drift_window_start: float
    """Only labels after this time are evidence of drift in the active version."""
    rejected_finalist_count: int
    served_number: int | None
    """The version that is served for the run's model. It is the baseline, unless it is tested."""
    requested_versions: Mapping[int, ServedVersion]
    """By number, the versions that the run is to test or to evaluate."""
    file_rows: Sequence[FileRow]

    def create_case_builder(self, model: str) -> CaseBuilder:
        return CaseBuilder(
            self.task, self.traffic, model, self.conversations, self.new_conversation_keys
        )


def load_snapshot(session: Session, run: Run) -> RunSnapshot:
    task = tasks.get_task(session, run.task_id)
    traffic = infer_traffic_profile(session, task)
    served_number = versions.get_served_number(session, task, run.model)
    active = versions.find_version(session, task.id, served_number)
    predecessor = versions.find_predecessor(session, task.id, served_number)
    if active and active.number == run.candidate_version:
        active = predecessor
    numbers = run.evaluation.all_versions if run.evaluation else {run.candidate_version}
    requested = [versions.get_version(session, task.id, number) for number in numbers if number]
    if revoked := next((version for version in requested if version.is_revoked), None):
        raise RunError(f"Version {revoked.number} is withdrawn.")
    # A server that has only imported a version knows no other model.
    model = run.model or traffic.model or next((row.model for row in requested), None)
    if model is None and run.evaluation and run.evaluation.models:
        model = run.evaluation.models[0]
    traffic = replace(traffic, model=model)
    file_rows = evaluation_files.load_rows(session, run.id)
    drift_window_start = max(task.activated_at, runs.get_last_retained_time(session, task))
    sample = load_example_sample(
        session,
        task.id,
        traffic.borrowed_byte_count,
        drift_since=drift_window_start if active else None,
    )
    conversations, new_conversation_keys = index_conversations(traffic, sample.rows)
    recent_sizes = completions.get_completed_sizes(session, task.id, MAX_RECENT_COMPLETIONS)
    recent_ids = sample_within_bytes(recent_sizes, _MAX_RECENT_BYTES)
    negative_ids = sample_within_bytes(
        completions.get_negative_feedback_sizes(session, task.id, _MAX_NEGATIVE_COMPLETIONS),
        _MAX_NEGATIVE_BYTES,
    )
    return RunSnapshot(
        run=run,
        task=task,
        traffic=traffic,
        task_type=infer_task_type(session, task, traffic, file_rows),
        examples=sample,
        conversations=conversations,
        new_conversation_keys=new_conversation_keys,
        input_fingerprints=examples.get_input_fingerprints(session, task.id),
        requested_fingerprints=label_requests.get_answered_fingerprints(session, task.id),
        recent_completions=completions.list_by_stored_ids(session, recent_ids),
        is_log_sampled=len(recent_ids) < len(recent_sizes),
        negative_completions=completions.list_by_stored_ids(session, negative_ids),
        label_requests=label_requests.list_by_run(session, run),
        output_diffs=output_diffs.list_by_run(session, run.id),
        active_version=active.to_served_version() if active else None,
        predecessor=predecessor.to_served_version() if predecessor else None,
        rolled_back_versions=[
            version.to_served_version() for version in versions.list_rolled_back(session, task.id)
        ],
        drift_window_start=drift_window_start,
        served_number=served_number,
        requested_versions={version.number: version.to_served_version() for version in requested},
        file_rows=file_rows,
        rejected_finalist_count=runs.count_rejected_finalists(session, task.id),
    )


def index_conversations(
    traffic: TrafficProfile, newest_examples: Sequence[Example]
) -> tuple[ConversationIndex, dict[int, str]]:
    """Return the index, and a key for each example that has none."""
    rows = [(example, ChatRequest.parse(example.request)) for example in reversed(newest_examples)]
    index = ConversationIndex(
        traffic.user_template,
        [*traffic.scanned_requests, *(request for _, request in rows)],
        [(request, row.conversation_key) for row, request in rows if row.conversation_key],
        [
            (row.episode_id, row.conversation_key)
            for row, _ in rows
            if row.episode_id and row.conversation_key
        ],
    )
    if traffic.template is None:
        # The run will fail, and a later one will know the template that the keys depend on.
        return index, {}
    return index, {
        row.id: index.assign_key(request, row.episode_id)
        for row, request in rows
        if not row.conversation_key
    }
