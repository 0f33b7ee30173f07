"""Reports runs together with the present state of the versions that they proposed."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlmodel import Session

from optimizer.services.context import ServiceContext
from optimizer.services.schemas.completions import parse_input
from optimizer.services.schemas.runs import RunResponse
from optimizer.services.version_states import VersionState, VersionSummary, summarize_versions
from store import output_diffs, runs, tasks
from store.pagination import Page, PageRequest
from store.run_state import RunState
from store.tables import Run, Task

_STATUS_BY_STATE = {
    RunState.ROLLED_BACK: "rolled back",
    RunState.RETAINED: "no drift",
    RunState.AWAITING_LABELS: "needs labels",
    RunState.AWAITING_AB_TEST: "A/B test",
}


@dataclass(frozen=True)
class OutputChange:
    """A held-out example that a run's candidate improved or regressed."""

    example_id: int
    input: str | None
    expected_output: str
    baseline_output: str
    candidate_output: str
    is_improved: bool


@dataclass(frozen=True)
class RunSummary:
    run: RunResponse
    status: str
    """Unlike `run.status`, it reflects what the operator has since done with a proposal."""
    reason: str
    version: VersionSummary | None
    active_version: int | None


@dataclass(frozen=True)
class RunReport:
    summary: RunSummary
    output_changes: list[OutputChange]


@dataclass(frozen=True)
class RunHistory:
    page: Page[RunSummary]
    latest_run_id: str | None
    pending_proposal: RunSummary | None
    """The run whose proposal a new run would discard."""
    is_paused: bool


def get_run_report(context: ServiceContext, task_id: str, run_id: str) -> RunReport:
    with context.database.read() as session:
        run = runs.get_run(session, task_id, run_id)
        (summary,) = summarize_runs(session, tasks.get_task(session, task_id), [run])
        return RunReport(summary, load_output_changes(session, run_id))


def get_run_history(context: ServiceContext, task_id: str, page_request: PageRequest) -> RunHistory:
    with context.database.read() as session:
        return load_run_history(session, tasks.get_task(session, task_id), page_request)


def load_run_history(session: Session, task: Task, page_request: PageRequest) -> RunHistory:
    page = runs.list_page(session, task.id, page_request)
    proposal = runs.find_pending_proposal(session, task.id)
    return RunHistory(
        page=Page(summarize_runs(session, task, page.rows), page.has_more),
        latest_run_id=runs.find_latest_id(session, task.id),
        pending_proposal=summarize_runs(session, task, [proposal])[0] if proposal else None,
        is_paused=task.paused,
    )


def summarize_runs(session: Session, task: Task, rows: Sequence[Run]) -> list[RunSummary]:
    version_summaries = summarize_versions(session, task, [run.version for run in rows])
    summaries = []
    for run in rows:
        response = RunResponse.from_run(session, run)
        version = version_summaries.get(run.version or 0)
        # `accept_proposal` appends this instruction, which outlives the proposal.
        reason = (response.reason or "").removesuffix(
            f" Activate version {run.version} to serve it."
        )
        status = _get_present_status(task, run, version)
        summaries.append(RunSummary(response, status, reason, version, task.active_version))
    return summaries


def load_output_changes(session: Session, run_id: str) -> list[OutputChange]:
    return [
        OutputChange(
            example_id=example.id,
            input=parse_input(example),
            expected_output=example.output,
            baseline_output=diff.before,
            candidate_output=diff.after,
            is_improved=diff.is_improved,
        )
        for diff, example in output_diffs.list_by_run(session, run_id)
    ]


def _get_present_status(task: Task, run: Run, version: VersionSummary | None) -> str:
    if run.state is RunState.PROPOSED and run.rollback_of_version is not None:
        is_open = run.rollback_of_version == task.active_version
        return "proposes a rollback" if is_open else "superseded"
    if run.state not in (RunState.PROPOSED, RunState.REJECTED) or version is None:
        return _STATUS_BY_STATE.get(run.state, run.state.status)
    if version.state in (VersionState.AWAITING_APPROVAL, VersionState.DECLINED):
        return version.state.value
    if run.state is RunState.REJECTED:
        return run.state.status
    return "approved" if version.was_served else "superseded"
