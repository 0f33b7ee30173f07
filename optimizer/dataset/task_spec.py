"""The public description of a task: its instruction, output format and output categories."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import Self

from core.demonstration import Demonstration
from core.errors import RunError
from core.protocol.tool_calls import parse_tool_calls
from core.text.tokenization import count_words
from optimizer.dataset.cases import EvaluationCase, filter_labelled
from optimizer.dataset.demonstrations import extract_excerpt
from optimizer.dataset.label_space import (
    MIN_COVERAGE,
    LabelSpace,
    Vocabulary,
    WithholdingReason,
    find_keys,
    iter_schema_names,
    split_name,
)
from optimizer.dataset.output_format import OutputFormat, Schema, Tool, is_json_matching_schema
from optimizer.dataset.traffic_profile import TrafficProfile
from optimizer.dataset.user_template import UserMessageTemplate
from optimizer.scorers.exact_match import canonicalize_output
from optimizer.scorers.final_number import has_numeric_result
from store.tables import Task

_MIN_CATEGORY_FRACTION = 0.1
_MAX_BALANCED_SAMPLE_INPUT = 200
_MAX_SCHEMA_COUNT = 32
_MAX_EXCERPT_SAMPLE_COUNT = 50


@dataclass(frozen=True, eq=False)
class OutputCategory:
    """A kind of output that a block should demonstrate. With no field set, it is free text."""

    label: str | None = None
    tool: Tool | None = None
    schema: Schema | None = None
    is_numeric: bool = False
    example_id: int | None = None
    """The shareable example without which `label`, or a key of `schema`, would be private."""

    @property
    def is_free_text(self) -> bool:
        return not (self.label or self.tool or self.schema is not None or self.is_numeric)

    @property
    def top_level_keys(self) -> list[str]:
        return list((self.schema or {}).get("properties") or ())

    def contains(self, output: str) -> bool:
        if self.label is not None:
            return canonicalize_output(output) == canonicalize_output(self.label)
        if self.tool:
            return [call.name for call in parse_tool_calls(output)] == [self.tool.name]
        if self.schema is not None:
            return is_json_matching_schema(output, self.schema)
        return has_numeric_result(output) if self.is_numeric else not parse_tool_calls(output)


@dataclass(frozen=True)
class TaskSpec:
    """All that a writer may learn about a task. Another endpoint may learn the confirmed parts."""

    instruction: str
    user_template: UserMessageTemplate
    output_format: OutputFormat
    is_classification: bool
    categories: Sequence[OutputCategory]
    """The most frequent first."""
    withheld_labels: Mapping[str, WithholdingReason]
    """The canonical labels of a classification task that no block may show."""
    withheld_keys: Mapping[str, WithholdingReason]
    confirmed_names: Vocabulary
    """The task's `instruction` and `classes` settings, and the labels of shareable examples."""
    is_template_confirmed: bool
    """The text of `user_template` is in the `instruction` setting, or in a shareable example."""
    has_context: bool = False
    """The outputs are free text, and most requests have retrieved passages."""
    max_span_words: int = 0
    """If most labels are spans of their passages, the length of a long one. Otherwise 0."""
    rubric: str = ""
    """The task's `rubric` setting, which like `instruction` is confirmed."""

    @classmethod
    def from_training_cases(
        cls,
        task: Task,
        traffic: TrafficProfile,
        cases: Sequence[EvaluationCase],
        is_classification: bool,
    ) -> Self:
        instruction, training = traffic.instruction, filter_labelled(cases)
        output_format = OutputFormat.from_template(traffic.require_template())
        label_space = LabelSpace(instruction, task.classes or (), output_format, training)
        categories = (
            _find_tool_categories(output_format, training)
            or (_find_class_categories(label_space, output_format) if is_classification else [])
            or _find_open_categories(label_space, output_format, training)
        )
        return cls(
            instruction=instruction,
            user_template=traffic.user_template,
            output_format=output_format,
            is_classification=is_classification,
            categories=categories,
            withheld_labels=label_space.withheld_labels,
            withheld_keys=label_space.withheld_keys,
            confirmed_names=_collect_confirmed_names(task, training),
            is_template_confirmed=any(case.is_exportable for case in training)
            or all(
                text.strip() in (task.instruction or "") for text in traffic.user_template.pattern
            ),
            has_context=all(category.is_free_text for category in categories)
            and not is_classification
            and _answers_from_context(cases, traffic.user_template),
            max_span_words=_get_max_span_words(training),
            rubric=task.rubric or "",
        )

    @property
    def is_shareable(self) -> bool:
        return True

    @cached_property
    def is_exportable(self) -> bool:
        """Whether every part is confirmed."""
        return (
            self.is_instruction_confirmed
            and self.is_template_confirmed
            and all(map(self.has_confirmed_names, self.categories))
            and all(map(self.has_confirmed_format, self.categories))
        )

    @property
    def is_instruction_confirmed(self) -> bool:
        return bool(self.confirmed_names.instruction)

    @property
    def needs_unconfirmed_template(self) -> bool:
        """Whether the template is unconfirmed and has several slots, which only it explains."""
        return len(self.user_template.slots) > 1 and not self.is_template_confirmed

    def has_confirmed_names(self, category: OutputCategory) -> bool:
        """Return whether the label, tool name or top-level keys of `category` are confirmed."""
        if category.label is None:
            names = [category.tool.name] if category.tool else category.top_level_keys
        else:
            names = [] if category.label in self.confirmed_names else split_name(category.label)
        return all(name in self.confirmed_names for name in names)

    def has_confirmed_format(self, category: OutputCategory) -> bool:
        """Return whether the schema of `category` is confirmed. A request's own never is."""
        if category.tool or self.is_request_schema(category.schema):
            return False
        return all(name in self.confirmed_names for name in iter_schema_names(category.schema))

    def is_request_schema(self, schema: Schema | None) -> bool:
        return schema is self.output_format.schema and schema not in (None, {"type": "object"})

    @cached_property
    def public_classes(self) -> list[str]:
        """The class names that a block may show. Empty if they are private."""
        return [category.label for category in self.categories if category.label is not None]

    def without_rare_names(self) -> Self:
        """Return a copy that does not list the names that are withheld only for being rare."""
        labels, keys = (
            {name: reason for name, reason in names.items() if reason is not WithholdingReason.RARE}
            for names in (self.withheld_labels, self.withheld_keys)
        )
        return replace(self, withheld_labels=labels, withheld_keys=keys)

    def contains_withheld_name(self, demonstration: Demonstration) -> bool:
        """Return whether `demonstration` was generated for a class or key that is now private.

        A name that is only rare in this run's training half may well have been public earlier.
        """
        if demonstration.source != "writer":
            return False
        reasons = {self.withheld_keys.get(key) for key in find_keys(demonstration.output)}
        reasons.add(self.withheld_labels.get(canonicalize_output(demonstration.output)))
        return bool(reasons - {None, WithholdingReason.RARE})

    def find_category(self, output: str) -> OutputCategory | None:
        return next((category for category in self.categories if category.contains(output)), None)

    def select_rarest_categories(self, outputs: Sequence[str], count: int) -> list[OutputCategory]:
        """Return `count` categories that would best balance a block which has `outputs`."""
        counts = Counter(map(self.find_category, outputs))
        selected = []
        for _ in range(count):
            selected.append(rarest := min(self.categories, key=counts.__getitem__))
            counts[rarest] += 1
        return selected

    def select_balanced(
        self, demonstrations: Sequence[Demonstration], count: int
    ) -> list[Demonstration]:
        """Return up to `count` of `demonstrations`, round-robin by category."""
        groups: defaultdict[OutputCategory | None, list[Demonstration]] = defaultdict(list)
        for demonstration in demonstrations[:_MAX_BALANCED_SAMPLE_INPUT]:
            groups[self.find_category(demonstration.output)].append(demonstration)
        rounds = zip_longest(*sorted(groups.values(), key=len, reverse=True))
        return [row for round_rows in rounds for row in round_rows if row][:count]


def _answers_from_context(cases: Sequence[EvaluationCase], template: UserMessageTemplate) -> bool:
    """An email or a transcript can end with a question too, but does not contain its label."""
    if template.has_trailing_question:
        labelled = filter_labelled(cases)[:_MAX_EXCERPT_SAMPLE_COUNT]
        return 2 * sum(bool(extract_excerpt(case)) for case in labelled) > len(labelled)
    return 2 * sum(bool(case.context) for case in cases) > len(cases)


def _get_max_span_words(training: Sequence[EvaluationCase]) -> int:
    counts = sorted(count_words(case.label) for case in training if case.label in case.context)
    return math.ceil(counts[int(0.9 * len(counts))]) if 2 * len(counts) > len(training) else 0


def _collect_confirmed_names(task: Task, training: Sequence[EvaluationCase]) -> Vocabulary:
    labels = {*(task.classes or ()), *(case.label for case in training if case.is_shareable)}
    keys = {key for label in labels for key in find_keys(label)}
    return Vocabulary(task.instruction or "", [*labels, *keys])


def _find_tool_categories(
    output_format: OutputFormat, training: Sequence[EvaluationCase]
) -> list[OutputCategory]:
    calls_by_case = [parse_tool_calls(case.label) for case in training]
    call_fraction = sum(map(bool, calls_by_case)) / len(training) if training else 0
    if call_fraction < _MIN_CATEGORY_FRACTION:
        return []
    if not output_format.tools and any(case.request.has_tools for case in training):
        raise RunError("The task's requests offer different tools. Give each set its own task id.")
    call_counts = Counter(call.name for calls in calls_by_case for call in calls)
    tools = sorted(output_format.tools.values(), key=lambda tool: -call_counts[tool.name])
    categories = [OutputCategory(tool=tool) for tool in tools]
    if tools and call_fraction <= 1 - _MIN_CATEGORY_FRACTION:
        # A model that is shown only tool calls calls a tool for every input.
        categories.insert(1, OutputCategory(schema=output_format.schema))
    return categories


def _find_class_categories(
    label_space: LabelSpace, output_format: OutputFormat
) -> list[OutputCategory]:
    return [
        OutputCategory(label, example_id=example_id)
        for label, example_id in label_space.find_classes().items()
        if output_format.is_valid(label)
    ]


def _find_open_categories(
    label_space: LabelSpace, output_format: OutputFormat, training: Sequence[EvaluationCase]
) -> list[OutputCategory]:
    if output_format.schema is not None and output_format.schema != {"type": "object"}:
        return [OutputCategory(schema=output_format.schema)]
    if schemas := label_space.infer_json_schemas():
        return [
            OutputCategory(schema=schema, example_id=example_id)
            for schema, example_id in schemas[:_MAX_SCHEMA_COUNT]
        ]
    numeric_count = sum(has_numeric_result(case.label) for case in training)
    is_numeric = numeric_count > MIN_COVERAGE * len(training)
    return [OutputCategory(schema=output_format.schema, is_numeric=is_numeric)]
