"""The tables of tasks. A change here needs a migration in migrations/versions."""

import secrets
import time
from typing import Any

from pydantic import InstanceOf
from sqlalchemy import JSON, BigInteger, Index, UniqueConstraint, event, false, text
from sqlalchemy.orm.attributes import instance_state
from sqlmodel import Field, SQLModel

from core.prompt.block import PromptBlock
from core.prompt.request_template import RequestTemplate
from core.prompt.served_version import ServedVersion
from core.redactable_text import RedactableText
from store.breakdowns import Breakdown
from store.column_types import (
    BLOCK_JSON,
    EVIDENCE_JSON,
    TEXT_JSON,
    TEXT_LIST_JSON,
    EnumValue,
    UserText,
    build_model_json,
    build_struct_json,
)
from store.evaluations import Evaluation, TeacherReport
from store.evidence import Evidence, VersionOrigin
from store.provenance import ErasureNotice, VersionProvenance
from store.run_state import RunKind, RunState, RunTrigger

# SQLite can alter only constraints that have names.
SQLModel.metadata.naming_convention = {
    "ix": "ix_%(table_name)s_%(column_0_N_name)s",
    "uq": "uq_%(table_name)s_%(column_0_N_name)s",
    "fk": "fk_%(table_name)s_%(column_0_name)s",
    "pk": "pk_%(table_name)s",
}

_IS_UNFINISHED = text("status IN ('queued', 'running') AND kind != 'evaluation'")


def _stored_as(column_name: str, **field_options: Any) -> Any:
    """Declare a field whose column keeps a released name that differs from the attribute's."""
    return Field(sa_column_kwargs={"name": column_name}, **field_options)


def _declare_flag() -> Any:
    return Field(default=False, sa_column_kwargs={"server_default": false()})


def _create_partial_index(*column_names: str) -> Index:
    """Index only the rows whose last column is not null, so that other rows cost nothing."""
    has_value = text(f"{column_names[-1]} IS NOT NULL")
    return Index(None, *column_names, sqlite_where=has_value, postgresql_where=has_value)


def _generate_revision() -> int:
    return secrets.randbits(31)


class Task(SQLModel, table=True):
    __tablename__ = "task"

    id: str = Field(primary_key=True)
    created_at: float = Field(default_factory=time.time)

    model: str | None = Field(default=None, sa_type=UserText)
    instruction: str | None = Field(default=None, sa_type=UserText)
    classes: list[str] | None = Field(default=None, sa_type=JSON(none_as_null=True))
    scorer: str | None = None
    rubric: str | None = Field(default=None, sa_type=UserText)
    method: str = "auto"
    teacher: str | None = Field(default=None, sa_type=UserText)
    share_examples: bool = False
    budget_tokens: int | None = Field(default=None, sa_type=BigInteger)
    max_block_tokens: int = 2000
    promotion: str = "auto"
    pinned: bool = False
    paused: bool = False
    assume_unbiased_labels: bool = _stored_as("fair_labels", default=False)
    ab_test_fraction: float = _stored_as("trial_share", default=0)
    holdout_fraction: float = _stored_as("holdout_share", default=0)
    log_sample_rate: float = _stored_as("log_share", default=1)
    retention_days: float = 30

    active_version: int | None = None
    activated_at: float = 0
    ab_test_version: int | None = _stored_as("trial_version", default=None)
    split_changed_at: float = _stored_as("shares_set_at", default=0)
    """When the traffic split last changed. Arms are comparable only since then."""
    example_count: int = 0
    label_changes: int = 0
    """Counts every example that was added or corrected, so that a run can tell what is new."""
    needs_run: bool = False
    """A run is due even without new labels."""
    lacks_template: bool = _stored_as("lacks_frame", default=False)
    """The scheduler's last attempt to infer a request template failed."""
    revalidated_change: str | None = _stored_as("rechecked_for", default=None)
    """A digest of the last change of model or request template that got a revalidation run."""
    revision: int = _stored_as("stamp", default_factory=_generate_revision)
    """Changes with the row, so that a relay can poll for changes with one cheap query."""


@event.listens_for(Task, "before_update")
def _update_revision(_mapper: object, _connection: object, task: Task) -> None:
    changed_names = {attr.key for attr in instance_state(task).attrs if attr.history.has_changes()}
    if changed_names - {"example_count", "label_changes"}:
        task.revision = _generate_revision()


class TaskRow(SQLModel):
    task_id: str = Field(foreign_key="task.id", ondelete="CASCADE")
    created_at: float = Field(default_factory=time.time)


class EndUserRow(TaskRow):
    user_key: str | None = None
    safety_key: str | None = None
    """Digests of the request's `user` and `safety_identifier`."""
    episode_id: str | None = Field(default=None, sa_type=UserText)
    comment: str | None = Field(default=None, sa_type=UserText)
    """What the sender of feedback wrote. It is as private as the request."""


class Completion(EndUserRow, table=True):
    __tablename__ = "completion"
    __table_args__ = (
        Index(None, "task_id", "id"),
        _create_partial_index("task_id", "reference_id"),
        _create_partial_index("task_id", "episode_id"),
        _create_partial_index("task_id", "id", "score"),
        _create_partial_index("user_key"),
        _create_partial_index("safety_key"),
    )

    id: str = Field(primary_key=True)
    response_id: str | None = None
    """The id that the caller received, if it used the Responses API."""
    reference_id: str | None = Field(default=None, sa_type=UserText)
    status: str
    version: int | None = None
    skip_reason: str | None = _stored_as("reason", default=None)
    """A `SkipReason`, if the request got no block or only part of one."""
    arm: str | None = _stored_as("side", default=None)
    assignment_key: str | None = _stored_as("unit", default=None)
    """If traffic was split: the arm, and a digest of the user or conversation assigned to it."""
    input_checksum: int | None = _stored_as("input_mark", default=None)
    """Equal for equal inputs, and rarely for others."""
    request: bytes | None = None
    """The body without our tags and without the block. None if it cannot be replayed."""
    uses_stored_history: bool = _declare_flag()
    """The backend stores the conversation. `request`, which is in chat form, cannot show that."""
    outputs: list[str] = Field(sa_type=JSON)
    is_truncated: bool = _stored_as("cut_off", default=False)
    """The output reached its token limit."""
    label: str | None = Field(default=None, sa_type=UserText)
    score: float | None = None
    has_direct_score: bool = _declare_flag()
    has_direct_comment: bool = _declare_flag()
    """Feedback on this completion gave them, so feedback on its episode does not replace them."""

    @property
    def public_id(self) -> str:
        return self.response_id or self.id


class Example(EndUserRow, table=True):
    __tablename__ = "example"
    __table_args__ = (
        UniqueConstraint("task_id", "identity"),
        Index(None, "task_id", "id"),
        Index(None, "task_id", "input_fingerprint"),
        _create_partial_index("task_id", "misfit"),
        _create_partial_index("task_id", "teacher"),
        Index(
            None,
            "task_id",
            "labelled_at",
            sqlite_where=text("was_requested = 1"),
            postgresql_where=text("was_requested"),
        ),
        _create_partial_index("user_key"),
        _create_partial_index("safety_key"),
        {"sqlite_autoincrement": True},
    )

    id: int = Field(default=None, primary_key=True)
    messages_digest: str = _stored_as("identity")
    input_fingerprint: str
    request: bytes
    """From feedback, the whole request. From an upload, only its messages."""
    output: str = Field(sa_type=UserText)
    references: list[str] = Field(default_factory=list, sa_type=JSON)
    """Other correct outputs."""
    conversation_key: str | None = None
    """Decides its half of the train/held-out split. Once set, it never changes."""
    uses_stored_history: bool = _declare_flag()
    shareable: bool = False
    is_marked_private: bool = _declare_flag()
    """The operator said that it must not be quoted, which overrides `Task.share_examples`."""
    was_requested: bool = _declare_flag()
    """A run requested the label, so it is not a random sample of the traffic."""
    completion_id: str | None = None
    """None for an upload."""
    from_positive_feedback: bool = _stored_as("praised", default=False)
    """`output` is the model's own output, which got a score of 1."""
    is_correction: bool = _stored_as("corrects", default=False)
    """`output` differs from the model's output."""
    labelled_at: float = Field(default_factory=time.time)
    exclusion_reason: str | None = _stored_as("misfit", default=None)
    """Why the latest run excluded it."""
    teacher: str | None = Field(default=None, sa_type=UserText)
    """The model that gave `output`, or None if a person did."""

    def is_shareable(self, task: Task) -> bool:
        return not self.is_marked_private and (self.shareable or task.share_examples)

    def is_shared_individually(self, task: Task) -> bool:
        """Return whether the permission covers only the text that it had when it was shared."""
        return self.shareable and not task.share_examples


class Version(TaskRow, table=True):
    __tablename__ = "version"
    __table_args__ = (UniqueConstraint("task_id", "number"),)

    id: str = Field(primary_key=True)
    """Relays cache by id, since a number is reused after its task is deleted."""
    number: int
    block: InstanceOf[PromptBlock] = _stored_as("prompt_block", sa_type=BLOCK_JSON)
    model: str | None = Field(default=None, sa_type=UserText)
    template: InstanceOf[RequestTemplate] | None = _stored_as(
        "frame", default=None, sa_type=build_struct_json(RequestTemplate)
    )
    evidence: Evidence | None = Field(default=None, sa_type=EVIDENCE_JSON)
    is_revoked: bool = _stored_as("withdrawn", default=False)
    """It depends on an example that was erased or unshared, and is never served again."""
    provenance: InstanceOf[VersionProvenance] | None = Field(
        default=None, sa_type=build_struct_json(VersionProvenance)
    )
    rolled_back: bool = False
    predecessor_number: int | None = _stored_as("replaced", default=None)
    """The version that was active before it."""
    method: str | None = None
    """The search method that made it, or None if an operator did."""
    fitted_label_changes: int | None = None
    """The task's `label_changes` at the last attempt to fit it. None if nothing in it is fitted."""
    needs_refit: bool = False
    """Its predictor was fitted on an example that has been erased."""
    is_active_for_model: bool = _declare_flag()
    """It is served for its own model, while the task's `active_version` is for another."""
    origin: VersionOrigin | None = Field(default=None, sa_type=build_model_json(VersionOrigin))

    def to_served_version(self) -> ServedVersion:
        allows_tool_results = bool(self.template and self.template.allows_tool_results)
        return ServedVersion(
            self.block, self.number, self.model, self.template, allows_tool_results
        )


class Run(TaskRow, table=True):
    __tablename__ = "run"
    __table_args__ = (
        Index(None, "task_id", "id"),
        Index(None, "finished_at"),
        Index(None, "status"),
        Index(
            "one_unfinished_run_per_task",
            "task_id",
            unique=True,
            sqlite_where=_IS_UNFINISHED,
            postgresql_where=_IS_UNFINISHED,
        ),
    )

    id: str = Field(primary_key=True)
    state: RunState = _stored_as("status", default=RunState.QUEUED, sa_type=EnumValue(RunState))
    kind: RunKind = Field(default=RunKind.SEARCH, sa_type=EnumValue(RunKind))
    trigger: RunTrigger = Field(sa_type=EnumValue(RunTrigger))
    method: str
    params: dict[str, Any] = Field(sa_type=JSON)
    seed: int = Field(sa_type=BigInteger)
    budget_tokens: int = Field(sa_type=BigInteger)
    time_limit_seconds: float
    label_changes: int
    """The task's `label_changes` when the run last read the examples."""
    attempts: int = 0
    reference_digest: str | None = None
    """The `messages_digest` of a private request whose leading messages its replays borrowed."""
    pending_erasure: InstanceOf[ErasureNotice] | None = Field(
        default=None, sa_type=build_struct_json(ErasureNotice)
    )
    """Set by an erasure, and cleared by the worker once it has stopped using those rows."""

    progress: str | None = None
    notes: list[InstanceOf[RedactableText]] = Field(default_factory=list, sa_type=TEXT_LIST_JSON)
    recommendations: list[dict[str, Any]] = _stored_as("advice", default_factory=list, sa_type=JSON)
    usage: dict[str, Any] = _stored_as("spent", default_factory=dict, sa_type=JSON)

    reason: InstanceOf[RedactableText] | None = _stored_as(
        "reason_parts", default=None, sa_type=TEXT_JSON
    )
    baseline_version: int | None = None
    """The version that its candidate was tested against. It can replace no other."""
    baseline_score: float | None = None
    score: float | None = None
    evidence: Evidence | None = Field(default=None, sa_type=EVIDENCE_JSON)
    """None if no candidate reached a test."""
    breakdown: Breakdown | None = Field(default=None, sa_type=build_model_json(Breakdown))
    model: str | None = Field(default=None, sa_type=UserText)
    """Set if it is for another model than the task's."""
    candidate_version: int | None = None
    """The version whose block it tests, instead of searching."""
    evaluation: Evaluation | None = Field(default=None, sa_type=build_model_json(Evaluation))
    teacher_report: TeacherReport | None = Field(
        default=None, sa_type=build_model_json(TeacherReport)
    )
    version: int | None = None
    """The version that it created, or the one that it rolls back to."""
    rollback_of_version: int | None = _stored_as("challenges", default=None)
    """The active version, if its predecessor or no block scored higher."""
    finished_at: float | None = None


class LabelRequest(SQLModel, table=True):
    """An unlabelled completion whose output a proposed block changes."""

    __tablename__ = "question"

    id: int = Field(default=None, primary_key=True)
    run_id: str = Field(foreign_key="run.id", ondelete="CASCADE", index=True)
    completion_id: str = Field(foreign_key="completion.id", ondelete="CASCADE", index=True)
    input_fingerprint: str | None = None
    """None if the request has a history, so that its input alone does not identify it."""
    before: str = Field(sa_type=UserText)
    after: str = Field(sa_type=UserText)


class OutputDiff(SQLModel, table=True):
    """A held-out example's outputs with a run's baseline and with its candidate."""

    __tablename__ = "difference"

    id: int = Field(default=None, primary_key=True)
    run_id: str = Field(foreign_key="run.id", ondelete="CASCADE", index=True)
    example_id: int = Field(foreign_key="example.id", ondelete="CASCADE", index=True)
    before: str = Field(sa_type=UserText)
    after: str = Field(sa_type=UserText)
    is_improved: bool = _stored_as("is_fixed")


class EvaluationFile(SQLModel, table=True):
    __tablename__ = "evaluation_file"

    run_id: str = Field(primary_key=True, foreign_key="run.id", ondelete="CASCADE")
    content: bytes


class AuditEntry(SQLModel, table=True):
    __tablename__ = "auditentry"
    __table_args__ = (Index(None, "task", "id"), Index(None, "action"))

    id: int = Field(default=None, primary_key=True)
    created_at: float = Field(default_factory=time.time)
    task: str | None = None
    action: str
    details: dict[str, Any] = Field(sa_type=JSON)
    actor: str = _stored_as("by")
    reason: str | None = Field(default=None, sa_type=UserText)


class CachedResponse(TaskRow, table=True):
    """A model server's response to one of a run's requests."""

    __tablename__ = "reply"
    __table_args__ = (Index(None, "task_id", "id"), Index(None, "created_at"))

    id: int = Field(default=None, primary_key=True)
    key: str
    """A digest of the server and the request body."""
    content: bytes
