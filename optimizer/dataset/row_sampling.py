"""Selects the rows whose bodies are read, so that memory does not depend on a task's size."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import AnyStr, TypeVar

from sqlmodel import Session

from core.text.normalization import compute_digest
from store import examples
from store.tables import Example

RowId = TypeVar("RowId", int, str)

# About a million tokens. A larger row is never read, as it would displace much of a sample.
MAX_ROW_BYTES = 4_000_000
_MAX_EXAMPLES = 20_000
# About 13 million tokens, several times a run's default `budget_tokens`.
_MAX_EXAMPLE_BYTES = 40_000_000
_MAX_DRIFT_ONLY_BYTES = 8_000_000


@dataclass(frozen=True)
class ExampleSample:
    rows: Sequence[Example]
    """Newest first."""
    unread_count: int = 0
    """How many examples did not fit in the random sample."""
    drift_only_ids: frozenset[int] = frozenset()
    """Those of `rows` that were read for their recent labels, and are not in the random sample."""
    oversized_ids: Sequence[int] = ()


def take_within_bytes(
    row_ids: Iterable[RowId], byte_counts: Mapping[RowId, int], max_bytes: int, min_count: int = 0
) -> list[RowId]:
    """Return the leading `row_ids` that fit in `max_bytes`, but at least `min_count`.

    Filling the remainder with later, smaller rows would bias the result towards short requests.
    """
    selected_ids, total_bytes = list[RowId](), 0
    for row_id in row_ids:
        if byte_counts[row_id] <= MAX_ROW_BYTES:
            total_bytes += byte_counts[row_id]
            if total_bytes > max_bytes and len(selected_ids) >= min_count:
                break
            selected_ids.append(row_id)
    return selected_ids


def limit_total_length(values: Iterable[AnyStr], max_length: int) -> Iterator[AnyStr]:
    """Yield `values`, and stop after the one at which their total length reaches `max_length`."""
    for value in values:
        yield value
        if (max_length := max_length - len(value)) <= 0:
            return


def sample_within_bytes(byte_counts: Mapping[RowId, int], max_bytes: int) -> list[RowId]:
    """Return a uniform sample of the keys of `byte_counts` that fits in `max_bytes`.

    The order is by a hash of the id, so successive runs read the same rows, and can reuse both
    their conversation keys and their cached responses.
    """
    shuffled_ids = sorted(byte_counts, key=lambda row_id: compute_digest(str(row_id).encode()))
    return take_within_bytes(shuffled_ids, byte_counts, max_bytes)


def load_example_sample(
    session: Session,
    task_id: str,
    borrowed_bytes: int,
    *,
    drift_since: float | None = None,
    max_count: int = _MAX_EXAMPLES,
    max_bytes: int = _MAX_EXAMPLE_BYTES,
) -> ExampleSample:
    """Read a sample of the newest `max_count`, and the latest labels after `drift_since`.

    `borrowed_bytes` is the size of the messages that each upload gets from the reference request.
    """
    sizes = examples.list_newest_sizes(session, task_id, max_count)
    byte_counts = {row.id: row.byte_count + row.is_upload * borrowed_bytes for row in sizes}
    oversized_ids = [row_id for row_id, count in byte_counts.items() if count > MAX_ROW_BYTES]
    sampled_ids = set(sample_within_bytes(byte_counts, max_bytes))
    recent_ids = [
        row.id
        for row in sorted(sizes, key=lambda row: -row.labelled_at)
        if drift_since is not None and row.labelled_at > drift_since and row.id not in sampled_ids
    ]
    drift_only_ids = frozenset(take_within_bytes(recent_ids, byte_counts, _MAX_DRIFT_ONLY_BYTES))
    return ExampleSample(
        examples.list_by_ids(session, sampled_ids | drift_only_ids),
        len(sizes) - len(sampled_ids) - len(oversized_ids),
        drift_only_ids,
        oversized_ids,
    )
