"""Derives each version's present state from its flags, its runs and the audit log."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from sqlmodel import Session

from optimizer.lifecycle.runs import is_awaiting_approval
from store import audit, runs, versions
from store.evidence import Evidence
from store.run_state import RunState
from store.tables import Run, Task, Version


class VersionState(StrEnum):
    ACTIVE = "active"
    AWAITING_APPROVAL = "awaits approval"
    REVOKED = "withdrawn"
    DECLINED = "declined"
    ROLLED_BACK = "rolled back"
    REJECTED = "rejected"
    INACTIVE = "not served"


@dataclass(frozen=True)
class VersionSummary:
    number: int
    state: VersionState
    was_served: bool
    model: str | None
    method: str | None
    evidence: Evidence | None
    created_at: float


def summarize_versions(
    session: Session, task: Task, numbers: Iterable[int | None]
) -> dict[int, VersionSummary]:
    """Return a summary of each of the versions `numbers` that exists, by number, newest first."""
    rows = versions.list_by_numbers(session, task.id, set(filter(None, numbers)))
    if not rows:
        return {}
    version_runs = runs.list_by_versions(session, task.id, [row.number for row in rows])
    served_numbers, declined_numbers = set(), set()
    for entry in audit.list_by_actions(session, task.id, ("promoted", "version-declined")):
        if entry.action == "promoted":
            served_numbers.add(entry.details.get("after"))
            declined_numbers.discard(entry.details.get("after"))
        else:
            declined_numbers.add(entry.details["version"])
    return {
        row.number: VersionSummary(
            number=row.number,
            state=_get_state(session, task, row, version_runs, row.number in declined_numbers),
            was_served=row.number in served_numbers,
            model=row.model,
            method=row.method,
            evidence=row.evidence,
            created_at=row.created_at,
        )
        for row in rows
    }


def _get_state(
    session: Session, task: Task, version: Version, version_runs: Sequence[Run], is_declined: bool
) -> VersionState:
    if version.is_revoked:
        return VersionState.REVOKED
    if version.number == task.active_version or version.is_active_for_model:
        return VersionState.ACTIVE
    if version.rolled_back:
        return VersionState.DECLINED if is_declined else VersionState.ROLLED_BACK
    matching_runs = [
        run for run in version_runs if version.number in (run.version, run.candidate_version)
    ]
    if any(
        run.version == version.number and is_awaiting_approval(session, run)
        for run in matching_runs
    ):
        return VersionState.AWAITING_APPROVAL
    is_rejected = (
        matching_runs and matching_runs[0].state is RunState.REJECTED and not version.evidence
    )
    return VersionState.REJECTED if is_rejected else VersionState.INACTIVE
