"""Removes content that may no longer be served from versions, and revokes those that lose much."""

from collections.abc import Mapping, Set

from msgspec import structs
from sqlmodel import Session

from core import ids
from core.prompt.block import PromptBlock
from core.prompt.components.predictor import Predictor
from core.prompt.erased_data import ErasedData
from optimizer.lifecycle.activation import set_active_version
from optimizer.lifecycle.notifications import notify_version_change
from optimizer.lifecycle.provenance import get_provenance
from optimizer.lifecycle.runs import drop_proposal, mark_run_due
from store import audit, runs, tasks, versions
from store.audit import AuditActor
from store.tables import Task, Version


def remove_examples_from_versions(
    session: Session, task: Task, example_ids: Set[int], actor: AuditActor
) -> None:
    """Remove `example_ids`, and what was derived from them, from every version of `task`."""
    for version in versions.iter_by_task(session, task.id) if example_ids else ():
        reduce_version(session, task, version, version.block.erase(ErasedData(example_ids)), actor)


def reduce_version(
    session: Session, task: Task, version: Version, reduced: PromptBlock, actor: AuditActor
) -> bool:
    """Replace the version's block with `reduced`, and return whether they differ.

    The version stays servable if it is still essentially the block that was validated.
    """
    block, provenance = version.block, get_provenance(version)
    if reduced == block:
        return False
    original_sizes = get_component_sizes(block) | provenance.original_sizes
    replace_block(task, version, reduced)
    version.needs_refit |= has_stale_fit(block, reduced)
    version.provenance = structs.replace(provenance, original_sizes=original_sizes)
    if not is_mostly_intact(block, reduced, original_sizes):
        revoke_version(session, task, version, actor)
    elif not version.is_revoked:
        audit.add_entry(session, actor, task.id, "version-reduced", version=version.number)
        if task.active_version == version.number and reduced.demonstrations != block.demonstrations:
            mark_run_due(task)
    return True


def replace_block(task: Task, version: Version, block: PromptBlock) -> None:
    # Relays cache a version by its id, and poll the task's revision.
    version.block, version.id = block, ids.generate_id(ids.VERSION_PREFIX)
    tasks.bump_revision(task)


def has_stale_fit(block: PromptBlock, reduced: PromptBlock) -> bool:
    """Return whether the erasure that turned `block` into `reduced` calls for a refit."""
    before, after = block.get_component(Predictor), reduced.get_component(Predictor)
    return bool(before and after and before.fit is not after.fit)


def get_component_sizes(block: PromptBlock) -> dict[str, int]:
    return {item.type_name: len(item.stored_demonstrations) for item in block.components}


def is_mostly_intact(
    block: PromptBlock, reduced: PromptBlock, original_sizes: Mapping[str, int]
) -> bool:
    """Return whether `reduced` has each component of `block`, with enough of its demonstrations."""
    sizes = get_component_sizes(reduced)
    return len(reduced.components) == len(block.components) and all(
        sizes[item.type_name] > item.min_retained_fraction * original_size
        for item in block.components
        if (original_size := original_sizes[item.type_name])
    )


def revoke_version(session: Session, task: Task, version: Version, actor: AuditActor) -> None:
    version.is_revoked = True
    if version.is_active_for_model:
        version.is_active_for_model = False
        tasks.bump_revision(task)
        audit.add_entry(session, actor, task.id, "withdrawn", before=version.number, after=None)
        notify_version_change(
            session, actor, task.id, "withdrawn", version.number, None, version.model
        )
    if task.active_version == version.number:
        set_active_version(session, task, None, actor, "withdrawn")
        mark_run_due(task)
    elif (run := runs.find_pending_proposal(session, task.id)) and run.version == version.number:
        drop_proposal(session, run, "An example that the block quotes was taken back.")
        mark_run_due(task)
