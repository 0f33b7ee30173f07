"""Keyset pagination, and chunking of long key lists."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Generic, TypeVar

from sqlalchemy import ColumnElement
from sqlmodel import Session, col
from sqlmodel.sql.expression import SelectOfScalar

Row = TypeVar("Row")
_MAX_KEYS_PER_QUERY = 500
_MAX_PAGE_BYTES = 16_000_000


@dataclass(frozen=True)
class PageRequest:
    limit: int
    after: str | int | None = None
    """The cursor: the key of the last row of the previous page."""


@dataclass(frozen=True)
class Page(Generic[Row]):
    rows: list[Row]
    has_more: bool


def fetch_page(
    session: Session,
    query: SelectOfScalar[Row],
    key: Any,
    page_request: PageRequest,
    *,
    newest_first: bool,
    row_size: ColumnElement[int] | None = None,
) -> Page[Row]:
    """Return one page of `query`, ordered by the column `key`.

    With `row_size`, the page ends with the row that takes its total past `_MAX_PAGE_BYTES`.
    """
    if page_request.after is not None:
        query = query.where(key < page_request.after if newest_first else key > page_request.after)
    query = query.order_by(col(key).desc() if newest_first else key).limit(page_request.limit + 1)
    if row_size is not None:
        sizes = session.scalars(query.with_only_columns(row_size)).all()
        row_count = bisect_right(list(accumulate(sizes)), _MAX_PAGE_BYTES) + 1
        if row_count < min(len(sizes), page_request.limit):
            return Page(list(session.exec(query.limit(row_count))), has_more=True)
    rows = list(session.exec(query))
    return Page(rows[: page_request.limit], has_more=len(rows) > page_request.limit)


def chunk_keys(keys: Sequence[Row]) -> Iterator[Sequence[Row]]:
    """Split `keys` into chunks that stay within the database's limit on bound parameters."""
    return (
        keys[start : start + _MAX_KEYS_PER_QUERY]
        for start in range(0, len(keys), _MAX_KEYS_PER_QUERY)
    )
