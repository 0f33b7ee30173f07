"""Summarizes a block's results by class and by field."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from statistics import fmean

from optimizer.dataset.cases import EvaluationCase
from optimizer.evaluation.batch import EvaluationBatch
from optimizer.scorers.base import Scorer
from optimizer.scorers.output_parts import list_classes, parse_scored_fields
from store.breakdowns import Breakdown, Confusion, GroupResult, StepResult

_MAX_GROUPS, _MAX_CONFUSIONS = 200, 10
_MAX_NAME_CHARACTERS = 100

ParseGroups = Callable[[str], Mapping[str, object]]
"""Returns an output's value for each group. It is right if the label has the same value."""


def build_breakdown(
    batch: EvaluationBatch, baseline: EvaluationBatch | None, scorer: Scorer, has_classes: bool
) -> Breakdown:
    def parse_classes(text: str) -> Mapping[str, object]:
        return dict.fromkeys(list_classes(text, scorer, has_classes), True)

    outputs = {
        case: text
        for case, text in batch.outputs.items()
        if case in batch.scores and case.has_label
    }
    baseline_outputs = baseline.outputs if baseline else {}
    classes = _summarize_groups(parse_classes, outputs, baseline_outputs)
    names = {group.name for group in classes}
    confusions = Counter[tuple[str, str | None]]()
    for case, output in outputs.items():
        expected, actual = parse_classes(case.label).keys(), parse_classes(output).keys()
        if batch.scores[case] < 1:
            wrong_name = min((actual - expected) & names, default=None)
            confusions.update((name, wrong_name) for name in sorted((expected - actual) & names))
    return Breakdown(
        classes=classes,
        confusions=[
            Confusion(expected=expected_name, actual=actual_name, count=count)
            for (expected_name, actual_name), count in confusions.most_common(_MAX_CONFUSIONS)
        ],
        fields=_summarize_groups(
            lambda text: parse_scored_fields(text, scorer) or {}, outputs, baseline_outputs
        ),
        steps=_summarize_steps(batch, baseline),
    )


def _summarize_steps(batch: EvaluationBatch, baseline: EvaluationBatch | None) -> list[StepResult]:
    if not any(case.request.has_tool_results for case in batch.scores):
        return []
    cases_by_name = defaultdict[str, list[EvaluationCase]](list)
    for case in batch.scores:
        cases_by_name[case.step_name].append(case)
    baseline_scores = baseline.scores if baseline else {}
    return [
        StepResult(
            name=name,
            count=len(cases),
            baseline_score=fmean(paired) if paired else None,
            score=fmean(batch.scores[case] for case in cases),
        )
        for name, cases in sorted(cases_by_name.items())
        for paired in [[baseline_scores[case] for case in cases if case in baseline_scores]]
    ]


def _summarize_groups(
    parse_groups: ParseGroups,
    outputs: Mapping[EvaluationCase, str],
    baseline_outputs: Mapping[EvaluationCase, str],
) -> list[GroupResult]:
    example_ids: dict[str, int] = {}
    hits, baseline_hits = defaultdict[str, list[bool]](list), defaultdict[str, list[bool]](list)
    for case, output in outputs.items():
        actual = parse_groups(output)
        baseline = parse_groups(baseline_outputs[case]) if case in baseline_outputs else None
        for name, value in parse_groups(case.label).items():
            if 0 < len(name) <= _MAX_NAME_CHARACTERS:
                example_ids.setdefault(name, case.example_id or 0)
                hits[name].append(actual.get(name) == value)
                if baseline is not None:
                    baseline_hits[name].append(baseline.get(name) == value)
    return [
        GroupResult(
            name=name,
            example_id=example_ids[name],
            count=len(hits[name]),
            baseline_score=fmean(baseline_hits[name]) if baseline_hits[name] else None,
            score=fmean(hits[name]),
        )
        for name in sorted(hits, key=lambda name: (-len(hits[name]), name))[:_MAX_GROUPS]
    ]
