"""Stores a teacher's labels as examples, which never replace a person's."""

import time
from collections.abc import Mapping
from itertools import islice

from sqlmodel import Session

from core.protocol.chat_request import ChatRequest
from core.protocol.chat_response import strip_thinking
from core.protocol.stored_request import parse_stored_request
from core.text.normalization import compute_fingerprint
from optimizer.dataset.row_sampling import limit_total_length
from optimizer.dataset.snapshot import MAX_RECENT_COMPLETIONS
from optimizer.lifecycle.revocation import remove_examples_from_versions
from store import completions, examples
from store.audit import OPTIMIZER_ACTOR_NAME, AuditActor
from store.tables import Completion, Example, Task

TARGET_LABEL_COUNT = 300
"""A teacher labels requests until the task has this many of its labels."""
_MAX_SCANNED_BYTES = 24_000_000
_SCAN_BATCH_SIZE = 100


def count_unlabelled_inputs(session: Session, task: Task, since: float, limit: int) -> int:
    """Return how many distinct inputs after the Unix time `since` lack a label, up to `limit`."""
    stored_ids = completions.list_completed_ids(session, task.id, since, MAX_RECENT_COMPLETIONS)
    bodies = filter(None, completions.iter_requests(session, stored_ids))
    fingerprints = (
        compute_fingerprint(ChatRequest.parse(body).input)
        for body in limit_total_length(bodies, _MAX_SCANNED_BYTES)
    )
    unlabelled: set[str] = set()
    while len(unlabelled) < limit and (batch := list(islice(fingerprints, _SCAN_BATCH_SIZE))):
        labelled = examples.filter_labelled_fingerprints(session, task.id, batch, task.teacher)
        unlabelled |= set(batch) - labelled
    return min(len(unlabelled), limit)


def get_disapproved_output(completion: Completion) -> str | None:
    """Return the completion's output if a person gave it a score below 1."""
    is_disapproved = completion.score is not None and completion.score < 1 and completion.outputs
    return strip_thinking(completion.outputs[0]) if is_disapproved else None


def store_teacher_labels(
    session: Session, task: Task, teacher: str, outputs: Mapping[str, str]
) -> None:
    """`outputs` is by completion id. A completion that was erased or scored low gets no label."""
    replaced_ids = set()
    for completion in completions.list_by_stored_ids(session, outputs):
        output = outputs[completion.id]
        if not completion.request or output == get_disapproved_output(completion):
            continue
        request = parse_stored_request(completion.request, completion.uses_stored_history)
        fingerprint = compute_fingerprint(request.input)
        existing = examples.list_by_input_fingerprint(session, task.id, fingerprint)
        if any(example.teacher is None for example in existing):
            continue
        task.label_changes += 1
        if example := next(
            (row for row in existing if row.messages_digest == request.messages_digest), None
        ):
            example.output, example.teacher, example.shareable = output, teacher, False
            example.labelled_at, example.exclusion_reason = time.time(), None
            replaced_ids.add(example.id)
            continue
        task.example_count += 1
        session.add(
            Example(
                task_id=task.id,
                messages_digest=request.messages_digest,
                input_fingerprint=fingerprint,
                request=completion.request,
                output=output,
                completion_id=completion.public_id,
                user_key=completion.user_key,
                safety_key=completion.safety_key,
                is_marked_private=any(row.is_marked_private for row in existing),
                episode_id=completion.episode_id,
                teacher=teacher,
            )
        )
    remove_examples_from_versions(session, task, replaced_ids, AuditActor(OPTIMIZER_ACTOR_NAME))
