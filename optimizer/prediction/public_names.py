"""Decides which classes, keys and values of labels a predictor may store and show."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from core.protocol.json_codec import parse_json_container
from core.protocol.tool_calls import format_tool_calls, parse_tool_calls
from optimizer.dataset.cases import EvaluationCase
from optimizer.dataset.label_space import MIN_COVERAGE, LabelSpace, find_keys
from optimizer.dataset.output_format import OutputFormat
from optimizer.scorers.base import strip_code_fence
from optimizer.scorers.exact_match import canonicalize_output
from optimizer.scorers.json_fields import iter_json_leaves
from optimizer.scorers.list_format import infer_class_set_format

_LIST_DELIMITER = re.compile(r"[,;|\n]|:\s|\.(?:\s|$)")
_ITEM_DECORATION = " \t-*•\"'`"
_MIN_LISTED_CLASSES = 5


class PublicNames(Protocol):
    @property
    def classes(self) -> Sequence[str]: ...

    @property
    def example_ids(self) -> frozenset[int]:
        """The shareable examples that `classes` depends on."""

    def is_public(self, name: str) -> bool: ...


@dataclass(frozen=True)
class KnownNames:
    """The names of an existing fit, for a fit on some of the same examples."""

    classes: Sequence[str]
    example_ids: frozenset[int]

    def is_public(self, name: str) -> bool:
        return name in self.classes


class InferredNames:
    def __init__(
        self,
        instruction: str,
        declared_classes: Sequence[str],
        output_format: OutputFormat,
        cases: Sequence[EvaluationCase],
    ) -> None:
        self._instruction, self._output_format, self._cases = instruction, output_format, cases
        self._label_space = LabelSpace(instruction, declared_classes, output_format, cases)
        self._has_declared_classes = bool(declared_classes)

    @cached_property
    def _example_ids_by_class(self) -> dict[str, int | None]:
        return self._label_space.find_classes()

    @cached_property
    def classes(self) -> Sequence[str]:
        names = list(self._example_ids_by_class)
        if not self._has_declared_classes:
            names += _find_unlabelled_classes(self._instruction, names)
        return list(filter(self._output_format.is_valid, names))

    @property
    def example_ids(self) -> frozenset[int]:
        return frozenset(id_ for id_ in self._example_ids_by_class.values() if id_ is not None)

    def is_public(self, name: str) -> bool:
        return self._label_space.is_public(name, self._cases_by_name.get(name, ()))

    @cached_property
    def _cases_by_name(self) -> dict[str, list[EvaluationCase]]:
        set_format = infer_class_set_format([case.label for case in self._cases])
        cases_by_name: defaultdict[str, list[EvaluationCase]] = defaultdict(list)
        for case in self._cases:
            members = set_format.split_label(case.label) if set_format else None
            for name in {*(members or ()), *_find_json_names(case.label)}:
                cases_by_name[name].append(case)
        return cases_by_name


def _find_json_names(label: str) -> set[str]:
    calls = parse_tool_calls(label)
    text = format_tool_calls(calls) if calls else strip_code_fence(label)
    leaves = iter_json_leaves(parse_json_container(text) or {})
    return find_keys(text) | {str(value) for *_, value in leaves}


def _find_unlabelled_classes(instruction: str, known_classes: Sequence[str]) -> list[str]:
    """Return the other items of a list in `instruction` that has most of `known_classes`."""
    items = [item.strip(_ITEM_DECORATION) for item in _LIST_DELIMITER.split(instruction)]
    known = set(map(canonicalize_output, known_classes))
    positions = [index for index, item in enumerate(items) if canonicalize_output(item) in known]
    if len(positions) < max(_MIN_LISTED_CLASSES, MIN_COVERAGE * len(known)):
        return []
    # Items with more words than any class are descriptions, among which no class is certain.
    max_word_count = max(len(name.split()) for name in known)

    def is_name(index: int) -> bool:
        return 0 <= index < len(items) and 0 < len(items[index].split()) <= max_word_count

    listed = [index for index in range(positions[0], positions[-1]) if items[index]]
    if not all(map(is_name, listed)):
        return []
    others = (items[index] for index in listed if canonicalize_output(items[index]) not in known)
    return list(dict.fromkeys(others))
