"""Worker heartbeats, and recovery of the runs that DBOS would never execute.

This module exists because open-source DBOS has no failure detector. It recovers a workflow only
when a process restarts with the same executor ID; takeover by another worker needs its
commercial Conductor service.

Recovery restores one invariant: every unfinished run has an unfinished workflow that no dead
worker holds. That also covers a run that `enqueue_run` could not enqueue, a run in a copied
database, which has none of DBOS's tables, and a run whose workflow ended with an exception.
Each operation is idempotent, so all workers recover concurrently, without a leader.
"""

import logging
from collections import Counter
from collections.abc import Collection, Mapping

from optimizer.lifecycle.notifications import NOTIFICATION_WORKFLOW_NAME
from optimizer.lifecycle.run_queue import enqueue_run
from store import runs, workers
from store.database import Database
from store.tables import Run

HEARTBEAT_INTERVAL_SECONDS = 1
MAX_MISSED_HEARTBEATS = 10
LEASE_SECONDS = HEARTBEAT_INTERVAL_SECONDS * MAX_MISSED_HEARTBEATS / 2
"""How long a run may keep calling the backend after its last successful database write."""

logger = logging.getLogger(__name__)


class FailureDetector:
    """Counts the consecutive observations in which a worker's heartbeat has not changed.

    It never compares two machines' clocks. It advances only when the observer can write its own
    heartbeat, so a database outage marks no worker as dead.
    """

    def __init__(self) -> None:
        self._previous_heartbeats: Mapping[str, float] = {}
        self._missed_counts: Counter[str] = Counter()

    def find_dead_workers(
        self, heartbeats: Mapping[str, float], executor_ids: Collection[str]
    ) -> set[str]:
        """Record one observation and return the IDs that reached `MAX_MISSED_HEARTBEATS`.

        An ID in `executor_ids` without a heartbeat gets the same timeout, because DBOS can give
        a workflow to a new worker before that worker's first heartbeat.
        """
        self._missed_counts = Counter(
            {
                worker_id: self._missed_counts[worker_id] + 1
                for worker_id in {*heartbeats, *executor_ids}
                if heartbeats.get(worker_id) == self._previous_heartbeats.get(worker_id)
            }
        )
        self._previous_heartbeats = heartbeats
        return {
            worker_id
            for worker_id, missed_count in self._missed_counts.items()
            if missed_count >= MAX_MISSED_HEARTBEATS
        }


class RunRecovery:
    """One worker's heartbeat and recovery pass. DBOS must have launched in this process."""

    def __init__(self, database: Database, worker_id: str) -> None:
        self._database = database
        self._worker_id = worker_id
        self._detector = FailureDetector()

    def send_heartbeat_and_recover(self) -> None:
        """Write a heartbeat, cancel dead workers' workflows and enqueue runs that have none."""
        # The server imports this module for LEASE_SECONDS and must not import dbos at startup.
        from dbos import DBOS

        with self._database.write(task_ids=()) as session:
            heartbeats = workers.record_heartbeat(session, self._worker_id)
            unfinished_run_ids = runs.list_unfinished_ids(session)
        workflows = DBOS.list_workflows(
            status=["ENQUEUED", "PENDING"], load_input=False, load_output=False
        )
        executor_by_workflow = {
            workflow.workflow_id: workflow.executor_id
            for workflow in workflows
            if workflow.status == "PENDING" and workflow.executor_id
        }
        dead_ids = self._detector.find_dead_workers(heartbeats, executor_by_workflow.values())
        orphan_ids = [
            workflow_id
            for workflow_id, executor_id in executor_by_workflow.items()
            if executor_id in dead_ids
        ]
        if orphan_ids:
            logger.info("Taking over %d workflows from a dead worker.", len(orphan_ids))
            # A notification has no row from which it could be enqueued again.
            notification_ids = {
                workflow.workflow_id
                for workflow in workflows
                if workflow.name == NOTIFICATION_WORKFLOW_NAME
            }.intersection(orphan_ids)
            DBOS.resume_workflows(list(notification_ids))
            # Cancellation releases the deduplication IDs of the others.
            DBOS.cancel_workflows(list(set(orphan_ids) - notification_ids))
        # A workflow stored by an earlier release has the run ID as its workflow ID.
        enqueued_run_ids = {
            workflow.deduplication_id or workflow.workflow_id
            for workflow in workflows
            if workflow.workflow_id not in orphan_ids
        }
        missing_run_ids = [
            run_id for run_id in unfinished_run_ids if run_id not in enqueued_run_ids
        ]
        if dead_ids or missing_run_ids:
            with self._database.write() as session:
                workers.delete_by_ids(session, dead_ids)
                for run_id in missing_run_ids:
                    if run := session.get(Run, run_id):
                        enqueue_run(session, run)
