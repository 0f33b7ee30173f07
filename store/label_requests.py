"""Queries on label requests."""

from typing import NamedTuple

from sqlmodel import Session, col, delete, func, select

from core.protocol.chat_request import ChatRequest
from store.tables import Completion, Example, LabelRequest, Run


class LabelRequestRow(NamedTuple):
    label_request: LabelRequest
    completion: Completion
    label: str | None


class RequestedInputs(NamedTuple):
    messages_digests: set[str]
    input_fingerprints: set[str]

    def contains(self, messages_digest: str, input_fingerprint: str) -> bool:
        return (
            messages_digest in self.messages_digests or input_fingerprint in self.input_fingerprints
        )


def load_requested_inputs(session: Session, task_id: str) -> RequestedInputs:
    """Return the inputs of the task's label requests, which exist only while they are pending."""
    query = select(LabelRequest.input_fingerprint, Completion.request).select_from(LabelRequest)
    run_ids = select(Run.id).where(Run.task_id == task_id)
    rows = session.exec(query.join(Completion).where(col(LabelRequest.run_id).in_(run_ids))).all()
    return RequestedInputs(
        {ChatRequest.parse(body).messages_digest for key, body in rows if body and not key},
        {fingerprint for fingerprint, _ in rows if fingerprint},
    )


def list_by_run(session: Session, run: Run) -> list[LabelRequestRow]:
    """Return the run's label requests, each with its label if it has one.

    The label comes from an example with the same input, or else from feedback on the completion.
    """
    query = select(LabelRequest, Completion).join(Completion).where(LabelRequest.run_id == run.id)
    rows = session.exec(query.order_by(col(LabelRequest.id))).all()
    fingerprints = [label_request.input_fingerprint for label_request, _ in rows]
    labels_query = select(Example.input_fingerprint, Example.output).where(
        Example.task_id == run.task_id, col(Example.input_fingerprint).in_(fingerprints)
    )
    # The last row for a fingerprint wins, and a given output takes precedence over a score.
    labels_query = labels_query.order_by(
        col(Example.from_positive_feedback).desc(), col(Example.labelled_at)
    )
    labels_by_fingerprint = dict(session.exec(labels_query).all())
    return [
        LabelRequestRow(
            label_request,
            completion,
            labels_by_fingerprint.get(label_request.input_fingerprint or "") or completion.label,
        )
        for label_request, completion in rows
    ]


def get_answered_fingerprints(session: Session, task_id: str) -> set[str]:
    """Return the input fingerprints of the examples whose label a run requested."""
    query = select(Example.input_fingerprint).filter_by(task_id=task_id, was_requested=True)
    return set(session.exec(query))


def count_answers_since(session: Session, task_id: str, since: float) -> int:
    """Return how many examples were labelled after `since` because a run requested it."""
    query = select(func.count()).where(
        Example.task_id == task_id, col(Example.was_requested), Example.labelled_at > since
    )
    return session.exec(query).one()


def delete_by_run(session: Session, run_id: str) -> None:
    session.exec(delete(LabelRequest).where(col(LabelRequest.run_id) == run_id))
