"""The rules by which feedback becomes labels, within the caller's transaction.

A score never replaces or removes an output that was given explicitly. Feedback on an episode never
replaces feedback on one of its steps.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from sqlmodel import Session

from core.protocol.chat_request import ChatRequest
from core.protocol.chat_response import strip_thinking
from core.protocol.stored_request import parse_stored_request
from core.text.normalization import compute_digest, compute_fingerprint
from optimizer.dataset.eligibility import describe_unusable_feedback
from optimizer.lifecycle.revocation import remove_examples_from_versions
from optimizer.scorers.exact_match import canonicalize_output
from optimizer.services.labels import (
    Label,
    LabelInput,
    list_example_digests,
    store_labels,
)
from optimizer.services.schemas.completions import LabelOutcome
from store import completions, examples, tasks
from store.audit import AuditActor
from store.tables import Completion

# A batch of feedback is stored in parts, since each pending label holds copies of its request.
_MAX_PENDING_BYTES = 4_000_000

_UNSTORED_REQUEST = (
    "Its request was not stored, because it has media or a history that the backend holds."
)


class FeedbackItem(NamedTuple):
    completion: Completion
    output: str | None
    score: float | None
    comment: str | None
    is_for_episode: bool


class FeedbackOutcome(NamedTuple):
    example_outcome: LabelOutcome
    warning: str | None
    """Why no run can use the feedback."""


def apply_feedback(
    session: Session, items: Sequence[FeedbackItem], actor: AuditActor
) -> list[FeedbackOutcome]:
    """Record each item on its completion, and return what happened to its example."""
    outcomes: list[LabelOutcome] = ["none"] * len(items)
    warnings: list[str | None] = [_UNSTORED_REQUEST] * len(items)
    # By task id and then by input fingerprint: the item's index and its label.
    batches: defaultdict[str, dict[str, tuple[int, Label]]] = defaultdict(dict)

    def flush_batches() -> None:
        for task_id, batch in batches.items():
            indexes, labels = zip(*batch.values(), strict=True)
            batch_outcomes = store_labels(session, task_id, labels, actor)
            for index, outcome in zip(indexes, batch_outcomes, strict=True):
                outcomes[index] = outcome
        batches.clear()

    bodies = completions.iter_requests(session, [item.completion.id for item in items])
    pending_bytes = 0
    for index, (item, body) in enumerate(zip(items, bodies, strict=True)):
        item = _resolve_precedence(item)
        completion, task_id = item.completion, item.completion.task_id
        if body is None:
            _update_completion(item, explicit_output=None)
            continue
        request = parse_stored_request(body, completion.uses_stored_history)
        # Labels are stored in batches, but those for the same input must be stored in order.
        fingerprint = compute_fingerprint(request.input)
        if fingerprint in batches.get(task_id, ()) or pending_bytes > _MAX_PENDING_BYTES:
            flush_batches()
            pending_bytes = 0
        pending_bytes += len(body)
        is_positive = item.output is None and item.score == 1
        lacks_label = is_positive and _get_complete_output(completion) is None
        warnings[index] = describe_unusable_feedback(request, lacks_label=lacks_label)
        explicit_output = find_explicit_output(session, task_id, request) if is_positive else None
        output = _update_completion(item, explicit_output)
        _copy_comment_to_example(session, item, output, request.messages_digest)
        if output is not None:
            label = Label(
                LabelInput.from_request(request),
                output,
                completion.public_id,
                from_positive_feedback=is_positive,
                is_correction=_is_correction(output, _get_complete_output(completion)),
                episode_id=completion.episode_id,
                comment=completion.comment,
            )
            batches[task_id][fingerprint] = index, label
        elif explicit_output is not None:
            outcomes[index] = "unchanged"
        elif _retract_positive_feedback(session, completion, request.messages_digest, actor):
            outcomes[index] = "removed"
    flush_batches()
    return list(map(FeedbackOutcome, outcomes, warnings))


def _resolve_precedence(item: FeedbackItem) -> FeedbackItem:
    """Record a step's feedback as direct, or replace an episode's with the step's direct values."""
    completion = item.completion
    if item.is_for_episode:
        return item._replace(
            score=completion.score if completion.has_direct_score else item.score,
            comment=None if completion.has_direct_comment else item.comment,
        )
    completion.has_direct_score |= item.score is not None
    completion.has_direct_comment |= item.comment is not None
    return item


def _update_completion(item: FeedbackItem, explicit_output: str | None) -> str | None:
    """Store the item's score and label on its completion, and return that label.

    A score of 1 implies the model's output as the label, unless that contradicts the completion's
    label or `explicit_output`.
    """
    completion, output, score, comment, _ = item
    if comment is not None:
        completion.comment = comment or None
    if score is not None:
        completion.score = score
    if output is None and score == 1:
        model_output = _get_complete_output(completion)
        output = (
            model_output if {completion.label, explicit_output} <= {None, model_output} else None
        )
    if output is not None:
        completion.label = output
    return output


def _copy_comment_to_example(
    session: Session, item: FeedbackItem, new_label: str | None, digest: str
) -> None:
    """Apply a comment that came without a label, or its removal, to the completion's example."""
    completion = item.completion
    if item.comment is None or completion.label is None or (item.comment and new_label):
        return
    example = examples.get_by_messages_digests(session, completion.task_id, [digest]).get(digest)
    if example and example.completion_id == completion.public_id:
        task = tasks.get_task(session, completion.task_id)
        if completion.comment is None or not example.is_shared_individually(task):
            example.comment = completion.comment


def find_explicit_output(session: Session, task_id: str, request: ChatRequest) -> str | None:
    """Return the output that was given explicitly for `request`, rather than implied by a score."""
    digests = list_example_digests(request)
    examples_by_digest = examples.get_by_messages_digests(session, task_id, digests)
    for example in map(examples_by_digest.get, digests):
        if example and not example.from_positive_feedback and not example.teacher:
            return example.output
    return None


def compute_label_digest(session: Session, completion: Completion) -> str:
    """Return a digest of the completion's given output, to detect a concurrent label."""
    output = completion.label
    if completion.request:
        request = parse_stored_request(completion.request, completion.uses_stored_history)
        output = find_explicit_output(session, completion.task_id, request)
    return compute_digest((output or "").encode())


def _retract_positive_feedback(
    session: Session, completion: Completion, digest: str, actor: AuditActor
) -> bool:
    """Delete the example that a score of 1 created, and return whether there was one.

    A lower score never deletes an example whose output was given explicitly.
    """
    example = examples.get_by_messages_digests(session, completion.task_id, [digest]).get(digest)
    if (
        not example
        or not (example.from_positive_feedback or example.teacher)
        or strip_thinking(example.output) != strip_thinking(_get_complete_output(completion) or "")
    ):
        return False
    task = tasks.get_task(session, completion.task_id)
    if completion.label == example.output:
        completion.label = None
    remove_examples_from_versions(session, task, {example.id}, actor)
    examples.delete_by_ids(session, task, [example.id])
    return True


def get_live_score(completion: Completion) -> float | None:
    """Return the completion's score, or else 1 if its label equals its output and 0 if not.

    A correction takes precedence over a score of 1.
    """
    output = _get_complete_output(completion)
    if completion.score not in (None, 1) or completion.label is None or output is None:
        return completion.score
    return float(not _is_correction(completion.label, output))


def _is_correction(label: str, output: str | None) -> bool:
    return canonicalize_output(strip_thinking(label)) != canonicalize_output(
        strip_thinking(output or "")
    )


def _get_complete_output(completion: Completion) -> str | None:
    """Return the single, complete, non-blank output. Without one, a score implies no label."""
    if completion.status != "completed" or completion.is_truncated or len(completion.outputs) != 1:
        return None
    return completion.outputs[0] if completion.outputs[0].strip() else None
