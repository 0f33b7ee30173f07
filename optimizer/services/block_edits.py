"""Stores an operator's edit of a block as a new version, which keeps the original's provenance.

A copy through `create_version` would detach its text from the examples and request templates that
it came from, so that unsharing and erasure could no longer remove it.
"""

from dataclasses import dataclass, replace

from msgspec import structs
from pydantic import Field

from core.demonstration import Demonstration
from core.errors import ConflictError, InvalidRequestError
from core.prompt.block import EMPTY_BLOCK, PromptBlock
from core.prompt.components.instruction import Instruction
from core.prompt.fragment import TEXT_LAYOUTS, Layout
from core.protocol.json_codec import encode_json
from core.text.normalization import compute_digest
from optimizer.lifecycle.provenance import get_provenance
from optimizer.services.context import ServiceContext
from optimizer.services.schemas.base import MAX_INT32, RequestModel
from optimizer.services.schemas.versions import MAX_DEMONSTRATIONS, VersionResponse
from store import audit, tasks, versions
from store.audit import AuditActor


class BlockEdit(RequestModel):
    base_number: int | None = Field(None, ge=1, le=MAX_INT32)
    base_digest: str | None = None
    instruction: str = ""
    layout: Layout = "turns"
    demonstrations: list[tuple[str, str]] = Field(max_length=MAX_DEMONSTRATIONS + 1)
    """Inputs and outputs. The first ones edit the base's, by index. A blank pair is removed."""
    kept_component_types: list[str]
    """The types of the base's dynamic components that the new block keeps."""


@dataclass(frozen=True)
class EditableBlock:
    version: VersionResponse | None
    digest: str


def get_editable_block(context: ServiceContext, task_id: str, number: int | None) -> EditableBlock:
    with context.database.read() as session:
        task = tasks.get_task(session, task_id)
        if number is None:
            return EditableBlock(None, "")
        version = versions.get_unrevoked_version(session, task_id, number)
        return EditableBlock(
            VersionResponse.from_version(version, task), _compute_block_digest(version.block)
        )


def save_block_edit(
    context: ServiceContext, task_id: str, edit: BlockEdit, actor: AuditActor
) -> int:
    """Store the edited block as a version that is not validated, and return its number."""
    with context.open_transaction() as session:
        tasks.get_task(session, task_id)
        base = None
        if edit.base_number:
            base = versions.get_unrevoked_version(session, task_id, edit.base_number)
            if edit.base_digest != _compute_block_digest(base.block):
                raise ConflictError(
                    f"Version {base.number} lost text after the page was loaded. Nothing was saved."
                )
        block = _apply_edit(base.block if base else EMPTY_BLOCK, edit)
        version = versions.add_version(session, task_id, block)
        if base:
            version.provenance = structs.replace(get_provenance(base), original_sizes={})
            version.origin = base.origin
            if block.dynamic_components:
                version.fitted_label_changes = base.fitted_label_changes
                version.needs_refit = base.needs_refit
        audit.add_entry(session, actor, task_id, "version-added", version=version.number)
        return version.number


def _compute_block_digest(block: PromptBlock) -> str:
    return compute_digest(encode_json([block.instruction, block.demonstrations]))


def _apply_edit(base: PromptBlock, edit: BlockEdit) -> PromptBlock:
    block = base
    for component in base.dynamic_components:
        if component.type_name not in edit.kept_component_types:
            block = block.without_component(type(component))
    instruction = base.get_component(Instruction)
    block = block.with_instruction(
        edit.instruction.strip(), instruction.source_example_ids if instruction else ()
    ).with_demonstrations(_edit_demonstrations(base, edit))
    if not block:
        raise InvalidRequestError("The block is empty. Enter an instruction or a demonstration.")
    # As in `CreateVersionRequest`, an instruction and the inline layouts need a system message.
    needs_system_message = bool(block.instruction and not base.instruction) or (
        edit.layout in TEXT_LAYOUTS and edit.layout != base.layout
    )
    adds_system_message = base.adds_system_message or needs_system_message
    return replace(block, layout=edit.layout, adds_system_message=adds_system_message)


def _edit_demonstrations(base: PromptBlock, edit: BlockEdit) -> list[Demonstration]:
    originals, rows = dict(enumerate(base.demonstrations)), []
    for index, (input_text, output) in enumerate(edit.demonstrations):
        if bool(input_text.strip()) != bool(output.strip()):
            raise InvalidRequestError(
                f"Demonstration {index + 1} needs an input and an output. Clear both to remove it."
            )
        if not input_text.strip():
            continue
        original = originals.get(index, Demonstration(input_text, output, "operator"))
        row = structs.replace(original, input=input_text, output=output)
        is_rewritten = row != original and row.source == "example"
        rows.append(structs.replace(row, source="rewritten") if is_rewritten else row)
    return rows
