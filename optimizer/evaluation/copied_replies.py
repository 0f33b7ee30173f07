"""Detects a reply that repeats a demonstration, which the tool-call scorer would accept."""

from collections.abc import Sequence

from core.demonstration import Demonstration
from core.protocol.tool_calls import parse_tool_calls
from core.text.tokenization import count_words
from optimizer.scorers.base import ScorerInput
from optimizer.scorers.token_f1 import score_token_f1

# Shorter replies, such as greetings, suit many requests.
_MIN_WORD_COUNT = 6
_MIN_COPY_F1, _MAX_UNRELATED_F1 = 0.7, 0.3


def is_copied_reply(scored: ScorerInput, demonstrations: Sequence[Demonstration]) -> bool:
    """Return whether the output is text like a demonstration's, and unlike the label."""

    def compute_f1(references: tuple[str, ...]) -> float:
        return score_token_f1(ScorerInput("", scored.output, references))

    replies = tuple(row.output for row in demonstrations if not parse_tool_calls(row.output))
    return (
        bool(replies and scored.references)
        and count_words(scored.output) >= _MIN_WORD_COUNT
        and not parse_tool_calls(scored.output)
        and compute_f1(replies) >= _MIN_COPY_F1
        and compute_f1(scored.references) <= _MAX_UNRELATED_F1
    )
