"""Changes stored examples, and applies the effects on versions and scheduling."""

import time
from dataclasses import dataclass, field

from sqlmodel import Session

from optimizer.lifecycle.revocation import remove_examples_from_versions
from optimizer.lifecycle.runs import mark_run_due
from store import examples
from store.audit import AuditActor
from store.runs import remove_from_breakdowns
from store.tables import Example, Task


@dataclass
class ExampleEditor:
    """Edits the examples of `task`. Call `propagate_changes` in the same transaction."""

    session: Session
    task: Task
    _revoked_ids: set[int] = field(default_factory=set)
    _corrected_ids: set[int] = field(default_factory=set)
    _private_fingerprints: set[str] = field(default_factory=set)

    def update_example(
        self,
        example: Example,
        output: str,
        shareable: bool | None,
        is_correction: bool | None = None,
    ) -> bool:
        """Set the example's `output` and sharing, and return whether either changed.

        Only a `shareable` that is not None changes `is_marked_private`. Only feedback can supply
        `is_correction`, because it needs the model's output.
        """
        previous_values = example.output, example.shareable, example.is_marked_private
        if shareable is not None:
            self._set_sharing(example, shareable)
        if output != example.output:
            example.output, example.references = output, []
            example.labelled_at, example.exclusion_reason = time.time(), None
            example.is_correction = (
                bool(example.completion_id) if is_correction is None else is_correction
            )
            # An earlier permission to quote the example applied to its previous output.
            example.shareable = bool(shareable)
            self._revoked_ids.add(example.id)
            self._corrected_ids.add(example.id)
        return previous_values != (output, example.shareable, example.is_marked_private)

    def mark_input_private(self, input_fingerprint: str) -> None:
        """Mark every example with this input as private, since any of them would quote its text."""
        self._private_fingerprints.add(input_fingerprint)

    def propagate_changes(self, actor: AuditActor) -> None:
        """Stop serving the examples that were corrected or marked as private."""
        for example in examples.list_without_private_mark(
            self.session, self.task.id, list(self._private_fingerprints)
        ):
            self._set_sharing(example, False)
        remove_from_breakdowns(self.session, self.task.id, self._corrected_ids)
        if self._revoked_ids:
            remove_examples_from_versions(self.session, self.task, self._revoked_ids, actor)

    def _set_sharing(self, example: Example, shareable: bool) -> None:
        if shareable != example.is_shareable(self.task):
            mark_run_due(self.task)
        example.shareable, example.is_marked_private = shareable, not shareable
        if not shareable:
            self._revoked_ids.add(example.id)
            self.mark_input_private(example.input_fingerprint)
