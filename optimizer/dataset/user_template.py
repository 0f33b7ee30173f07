"""The template of the last user message: the application's text around the end user's input."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from core.text.patterns import ANY_TEXT, Pattern, extract_placeholders
from core.text.tokenization import split_words
from optimizer.dataset.pattern_inference import is_date

ELLIPSIS = "…"
_MIN_SLOT_WORDS = 4
_MIN_TEMPLATE_WORDS = 6
_CONTEXT_RATIO = 3
_QUESTION_MARKS = ("?", "\uff1f", "\u061f")
_MIN_QUESTION_FRACTION = 0.7
# Words are counted in only this much of a value.
_MAX_SLOT_CHARACTERS = 1000


@dataclass(frozen=True)
class UserMessageTemplate:
    pattern: Pattern = ANY_TEXT
    slots: tuple[int, ...] = (0,)
    """The indexes of the placeholders for user input. The others hold values such as a date."""
    context_slot: int | None = None
    """The slot that is much longer than the others, and so holds retrieved passages."""
    has_trailing_question: bool = False
    """The only slot holds retrieved passages, and then the user's question on its last line."""

    @classmethod
    def from_pattern(cls, pattern: Pattern, inputs: Sequence[str]) -> Self:
        """Build a template whose slots are the placeholders that have long values in `inputs`.

        If no placeholder has long values, the one with the longest is the only slot.
        """
        if len(pattern) == 1:
            return cls(("", f"\n\n{pattern[0]}"))
        rows = [row for text in inputs if (row := extract_placeholders(pattern, text)) is not None]
        mean_word_counts = [
            fmean(
                0 if is_date(value) else len(split_words(value[:_MAX_SLOT_CHARACTERS]))
                for value in placeholder_values
            )
            for placeholder_values in zip(*rows, strict=True)
        ]
        slots = [index for index, count in enumerate(mean_word_counts) if count >= _MIN_SLOT_WORDS]
        longest = mean_word_counts.index(max(mean_word_counts))
        if longest == len(pattern) - 2 and _has_trailing_questions([row[-1] for row in rows]):
            return cls(pattern, (longest,), has_trailing_question=True)
        other_words = sum(mean_word_counts[index] for index in slots if index != longest)
        has_context = 0 < _CONTEXT_RATIO * other_words < mean_word_counts[longest]
        return cls(pattern, tuple(slots or [longest]), longest if has_context else None)

    @property
    def has_context(self) -> bool:
        return self.context_slot is not None or self.has_trailing_question

    @property
    def text(self) -> str:
        return "" if self.pattern == ANY_TEXT else ELLIPSIS.join(self.pattern)

    def fill_slots(self, values: Sequence[str]) -> str:
        """Put `values` in the first slots, and `ELLIPSIS` in all other placeholders."""
        values_by_index = dict(zip(self.slots, values, strict=False))
        return self.pattern[0] + "".join(
            values_by_index.get(index, ELLIPSIS) + literal
            for index, literal in enumerate(self.pattern[1:])
        )

    def wrap_input(self, user_input: str) -> str:
        """Return the full message for `user_input`. This is the inverse of `extract_input`."""
        return self.fill_slots([user_input]) if len(self.slots) == 1 else user_input

    def wrap_with_context(self, question: str, context: str) -> str:
        """Return a demonstration's input. Without a `context_slot`, the context comes first."""
        if self.has_trailing_question:
            return self.wrap_input(f"{context}\n\n{question}")
        if self.context_slot is None:
            return f"{context}\n\n{self.wrap_input(question)}"
        question_slot = max(slot for slot in self.slots if slot != self.context_slot)
        values = {self.context_slot: context, question_slot: question}
        return self.fill_slots([values.get(slot, ELLIPSIS) for slot in self.slots])

    def extract_input(self, text: str) -> str:
        """Return the value of the only slot, or all of `text` if it does not match.

        Several slots are meaningful only in context, so all of `text` is returned then too.
        """
        values = extract_placeholders(self.pattern, text)
        return values[self.slots[0]] if values and len(self.slots) == 1 else text

    def extract_undated_text(self, text: str) -> str:
        """Return a key that is equal for two texts that differ only in a timestamp."""
        values = extract_placeholders(self.pattern, text) or []
        undated_values = [value for value in values if not is_date(value)]
        return "\n".join(undated_values) if any(undated_values) else text


def split_trailing_question(text: str) -> tuple[str, str]:
    """Return the text before the last line, and that line."""
    context, _, question = text.strip().rpartition("\n")
    return context.strip(), question


def _has_trailing_questions(values: Sequence[str]) -> bool:
    """Return whether nearly all `values` are a long text and then a short line with a question."""
    return (
        fmean(
            question.endswith(_QUESTION_MARKS) and len(context) > _CONTEXT_RATIO * len(question)
            for context, question in map(split_trailing_question, values)
        )
        >= _MIN_QUESTION_FRACTION
    )


def clean_user_pattern(pattern: Pattern) -> Pattern:
    """Remove literals that users have in common by chance, such as a final question mark."""
    prefix, *other_literals = pattern
    literals = [prefix, *(re.sub(r"^ *[.?!]+", "", literal) for literal in other_literals)]
    text = " ".join(literals)
    word_count = len(split_words(text))
    has_delimited_label = word_count and re.search(r"[:\uff1a\n<]", text)
    if word_count < _MIN_TEMPLATE_WORDS and not has_delimited_label:
        return ANY_TEXT
    if len(literals) == 1:
        return pattern
    inner_literals = (literal for literal in literals[1:-1] if literal.strip(" "))
    return literals[0], *inner_literals, literals[-1]
