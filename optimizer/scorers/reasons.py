"""States in a sentence or two why an output scored below 1, for a writer to read."""

from collections.abc import Iterable

from core.text.tokenization import count_words
from optimizer.llm.budget import Budget
from optimizer.scorers.base import Scorer, ScorerInput
from optimizer.scorers.output_parts import list_classes, parse_scored_fields

_MAX_LISTED_NAMES = 8
_MIN_LENGTH_RATIO = 1.5
_PART_NOUNS = {"tool-call": "tool calls", "verdict": "verdicts", "set": "items"}
_FIELD_SCORERS = ("json-fields", "tool-call")
_MISMATCHES = {
    "exact": "The whole output must equal the expected one.",
    "ordered-list": "The items or their order differ.",
    "final-number": "The final result is missing or differs.",
    "sql": "It is not the same SQL statement.",
    "code": "It is not the same code.",
    "sari": "It edits the input differently.",
    **dict.fromkeys(("token-f1", "rouge", "chrf"), "Its wording differs from the expected one."),
}


async def explain_score(scorer: Scorer, scorer_input: ScorerInput, budget: Budget) -> str:
    """Return why `scorer_input` lost points. It can be empty, as for a custom scorer."""
    reasons = ["The output was cut off at its token limit."] if scorer_input.is_truncated else []
    if scorer.explain_failure:
        reasons.append(await scorer.explain_failure(scorer_input, budget))
    else:
        output, label = scorer_input.output, scorer_input.references[0]
        reasons += (
            _compare_parts(scorer, output, label)
            or _compare_fields(scorer, output, label)
            or [_MISMATCHES.get(scorer.name, ""), _compare_lengths(output, label)]
        )
    return " ".join(filter(None, reasons))


def _compare_parts(scorer: Scorer, output: str, label: str) -> list[str]:
    if (noun := _PART_NOUNS.get(scorer.name)) is None:
        return []
    actual, expected = (set(list_classes(text, scorer, False)) for text in (output, label))
    return [
        *_list_names(f"Missing {noun}", expected - actual),
        *_list_names(f"Unexpected {noun}", actual - expected),
    ]


def _compare_fields(scorer: Scorer, output: str, label: str) -> list[str]:
    if scorer.name not in _FIELD_SCORERS or not (expected := parse_scored_fields(label, scorer)):
        return []
    if (actual := parse_scored_fields(output, scorer)) is None:
        return ["The output is not pure JSON."]
    wrong_names = (name for name in expected.keys() & actual if actual[name] != expected[name])
    return [
        *_list_names("Missing fields", expected.keys() - actual),
        *_list_names("Unexpected fields", actual.keys() - expected),
        *_list_names("Wrong fields", wrong_names),
    ]


def _compare_lengths(output: str, label: str) -> str:
    actual, expected = round(count_words(output)), round(count_words(label))
    if max(actual, expected) < _MIN_LENGTH_RATIO * max(min(actual, expected), 1):
        return ""
    return f"Its length in words is {actual} instead of {expected}."


def _list_names(heading: str, names: Iterable[str]) -> list[str]:
    listed = sorted(filter(None, names))[:_MAX_LISTED_NAMES]
    return [f"{heading}: {', '.join(listed)}."] if listed else []
