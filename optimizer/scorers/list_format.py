"""Recognizes labels that list several items, such as "a, b" or ["a", "b"]."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from core.protocol.json_codec import parse_json_container

# An arrow comes before ">", which it contains.
_SEPARATORS = ("\n", " -> ", " → ", " > ", "; ", ";", " | ", "|", ", ", ",", " + ", "、", "\uff0c")
# Phrases and paths have these too.
_AMBIGUOUS_SEPARATORS = (" / ", "/", " ")
_MIN_USES_PER_ITEM = 4
_MIN_COVERAGE = 0.8
_MIN_MULTIPLE_FRACTION = 0.1


@dataclass(frozen=True)
class ListFormat:
    separator: str = ", "
    is_json_array: bool = False

    def split_label(self, label: str) -> list[str] | None:
        """Return the items of `label`, or None if it is not in this format."""
        value = parse_json_container(label)
        if not self.is_json_array:
            items = label.split(self.separator.strip(" ") or None)
            return list(filter(None, map(str.strip, items))) if value is None else None
        if isinstance(value, list) and all(isinstance(item, str | int | float) for item in value):
            return list(map(str, value))
        return None


def iter_list_formats(labels: Sequence[str]) -> Iterator[tuple[ListFormat, list[list[str]]]]:
    """Yield each format in which some labels have several items, with the labels' items."""
    json_separator = ", " if any('", "' in label for label in labels) else ","
    formats = [ListFormat(json_separator, True)] + [
        ListFormat(text) for text in _SEPARATORS if any(text in label for label in labels)
    ]
    for list_format in formats:
        rows = [row for label in labels if (row := list_format.split_label(label)) is not None]
        has_several = sum(len(row) > 1 for row in rows) >= _MIN_MULTIPLE_FRACTION * len(labels)
        if rows and has_several and len(rows) >= _MIN_COVERAGE * len(labels):
            yield list_format, rows


def find_list_format(labels: Sequence[str]) -> tuple[ListFormat, list[list[str]]]:
    """Return the format of `labels` and their items, or no items if they are not lists.

    An ambiguous separator needs a small vocabulary, in more combinations than it has items.
    """
    if result := next(iter_list_formats(labels), None):
        return result
    for list_format in map(ListFormat, _AMBIGUOUS_SEPARATORS):
        rows = [list_format.split_label(label) or [] for label in labels]
        item_count = len({item for row in rows for item in row})
        if (
            item_count < len(set(map(tuple, rows)))
            and item_count * _MIN_USES_PER_ITEM <= sum(map(len, rows))
            and all(len(set(row)) == len(row) for row in rows)
            and not _has_fixed_order(rows)
        ):
            return list_format, rows
    return ListFormat(), []


def _has_fixed_order(rows: Sequence[Sequence[str]]) -> bool:
    """Return whether no item both starts one row and ends another, as in a phrase or a path."""
    return {row[0] for row in rows if len(row) > 1}.isdisjoint(
        row[-1] for row in rows if len(row) > 1
    )


def infer_class_set_format(labels: Sequence[str]) -> ListFormat | None:
    """Return the format, if the labels are combinations of fewer members than there are labels."""
    for list_format, rows in iter_list_formats(labels):
        if 1 < len({member for row in rows for member in row}) < len(set(map(frozenset, rows))):
            return list_format
    return None
