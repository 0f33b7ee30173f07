"""Reads the audit log."""

from optimizer.services.context import ServiceContext
from optimizer.services.schemas.audit import AuditEntryResponse
from optimizer.services.schemas.base import ListResponse
from store import audit
from store.pagination import PageRequest


def list_audit_entries(
    context: ServiceContext, task_id: str | None, task_prefix: str, page_request: PageRequest
) -> ListResponse[AuditEntryResponse]:
    with context.database.read() as session:
        page = audit.list_page(session, task_id, task_prefix, page_request)
        return ListResponse[AuditEntryResponse].from_page(page, AuditEntryResponse.from_entry)
