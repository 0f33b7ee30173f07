"""Stores labels as examples, within the caller's transaction.

The latest label for a request takes precedence, and storing a label again changes nothing.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal, Self

from msgspec import Struct
from sqlmodel import Session

from core.protocol.chat_request import ChatRequest
from core.protocol.stored_request import parse_stored_request
from core.text.normalization import compute_fingerprint
from optimizer.lifecycle.runs import mark_run_due
from optimizer.services.example_editor import ExampleEditor
from optimizer.services.schemas.completions import LabelOutcome
from store import examples, label_requests, tasks
from store.audit import AuditActor
from store.tables import Example, Task
from store.user_keys import compute_user_keys

# A row that is being inserted or updated takes several kB of memory.
_STORE_BATCH_SIZE = 2000


class LabelInput(Struct, frozen=True, gc=False):
    """A request, reduced to what storing its label needs.

    An upload holds one for each row. A `ChatRequest` takes several times the memory, and the
    garbage collector would scan 200,000 of them in one pause.
    """

    body: bytes
    messages_digest: str
    fingerprint: str
    uses_stored_history: bool
    is_single_turn: bool
    user_key: str | None
    safety_key: str | None

    @classmethod
    def from_request(cls, request: ChatRequest) -> Self:
        return cls(
            # The encoder's result has unused capacity, which a copy does not.
            bytes(memoryview(request.encode())),
            request.messages_digest,
            compute_fingerprint(request.input),
            request.uses_stored_history,
            is_single_turn(request),
            **compute_user_keys(request),
        )

    @property
    def user_keys(self) -> dict[str, str | None]:
        return {"user_key": self.user_key, "safety_key": self.safety_key}

    def parse_request(self) -> ChatRequest:
        return parse_stored_request(self.body, self.uses_stored_history)


class Label(Struct, frozen=True, gc=False):
    input: LabelInput
    output: str
    completion_id: str | None = None
    references: Sequence[str] = ()
    from_positive_feedback: bool = False
    """`output` is the model's own output, which was given a score of 1."""
    is_correction: bool = False
    """`output` differs from the model's output."""
    sharing: Literal["denied", "unset"] | None = None
    """Set if an uploaded row has `shareable: false`. It is `unset` if that is only the default,
    with which the API listed the example."""
    is_exported_feedback: bool = False
    """The uploaded row is a listed example that came from feedback."""
    episode_id: str | None = None
    comment: str | None = None


def store_labels(
    session: Session,
    task_id: str,
    labels: Sequence[Label],
    actor: AuditActor,
    shareable: bool | None = None,
) -> list[LabelOutcome]:
    """Store `labels` as examples, and return for each `added`, `updated` or `unchanged`."""
    last_indexes = {label.input.messages_digest: index for index, label in enumerate(labels)}
    task = tasks.get_or_create_task(session, task_id)
    outcomes: list[LabelOutcome] = ["unchanged"] * len(labels)
    editor = ExampleEditor(session, task)
    requested_inputs = label_requests.load_requested_inputs(session, task_id)
    denied_digests = {label.input.messages_digest for label in labels if label.sharing == "denied"}
    _correct_equivalent_examples(editor, [labels[index] for index in last_indexes.values()])
    digests = list(last_indexes)
    for start in range(0, len(digests), _STORE_BATCH_SIZE):
        batch_digests = digests[start : start + _STORE_BATCH_SIZE]
        existing_examples = examples.get_by_messages_digests(session, task_id, batch_digests)
        new_rows = []
        for digest in batch_digests:
            index = last_indexes[digest]
            label, example = labels[index], existing_examples.get(digest)
            row_shareable = (
                False
                if digest in denied_digests
                else _resolve_sharing(task, example, label, shareable)
            )
            if example:
                is_relabelled = _merge_label_source(task, example, label)
                is_correction = label.is_correction if label.completion_id else None
                is_changed = editor.update_example(
                    example, label.output, row_shareable, is_correction
                )
                task.label_changes += is_relabelled
                outcomes[index] = "updated" if is_changed or is_relabelled else "unchanged"
                example.was_requested |= requested_inputs.contains(
                    digest, example.input_fingerprint
                )
                if label.references:
                    example.references = list(label.references)
            else:
                outcomes[index] = "added"
                row = _build_example_row(task_id, digest, label, row_shareable)
                row["was_requested"] = requested_inputs.contains(digest, row["input_fingerprint"])
                if row_shareable is False:
                    editor.mark_input_private(row["input_fingerprint"])
                new_rows.append(row)
        _insert_examples(session, task, new_rows)
    editor.propagate_changes(actor)
    return outcomes


def _resolve_sharing(
    task: Task, example: Example | None, label: Label, shareable: bool | None
) -> bool | None:
    """Return the upload's `shareable`, or False if a row listed as unshareable would be shared."""
    if shareable is None and label.sharing == "unset":
        is_shared = example.is_shareable(task) if example else task.share_examples
        return False if is_shared else None
    return shareable


def _correct_equivalent_examples(editor: ExampleEditor, labels: Sequence[Label]) -> None:
    """Copy each given output to the example that has the same input in the other stored form.

    An uploaded `{input, output}` row is stored without a system prompt, and feedback with one. If
    several examples have the input, its output may depend on the system prompt, so none changes.
    """
    if not editor.task.example_count:
        return
    labels_by_fingerprint = {
        label.input.fingerprint: label
        for label in labels
        if not label.from_positive_feedback and label.input.is_single_turn
    }
    digests = {label.input.messages_digest for label in labels}
    matches: defaultdict[str, list[Example]] = defaultdict(list)
    for example in examples.list_by_other_digests(
        editor.session, editor.task.id, list(labels_by_fingerprint), digests
    ):
        matches[example.input_fingerprint].append(example)
    for fingerprint, (example, *other_examples) in matches.items():
        label = labels_by_fingerprint[fingerprint]
        request = parse_stored_request(example.request, example.uses_stored_history)
        label_request = label.input.parse_request()
        has_bare_input = 1 in (len(request.messages), len(label_request.messages))
        is_same_input = is_single_turn(request) and request.input == label_request.input
        if has_bare_input and is_same_input and not other_examples:
            editor.update_example(example, label.output, shareable=None)
            example.from_positive_feedback, example.teacher = False, None


def is_single_turn(request: ChatRequest) -> bool:
    is_one_message = len(request.messages) == request.system_message_count + 1
    return is_one_message and not request.uses_stored_history


def list_example_digests(request: ChatRequest) -> list[str]:
    """Return the `messages_digest` of each example that would label `request`, its own first.

    An uploaded `{input, output}` row applies to that input under any system prompt.
    """
    if not is_single_turn(request):
        return [request.messages_digest]
    upload = ChatRequest.from_messages([{"role": "user", "content": request.input}])
    return [request.messages_digest, upload.messages_digest]


def _insert_examples(session: Session, task: Task, rows: Sequence[dict[str, Any]]) -> None:
    """Insert `rows`. Those without a sharing decision inherit the private mark of their input."""
    undecided_rows = [row for row in rows if not (row["shareable"] or row["is_marked_private"])]
    private_fingerprints = examples.filter_private_fingerprints(
        session, task.id, [row["input_fingerprint"] for row in undecided_rows]
    )
    for row in undecided_rows:
        row["is_marked_private"] = row["input_fingerprint"] in private_fingerprints
    # The first shareable rows change what a search can find. Later ones count as new labels.
    if any(row["shareable"] for row in rows) and not examples.has_shareable(session, task):
        mark_run_due(task)
    examples.insert_rows(session, task, rows)
    task.label_changes += len(rows)


def _build_example_row(
    task_id: str, digest: str, label: Label, shareable: bool | None
) -> dict[str, Any]:
    """Return the column values of a new example, for a bulk insert."""
    return {
        "task_id": task_id,
        "created_at": time.time(),
        "messages_digest": digest,
        "input_fingerprint": label.input.fingerprint,
        "request": label.input.body,
        "uses_stored_history": label.input.uses_stored_history,
        "output": label.output,
        "references": list(label.references),
        "shareable": shareable is True,
        "is_marked_private": shareable is False,
        "completion_id": label.completion_id,
        "from_positive_feedback": label.from_positive_feedback,
        "is_correction": label.is_correction,
        "labelled_at": time.time(),
        "episode_id": label.episode_id,
        "comment": label.comment,
        **label.input.user_keys,
    }


def _merge_label_source(task: Task, example: Example, label: Label) -> bool:
    """Copy the label's origin to `example`. Return whether its output or references differ."""
    is_new_output = example.output != label.output
    if example.teacher and (is_new_output or not label.is_exported_feedback):
        example.teacher, example.from_positive_feedback = None, label.from_positive_feedback
    # Uploading an edited export must not turn the rows that nobody edited into given outputs.
    if is_new_output or not label.is_exported_feedback:
        example.from_positive_feedback &= label.from_positive_feedback
    user_keys = label.input.user_keys
    is_same_user = user_keys == {name: getattr(example, name) for name in user_keys}
    # The operator shared the example without this feedback's text: its comment, and the tool calls
    # in its history, which `messages_digest` ignores. A new output clears that permission.
    is_unreviewed = example.is_shared_individually(task) and bool(label.completion_id)
    adds_unreviewed_history = is_unreviewed and not label.input.is_single_turn
    if label.completion_id and (is_new_output or (is_same_user and not adds_unreviewed_history)):
        # The application's request parameters may have changed since the example was stored.
        example.request, example.completion_id = label.input.body, label.completion_id
        example.uses_stored_history = label.input.uses_stored_history
        example.sqlmodel_update(user_keys)
    # Erasing an end user would not reach their comment on another user's example.
    accepts_comment = (is_same_user or not label.completion_id) and not is_unreviewed
    if is_new_output or (label.comment and accepts_comment):
        example.comment = label.comment
    example.episode_id = example.episode_id or label.episode_id
    has_new_references = bool(label.references) and list(label.references) != example.references
    return is_new_output or has_new_references
