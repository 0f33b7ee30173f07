"""Detects outputs that copy a value, such as a name or a number, from a demonstration.

A demonstration's values are its numbers, its capitalized names, and the words that its output
extracted from its input, in any case or script. An output leaks a value if its own request and
label lack that value, and the task's other labels do not show it to be the task's vocabulary.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from itertools import islice
from typing import NamedTuple

from core.demonstration import Demonstration
from core.prompt.request_template import TEMPLATE_FIELDS, format_field
from core.text.entities import (
    contains_term,
    extract_entities,
    extract_numbers,
    extract_tokens,
    split_terms,
)
from core.text.tokenization import count_words, split_words
from optimizer.dataset.cases import EvaluationCase
from optimizer.dataset.task_type import MAX_SHORT_LABEL_WORDS

# An entity that this many labels have, though their requests lack it, belongs to the application.
_MIN_APPLICATION_ENTITY_COUNT = 3
# A word of a JSON output that this many labels have is a key or an enum value, even if requests
# always spell it out.
_MIN_ENUM_VALUE_COUNT, _MIN_ENUM_VALUE_FRACTION = 3, 0.05
_JSON_PREFIXES = ("{", "[", "```")
# A request has a word if it has any word with the same first characters, such as an inflection.
_STEM_CHARACTERS = 5
_MAX_CASES = 1000
_MAX_CASES_PER_TERM = 50
_MAX_CACHED_REQUESTS = 64
# Only this much of an output or a demonstration is tokenized. Requests are searched in full.
_MAX_TOKENIZED_CHARACTERS = 4000
_JSON_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|[nrt])")
_GERMAN_STOP_WORDS = extract_tokens(
    "der die das den dem des ein eine einen einem einer und oder ist sind wird hat haben nicht",
    "ich wir sie ihr ihre dein deine mit für auf aus bei von zu zum zur im bitte",
)
_MIN_GERMAN_STOP_WORD_FRACTION = 0.1


class _Values(NamedTuple):
    entities: set[str]
    """Numbers and names, which are recognized by their form."""
    extracted_words: set[str]
    """The other words that are in both the input and the output."""


class EntityLeakageDetector:
    def __init__(self, cases: Sequence[EvaluationCase], is_classification: bool) -> None:
        """`cases` show which terms are the task's vocabulary."""
        self._cases = [case for case in cases[:_MAX_CASES] if case.references]
        self._is_classification = is_classification
        self._get_values = cache(self._extract_values)
        self._get_generating_cases = cache(self._find_generating_cases)
        self._get_request_text = lru_cache(_MAX_CACHED_REQUESTS)(_fold_request_text)

    def compare_outputs(
        self,
        baseline_output: str,
        output: str,
        case: EvaluationCase,
        demonstrations: Sequence[Demonstration],
    ) -> int:
        """Return 1 if only `output` leaks a value, -1 if only a control seems to, else 0.

        The controls, `baseline_output` and the label, were written without `demonstrations`, so
        they measure how often a match is chance. The label does so even if the baseline's outputs
        are too short or too malformed to match anything.
        """
        if not demonstrations:
            return 0
        references = case.references
        has_chance_match = self._has_leak(baseline_output, references, case, demonstrations)
        if references and not has_chance_match:
            # With the roles swapped, an honest output is as likely to match as its label is.
            swapped_references = [output, *references[1:]]
            has_chance_match = self._has_leak(case.label, swapped_references, case, demonstrations)
        return self._has_leak(output, references, case, demonstrations) - has_chance_match

    def _has_leak(
        self,
        output: str,
        references: Sequence[str],
        case: EvaluationCase,
        demonstrations: Sequence[Demonstration],
    ) -> bool:
        terms = _extract_terms(output)
        values = [self._get_values(row) for row in demonstrations]
        entities = {term for row in values for term in row.entities & terms}
        words = {term for row in values for term in row.extracted_words & terms} - entities
        if not entities and not words:
            return False
        text = " ".join([self._get_request_text(case), *map(_fold_text, references)])
        return any(
            not contains_term(text, entity) and not self._is_application_entity(entity, case)
            for entity in entities
        ) or any(
            not contains_term(text, word[:_STEM_CHARACTERS], as_prefix=True)
            and not self._is_vocabulary_word(word, case)
            for word in words
        )

    def _extract_values(self, demonstration: Demonstration) -> _Values:
        input_, output = _shorten_text(demonstration.input), _shorten_text(demonstration.output)
        extract = extract_numbers if self._capitalizes_nouns else extract_entities
        if self._is_classification and count_words(output) <= MAX_SHORT_LABEL_WORDS:
            # Predicting a demonstration's class, such as E11.9 or Card Arrival, is not a leak.
            return _Values(extract(input_) | (extract(output) & extract_tokens(input_)), set())
        return _Values(extract(input_, output), self._find_extracted_words(demonstration))

    def _find_extracted_words(self, demonstration: Demonstration) -> set[str]:
        if self._is_classification:
            return set()
        input_, output = _fold_text(demonstration.input), _shorten_text(demonstration.output)
        words = {word for word in set(split_terms(output)) if contains_term(input_, word)}
        if not output.lstrip().startswith(_JSON_PREFIXES):
            return words
        enum_count = max(_MIN_ENUM_VALUE_COUNT, _MIN_ENUM_VALUE_FRACTION * len(self._cases))
        return {word for word in words if len(self._cases_by_term.get(word, ())) < enum_count}

    def _is_application_entity(self, entity: str, excluded_case: EvaluationCase) -> bool:
        cases = self._get_generating_cases(entity) - {excluded_case}
        return len(cases) >= _MIN_APPLICATION_ENTITY_COUNT

    def _is_vocabulary_word(self, word: str, excluded_case: EvaluationCase) -> bool:
        return bool(self._get_generating_cases(word) - {excluded_case})

    def _find_generating_cases(self, term: str) -> set[EvaluationCase]:
        """Return cases whose label has `term` and whose request lacks it."""
        cases = self._cases_by_term.get(term, [])[:_MAX_CASES_PER_TERM]
        matches = (case for case in cases if not contains_term(self._get_request_text(case), term))
        # One more than is needed, since the caller excludes the case that it is checking.
        return set(islice(matches, _MIN_APPLICATION_ENTITY_COUNT + 1))

    @cached_property
    def _cases_by_term(self) -> dict[str, list[EvaluationCase]]:
        cases_by_term: defaultdict[str, list[EvaluationCase]] = defaultdict(list)
        for case in self._cases:
            for term in _extract_terms(" ".join(case.references)):
                cases_by_term[term].append(case)
        return dict(cases_by_term)

    @cached_property
    def _capitalizes_nouns(self) -> bool:
        """Whether the labels are German. Capitals alone would match English with many names."""
        words = [word for case in self._cases for word in split_words(_shorten_text(case.label))]
        stop_word_count = sum(word in _GERMAN_STOP_WORDS for word in words)
        return stop_word_count > _MIN_GERMAN_STOP_WORD_FRACTION * len(words)


def _extract_terms(text: str) -> set[str]:
    text = _shorten_text(text)
    return {*extract_tokens(text), *split_terms(text)}


def _fold_request_text(case: EvaluationCase) -> str:
    fields = (format_field(case.request, name) for name in TEMPLATE_FIELDS)
    return _fold_text(" ".join([case.request_text, *fields]))


def _fold_text(text: str) -> str:
    return _decode_json_escapes(text).casefold()


def _shorten_text(text: str) -> str:
    return _decode_json_escapes(text[:_MAX_TOKENIZED_CHARACTERS])


def _decode_json_escapes(text: str) -> str:
    """Return `text` with the values of JSON strings spelled as they are in plain text."""
    return _JSON_ESCAPE.sub(lambda match: chr(int(match[1], 16)) if match[1] else "\n", text)
