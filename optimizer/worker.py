"""The worker process: it registers the queues, workflows and schedules that DBOS executes.

Any number of workers can share them through the database.
"""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from dbos import DBOS, ScheduleInput

from core.settings import OptimizerSettings, Settings
from optimizer.lifecycle.heartbeat import HEARTBEAT_INTERVAL_SECONDS, RunRecovery
from optimizer.lifecycle.notifications import (
    NOTIFICATION_QUEUE_NAME,
    NOTIFICATION_WORKFLOW_NAME,
    enable_notifications,
)
from optimizer.lifecycle.proposals import review_holdouts, review_proposals
from optimizer.lifecycle.run_queue import (
    APPLICATION_NAME,
    APPLICATION_VERSION,
    REQUESTED_RUN_QUEUE_NAME,
    RUN_QUEUE_NAME,
    RUN_WORKFLOW_NAME,
    check_queue_privileges,
)
from optimizer.lifecycle.runs import cancel_abandoned_runs
from optimizer.lifecycle.scheduler import create_due_runs
from optimizer.runner.executor import execute_run
from optimizer.runner.refits import Refitter
from optimizer.runner.run_loop import RunLoop
from optimizer.runner.webhook import deliver_notification
from optimizer.services.retention import delete_expired_data
from store.database import (
    DATABASE_ERRORS,
    POSTGRESQL_CONNECT_ARGS,
    Database,
    describe_database_error,
)

_JOB_QUEUE_NAME = "jobs"
# Each poll of a queue costs several milliseconds of CPU.
_RUN_POLL_SECONDS = 0.5
_JOB_POLL_SECONDS = 1
_ABANDONED_RUN_SECONDS = 60
_PROPOSAL_REVIEW_SECONDS = 2
_REFIT_SECONDS = 5
_WORKFLOW_CLEANUP_SECONDS = 20
_WORKFLOW_CLEANUP_BATCH_SIZE = 1000
# Retention is less frequent than the tick because it scans every old row that has a label.
_TICKS_PER_RETENTION_SWEEP = 10
_MAX_RETENTION_INTERVAL_SECONDS = 3600

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PeriodicJob:
    """A function that one of the workers executes every `interval_seconds`.

    DBOS accepts only cron schedules, and cron cannot express an interval such as 45 seconds. The
    schedule therefore fires at a divisor of the interval, and `is_due` selects among the firings.
    """

    name: str
    """The name of the schedule and of its workflow, which DBOS stores."""
    function: Callable[[], None]
    interval_seconds: int
    initial_delay_seconds: int = 0

    @property
    def cron_step_seconds(self) -> int:
        return math.gcd(self.interval_seconds, self.initial_delay_seconds, 60)

    @property
    def cron_expression(self) -> str:
        step_seconds = self.cron_step_seconds
        return f"*/{step_seconds} * * * * *" if step_seconds < 60 else "0 * * * * *"

    def is_due(self, fired_at: float, started_at: float) -> bool:
        """Return whether `fired_at` is the first firing of an interval counted from the start."""
        elapsed_seconds = fired_at - started_at - self.initial_delay_seconds
        return (
            elapsed_seconds >= 0
            and elapsed_seconds % self.interval_seconds < self.cron_step_seconds
        )


def run_worker(settings: Settings, heartbeat_path: Path | None = None) -> None:
    """Execute runs, notifications and periodic jobs until the process is stopped.

    `heartbeat_path` is touched after each attempt at a heartbeat, so that a liveness probe does not
    fail because of a database outage.
    """
    database, worker_id = Database(settings.database), os.urandom(8).hex()
    check_queue_privileges(database)
    if settings.webhook.url:
        enable_notifications(database)
    _launch_dbos(database, settings, worker_id)
    # Heartbeats start after the launch, so that a worker that cannot launch counts as down.
    recovery = RunRecovery(database, worker_id)
    while True:
        with _log_exceptions("Run recovery"):
            recovery.send_heartbeat_and_recover()
        if heartbeat_path:
            with _log_exceptions("Touching --heartbeat-file"):
                heartbeat_path.touch()
        time.sleep(HEARTBEAT_INTERVAL_SECONDS)


def _launch_dbos(database: Database, settings: Settings, worker_id: str) -> None:
    run_loop = RunLoop(settings)

    @DBOS.workflow(name=RUN_WORKFLOW_NAME)
    def execute_run_workflow(run_id: str) -> None:
        _execute_step(f"Run {run_id}", partial(execute_run, database, settings, run_loop, run_id))

    @DBOS.workflow(name=NOTIFICATION_WORKFLOW_NAME)
    def execute_notification_workflow(body: dict[str, Any]) -> None:
        if settings.webhook.url:
            _execute_step("The webhook", partial(deliver_notification, settings.webhook.url, body))
        else:
            logger.warning("This worker has no webhook.url, so it drops the event %s.", body["id"])

    refitter = Refitter(database, settings)
    schedules = [_register_job(job) for job in _build_jobs(database, settings.optimizer, refitter)]
    DBOS(
        config={
            "name": APPLICATION_NAME,
            "system_database_url": database.url.render_as_string(hide_password=False),
            "application_version": APPLICATION_VERSION,
            "executor_id": worker_id,
            "log_level": "ERROR",
            "db_engine_kwargs": {
                "connect_args": {} if database.is_sqlite else {**POSTGRESQL_CONNECT_ARGS}
            },
        }
    )
    DBOS.launch()
    for name in (RUN_QUEUE_NAME, REQUESTED_RUN_QUEUE_NAME):
        DBOS.register_queue(
            name,
            worker_concurrency=settings.optimizer.concurrent_runs,
            polling_interval_sec=_RUN_POLL_SECONDS,
        )
    DBOS.register_queue(_JOB_QUEUE_NAME, polling_interval_sec=_JOB_POLL_SECONDS)
    if settings.webhook.url:
        # With one at a time among all workers, notifications arrive in the order of their events.
        DBOS.register_queue(
            NOTIFICATION_QUEUE_NAME, global_concurrency=1, polling_interval_sec=_JOB_POLL_SECONDS
        )
    DBOS.apply_schedules(schedules)


def _build_jobs(
    database: Database, settings: OptimizerSettings, refitter: Refitter
) -> list[PeriodicJob]:
    def run_scheduler_tick() -> None:
        cancel_abandoned_runs(database, stopped_before=time.time() - _ABANDONED_RUN_SECONDS)
        review_holdouts(database)
        create_due_runs(database, settings)

    tick_seconds = settings.interval_seconds
    retention_seconds = min(
        _TICKS_PER_RETENTION_SWEEP * tick_seconds, _MAX_RETENTION_INTERVAL_SECONDS
    )
    return [
        PeriodicJob("tick", run_scheduler_tick, tick_seconds, initial_delay_seconds=tick_seconds),
        PeriodicJob(
            "retention",
            partial(delete_expired_data, database),
            retention_seconds,
            initial_delay_seconds=min(tick_seconds, retention_seconds),
        ),
        PeriodicJob(
            "proposal-review", partial(review_proposals, database), _PROPOSAL_REVIEW_SECONDS
        ),
        PeriodicJob("refit", refitter.refit_due_versions, _REFIT_SECONDS),
        PeriodicJob("workflow-cleanup", _delete_finished_workflows, _WORKFLOW_CLEANUP_SECONDS),
    ]


def _register_job(job: PeriodicJob) -> ScheduleInput:
    """Register the workflow of `job` and return its schedule.

    The schedule's context is the start time of the worker that applied it last, so all workers
    agree on which firings are due.
    """
    worker_started_at, lock = time.time(), threading.Lock()

    @DBOS.workflow(name=job.name)
    def execute_job_workflow(scheduled_at: datetime, schedule_started_at: float | None) -> None:
        fired_at = scheduled_at.timestamp()
        # At launch DBOS also delivers firings of the previous schedule, whose context is an
        # earlier start time, or None if an earlier release applied it.
        if fired_at < worker_started_at + job.initial_delay_seconds:
            return
        is_due = job.is_due(fired_at, schedule_started_at or worker_started_at)
        # Skip the firing if the previous one is still executing, so that threads cannot pile up.
        if is_due and lock.acquire(blocking=False):
            try:
                _execute_step(f"Job {job.name}", job.function)
            finally:
                lock.release()

    return {
        "schedule_name": job.name,
        "workflow_fn": execute_job_workflow,
        "schedule": job.cron_expression,
        "context": worker_started_at,
        "queue_name": _JOB_QUEUE_NAME,
    }


@DBOS.step()
def _execute_step(description: str, function: Callable[[], None]) -> None:
    """Call `function` as a DBOS step, because a workflow body may not call `enqueue_run`.

    Exceptions are logged and not raised: DBOS would store them, and they may quote user text.
    """
    with _log_exceptions(description):
        function()


@contextmanager
def _log_exceptions(description: str) -> Iterator[None]:
    try:
        yield
    except DATABASE_ERRORS as error:
        logger.warning("%s failed: %s", description, describe_database_error(error))
    except Exception:
        logger.exception("%s failed", description)


def _delete_finished_workflows() -> None:
    """Bound the size of DBOS's tables. Open-source DBOS has no retention policy."""
    workflows = DBOS.list_workflows(
        status=["SUCCESS", "ERROR", "CANCELLED"],
        limit=_WORKFLOW_CLEANUP_BATCH_SIZE,
        load_input=False,
        load_output=False,
    )
    if workflows:
        DBOS.delete_workflows([workflow.workflow_id for workflow in workflows])
