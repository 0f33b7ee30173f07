"""Finds the class names and JSON keys that are the application's own, and so are not private.

A name is public if the application declares it, or if a shareable example has it. Any other name
must recur, and must not look like one end user's text: without `user` in the requests, recurrence
alone proves nothing, since one end user can have any number of conversations.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from enum import Enum
from functools import cache, cached_property
from typing import Any

from core.protocol.json_codec import parse_json_container
from core.text.tokenization import count_words, pad_tokens, split_words
from core.text.word_search import SearchableText
from optimizer.dataset.cases import EvaluationCase
from optimizer.dataset.output_format import OutputFormat, Schema
from optimizer.dataset.personal_data import resembles_personal_data
from optimizer.dataset.task_type import MAX_CLASS_NAME_CHARACTERS, MAX_SHORT_LABEL_WORDS
from optimizer.dataset.traffic_profile import MIN_USERS
from optimizer.scorers.exact_match import canonicalize_output
from optimizer.scorers.json_fields import count_json_leaves, iter_json_leaves

MIN_COVERAGE = 0.8
# A phrase that is in more of its own inputs than this, and in no other input, was copied.
_MAX_PHRASE_INPUT_FRACTION = 0.5
_MIN_SENTENCE_WORDS = 3
_SENTENCE_ENDINGS = (".", "!", "。")
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number"}


class WithholdingReason(Enum):
    """Why a name is not public. Each value is part of a notice."""

    PERSONAL_DATA = "possible personal data"
    SENTENCE = "sentence-long"
    COPIED = "copied from inputs"
    RARE = f"from fewer than {MIN_USERS} end users or conversations"


@dataclass(frozen=True)
class Vocabulary:
    """The names that an instruction contains, and a set of exact names."""

    instruction: str
    names: Sequence[str] = ()

    @cached_property
    def instruction_tokens(self) -> str:
        return pad_tokens(self.instruction)

    @cached_property
    def _canonical_names(self) -> frozenset[str]:
        return frozenset(map(canonicalize_output, self.names))

    def __contains__(self, name: str) -> bool:
        return canonicalize_output(name) in self._canonical_names or (
            len(name) <= MAX_CLASS_NAME_CHARACTERS and pad_tokens(name) in self.instruction_tokens
        )


class LabelSpace:
    def __init__(
        self,
        instruction: str,
        declared_classes: Sequence[str],
        output_format: OutputFormat,
        training: Sequence[EvaluationCase],
    ) -> None:
        self._declared_classes, self._training = declared_classes, training
        format_names = _list_format_names(output_format)
        self._vocabulary = Vocabulary(instruction, [*declared_classes, *format_names])
        self._get_request_tokens = cache(_tokenize_request)
        self.withheld_labels: dict[str, WithholdingReason] = {}
        """By canonical label. `find_classes` fills it."""
        self.withheld_keys: dict[str, WithholdingReason] = {}
        """`infer_json_schemas` fills it."""

    def find_classes(self) -> dict[str, int | None]:
        """Return the public classes by frequency, each with the example that it depends on, if any.

        Unless the task declares classes, return none if they cover too few of the labels.
        """
        groups = _group_cases((canonicalize_output(case.label), case) for case in self._training)
        declared = {canonicalize_output(name): name for name in self._declared_classes}
        classes: dict[str, int | None] = {}
        covered_count = 0
        for name, cases in sorted(groups.items(), key=lambda item: -len(item[1])):
            label = Counter(case.label for case in cases).most_common(1)[0][0]
            if (reason := self._find_withholding_reason(label, cases)) is None:
                classes[declared.pop(name, label)] = None
                covered_count += len(cases)
            elif (shareable := next((case for case in cases if case.is_shareable), None)) is None:
                self.withheld_labels[name] = reason
            elif len(name) <= MAX_CLASS_NAME_CHARACTERS and not self._check_usage(label, cases):
                classes[shareable.label] = shareable.example_id
                covered_count += len(cases)
        if self._declared_classes:
            return classes | dict.fromkeys(declared.values())
        is_covered = covered_count >= MIN_COVERAGE * len(self._training)
        return classes if is_covered and len(classes) >= len(groups) / 2 else {}

    def infer_json_schemas(self) -> list[tuple[Schema, int | None]]:
        """Return a schema for each combination of public keys by frequency, if labels are JSON.

        Each comes with the id of the shareable example that it depends on, if any.
        """
        parsed = ((case, parse_json_container(case.label)) for case in self._training)
        containers = {case: container for case, container in parsed if container is not None}
        if len(containers) < MIN_COVERAGE * len(self._training):
            return []
        groups = _group_cases((key, case) for case in containers for key in find_keys(case.label))
        public_keys = set[str]()
        for key, cases in groups.items():
            if (reason := self._find_withholding_reason(key, cases)) is None:
                public_keys.add(key)
            elif not any(case.is_shareable for case in cases):
                self.withheld_keys[key] = reason
        counts, schemas = Counter[str](), dict[str, tuple[Schema, int | None]]()
        for case, container in containers.items():
            shared_keys = find_keys(case.label) - public_keys if case.is_shareable else set()
            schema = _infer_schema(container, public_keys | shared_keys)
            if schema.get("properties") != {}:
                counts[repr(schema)] += 1
                schemas.setdefault(repr(schema), (schema, case.example_id if shared_keys else None))
        return [schemas[text] for text, _ in counts.most_common()]

    def is_public(self, name: str, cases: Sequence[EvaluationCase]) -> bool:
        """Return whether `name`, which the labels of `cases` have, is the application's own."""
        return self._find_withholding_reason(name, cases) is None

    def _find_withholding_reason(
        self, name: str, cases: Sequence[EvaluationCase]
    ) -> WithholdingReason | None:
        """Return why `name`, which the labels of `cases` have, is not public, or None if it is."""
        if name in self._vocabulary:
            return None
        parts = [part for part in split_name(name) if part not in self._vocabulary]
        if any(map(resembles_personal_data, parts)):
            return WithholdingReason.PERSONAL_DATA
        has_user_ids = len({case.request.end_user for case in cases} - {None, ""}) >= MIN_USERS
        if len(name) > MAX_CLASS_NAME_CHARACTERS or (
            not has_user_ids and any(map(_is_sentence, parts))
        ):
            return WithholdingReason.SENTENCE
        return self._check_usage(name, cases)

    def _check_usage(self, name: str, cases: Sequence[EvaluationCase]) -> WithholdingReason | None:
        """Return why `cases` do not use `name` as a member of a closed set, or None if they do."""
        conversation_count = len({case.conversation_key for case in cases})
        if min(conversation_count, len({case.end_user for case in cases})) < MIN_USERS:
            return WithholdingReason.RARE
        return WithholdingReason.COPIED if self._is_copied_from_inputs(name, cases) else None

    def _is_copied_from_inputs(self, name: str, cases: Sequence[EvaluationCase]) -> bool:
        """Return whether all or part of `name` comes from the inputs, like a user's address."""
        if len(name) == 1 and name.isascii():
            # The input of a multiple-choice question lists each option's letter or digit.
            return False
        other_cases = set(self._training) - set(cases)

        def is_in_class_inputs(text: str, fraction: float) -> bool:
            tokens = pad_tokens(text)
            count = sum(tokens in self._get_request_tokens(case) for case in cases)
            return text not in self._vocabulary and count > fraction * len(cases)

        def is_only_in_class_inputs(text: str, fraction: float) -> bool:
            tokens = pad_tokens(text)
            return is_in_class_inputs(text, fraction) and not any(
                tokens in self._get_request_tokens(case) for case in other_cases
            )

        values = [name, *(str(value) for *_, value in count_json_leaves(name) or ())]
        phrases = [value for value in values if count_words(value) > 1]
        return (
            any(is_in_class_inputs(value, MIN_COVERAGE) for value in values)
            or any(is_only_in_class_inputs(word, MIN_COVERAGE) for word in split_words(name))
            or any(is_only_in_class_inputs(text, _MAX_PHRASE_INPUT_FRACTION) for text in phrases)
        )


def find_keys(label: str) -> set[str]:
    """Return the keys at any depth of `label`, if it is JSON."""
    return {key for path, *_ in count_json_leaves(label) or () for key in path if key}


def split_name(name: str) -> list[str]:
    """Return the keys and the values of `name` if it is JSON, and otherwise `name` alone."""
    if len(name) > MAX_CLASS_NAME_CHARACTERS or (container := parse_json_container(name)) is None:
        return [name]
    return list(_iter_json_texts(container))


def iter_schema_names(schema: Any) -> Iterator[str]:
    """Yield the property names, and the `enum` and `const` values, at any depth of `schema`."""
    pending = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, Mapping):
            if isinstance(properties := node.get("properties"), Mapping):
                yield from properties
            values = [node.get("enum"), node.get("const")]
            yield from (str(value) for *_, value in iter_json_leaves(values))
            pending += node.values()


def _iter_json_texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _iter_json_texts(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _list_format_names(output_format: OutputFormat) -> list[str]:
    schemas = [output_format.schema, *(tool.parameters for tool in output_format.tools.values())]
    return [*output_format.tools, *output_format.choices, *iter_schema_names(schemas)]


def _group_cases(usages: Iterable[tuple[str, EvaluationCase]]) -> dict[str, list[EvaluationCase]]:
    cases_by_name: defaultdict[str, list[EvaluationCase]] = defaultdict(list)
    for name, case in usages:
        cases_by_name[name].append(case)
    return cases_by_name


def _tokenize_request(case: EvaluationCase) -> SearchableText:
    return SearchableText(case.request_text)


def _is_sentence(text: str) -> bool:
    word_count = count_words(text)
    return word_count > MAX_SHORT_LABEL_WORDS or (
        word_count >= _MIN_SENTENCE_WORDS and text.rstrip().endswith(_SENTENCE_ENDINGS)
    )


def _infer_schema(value: Any, public_keys: Set[str]) -> dict[str, Any]:
    if isinstance(value, dict):
        properties = {
            key: _infer_schema(item, public_keys)
            for key, item in value.items()
            if key in public_keys
        }
        constraints = {"required": list(properties), "additionalProperties": False}
        return {"type": "object", "properties": properties, **constraints}
    if isinstance(value, list):
        items = _infer_schema(value[0], public_keys) if value else {"type": "string"}
        return {"type": "array", "items": items}
    return {"type": _JSON_TYPES.get(type(value), "null")}
