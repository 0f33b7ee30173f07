"""Decides whether a task is classification, and which scorer it gets. Nothing else does."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from sqlmodel import Session

from core.protocol.chat_request import ChatRequest
from core.protocol.chat_response import strip_thinking
from core.text.clipping import clip_middle
from core.text.tokenization import count_words, pad_tokens
from optimizer.dataset.row_sampling import limit_total_length
from optimizer.dataset.traffic_profile import TrafficProfile
from optimizer.scorers import JUDGE_SCORER_NAME
from optimizer.scorers.base import LabelFormat
from optimizer.scorers.exact_match import canonicalize_output
from optimizer.scorers.selection import infer_label_format, select_scorer
from store import examples
from store.evaluation_files import FileRow
from store.tables import Task

MAX_SHORT_LABEL_WORDS = 6
MAX_CLASS_NAME_CHARACTERS = 100
_MAJORITY_FRACTION = 0.8
_MIN_RECURRING_FRACTION = 0.2
_MAX_UNCONFIRMED_CLASSES = 10
_LABEL_SAMPLE_COUNT, _SCORER_SAMPLE_COUNT = 1000, 200
MAX_LABEL_SAMPLE_CHARACTERS = 2_000_000
_MAX_SCANNED_BYTES = 40_000_000
_MIN_INPUT_END_CHARACTERS = 1000


@dataclass(frozen=True)
class TaskType:
    is_classification: bool
    scorer: str
    scorer_reason: str
    is_scorer_trusted: bool
    label_format: LabelFormat


def is_classification(labels: Sequence[str], instruction: str = "") -> bool:
    """Return whether `labels` look like draws from a closed set.

    A label is confirmed if it recurs or `instruction` names it. Long labels are classes only if
    most are confirmed. Short ones need less, since a sample may hold most classes only once.
    """
    counts = Counter(map(canonicalize_output, labels))
    instruction_tokens = pad_tokens(instruction)
    confirmed_counts = [
        count
        for label, count in counts.items()
        if count > 1
        or (len(label) <= MAX_CLASS_NAME_CHARACTERS and pad_tokens(label) in instruction_tokens)
    ]
    majority = _MAJORITY_FRACTION * len(labels)
    if sum(confirmed_counts) >= majority and len(confirmed_counts) >= len(counts) / 2:
        return bool(labels)
    short_labels = [label for label in counts if count_words(label) <= MAX_SHORT_LABEL_WORDS]
    return len(short_labels) >= _MAJORITY_FRACTION * len(counts) and (
        len(counts) <= _MAX_UNCONFIRMED_CLASSES
        or len(confirmed_counts) > _MIN_RECURRING_FRACTION * len(counts)
    )


def infer_task_type(
    session: Session, task: Task, traffic: TrafficProfile, file_rows: Sequence[FileRow] = ()
) -> TaskType:
    """Decide from the task's newest labels or, if it has none, from `file_rows`."""
    file_rows = () if task.example_count else file_rows[:_LABEL_SAMPLE_COUNT]
    outputs = [row.output for row in file_rows] or examples.iter_newest_outputs(
        session, task.id, _LABEL_SAMPLE_COUNT
    )
    labels = list(map(strip_thinking, limit_total_length(outputs, MAX_LABEL_SAMPLE_CHARACTERS)))
    has_classes = bool(task.classes) or is_classification(labels, traffic.instruction)
    label_format = infer_label_format(labels[:_SCORER_SAMPLE_COUNT], traffic.instruction)
    if task.rubric:
        reason = "The task has a rubric."
        return TaskType(has_classes, JUDGE_SCORER_NAME, reason, True, label_format)
    if task.scorer:
        return TaskType(has_classes, task.scorer, "It is set on the task.", True, label_format)
    bodies = [
        row.request for row in file_rows[:_SCORER_SAMPLE_COUNT]
    ] or examples.iter_newest_requests(session, task.id, _SCORER_SAMPLE_COUNT)
    pairs = []
    for body, label in zip(limit_total_length(bodies, _MAX_SCANNED_BYTES), labels, strict=False):
        text = traffic.user_template.extract_input(ChatRequest.parse(body).input)
        # Inputs that are several times as long as their labels all get the same scorer.
        end_length = max(_MIN_INPUT_END_CHARACTERS, 2 * len(label))
        pairs.append((clip_middle(text, end_length=end_length), label))
    selection = select_scorer(pairs, has_classes, traffic.instruction, label_format)
    return TaskType(has_classes, *selection, label_format)
