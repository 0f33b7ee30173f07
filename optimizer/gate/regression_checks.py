"""Finds regressions that a better mean can hide: on a class, a field, new labels, or by leakage."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

from core.redactable_text import RedactableText, UntrustedText
from optimizer.scorers.base import Scorer
from optimizer.scorers.output_parts import list_classes, parse_scored_fields
from optimizer.stats.paired_test import compute_sign_flip_p_value

_ALPHA = 0.05
_MIN_GROUP_SIZE = 5
_NEWEST_LABEL_COUNT = 50
_MAX_NAME_CHARACTERS = 100


@dataclass(frozen=True)
class PairedResult:
    """One conversation's outputs with the baseline and with the candidate."""

    label: str | None
    """None for a logged request that was scored with a rubric."""
    baseline_output: str
    candidate_output: str
    gain: float
    leak_change: int = 0
    """1 if only the candidate copies an entity from a demonstration, -1 if only the baseline."""
    labelled_at: float = 0


class _Group(NamedTuple):
    description: RedactableText
    gains: list[float]
    can_regress: bool = True


def find_regression(
    results: Sequence[PairedResult], scorer: Scorer, *, has_only_changed_outputs: bool = False
) -> RedactableText | None:
    """Return a description of the first significant regression, if there is one."""
    groups = [
        *_group_by_class(results, scorer, has_only_changed_outputs),
        *_group_by_field(results, scorer),
    ]
    if not has_only_changed_outputs and len(results) >= 2 * _NEWEST_LABEL_COUNT:
        # After a drift, the old labels would keep favoring the old outputs.
        newest = sorted(results, key=lambda result: result.labelled_at)[-_NEWEST_LABEL_COUNT:]
        groups.append(_Group(RedactableText("the newest labels"), [row.gain for row in newest]))
    groups = [group for group in groups if len(group.gains) >= _MIN_GROUP_SIZE]
    for description, gains, can_regress in groups:
        # With a Bonferroni correction for the number of groups.
        if can_regress and _is_significant([-gain for gain in gains], _ALPHA / len(groups)):
            worse_count, better_count = sum(g < 0 for g in gains), sum(g > 0 for g in gains)
            counts = f": it broke {worse_count} and fixed {better_count}"
            return RedactableText("it is clearly worse on ", description, counts)
    return find_entity_leakage(results)


def find_entity_leakage(results: Sequence[PairedResult]) -> RedactableText | None:
    changes = [result.leak_change for result in results]
    if not _is_significant(changes, _ALPHA):
        return None
    return RedactableText(f"{changes.count(1)} answers repeat a name or a number from its examples")


def _group_by_class(
    results: Sequence[PairedResult], scorer: Scorer, has_only_changed_outputs: bool
) -> Iterator[_Group]:
    """A class regresses only if its F1 does not rise: a constant prediction has perfect recall."""

    @cache
    def get_class(output: str) -> str:
        return ", ".join(sorted(list_classes(output, scorer, has_classes=True)))

    results_by_class: defaultdict[str, list[PairedResult]] = defaultdict(list)
    labelled = [(get_class(row.label), row) for row in results if row.label is not None]
    for name, result in labelled:
        results_by_class[name].append(result)

    def score_classes(outputs: Sequence[str]) -> dict[str, float]:
        predicted = list(map(get_class, outputs))
        prediction_counts = Counter(predicted)
        hit_counts = Counter(
            name
            for name, (expected_name, _) in zip(predicted, labelled, strict=True)
            if name == expected_name
        )
        # F1 is undefined without the unchanged outputs, but true minus false positives compares.
        return {
            name: 2 * hit_counts[name] - prediction_counts[name]
            if has_only_changed_outputs
            else hit_counts[name] / (prediction_counts[name] + len(members))
            for name, members in results_by_class.items()
        }

    baseline_scores = score_classes([result.baseline_output for _, result in labelled])
    candidate_scores = score_classes([result.candidate_output for _, result in labelled])
    for name, members in results_by_class.items():
        can_regress = candidate_scores[name] <= baseline_scores[name]
        yield _Group(_describe_group("class", name), [row.gain for row in members], can_regress)


def _group_by_field(results: Sequence[PairedResult], scorer: Scorer) -> Iterator[_Group]:
    parse_fields = partial(parse_scored_fields, scorer=scorer)
    gains: defaultdict[str, list[float]] = defaultdict(list)
    for result in results:
        if result.label is None or not (expected := parse_fields(result.label)):
            continue
        outputs = parse_fields(result.baseline_output), parse_fields(result.candidate_output)
        for key in expected.keys() | {key for fields in outputs for key in fields or ()}:
            was_correct, is_correct = (
                fields is not None and fields.get(key) == expected.get(key) for fields in outputs
            )
            gains[key].append(is_correct - was_correct)
    return (_Group(_describe_group("field", key), values) for key, values in gains.items())


def _describe_group(noun: str, name: str) -> RedactableText:
    return RedactableText(f"the {noun} “", UntrustedText(name[:_MAX_NAME_CHARACTERS]), "”")


def _is_significant(gains: Sequence[float], alpha: float) -> bool:
    return sum(gains) > 0 and compute_sign_flip_p_value(gains) <= alpha
