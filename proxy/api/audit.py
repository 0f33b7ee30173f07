"""The route of the audit log."""

from optimizer.services import audit
from optimizer.services.schemas.audit import AuditEntryResponse
from optimizer.services.schemas.base import ListResponse
from proxy.api.dependencies import CallerDep, ContextDep, IntegerCursorDep
from proxy.api.routing import create_router

router = create_router()


@router.get("/v1/audit")
def list_audit_entries(
    context: ContextDep, caller: CallerDep, page_request: IntegerCursorDep, task: str | None = None
) -> ListResponse[AuditEntryResponse]:
    """List the audit log, newest first. `?task=` restricts it to one task."""
    return audit.list_audit_entries(context, task, caller.task_prefix, page_request)
