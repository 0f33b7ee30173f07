"""The response model of the audit log."""

from typing import Any, Self

from pydantic import Field

from optimizer.services.schemas.base import ResponseModel
from store.tables import AuditEntry


class AuditEntryResponse(ResponseModel):
    """One change in the audit log."""

    id: int
    """This identifies the entry."""
    created_at: float
    """The change was made at this Unix time."""
    task_id: str | None = Field(serialization_alias="task")
    """The change applies to this task."""
    action: str
    """This is the type of the change."""
    details: dict[str, Any]
    """These values depend on `action`. They never contain a user's text."""
    actor: str = Field(serialization_alias="by")
    """This is the name of the key that made the change, or `optimizer`."""
    reason: str | None
    """The actor gave this reason."""

    @classmethod
    def from_entry(cls, entry: AuditEntry) -> Self:
        return cls(
            id=entry.id,
            created_at=entry.created_at,
            task_id=entry.task,
            action=entry.action,
            details=entry.details,
            actor=entry.actor,
            reason=entry.reason,
        )
