"""The request and response models of tasks."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, StringConstraints

from optimizer.lifecycle.runs import MAX_TOKENS
from optimizer.methods import validate_method_name
from optimizer.services.schemas.base import MAX_INT32, RequestModel, ResponseModel
from store.tables import Task

NonBlankText = Annotated[str, StringConstraints(pattern=r"\S", max_length=200_000)]


MAX_CLASSES = 10_000
MAX_RUBRIC_CHARACTERS = 4000


class UpdateTaskRequest(RequestModel):
    """A null resets a setting to its default, or to the value inferred from traffic."""

    model: NonBlankText | None = None
    """Prompt blocks are validated on this model and served for it. If null, it is inferred from
    traffic."""
    instruction: NonBlankText | None = None
    """This is the system prompt, verbatim. If null, it is inferred from traffic. Until the task has
    20 distinct requests, a block is served only to requests whose system message contains it."""
    classes: Annotated[list[NonBlankText], Field(max_length=MAX_CLASSES)] | None = None
    """These outputs are the application's own, so a block may show them to any end user, and a
    writer on another endpoint may read them. Setting them makes the task classification."""
    scorer: str | None = None
    """This scorer compares outputs with labels. If null, it is selected from the labels, and
    `scorer_reason` explains the selection."""
    rubric: Annotated[NonBlankText, Field(max_length=MAX_RUBRIC_CHARACTERS)] | None = None
    """The judge scores each output against these requirements, so logged requests need no label.
    A block may quote them."""
    method: Annotated[str, AfterValidator(validate_method_name)] | None = None
    """Runs use this optimization method: `auto`, `piast`, `adv-icl` or `gepa`."""
    teacher: Annotated[NonBlankText, Field(max_length=500)] | None = None
    """This model of the backends labels a sample of the task's unlabelled requests."""
    share_examples: bool | None = None
    """If true, every example that is not marked as private may be quoted in prompts."""
    budget_tokens: int | None = Field(None, ge=1, le=MAX_TOKENS)
    """A run may use this many prompt and generated tokens, cached or not. If null, the server's
    setting applies."""
    max_block_tokens: int | None = Field(None, ge=1, le=MAX_INT32)
    """A run selects no prompt block with more tokens than this."""
    promotion: Literal["auto", "manual"] | None = None
    """With `manual`, a block that passes the promotion gate is served only after approval."""
    pinned: bool | None = None
    """If true, runs never change the active version."""
    paused: bool | None = None
    """If true, runs and A/B tests are stopped."""
    assume_unbiased_labels: bool | None = Field(None, alias="fair_labels")
    """If true, the labels are assumed to be an unbiased sample of the traffic."""
    ab_test_fraction: float | None = Field(None, ge=0, lt=1, alias="trial_share")
    """This fraction of the traffic gets the candidate block during an A/B test."""
    holdout_fraction: float | None = Field(None, ge=0, lt=1, alias="holdout_share")
    """This fraction of the traffic gets no block, as a baseline for live scores."""
    log_sample_rate: float | None = Field(None, ge=0, le=1, alias="log_share")
    """This fraction of the traffic is logged."""
    retention_days: float | None = Field(None, gt=0, le=36_500)
    """A completion without a label is kept for this many days."""


class TaskResponse(ResponseModel):
    """A task's settings and state."""

    id: str
    """This is the task's name."""
    created_at: float
    """The task was created at this Unix time."""
    # UpdateTaskRequest documents the settings.
    model: str | None
    instruction: str | None
    classes: list[str] | None
    scorer: str | None
    rubric: str | None
    method: str
    teacher: str | None
    share_examples: bool
    budget_tokens: int | None
    max_block_tokens: int
    promotion: str
    pinned: bool
    paused: bool
    assume_unbiased_labels: bool = Field(serialization_alias="fair_labels")
    ab_test_fraction: float = Field(serialization_alias="trial_share")
    holdout_fraction: float = Field(serialization_alias="holdout_share")
    log_sample_rate: float = Field(serialization_alias="log_share")
    retention_days: float
    active_version: int | None
    """The task serves this version. If null, it serves no block."""
    ab_test_version: int | None = Field(serialization_alias="trial_version")
    """This version is in an A/B test."""
    example_count: int = Field(serialization_alias="examples")
    """The task has this many examples."""
    gain: float | None
    """The promotion gate measured this gain for the active version."""
    blocking_reason: str = Field(serialization_alias="waiting_for")
    """This says what must happen before the next run starts."""

    @classmethod
    def from_task(cls, task: Task, gain: float | None, blocking_reason: str) -> Self:
        return cls(
            id=task.id,
            created_at=task.created_at,
            model=task.model,
            instruction=task.instruction,
            classes=task.classes,
            scorer=task.scorer,
            rubric=task.rubric,
            method=task.method,
            teacher=task.teacher,
            share_examples=task.share_examples,
            budget_tokens=task.budget_tokens,
            max_block_tokens=task.max_block_tokens,
            promotion=task.promotion,
            pinned=task.pinned,
            paused=task.paused,
            assume_unbiased_labels=task.assume_unbiased_labels,
            ab_test_fraction=task.ab_test_fraction,
            holdout_fraction=task.holdout_fraction,
            log_sample_rate=task.log_sample_rate,
            retention_days=task.retention_days,
            active_version=task.active_version,
            ab_test_version=task.ab_test_version,
            example_count=task.example_count,
            gain=gain,
            blocking_reason=blocking_reason,
        )


class LiveComparisonResponse(ResponseModel):
    """A comparison of the live scores of two arms. The means need enough scores in both."""

    version: int | None = None
    """This version is under test. Only `trial` has the field."""
    unit_count: int = Field(serialization_alias="rated")
    """The arm with the block has this many scored users or conversations."""
    baseline_unit_count: int = Field(serialization_alias="baseline_rated")
    """The baseline arm has this many scored users or conversations."""
    score: float | None = None
    """This is the mean score of the arm with the block."""
    baseline_score: float | None = None
    """This is the mean score of the baseline arm."""
    gain: float | None = None
    """This is `score` minus `baseline_score`."""
    gain_interval: tuple[float, float] | None = None
    """This is the confidence interval of `gain`."""


class TaskDetailResponse(TaskResponse):
    """A task, in which `model`, `instruction` and `scorer` are the values in effect, whether they
    were set or inferred.
    """

    active_versions: dict[str, int]
    """For each model that has a version of its own, this is the number of the one it is served."""
    scorer_reason: str
    """This explains why the scorer was selected."""
    recommendations: list[dict[str, Any]] = Field(serialization_alias="advice")
    """These are the recommendations of the latest search that reached a decision."""
    privacy_notices: list[str]
    """Each says what runs withhold for privacy, and which setting would allow it."""
    excluded_example_count: int = Field(serialization_alias="misfits")
    """The latest run excluded this many examples."""
    ab_test: LiveComparisonResponse | None = Field(serialization_alias="trial")
    """This compares the arms of the current A/B test."""
    live_gain: LiveComparisonResponse | None
    """This compares the active version with the holdout arm, if `holdout_share` is set."""
