"""Decides which versions are due for a refit, and stores the result."""

from collections import defaultdict
from dataclasses import replace

from msgspec import structs
from sqlmodel import Session

from core.prompt.block import PromptBlock
from core.prompt.components.predictor import Predictor
from core.prompt.erased_data import ErasedData
from optimizer.lifecycle.provenance import get_provenance
from optimizer.lifecycle.revocation import (
    get_component_sizes,
    has_stale_fit,
    replace_block,
    revoke_version,
)
from store import audit, runs, tasks, versions
from store.audit import OPTIMIZER_ACTOR_NAME, AuditActor
from store.tables import Task, Version

_MIN_NEW_LABELS, _MIN_NEW_LABEL_FRACTION = 10, 0.05
_ACTOR = AuditActor(OPTIMIZER_ACTOR_NAME)


def find_due_versions(session: Session) -> dict[str, list[str]]:
    """Return version ids by task id. Those that an erasure affected come first."""
    ids_by_task: defaultdict[str, list[str]] = defaultdict(list)
    for task_id, version_id in versions.list_needing_refit(session):
        ids_by_task[task_id].append(version_id)
    outdated = versions.list_outdated_fits(session, _MIN_NEW_LABELS, _MIN_NEW_LABEL_FRACTION)
    for task, version_id in outdated:
        if task.id not in ids_by_task and _accepts_new_labels(session, task):
            ids_by_task[task.id].append(version_id)
    return ids_by_task


def save_refit(
    session: Session,
    version: Version,
    block: PromptBlock | None,
    erased: ErasedData,
    label_changes: int,
) -> None:
    """Store the refitted `block`, or with None record that the old fit stays.

    `erased` is what became unusable during the refit, which read the task at `label_changes`.
    """
    task, is_erasure = tasks.get_task(session, version.task_id), version.needs_refit
    if not is_erasure:
        if task.active_version != version.number or not _accepts_new_labels(session, task):
            return
        version.fitted_label_changes = label_changes
    if block is None:
        version.needs_refit = False
        if is_erasure:
            _revoke_if_unfitted(session, task, version)
        else:
            audit.add_entry(session, _ACTOR, task.id, "refit-rejected", version=version.number)
        return
    if erased.deleted_example_ids:
        # A name that the old fit lacks may have come from the deleted examples alone.
        erased = replace(erased, names=block.stored_names - version.block.stored_names)
    reduced = block.erase(erased)
    if not is_erasure:
        provenance = get_provenance(version)
        # A larger corpus is the new reference for how much an erasure may remove.
        sizes = {
            name: max(size, provenance.original_sizes.get(name, 0))
            for name, size in get_component_sizes(block).items()
        }
        version.provenance = structs.replace(provenance, original_sizes=sizes)
    replace_block(task, version, reduced)
    version.needs_refit = has_stale_fit(block, reduced)
    audit.add_entry(session, _ACTOR, task.id, "version-refitted", version=version.number)
    _revoke_if_unfitted(session, task, version)


def discard_stale_weights(session: Session, version: Version) -> None:
    """Remove weights that were fitted on erased examples, because their refit has failed."""
    predictor = version.block.get_component(Predictor)
    if version.needs_refit and predictor and predictor.fit:
        block = version.block.with_component(structs.replace(predictor, fit=None))
        replace_block(tasks.get_task(session, version.task_id), version, block)


def _revoke_if_unfitted(session: Session, task: Task, version: Version) -> None:
    predictor = version.block.get_component(Predictor)
    if predictor and predictor.fit is None and not version.needs_refit:
        revoke_version(session, task, version, _ACTOR)


def _accepts_new_labels(session: Session, task: Task) -> bool:
    """A refit must not change what the operator has fixed, or what a test is comparing against."""
    return not (
        task.pinned
        or task.paused
        or task.promotion == "manual"
        or runs.find_unfinished(session, task.id)
        or runs.find_pending_proposal(session, task.id)
    )
