"""Converts cases into demonstrations that can be understood without the rest of their request."""

import re
from collections.abc import Sequence

from core.demonstration import Demonstration
from core.protocol.steps import format_step, get_step_type
from core.protocol.tool_calls import parse_tool_calls
from core.text.clipping import clip_middle
from core.text.tokenization import split_words
from optimizer.dataset.cases import EvaluationCase
from optimizer.dataset.output_format import OutputFormat

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[^a-z])|(?<=[。\uff01\uff1f])|\n+")
_MAX_CONTEXT_END_CHARACTERS = 20_000
_MAX_EXCERPT_SENTENCES, _MAX_EXCERPT_CHARACTERS = 3, 600
# The fraction of an output's words that the text of its demonstration must have.
_MIN_SUPPORTED_FRACTION = 0.5


def build_demonstrations(
    cases: Sequence[EvaluationCase], output_format: OutputFormat
) -> list[Demonstration]:
    """Return one valid demonstration for each conversation in `cases`.

    Of an agent's episode, it is a step of the type that the other episodes have given least.
    """
    excerpts = {case: extract_excerpt(case) for case in cases if case.context}
    needs_excerpt = 2 * sum(map(bool, excerpts.values())) > len(cases)
    options: dict[str, dict[object, Demonstration]] = {}
    for case in cases:
        text = _format_input(case, excerpts.get(case))
        if text and (excerpts.get(case) or not needs_excerpt):
            step_key = case.request.has_tools and (
                get_step_type(case.request),
                tuple(call.name for call in parse_tool_calls(case.label)),
            )
            row = Demonstration(text, case.label, "example", case.example_id)
            options.setdefault(case.conversation_key, {})[step_key] = row
    counts: dict[object, int] = {}
    rows = []
    for rows_by_step in options.values():
        rarest = min(rows_by_step, key=lambda key: counts.get(key, 0))
        counts[rarest] = counts.get(rarest, 0) + 1
        rows.append(rows_by_step[rarest])
    return [row for row in rows if output_format.is_valid(row.output)]


def extract_excerpt(case: EvaluationCase) -> str | None:
    """Return the few sentences of the case's context that support its label, if any do.

    The rest of a context is never quoted, since it may be about the end user.
    """
    label_words, input_words = set(split_words(case.label)), set(split_words(case.question))
    text = clip_middle(case.context, "\n", _MAX_CONTEXT_END_CHARACTERS)
    words_by_sentence = {
        sentence: set(split_words(sentence))
        for sentence in _SENTENCE_END.split(text)
        if len(sentence) <= _MAX_EXCERPT_CHARACTERS
    }
    selected: list[str] = []
    missing = set(label_words)
    while words_by_sentence and len(selected) < _MAX_EXCERPT_SENTENCES:
        best, words = max(
            words_by_sentence.items(),
            key=lambda item: (len(item[1] & missing), len(item[1] & input_words)),
        )
        if words.isdisjoint(missing) or sum(map(len, [*selected, best])) > _MAX_EXCERPT_CHARACTERS:
            break
        selected.append(best)
        missing -= words
    is_supported = selected and len(missing) <= (1 - _MIN_SUPPORTED_FRACTION) * len(label_words)
    return " ".join(sorted(selected, key=text.find)) if is_supported else None


def _format_input(case: EvaluationCase, excerpt: str | None) -> str | None:
    """Return None if the label depends on a history that the text would not show."""
    request = case.request
    if request.has_tool_results:
        text = format_step(request)
        return text if _supports_arguments(text, case.label) else None
    if not case.is_self_contained:
        return None
    if excerpt and case.context in request.input:
        return request.input.replace(case.context, excerpt)
    return f"{excerpt}\n\n{request.input}" if excerpt else request.input


def _supports_arguments(text: str, label: str) -> bool:
    """A call whose arguments come from nowhere would teach the model to invent them."""
    values = [value for call in parse_tool_calls(label) for value in call.arguments.values()]
    words = {word for value in values for word in split_words(str(value))}
    return len(words & set(split_words(text))) >= _MIN_SUPPORTED_FRACTION * len(words)
