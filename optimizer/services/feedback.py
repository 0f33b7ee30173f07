"""Matches feedback to logged completions and stores it."""

import time
from collections.abc import Mapping, Sequence
from itertools import chain, groupby, islice
from typing import NamedTuple, Protocol

from sqlmodel import Session

from core import ids
from core.errors import (
    ApiError,
    ConflictError,
    GoneError,
    InvalidRequestError,
    NotFoundError,
    UnavailableError,
)
from core.protocol.chat_request import ChatRequest
from optimizer.services.context import ServiceContext
from optimizer.services.feedback_rules import (
    FeedbackItem,
    FeedbackOutcome,
    apply_feedback,
    compute_label_digest,
    get_live_score,
)
from optimizer.services.schemas.completions import FeedbackRequest, FeedbackResponse
from store import completions, tasks
from store.audit import AuditActor
from store.tables import Completion

# An id is issued when its request arrives, but is logged only when the response ends.
_MAX_RESPONSE_SECONDS = 600
_MAX_CLOCK_SKEW_SECONDS = 60
_MAX_EPISODE_STEPS = 1000


class FeedbackSender(Protocol):
    """The authenticated caller that sends feedback."""

    @property
    def name(self) -> str: ...

    @property
    def is_admin(self) -> bool: ...

    def can_access(self, task_id: str, /) -> bool: ...

    def require_access(self, task_id: str, /) -> str:
        """Return `task_id`, or raise ForbiddenError."""


class Submission(NamedTuple):
    """One call's feedback, which is stored whole or not at all."""

    sender: FeedbackSender
    requests: Sequence[FeedbackRequest]
    expected_label_digest: str | None = None
    """If `compute_label_digest` no longer returns it, the submission is a conflict."""


class UnloggedError(Exception):
    """A completion is not in the database. `error` is for the caller, if it does not arrive."""

    def __init__(self, error: ApiError, is_retryable: bool) -> None:
        super().__init__(str(error))
        self.error, self.is_retryable = error, is_retryable


def store_feedback(
    context: ServiceContext,
    sender: FeedbackSender,
    requests: Sequence[FeedbackRequest],
    *,
    expected_label_digest: str | None = None,
) -> list[FeedbackResponse]:
    """Store feedback on completions that are already logged, or raise `ApiError`."""
    (outcome,) = store_submissions(context, [Submission(sender, requests, expected_label_digest)])
    if isinstance(outcome, UnloggedError):
        raise GoneError("The completion has just been deleted.")
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def store_submissions(
    context: ServiceContext, submissions: Sequence[Submission]
) -> list[list[FeedbackResponse] | Exception]:
    """Store `submissions` in order and in one transaction. Return each one's result or error."""
    results: dict[int, list[FeedbackResponse] | Exception] = {}
    accepted: list[tuple[int, Submission, list[list[Completion]]]] = []
    with context.open_transaction(task_ids=(), refresh="if_version_changed") as session:
        completions_by_id = _lock_and_load(context, session, submissions)
        for index, submission in enumerate(submissions):
            try:
                targets = _find_completions(context, session, submission, completions_by_id)
            except (ApiError, UnloggedError) as error:
                results[index] = error
            else:
                accepted.append((index, submission, targets))
        previous_values = {
            row.id: (row, row.label, row.score)
            for *_, targets in accepted
            for row in chain.from_iterable(targets)
        }
        for name, group in groupby(accepted, key=lambda entry: entry[1].sender.name):
            entries = list(group)
            items = [
                FeedbackItem(
                    row, request.output, request.score, request.comment, request.is_for_episode
                )
                for _, submission, targets in entries
                for rows, request in zip(targets, submission.requests, strict=True)
                for row in rows
            ]
            outcomes = iter(apply_feedback(session, items, AuditActor(name)))
            for index, submission, targets in entries:
                results[index] = [
                    _build_response(
                        submission.sender, request, rows[-1], [*islice(outcomes, len(rows))]
                    )
                    for rows, request in zip(targets, submission.requests, strict=True)
                ]
    for row, previous_label, previous_score in previous_values.values():
        if (previous_label, previous_score) != (row.label, row.score):
            context.relay.record_labels(row.task_id, "feedback", 1)
            if (score := get_live_score(row)) is not None:
                context.relay.record_score(row.task_id, row.version, score)
    return [results[index] for index in range(len(submissions))]


def _lock_and_load(
    context: ServiceContext, session: Session, submissions: Sequence[Submission]
) -> dict[str, Completion]:
    """Lock the tasks of `submissions`, and return the completions that they name, by id."""
    requests = [request for submission in submissions for request in submission.requests]
    public_ids = [request.completion_id for request in requests if request.completion_id]
    if context.database.is_sqlite:
        return completions.get_by_ids(session, public_ids)
    task_ids = completions.get_task_ids(session, public_ids)
    task_ids |= {str(request.task) for request in requests if request.completion_id is None}
    context.database.lock_tasks(session, task_ids)
    # A completion that was logged in between is found at the next attempt.
    rows = completions.get_by_ids(session, public_ids)
    return {public_id: row for public_id, row in rows.items() if row.task_id in task_ids}


def _find_completions(
    context: ServiceContext,
    session: Session,
    submission: Submission,
    completions_by_id: Mapping[str, Completion],
) -> list[list[Completion]]:
    """Return the completions of each request. Raise unless the sender may label all of them."""
    sender, targets, unlogged = submission.sender, [], []
    for request in submission.requests:
        if request.completion_id is None:
            find_rows = _find_by_episode if request.is_for_episode else _find_by_reference
            rows = find_rows(session, sender, request)
        elif row := completions_by_id.get(request.completion_id):
            if not sender.can_access(row.task_id):
                raise _build_unknown_id_error(request.completion_id)
            rows = [row]
        else:
            rows = []
        if rows:
            targets.append(rows)
        else:
            unlogged.append(request)
    if unlogged:
        retention_seconds = tasks.get_min_retention_seconds(session)
        is_stalled = context.relay.is_completion_log_stalled()
        errors = [
            _build_unlogged_error(request, retention_seconds, is_stalled) for request in unlogged
        ]
        final_errors = [
            error
            for request, error in zip(unlogged, errors, strict=True)
            if request.completion_id is not None and not isinstance(error, UnavailableError)
        ]
        raise UnloggedError((final_errors or errors)[0], is_retryable=not final_errors)
    if (digest := submission.expected_label_digest) and any(
        row.label != request.output and compute_label_digest(session, row) != digest
        for (row, *_), request in zip(targets, submission.requests, strict=True)
    ):
        raise ConflictError("The completion was labelled after the page was loaded.")
    return targets


def _build_response(
    sender: FeedbackSender,
    request: FeedbackRequest,
    row: Completion,
    outcomes: Sequence[FeedbackOutcome],
) -> FeedbackResponse:
    # An episode's feedback is usable if that of any step is.
    outcome = min(reversed(outcomes), key=lambda item: item.warning is not None)
    response = FeedbackResponse(
        completion_id=request.completion_id or _get_visible_id(sender, row),
        task_id=row.task_id,
        example_outcome=outcome.example_outcome,
    )
    if request.is_for_episode:
        response.step_count = len(outcomes)
    if outcome.warning:
        response.warnings = [f"No run can use this feedback. {outcome.warning}"]
    return response


def _find_by_reference(
    session: Session, sender: FeedbackSender, request: FeedbackRequest
) -> list[Completion]:
    matches = completions.list_by_reference(
        session, sender.require_access(str(request.task)), str(request.reference_id)
    )
    request_digests = {
        ChatRequest.parse(match.request).messages_digest if match.request else match.id
        for match in matches
    }
    if len(request_digests) > 1:
        visible_ids = ", ".join(_get_visible_id(sender, match) for match in matches[-100:])
        raise ConflictError(
            "That reference matches several different requests. Give one of them as "
            f"completion_id: {visible_ids}.",
            param="reference_id",
        )
    # The matches are retries of one request. The application used the last completed one.
    return sorted(matches, key=lambda match: (match.status == "completed", match.id))[-1:]


def _find_by_episode(
    session: Session, sender: FeedbackSender, request: FeedbackRequest
) -> list[Completion]:
    task_id = sender.require_access(str(request.task))
    rows = completions.list_by_episode(
        session, task_id, str(request.episode_id), _MAX_EPISODE_STEPS + 1
    )
    if len(rows) > _MAX_EPISODE_STEPS:
        raise InvalidRequestError(
            f"The episode has over {_MAX_EPISODE_STEPS:,} steps. Give each episode its own id.",
            param="episode_id",
        )
    return rows


def _get_visible_id(sender: FeedbackSender, completion: Completion) -> str:
    """Return the completion id that `sender` may see.

    A Responses API id lets its holder read the response from a backend that stores it, so only an
    admin gets it.
    """
    return completion.public_id if sender.is_admin else completion.id


def _build_unlogged_error(
    request: FeedbackRequest, retention_seconds: float, is_log_stalled: bool
) -> ApiError:
    if is_log_stalled:
        return UnavailableError("The database is not accepting completions. Try again.")
    if request.completion_id is None:
        name = "episode_id" if request.is_for_episode else "reference_id"
        value = str(getattr(request, name))[: ids.MAX_REFERENCE_LENGTH]
        return NotFoundError(
            f"Task {request.task!r} has no completion with the {name.removesuffix('_id')} "
            f"{value!r}.",
            param=name,
        )
    quoted_id = repr(request.completion_id[:100])
    if (issued_at := ids.get_issue_time(request.completion_id)) is not None:
        age_seconds = time.time() - issued_at
        if -_MAX_CLOCK_SKEW_SECONDS < age_seconds < _MAX_RESPONSE_SECONDS:
            return UnavailableError(f"Completion {quoted_id} is not logged yet. Try again.")
        if age_seconds > retention_seconds:
            return GoneError(
                f"Completion {quoted_id} has expired. Upload it as an example instead."
            )
    return _build_unknown_id_error(request.completion_id)


def _build_unknown_id_error(completion_id: str) -> ApiError:
    return NotFoundError(
        f"There is no completion {completion_id[:100]!r}. Use the id of a tagged, logged response.",
        param="completion_id",
    )
