"""The request and response models of logged completions and their feedback."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from core.ids import validate_task_id
from core.protocol.chat_request import ChatRequest
from optimizer.services.schemas.base import OutputText, RequestModel, ResponseModel
from store.tables import Completion, Example

MAX_COMMENT_CHARACTERS = 10_000

LabelOutcome = Literal["added", "updated", "unchanged", "removed", "none"]


def parse_input(row: Completion | Example) -> str | None:
    """Return the last user message of the row's request, or None if it stores no request."""
    return ChatRequest.parse(row.request).input if row.request else None


class CompletionResponse(ResponseModel):
    """A logged request and its response."""

    id: str
    """The application received the response under this id."""
    created_at: float
    """This is the Unix time of the request."""
    reference_id: str | None
    """This is the application's own reference for the request."""
    episode_id: str | None
    """The request is a step of this episode."""
    status: str
    """This is `completed`, `incomplete` or `failed`."""
    version: int | None
    """This version was served."""
    skip_reason: str | None = Field(serialization_alias="reason")
    """This says why no block was served."""
    arm: str | None = Field(serialization_alias="side")
    """The request was assigned to this arm, if the traffic was split."""
    input: str | None
    """This is the last user message. It is null if the request was not stored."""
    output: str | None
    """This is the first of `outputs`."""
    outputs: list[str]
    """These are the outputs of all choices."""
    is_truncated: bool = Field(serialization_alias="cut_off")
    """If true, the response reached its token limit."""
    label: str | None
    """Feedback gave this expected output."""
    score: float | None
    """Feedback gave this score."""
    comment: str | None
    """Feedback gave this comment."""

    @classmethod
    def from_completion(cls, completion: Completion) -> Self:
        return cls(
            id=completion.public_id,
            created_at=completion.created_at,
            reference_id=completion.reference_id,
            episode_id=completion.episode_id,
            status=completion.status,
            version=completion.version,
            skip_reason=completion.skip_reason,
            arm=completion.arm,
            input=parse_input(completion),
            output=completion.outputs[0] if completion.outputs else None,
            outputs=completion.outputs,
            is_truncated=completion.is_truncated,
            label=completion.label,
            score=completion.score,
            comment=completion.comment,
        )


class FeedbackRequest(RequestModel):
    completion_id: str | None = None
    task: str | None = None
    reference_id: str | int | None = None
    episode_id: str | int | None = None
    comment: Annotated[str, Field(max_length=MAX_COMMENT_CHARACTERS)] | None = None
    output: OutputText | None = None
    score: Annotated[float, Field(ge=0, le=1)] | None = None

    @model_validator(mode="after")
    def _validate_required_fields(self) -> Self:
        has_client_id = self.reference_id is not None or self.episode_id is not None
        if self.completion_id is None and (self.task is None or not has_client_id):
            raise ValueError("give completion_id, or task and reference_id, or task and episode_id")
        if self.is_for_episode and (self.output is not None or self.score is None):
            raise ValueError("give score for an episode. An output needs its step's completion_id")
        if self.output is None and self.score is None:
            raise ValueError("give output (the expected output) or score (0 to 1)")
        if self.task is not None:
            validate_task_id(self.task)
        return self

    @property
    def is_for_episode(self) -> bool:
        return self.completion_id is None and self.reference_id is None


class FeedbackResponse(ResponseModel):
    """The result of one feedback item."""

    completion_id: str
    """The feedback was stored on this completion, which for an episode is the last step."""
    task_id: str = Field(serialization_alias="task")
    """The completion belongs to this task."""
    example_outcome: LabelOutcome = Field(serialization_alias="example")
    """This says what happened to the completion's example."""
    step_count: int = Field(default=1, serialization_alias="steps")
    """For an episode, this many of its steps got the score."""
    warnings: list[str] = Field(default_factory=list)
    """If present, these say why no run can use the feedback."""


class LogImportResponse(ResponseModel):
    """The result of importing logged requests."""

    added_count: int = Field(serialization_alias="added")
    """This many completions were added."""
