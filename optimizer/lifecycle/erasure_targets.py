"""Finds the completions and examples that an erasure must delete."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from sqlmodel import Session

from core.protocol.chat_request import ChatRequest
from core.text.normalization import compute_fingerprint
from store import completions, erasure_queries, evaluation_files, examples, versions
from store.tables import Completion, Example
from store.user_keys import compute_user_key

# Without a user id, a shorter input, such as a greeting, does not identify a conversation.
_MIN_IDENTIFYING_CHARACTERS = 20


@dataclass(frozen=True)
class ErasureTargets:
    """The rows of one task that hold the text to erase."""

    completions: Sequence[Completion] = ()
    examples: Sequence[Example] = ()
    user_key: str | None = None
    """Set if an end user is erased."""

    @cached_property
    def requests(self) -> list[ChatRequest]:
        bodies = {row.request for row in self.completions} | {row.request for row in self.examples}
        return [ChatRequest.parse(body) for body in bodies if body]


def find_related_requests(session: Session, row: Completion | Example) -> list[bytes]:
    """Return the bodies of the steps of the episode of `row`, and of its later turns.

    It scans the task's requests, so call it outside a write transaction.
    """
    steps = (step.request for step in _list_episode_steps(session, row) if step.request)
    return list({*steps, *_find_later_turns(session, row)})


def _list_episode_steps(session: Session, row: Completion | Example) -> list[Completion | Example]:
    """Any step can repeat another's text in another form, such as a summary of a tool result."""
    if row.episode_id is None:
        return []
    steps = erasure_queries.list_episode_rows(session, row.task_id, row.episode_id)
    return [step for step in steps if len({row.user_key, step.user_key} - {None}) < 2]


def _find_later_turns(session: Session, row: Completion | Example) -> list[bytes]:
    """Return the bodies of requests whose history repeats the conversation of `row`."""
    if row.request is None:
        return []
    request = ChatRequest.parse(row.request)
    turn_count = len(request.user_texts)

    def is_later_turn(other: ChatRequest) -> bool:
        if (
            len(other.user_texts) <= turn_count
            or other.user_texts[:turn_count] != request.user_texts
        ):
            return False
        if request.end_user and other.end_user:
            return request.end_user == other.end_user
        return len(request.input) >= _MIN_IDENTIFYING_CHARACTERS

    candidates = erasure_queries.iter_rows_that_may_contain(session, row.task_id, request.input)
    bodies = (other.request for other in candidates if other.request)
    return list({body for body in bodies if is_later_turn(ChatRequest.parse(body))})


def find_targets_by_text(
    session: Session, row: Completion | Example, related_requests: Sequence[bytes]
) -> ErasureTargets:
    """Return `row`, its episode, and the rows with its user messages or a related request's.

    The rows of another end user are left out.
    """
    # A step with media has no request, but its output and comment can repeat the text.
    rows = [row, *_list_episode_steps(session, row)]
    logged = {item.id: item for item in rows if isinstance(item, Completion)}
    labelled = {item.id: item for item in rows if isinstance(item, Example)}
    for request in map(ChatRequest.parse, filter(None, [row.request, *related_requests])):
        checksum = completions.compute_input_checksum(request.input)
        for completion in completions.list_by_input_checksum(session, row.task_id, checksum):
            if _is_duplicate(request, completion.request):
                logged[completion.id] = completion
        fingerprint = compute_fingerprint(request.input)
        for example in examples.list_by_input_fingerprint(session, row.task_id, fingerprint):
            if _is_duplicate(request, example.request):
                labelled[example.id] = example
    return ErasureTargets(list(logged.values()), list(labelled.values()))


def find_targets_by_user(
    session: Session, user: str, task_prefix: str
) -> dict[str, ErasureTargets]:
    """Return the rows of `user` by task id, including tasks where only a version records them."""
    logged = completions.list_by_user(session, user, task_prefix)
    labelled = examples.list_by_user(session, user, task_prefix)
    user_key = compute_user_key(user)
    task_ids = {row.task_id for row in logged} | {row.task_id for row in labelled}
    task_ids |= evaluation_files.find_task_ids_by_user(session, user_key, task_prefix)
    return {
        task_id: ErasureTargets(
            [row for row in logged if row.task_id == task_id],
            [row for row in labelled if row.task_id == task_id],
            user_key,
        )
        for task_id in task_ids
        | versions.find_task_ids_by_source_user(session, user_key, task_prefix)
    }


def _is_duplicate(request: ChatRequest, body: bytes | None) -> bool:
    if not body:
        return False
    other = ChatRequest.parse(body)
    end_users = {request.end_user, other.end_user} - {None}
    return other.user_texts == request.user_texts and len(end_users) < 2
