"""Tracks which stored rows a running run depends on, so that other erasures do not stop it."""

from dataclasses import dataclass, field
from typing import Self

from sqlmodel import Session

from core.prompt.erased_data import ErasedData
from core.prompt.request_template import RequestTemplate
from optimizer.dataset.snapshot import RunSnapshot
from optimizer.evaluation.erased_completions import ErasedCompletions
from optimizer.lifecycle.provenance import has_remaining_source
from store import examples
from store.provenance import ErasureNotice
from store.tables import Task


@dataclass
class RunSources:
    label_hashes: dict[int, int] = field(default_factory=dict)
    """The hash of each example's label when the run started, by example id."""
    feedback_completion_ids: set[str] = field(default_factory=set)
    """The completions that it uses as negative cases, or whose requested labels it scores."""
    template: RequestTemplate | None = None
    reference_digest: str | None = None
    """The reference request, until the setup finds that no case borrows private text from it."""
    erased_completions: ErasedCompletions = field(default_factory=ErasedCompletions)

    @classmethod
    def load(cls, session: Session, snapshot: RunSnapshot) -> Self:
        reference = snapshot.traffic.reference_request
        return cls(
            load_label_hashes(session, snapshot.task),
            {row.id for row in snapshot.negative_completions}
            | {row.completion.id for row in snapshot.label_requests},
            snapshot.traffic.template,
            reference.messages_digest if reference else None,
        )

    def is_affected(self, session: Session, task: Task, notice: ErasureNotice) -> bool:
        """Return whether the run cannot continue without the rows in `notice`."""
        return (
            not notice.example_ids.isdisjoint(self.label_hashes)
            or not notice.completion_ids.isdisjoint(self.feedback_completion_ids)
            or self.reference_digest in notice.messages_digests
            or (
                self.template is not None and not has_remaining_source(session, task, self.template)
            )
        )

    def find_changed_ids(self, session: Session, task: Task) -> set[int]:
        """Return the examples that were deleted or corrected since `load`."""
        current_hashes = load_label_hashes(session, task)
        return {id_ for id_, _ in self.label_hashes.items() - current_hashes.items()}

    def find_erased_data(self, session: Session, task: Task) -> ErasedData:
        """Return the examples that are private now, or were deleted or corrected since `load`."""
        current_hashes = load_label_hashes(session, task)
        shareable_ids = examples.get_shareable_ids(session, task)
        unusable_ids = {
            example_id
            for example_id, label_hash in self.label_hashes.items()
            if example_id not in shareable_ids or current_hashes[example_id] != label_hash
        }
        deleted_ids = self.label_hashes.keys() - current_hashes.keys()
        return ErasedData(unusable_ids, deleted_example_ids=deleted_ids)


def load_label_hashes(session: Session, task: Task) -> dict[int, int]:
    labels = examples.get_outputs_by_id(session, task.id)
    return {example_id: hash(label) for example_id, label in labels.items()}
