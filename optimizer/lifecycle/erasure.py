"""Deletes rows, and removes what was derived from them from versions, runs and caches."""

import math
from collections import Counter
from collections.abc import Set
from dataclasses import replace

from msgspec import structs
from sqlmodel import Session

from core.prompt.erased_data import ErasedData
from core.text.normalization import compute_fingerprint, normalize_text
from optimizer.lifecycle.erasure_targets import ErasureTargets
from optimizer.lifecycle.provenance import (
    extract_label_names,
    find_orphaned_names,
    find_orphaned_outputs,
    get_provenance,
    has_remaining_source,
)
from optimizer.lifecycle.revocation import reduce_version, revoke_version
from optimizer.lifecycle.runs import (
    cancel_run,
    drop_proposal,
    mark_run_due,
)
from store import (
    audit,
    completions,
    evaluation_files,
    examples,
    output_diffs,
    response_cache,
    runs,
    tasks,
    versions,
)
from store.audit import AuditActor
from store.provenance import ErasureNotice, TemplateSource
from store.run_state import RunKind, RunState
from store.tables import Run, Task, Version

STOPPED_BY_ERASURE = "Some of the text that it had read was erased."
# What migration 0003 stored for the runs that did not record their reference request.
_ANY_REFERENCE = "*"


def erase_targets(
    session: Session, task_id: str, targets: ErasureTargets, actor: AuditActor
) -> Counter[str]:
    """Return the number of completions, examples and versions that were erased."""
    task = tasks.get_task(session, task_id)
    notice = ErasureNotice(
        frozenset(row.id for row in targets.examples),
        frozenset(row.id for row in targets.completions),
        frozenset(request.messages_digest for request in targets.requests),
    )
    counts = Counter(
        completions=completions.delete_by_ids(session, list(notice.completion_ids)),
        examples=examples.delete_by_ids(session, task, list(notice.example_ids)),
    )
    version_numbers = _erase_from_versions(session, task, targets, actor)
    counts["versions"] = len(version_numbers)
    _erase_from_runs(session, task, targets, notice, version_numbers)
    _cancel_file_evaluations(session, task, targets)
    audit.add_entry(session, actor, task.id, "erased", **counts)
    return counts


def _erase_from_versions(
    session: Session, task: Task, targets: ErasureTargets, actor: AuditActor
) -> set[int]:
    """Return the numbers of the versions that changed. The rows must already be deleted."""
    example_ids = {row.id for row in targets.examples}
    inputs = {normalize_text(request.input) for request in targets.requests}
    erased_names = extract_label_names(row.output for row in targets.examples)
    remaining_labels = examples.get_outputs_by_id(session, task.id).values() if example_ids else ()
    remaining_names = extract_label_names(remaining_labels)
    changed_numbers = set()
    for version in versions.iter_by_task(session, task.id):
        orphaned_outputs, orphaned_names = set[str](), set[str]()
        # The names in an imported version did not come from this task's labels.
        if example_ids and not version.origin:
            erased_labels = [row.output for row in targets.examples]
            orphaned_names = find_orphaned_names(task, version, erased_labels, remaining_labels)
            orphaned_outputs = find_orphaned_outputs(task, version, erased_names, remaining_names)
            _erase_label_names(version, extract_label_names(orphaned_outputs) - remaining_names)
        block = version.block.erase(
            ErasedData(example_ids, inputs, orphaned_outputs, orphaned_names, example_ids)
        )
        if has_lost_template := _erase_templates(session, task, version, targets):
            # Everything that a run produced may repeat the template.
            typed_rows = (row for row in block.demonstrations if row.source == "operator")
            block = replace(block, components=()).with_demonstrations(typed_rows)
        is_reduced = reduce_version(session, task, version, block, actor)
        if has_lost_template:
            revoke_version(session, task, version, actor)
        if is_reduced or has_lost_template:
            changed_numbers.add(version.number)
    return changed_numbers


def _erase_label_names(version: Version, names: Set[str]) -> None:
    if (provenance := version.provenance) and not provenance.label_names.isdisjoint(names):
        version.provenance = structs.replace(provenance, label_names=provenance.label_names - names)


def _erase_templates(
    session: Session, task: Task, version: Version, targets: ErasureTargets
) -> bool:
    """Remove each template whose last source was erased, and return whether any was."""
    provenance, kept_sources = get_provenance(version), []
    for source in provenance.templates:
        is_affected = targets.user_key in source.user_keys or any(
            map(source.template.matches_request, targets.requests)
        )
        if not is_affected or has_remaining_source(session, task, source.template):
            kept_sources.append(
                TemplateSource(source.template, source.user_keys - {targets.user_key})
            )
        elif version.template == source.template:
            version.template = None
    if tuple(kept_sources) != provenance.templates:
        version.provenance = structs.replace(provenance, templates=tuple(kept_sources))
    return len(kept_sources) < len(provenance.templates)


def _erase_from_runs(
    session: Session,
    task: Task,
    targets: ErasureTargets,
    notice: ErasureNotice,
    version_numbers: Set[int],
) -> None:
    """Remove what runs that could read the rows have stored, and notify a running one."""
    rows = [*targets.completions, *targets.examples]
    first_stored_at = (
        0 if version_numbers else min((row.created_at for row in rows), default=math.inf)
    )
    # A run replays an unlabelled request without caching or storing the output.
    has_feedback = targets.examples or any(row.score is not None for row in targets.completions)
    may_be_in_outputs = bool(version_numbers)
    for run in runs.list_by_task(session, task.id):
        if run.state is not RunState.RUNNING and (run.finished_at or 0) < first_stored_at:
            continue
        run.reason = run.reason and run.reason.redact()
        run.notes = [note.redact() for note in run.notes]
        is_reference = run.reference_digest in (_ANY_REFERENCE, *notice.messages_digests)
        may_be_in_outputs |= bool(has_feedback or is_reference)
        if run.state is RunState.RUNNING and version_numbers:
            stop_after_erasure(session, task, run)
        elif run.state is RunState.RUNNING:
            # Only its worker knows whether it has read these rows.
            run.pending_erasure = notice.merge(run.pending_erasure or ErasureNotice())
        elif run.state is RunState.AWAITING_LABELS and run.version in version_numbers:
            # The outputs in its label requests may repeat what its block quoted.
            drop_proposal(session, run, "An example that the block quotes was erased.")
            mark_run_due(task)
    if may_be_in_outputs:
        response_cache.delete_by_task(session, task.id)
        output_diffs.delete_by_task(session, task.id)


def _cancel_file_evaluations(session: Session, task: Task, targets: ErasureTargets) -> None:
    """Cancel each evaluation whose file has the erased text, which deletes that file."""
    fingerprints = {compute_fingerprint(request.input) for request in targets.requests}
    for run in runs.list_unfinished_evaluations(session, task.id):
        if evaluation_files.has_matching_row(session, run.id, fingerprints, targets.user_key):
            stop_after_erasure(session, task, run)


def stop_after_erasure(session: Session, task: Task, run: Run) -> None:
    cancel_run(session, run, STOPPED_BY_ERASURE)
    if run.kind is not RunKind.EVALUATION:
        mark_run_due(task)
