"""The request and response models of versions and their previews."""

from collections.abc import Iterable
from typing import Any, Self

from pydantic import BaseModel, Field, StrictInt, model_validator

from core.demonstration import Demonstration
from core.prompt.block import PromptBlock
from core.prompt.components.base import StaticComponent
from core.prompt.components.instruction import Instruction
from core.prompt.components.predictor import Predictor
from core.prompt.components.retrieval import Retrieval
from core.prompt.fragment import TEXT_LAYOUTS, Layout
from optimizer.services.schemas.base import MAX_INT32, LabelText, RequestModel, ResponseModel
from store.evidence import Evidence, VersionOrigin
from store.tables import Task, Version

MAX_DEMONSTRATIONS = 1000


class DemonstrationRequest(BaseModel):
    """Unknown fields are ignored, so that listed examples can be posted unchanged."""

    input: LabelText
    output: LabelText


class CreateVersionRequest(RequestModel):
    demonstrations: list[DemonstrationRequest] = Field(
        [], max_length=MAX_DEMONSTRATIONS, alias="examples"
    )
    instruction: str = ""
    layout: Layout = "turns"
    activate: bool = False

    @model_validator(mode="after")
    def _validate_not_empty(self) -> Self:
        if not self.demonstrations and not self.instruction.strip():
            raise ValueError("give examples or an instruction")
        return self

    def to_block(self) -> PromptBlock:
        demonstrations = tuple(
            Demonstration(pair.input, pair.output, "operator") for pair in self.demonstrations
        )
        # Both an instruction and the inline layout are documented to go into the system message.
        adds_system_message = bool(self.instruction) or self.layout in TEXT_LAYOUTS
        block = PromptBlock((), self.layout, adds_system_message).with_instruction(self.instruction)
        return block.with_demonstrations(demonstrations)


class SetActiveVersionRequest(RequestModel):
    version: StrictInt | None = Field(ge=0, le=MAX_INT32)


class TryRequest(RequestModel):
    input: LabelText
    version: int | None = Field(None, ge=1, le=MAX_INT32)


class DemonstrationResponse(ResponseModel):
    """An input and output pair in a prompt block."""

    input: str
    """This is shown to the model as the user's message."""
    output: str
    """This is shown to the model as its response."""
    source: str
    """This is `writer` (generated), `operator`, `example` or `rewritten`."""
    example_id: int | None
    """The demonstration quotes this example, or was rewritten from it."""


class RetrievalResponse(ResponseModel):
    """The configuration for retrieving demonstrations that are similar to each input."""

    count: int
    """This many demonstrations are retrieved for each request."""
    output_weight: float = Field(serialization_alias="guidance")
    """This weights an example's output relative to the similarity of its input."""
    embedding_model: str = Field(serialization_alias="model")
    """This is the embedding model. It is empty if retrieval is lexical only."""
    example_ids: list[int]
    """The corpus consists of these examples."""


class PredictorResponse(ResponseModel):
    """A small model that is fitted on the labels, and whose prediction each request gets."""

    output_type: str
    """It predicts a `class`, a `class-set`, `json` or a `tool-call`."""
    hint: str | None
    """This line follows the user's words. It is null if `examples` are selected instead."""
    demonstrations: list[DemonstrationResponse] = Field(serialization_alias="examples")
    """A request gets those of its predicted class."""
    names: list[str]
    """A prediction has only these classes, keys, values and tool names, and the request's words."""
    min_confidence: float
    """Below this confidence, a request gets a shortlist or nothing."""
    shortlist_size: int
    """A shortlist has this many classes. If it is 0, there is none."""
    label_count: int
    """It was fitted on this many labels."""
    embedding_model: str = Field(serialization_alias="model")
    """This is the embedding model. It is empty if the predictor uses word features only."""

    @classmethod
    def from_component(cls, predictor: Predictor) -> Self:
        fit, hint = predictor.fit, predictor.placeholder_hint
        return cls(
            output_type=predictor.output_type,
            hint=hint and hint.text,
            demonstrations=_convert_demonstrations(predictor.demonstrations),
            names=list(predictor.stored_names),
            min_confidence=predictor.min_confidence,
            shortlist_size=predictor.shortlist_size,
            label_count=fit.label_count if fit else 0,
            embedding_model=fit.embedding_model if fit else "",
        )


def _convert_demonstrations(rows: Iterable[Demonstration]) -> list[DemonstrationResponse]:
    return [
        DemonstrationResponse(
            input=row.input, output=row.output, source=row.source, example_id=row.example_id
        )
        for row in rows
    ]


class ComponentResponse(ResponseModel):
    """One part of a prompt block."""

    type_name: str = Field(serialization_alias="type")
    """This is `instruction`, `fixed-examples`, `retrieval`, `predictor`, or an installed type."""
    is_static: bool = Field(serialization_alias="static")
    """If true, it adds the same text to every request."""
    description: list[str]
    """These lines describe what it adds to a request."""


class RequestTemplateResponse(ResponseModel):
    """The part of a request that the application keeps constant."""

    system_pattern: list[str] = Field(serialization_alias="system")
    """These are the constant segments of the system prompt."""
    user_pattern: list[str] = Field(serialization_alias="template")
    """These are the constant segments of the last user message."""
    fields: dict[str, str]
    """This has the JSON of `tools` and `response_format`, where they are constant."""
    prefix_turn_count: int = Field(serialization_alias="opening")
    """Every conversation begins with this many constant user messages."""
    allows_tool_results: bool = Field(serialization_alias="tool_results")
    """If true, requests whose history has a tool result get the block too."""


class VersionResponse(ResponseModel):
    """A numbered prompt block."""

    number: int
    """This identifies the version within its task."""
    demonstrations: list[DemonstrationResponse] = Field(serialization_alias="examples")
    """These demonstrations are added to every request."""
    instruction: str
    """This instruction is added to every request."""
    instruction_example_ids: list[int]
    """The instruction was derived from these examples, and is revoked with any of them."""
    layout: str
    """Demonstrations are added as messages (`turns`), or to the end (`inline`) or the start
    (`leading`) of the system prompt. `dialogue` adds messages even before a history."""
    retrieval: RetrievalResponse | None = Field(serialization_alias="nearest")
    """If set, the version also retrieves demonstrations for each request."""
    predictor: PredictorResponse | None
    """If set, the version also adds a prediction to each request."""
    method: str | None
    """This method made the version: `auto+piast` if `auto` ran PIAST, null if an operator did."""
    components: list[ComponentResponse]
    """These are all parts of the block, including those that other packages provide."""
    is_active: bool = Field(serialization_alias="active")
    """If true, the task serves this version."""
    is_revoked: bool = Field(serialization_alias="withdrawn")
    """If true, the version quotes text that was erased or unshared, and is never served again."""
    is_rolled_back: bool = Field(serialization_alias="rolled_back")
    """If true, the version was rolled back, and no run promotes it again."""
    is_validated: bool = Field(serialization_alias="proven")
    """If true, the version has `evidence`."""
    model: str | None
    """The version is served only for this model. If null, it is served for any."""
    template: RequestTemplateResponse | None = Field(serialization_alias="frame")
    """The version is served only to requests that match this request template, if it has one."""
    evidence: Evidence | None
    """These are the promotion gate's statistics."""
    origin: VersionOrigin | None = Field(serialization_alias="imported_from")
    """If set, the version was imported, and its evidence is from this source."""
    created_at: float
    """The version was created at this Unix time."""

    @classmethod
    def from_version(cls, version: Version, task: Task) -> Self:
        block, retrieval, template = version.block, None, None
        if component := block.get_component(Retrieval):
            retrieval = RetrievalResponse(
                count=component.count,
                output_weight=component.output_weight,
                embedding_model=component.corpus.embedding_model,
                example_ids=sorted(component.source_example_ids),
            )
        predictor, instruction = block.get_component(Predictor), block.get_component(Instruction)
        if version.template:
            template = RequestTemplateResponse(
                system_pattern=list(version.template.system_pattern),
                user_pattern=list(version.template.user_pattern),
                fields=version.template.fields,
                prefix_turn_count=version.template.prefix_turn_count,
                allows_tool_results=version.template.allows_tool_results,
            )
        return cls(
            number=version.number,
            demonstrations=_convert_demonstrations(block.demonstrations),
            instruction=block.instruction,
            instruction_example_ids=sorted(instruction.example_ids) if instruction else [],
            layout=block.layout,
            retrieval=retrieval,
            predictor=PredictorResponse.from_component(predictor) if predictor else None,
            method=version.method,
            components=[
                ComponentResponse(
                    type_name=item.type_name,
                    is_static=isinstance(item, StaticComponent),
                    description=item.describe(),
                )
                for item in block.components
            ],
            is_active=version.number == task.active_version or version.is_active_for_model,
            is_revoked=version.is_revoked,
            is_rolled_back=version.rolled_back,
            is_validated=version.evidence is not None,
            model=version.model,
            template=template,
            evidence=version.evidence,
            origin=version.origin,
            created_at=version.created_at,
        )


class ActiveVersionResponse(ResponseModel):
    """The version that a task serves."""

    task_id: str = Field(serialization_alias="id")
    """This is the task's name."""
    active_version: int | None
    """The task serves this version. If null, it serves no block."""


class VersionMessagesResponse(ResponseModel):
    """A version as OpenAI messages."""

    version: int
    """This is the version's number."""
    messages: list[dict[str, Any]]
    """These are the messages, with `{input}` in place of the user's text."""
    warnings: list[str] = Field(default_factory=list)
    """These say why the messages should not be used alone, if there is a reason."""


class TryResponse(ResponseModel):
    """The backend's outputs for one input."""

    version: int | None
    """This version was tried. It is null if the task serves no block."""
    output_without_block: str = Field(serialization_alias="without")
    """This is the output without a block."""
    output_with_block: str | None = Field(serialization_alias="with")
    """This is the output with the version's block."""
    skip_reason: str | None = Field(default=None, serialization_alias="reason")
    """If present, the relay would omit the block, or part of it, for this reason."""
