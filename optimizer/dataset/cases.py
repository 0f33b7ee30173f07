"""Evaluation cases, and their split into a training half and a held-out half."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass

from core.protocol.chat_request import ChatRequest
from core.protocol.steps import get_step_type
from core.protocol.tool_calls import parse_tool_calls


@dataclass(frozen=True, eq=False, kw_only=True)
class EvaluationCase:
    """A request that is ready to replay, with what is known of its correct output."""

    request: ChatRequest
    user_text: str
    """The input without the application's template."""
    conversation_key: str
    """Equal for cases that are one observation: duplicates, and the turns of a conversation."""
    end_user: str
    is_self_contained: bool
    """No turn precedes the input, except those that start every conversation."""
    context: str = ""
    """The passages that the application retrieved for the input."""
    comment: str | None = None
    """What the sender of the label or score wrote. It is as private as the request."""
    references: tuple[str, ...] = ()
    """The correct outputs. Empty for an unlabelled completion."""
    is_negative: bool = False
    """The reference got a low score, so any other output is better."""
    completion_id: str | None = None
    example_id: int | None = None
    is_shareable: bool = False
    is_exportable: bool = False
    """An output for it may go to another endpoint, although it can repeat any of the request."""
    borrows_private_text: bool = False
    """`request` has messages of another end user's request, which an output can repeat."""
    is_upload: bool = False
    from_positive_feedback: bool = False
    is_correction: bool = False
    is_teacher_label: bool = False
    was_requested: bool = False
    """A run requested the label, so a test must not treat it as a sample of the traffic."""
    labelled_at: float = 0
    """For a request that is scored without a label, when it was logged."""

    @property
    def has_label(self) -> bool:
        return bool(self.references) and not self.is_negative

    @property
    def label(self) -> str:
        return self.references[0]

    @property
    def question(self) -> str:
        return self.user_text.replace(self.context, "") if self.context else self.user_text

    @property
    def step_name(self) -> str:
        if not self.references:
            return f"{get_step_type(self.request)}: unlabelled"
        action = "call" if parse_tool_calls(self.label) else "reply"
        return f"{get_step_type(self.request)}: {action}"

    @property
    def request_text(self) -> str:
        return " ".join(message.text for message in self.request.messages)


@dataclass(frozen=True)
class DatasetSplit:
    training: list[EvaluationCase]
    held_out: list[EvaluationCase]
    excluded_ids_by_reason: Mapping[str, Sequence[int]]
    reference_digest: str | None = None
    """The reference request's `messages_digest`, if a case borrowed text that may be private."""
    drift_only: Sequence[EvaluationCase] = ()
    """Recent labels outside the run's random sample, which only the drift check scores."""
    logged_digests: Set[str] = frozenset()
    """With a rubric, the `messages_digest` of each recent request, labelled or not."""

    @property
    def has_tool_results(self) -> bool:
        return any(case.request.has_tool_results for case in self.all_cases)

    @property
    def all_cases(self) -> list[EvaluationCase]:
        return [*self.training, *self.held_out, *self.drift_only]


def filter_labelled(cases: Iterable[EvaluationCase]) -> list[EvaluationCase]:
    return [case for case in cases if case.has_label]


def is_held_out(conversation_key: str) -> bool:
    return int(conversation_key, 16) % 2 == 1
