"""Converts logged requests into cases without a label, which a judge with a rubric can score."""

import time
from dataclasses import replace

from optimizer.dataset.case_builder import CaseBuilder
from optimizer.dataset.cases import DatasetSplit, EvaluationCase, is_held_out
from optimizer.dataset.snapshot import RunSnapshot
from store.tasks import DAY_SECONDS


def build_logged_cases(snapshot: RunSnapshot, builder: CaseBuilder) -> list[EvaluationCase]:
    """Return a case for each distinct recent request, oldest first. None has the logged output."""
    # Older completions all have feedback, since the others have expired.
    since = time.time() - snapshot.task.retention_days * DAY_SECONDS
    # An episode gets the key of its first step, which later steps then cannot change.
    completions = [row for row in reversed(snapshot.recent_completions) if row.created_at > since]
    created_at = {row.id: row.created_at for row in completions}
    return [
        replace(case, labelled_at=created_at[str(case.completion_id)])
        for case in builder.build_completion_cases(completions)
    ]


def add_logged_cases(
    split: DatasetSplit, snapshot: RunSnapshot, builder: CaseBuilder
) -> DatasetSplit:
    """Return `split` with the logged requests that it lacks, each in its conversation's half."""
    logged = build_logged_cases(snapshot, builder)
    labelled_digests = {case.request.messages_digest for case in split.all_cases}
    new_cases = [case for case in logged if case.request.messages_digest not in labelled_digests]
    training = [case for case in new_cases if not is_held_out(case.conversation_key)]
    held_out = [*split.held_out, *(c for c in new_cases if is_held_out(c.conversation_key))]
    return replace(
        split,
        training=builder.drop_duplicates([*split.training, *training], held_out),
        held_out=held_out,
        logged_digests={case.request.messages_digest for case in logged},
    )
