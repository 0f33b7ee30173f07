"""Lookup of an end user's rows. Outside the request body, a user id is stored only as a hash."""

from sqlalchemy import ColumnElement
from sqlmodel import and_, or_

from core.protocol.chat_request import ChatRequest
from core.text.normalization import compute_digest
from store.tables import EndUserRow
from store.tasks import has_prefix


def compute_user_keys(request: ChatRequest) -> dict[str, str | None]:
    if request.fields.keys().isdisjoint(("user", "safety_identifier")):
        return {"user_key": None, "safety_key": None}
    return {
        "user_key": _compute_optional_key(request.get_user_id("user")),
        "safety_key": _compute_optional_key(request.get_user_id("safety_identifier")),
    }


def belongs_to_user(table: type[EndUserRow], user_id: str, prefix: str) -> ColumnElement[bool]:
    """Return a condition for the rows of `user_id` in tasks whose id starts with `prefix`."""
    user_key = compute_user_key(user_id)
    matches_user = or_(table.user_key == user_key, table.safety_key == user_key)
    return and_(matches_user, has_prefix(table.task_id, prefix))


def compute_user_key(user_id: str) -> str:
    return compute_digest(user_id.encode())


def _compute_optional_key(user_id: str | None) -> str | None:
    return None if user_id is None else compute_user_key(user_id)
