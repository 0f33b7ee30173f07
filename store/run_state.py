"""The stored state of a run. `optimizer.lifecycle.runs` has the transitions."""

from enum import StrEnum


class RunState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    STOPPING = "stopping"
    """It is cancelled, but its worker may still be calling the backend."""
    AWAITING_LABELS = "awaiting-labels"
    AWAITING_AB_TEST = "awaiting-ab-test"
    PROPOSED = "proposed"
    """Only the operator can activate its version."""
    PROMOTED = "promoted"
    ROLLED_BACK = "rolled-back"
    """It found that the active version had become harmful, and deactivated it."""
    REJECTED = "rejected"
    RETAINED = "retained"
    """It tested the active version for drift, and kept it."""
    COMPLETED = "completed"
    """It is an evaluation, and has its results."""
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def status(self) -> str:
        """The coarser `status` that the API and the metrics show."""
        return _STATUS_BY_STATE.get(self, self).value


_STATUS_BY_STATE = {
    RunState.STOPPING: RunState.CANCELLED,
    RunState.AWAITING_LABELS: RunState.PROPOSED,
    RunState.AWAITING_AB_TEST: RunState.PROPOSED,
    RunState.ROLLED_BACK: RunState.PROMOTED,
    RunState.RETAINED: RunState.REJECTED,
}
UNFINISHED_STATES = (RunState.QUEUED, RunState.RUNNING)
AWAITING_STATES = (RunState.AWAITING_LABELS, RunState.AWAITING_AB_TEST)


class RunTrigger(StrEnum):
    """Why a run was created."""

    REQUEST = "request"
    SCHEDULE = "schedule"
    DRIFT_CHECK = "check"
    TASK_CHANGE = "change"


class RunKind(StrEnum):
    """What a worker does with a run."""

    SEARCH = "search"
    DRIFT_CHECK = "drift-check"
    REVALIDATION = "revalidation"
    """Test the active block for the task's new model or request template."""
    LABEL_RESOLUTION = "label-resolution"
    """Decide the run's proposal from the labels that it requested."""
    EVALUATION = "evaluation"
    """Score versions. It runs beside the task's other runs, and the API lists it apart."""
