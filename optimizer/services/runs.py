"""Starts, reads and cancels runs."""

from core.errors import ConflictError
from optimizer.lifecycle import runs as run_lifecycle
from optimizer.lifecycle.runs import RunRequest
from optimizer.services.context import ServiceContext
from optimizer.services.schemas.base import ListResponse
from optimizer.services.schemas.runs import RunResponse
from store import audit, runs, tasks
from store.audit import AuditActor
from store.pagination import PageRequest
from store.run_state import AWAITING_STATES, RunTrigger


def start_run(
    context: ServiceContext,
    task_id: str,
    request: RunRequest,
    actor: AuditActor,
    *,
    expected_latest_id: str | None = None,
) -> RunResponse:
    """Queue a run, which replaces a pending proposal unless that is after `expected_latest_id`."""
    with context.open_transaction() as session:
        task = tasks.get_task(session, task_id)
        proposal = runs.find_pending_proposal(session, task_id)
        if proposal and expected_latest_id not in (None, runs.find_latest_id(session, task_id)):
            raise ConflictError(
                f"Run {proposal.id} has a pending proposal, which a new run would discard. "
                "Reload the page."
            )
        run = run_lifecycle.create_run(
            session, task, request, context.settings.optimizer, RunTrigger.REQUEST
        )
        audit.add_entry(session, actor, task_id, "run-requested", run=run.id)
        return RunResponse.from_run(session, run)


def list_runs(
    context: ServiceContext, task_id: str, page_request: PageRequest
) -> ListResponse[RunResponse]:
    with context.database.read() as session:
        tasks.get_task(session, task_id)
        page = runs.list_page(session, task_id, page_request)
        return ListResponse[RunResponse].from_page(
            page, lambda run: RunResponse.from_run(session, run)
        )


def get_run(context: ServiceContext, task_id: str, run_id: str) -> RunResponse:
    with context.database.read() as session:
        return RunResponse.from_run(session, runs.get_run(session, task_id, run_id))


def cancel_run(
    context: ServiceContext,
    task_id: str,
    run_id: str,
    actor: AuditActor,
    *,
    keep_proposal: bool = False,
) -> RunResponse:
    """Cancel an unfinished run, or discard a finished run's pending proposal.

    With `keep_proposal`, a pending proposal raises `ConflictError` instead.
    """
    with context.open_transaction() as session:
        run = runs.get_run(session, task_id, run_id)
        if keep_proposal and run.state in AWAITING_STATES:
            raise ConflictError(f"Run {run.id} has finished with a proposal. Reload the page.")
        if run_lifecycle.cancel_run(session, run):
            audit.add_entry(session, actor, task_id, "run-cancelled", run=run.id)
        return RunResponse.from_run(session, run)
