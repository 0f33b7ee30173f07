"""Finds the fields of JSON labels that hold a rationale, and the lists whose order matters."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from core.protocol.json_codec import parse_json_container
from core.text.tokenization import count_words

RATIONALE_KEY = re.compile(
    r"reason|rationale|expla[in]|justif|thought|thinking|analysis|\bwhy\b", re.IGNORECASE
)
_ORDERED_KEY = re.compile(r"rank|steps|sequence|path|route", re.IGNORECASE)
_MIN_RATIONALE_WORDS = 6
_MIN_LIST_COUNT = 5
_MAX_DEPTH = 8
_MAX_LABEL_CHARACTERS = 10_000

# None stands for any list index.
JsonPath = tuple[str | None, ...]


@dataclass(frozen=True)
class JsonFormat:
    rationale_paths: frozenset[JsonPath] = frozenset()
    ordered_paths: frozenset[JsonPath] = frozenset()

    def prepare_value(self, value: Any, path: JsonPath = ()) -> Any:
        """Return `value` without its rationales, and with each ordered list keyed by index."""
        if len(path) > _MAX_DEPTH or not (self.rationale_paths or self.ordered_paths):
            return value
        if isinstance(value, dict):
            return {
                key: self.prepare_value(child, (*path, key))
                for key, child in value.items()
                if (*path, key) not in self.rationale_paths
            }
        if isinstance(value, list):
            items = [self.prepare_value(child, (*path, None)) for child in value]
            return dict(enumerate(items)) if path in self.ordered_paths else items
        return value


def infer_json_format(labels: Sequence[str], *, asks_for_order: bool) -> JsonFormat:
    texts: defaultdict[JsonPath, list[str]] = defaultdict(list)
    lists: defaultdict[JsonPath, list[list[Any]]] = defaultdict(list)
    leaf_paths: set[JsonPath] = set()

    def collect_values(value: Any, path: JsonPath) -> None:
        if len(path) > _MAX_DEPTH or value is None:
            return
        if isinstance(value, dict):
            for key, child in value.items():
                collect_values(child, (*path, key))
        elif isinstance(value, list):
            lists[path].append(value)
            for child in value:
                collect_values(child, (*path, None))
        else:
            leaf_paths.add(path)
            if isinstance(value, str):
                texts[path].append(value)

    for label in labels:
        if len(label) <= _MAX_LABEL_CHARACTERS:
            collect_values(parse_json_container(label), ())
    rationale_paths = frozenset(
        path
        for path, values in texts.items()
        if RATIONALE_KEY.search(path[-1] or "")
        and median(map(count_words, values)) >= _MIN_RATIONALE_WORDS
        and 2 * len(set(values)) > len(values)
    )
    ordered_paths = frozenset(
        path
        for path, rows in lists.items()
        if (asks_for_order and len(lists) == 1)
        or (path and _ORDERED_KEY.search(path[-1] or ""))
        or _has_positional_items(rows)
    )
    return JsonFormat(
        rationale_paths if leaf_paths - rationale_paths else frozenset(), ordered_paths
    )


def _has_positional_items(rows: Sequence[list[Any]]) -> bool:
    """Return whether `rows` are tuples of numbers, such as coordinates, or permutations."""
    items = [item for row in rows for item in row]
    if len(rows) < _MIN_LIST_COUNT or len(set(map(len, rows))) > 1:
        return False
    if not all(isinstance(item, str | int | float) for item in items):
        return False
    return len(set(items)) == len(rows[0]) or not any(isinstance(item, str) for item in items)
