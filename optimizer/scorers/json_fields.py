"""The JSON scorer: F1 over the leaf values of an output. Invalid JSON scores 0."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from core.protocol.json_codec import encode_json, parse_json_container
from core.protocol.tool_calls import parse_tool_calls
from core.text.normalization import normalize_text
from optimizer.scorers.base import ScorerInput, strip_code_fence

# (path, is_boolean, value). In a path, None stands for any list index.
JsonLeaf = tuple[tuple[str | None, ...], bool, Any]


def score_json_fields(scorer_input: ScorerInput) -> float:
    if (actual := parse_json_container(scorer_input.output)) is None:
        return 0
    references = map(parse_json_container, scorer_input.references)
    prepare_value = scorer_input.label_format.json_format.prepare_value
    actual = prepare_value(actual)
    return max(
        0 if row is None else compute_leaf_f1(actual, prepare_value(row)) for row in references
    )


def parse_fields(output: str) -> dict[str, set[JsonLeaf]] | None:
    """Return the leaves of a JSON output or of tool call arguments, by dotted path."""
    arguments = {call.name: call.arguments for call in parse_tool_calls(output)}
    leaves = count_json_leaves(
        encode_json(arguments).decode() if arguments else strip_code_fence(output)
    )
    if leaves is None:
        return None
    leaves_by_path: defaultdict[str, set[JsonLeaf]] = defaultdict(set)
    for leaf in leaves:
        leaves_by_path[".".join(filter(None, leaf[0]))].add(leaf)
    return dict(leaves_by_path)


def count_json_leaves(text: str) -> Counter[JsonLeaf] | None:
    container = parse_json_container(text)
    try:
        return None if container is None else Counter(iter_json_leaves(container))
    except RecursionError:
        return None


def iter_json_leaves(value: Any, path: tuple[str | None, ...] = ()) -> Iterator[JsonLeaf]:
    """Yield the scalar leaves of `value`. A null counts as absent, and list order is ignored."""
    if isinstance(value, dict):
        for key, child in value.items():
            yield from iter_json_leaves(child, (*path, key))
    elif isinstance(value, list):
        for child in value:
            yield from iter_json_leaves(child, (*path, None))
    elif value is not None:
        # The is_boolean flag distinguishes true from 1, which are equal in Python.
        yield (
            path,
            isinstance(value, bool),
            normalize_text(value) if isinstance(value, str) else value,
        )


def compute_leaf_f1(actual: Any, expected: Any) -> float:
    try:
        leaf_count = sum(1 for value in (actual, expected) for _ in iter_json_leaves(value))
        return 2 * _count_matching_leaves(actual, expected) / leaf_count if leaf_count else 1
    except RecursionError:
        return 0


def _count_matching_leaves(actual: Any, expected: Any) -> int:
    """Return the number of leaves that `actual` and `expected` have in common.

    List items are first paired by maximum-weight bipartite matching, so that a leaf counts only
    within its own item.
    """
    if isinstance(actual, dict) and isinstance(expected, dict):
        return sum(
            _count_matching_leaves(child, expected.get(key)) for key, child in actual.items()
        )
    if _is_list_of_containers(actual) and _is_list_of_containers(expected):
        from scipy.optimize import linear_sum_assignment

        match_counts = [
            [_count_matching_leaves(actual_item, expected_item) for expected_item in expected]
            for actual_item in actual
        ]
        pairs = zip(*linear_sum_assignment(match_counts, maximize=True), strict=True)
        return sum(match_counts[row][column] for row, column in pairs)
    return (Counter(iter_json_leaves(actual)) & Counter(iter_json_leaves(expected))).total()


def _is_list_of_containers(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict | list) for item in value)
