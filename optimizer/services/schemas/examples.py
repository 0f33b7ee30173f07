"""The request and response models of examples."""

from typing import Any, Literal, Self

from pydantic import Field

from core.protocol.chat_request import ChatRequest
from optimizer.services.schemas.base import OutputText, RequestModel, ResponseModel
from store.tables import Example, Task


class UpdateExampleRequest(RequestModel):
    output: OutputText | None = None
    shareable: bool | None = None


class ExampleResponse(ResponseModel):
    """An input and its expected output. It can be uploaded again unchanged."""

    id: int
    """This identifies the example."""
    input: str
    """This is the last user message."""
    messages: Any = None
    """These are the request's messages, if it has more than one."""
    tools: Any = None
    """These are the request's tools, if it has any."""
    user: Any = None
    """This is the request's `user`, if it has one."""
    safety_identifier: Any = None
    """This is the request's `safety_identifier`, if it has one."""
    output: str
    """This is the expected output."""
    references: list[str]
    """These outputs are also correct."""
    is_shareable: bool = Field(serialization_alias="shareable")
    """If true, the example may be quoted in prompts."""
    sharing: Literal["allowed", "denied", "unset"]
    """This is `allowed` if the example is shareable, `denied` if it was marked as private, which
    overrides `share_examples`, and otherwise `unset`."""
    exclusion_reason: str | None = Field(serialization_alias="misfit")
    """This says why the latest run excluded the example."""
    episode_id: str | None
    """The example is a step of this episode."""
    comment: str | None
    """This comment came with the label."""
    teacher: str | None
    """This model gave the output. It is null if a person did."""
    completion_id: str | None
    """Feedback on this completion gave the example. It is null for an upload."""
    created_at: float
    """The example was created at this Unix time."""

    @classmethod
    def from_example(cls, example: Example, task: Task) -> Self:
        request = ChatRequest.parse(example.request)
        # An upload needs these fields to identify the same example and the same end user.
        request_fields: dict[str, Any] = {
            "messages": len(request.messages) > 1 and request.get_field("messages", object),
            "tools": request.get_field("tools", object),
            "user": request.get_field("user", object),
            "safety_identifier": request.get_field("safety_identifier", object),
        }
        is_shareable = example.is_shareable(task)
        return cls(
            id=example.id,
            input=request.input,
            output=example.output,
            references=example.references,
            is_shareable=is_shareable,
            sharing="allowed"
            if is_shareable
            else "denied"
            if example.is_marked_private
            else "unset",
            exclusion_reason=example.exclusion_reason,
            episode_id=example.episode_id,
            comment=example.comment,
            teacher=example.teacher,
            completion_id=example.completion_id,
            created_at=example.created_at,
            **{name: value for name, value in request_fields.items() if value},
        )


class PreviewRowResponse(ResponseModel):
    """An uploaded row as it would be stored, up to 2,000 characters of each text."""

    input: str
    """This is the last user message."""
    output: str
    """This is the expected output."""


class UploadResponse(ResponseModel):
    """The result of an upload."""

    added_count: int = Field(serialization_alias="added")
    """This many rows became new examples."""
    updated_count: int = Field(serialization_alias="updated")
    """This many rows changed an existing example."""
    unchanged_count: int = Field(serialization_alias="unchanged")
    """This many rows changed nothing."""
    warnings: list[str] = Field(default_factory=list)
    """These describe possible problems with the file, if there are any."""
    is_dry_run: bool = Field(default=False, serialization_alias="dry_run")
    """If present, nothing was stored."""
    columns: dict[str, str] = Field(default_factory=dict)
    """In a dry run, this names the columns that were read as `input` and `output`."""
    rows: list[PreviewRowResponse] = Field(default_factory=list)
    """In a dry run, these are the first five rows."""
