"""Tests on a task's own labels that a scorer tells a correct output from a wrong one."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from operator import eq
from statistics import fmean

from core.protocol.tool_calls import parse_tool_calls
from core.text.clipping import clip_middle
from optimizer.scorers import SCORE_FUNCTIONS
from optimizer.scorers.base import LabelFormat, ScoreFunction, ScorerInput, apply_label_format
from optimizer.scorers.exact_match import canonicalize_output
from optimizer.scorers.final_number import score_final_number

_PROBE_COUNT = 24
_MAX_PROBE_CHARACTERS = 30_000
# A change of wording moves these scores too, so a wrong output must lose more than it would.
_SIMILARITY_SCORERS = ("rouge", "chrf", "sari")
_MIN_SIMILARITY_LOSS, _MIN_LOSS = 0.12, 0.04
_MIN_MUTATED_FRACTION = 0.8
_INVERSE_OPERATORS = {"<": ">", ">": "<", "<=": ">", ">=": "<", "==": "!=", "!=": "=="}
_OPERATOR = re.compile(r"(?<=[\w)] )(?:[<>]=?|[=!]=)(?= [\w('\"-])")
# The relay runs this test too, and must not start the process that compares expressions.
_SUBSTITUTES: dict[str, ScoreFunction] = {"final-number": partial(score_final_number, are_equal=eq)}

Probe = tuple[str, str, str]
"""An input, its label, and a wrong output."""


def find_scorer_weakness(
    name: str, pairs: Sequence[tuple[str, str]], label_format: LabelFormat
) -> str | None:
    """Return which wrong outputs score almost as high as the label, or None if all score lower."""
    function = apply_label_format(_SUBSTITUTES.get(name, SCORE_FUNCTIONS[name]), label_format)
    is_similarity = name in _SIMILARITY_SCORERS
    distinct = {canonicalize_output(label): (text, label) for text, label in pairs}
    sample = list(distinct.values())[:_PROBE_COUNT]
    probes_by_description = {"another example's label": list(_swap_labels(sample, name))}
    if is_similarity:
        probes_by_description["a label with its comparisons inverted"] = _invert_operators(sample)
    for description, probes in probes_by_description.items():
        if probes := _limit_probes(probes, can_clip=is_similarity):
            correct = fmean(function(ScorerInput(text, row, (row,))) for text, row, _ in probes)
            wrong = fmean(function(ScorerInput(text, bad, (row,))) for text, row, bad in probes)
            if wrong >= correct * (1 - (_MIN_SIMILARITY_LOSS if is_similarity else _MIN_LOSS)):
                return f"`{name}` gives {wrong:.2f} to {description}"
    return None


def _swap_labels(sample: Sequence[tuple[str, str]], name: str) -> Iterator[Probe]:
    if name == "tool-call":
        # Any two texts are equally correct.
        sample = [pair for pair in sample if parse_tool_calls(pair[1])]
    for index, (text, label) in enumerate(sample if len(sample) > 1 else ()):
        yield text, label, sample[index - 1][1]


def _invert_operators(sample: Sequence[tuple[str, str]]) -> list[Probe]:
    probes = [
        (text, label, inverted)
        for text, label in sample
        if (inverted := _OPERATOR.sub(lambda match: _INVERSE_OPERATORS[match[0]], label)) != label
    ]
    return probes if len(probes) >= _MIN_MUTATED_FRACTION * len(sample) else []


def _limit_probes(probes: Sequence[Probe], *, can_clip: bool) -> list[Probe]:
    """Bound the work, but keep enough probes for a mean."""
    if can_clip:
        clip = partial(clip_middle, end_length=_MAX_PROBE_CHARACTERS // _PROBE_COUNT)
        return [(clip(text), clip(label), clip(wrong)) for text, label, wrong in probes]
    return [probe for probe in probes if len(probe[1]) + len(probe[2]) <= _MAX_PROBE_CHARACTERS]
