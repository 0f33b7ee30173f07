"""Decides proposals once their labels or scores have arrived, and acts on holdout scores."""

import time

from sqlmodel import Session

from core.redactable_text import RedactableText
from core.text.counts import format_count
from optimizer.gate.drift_check import DRIFT_TEST
from optimizer.lifecycle import ab_tests
from optimizer.lifecycle.activation import activate_version
from optimizer.lifecycle.runs import mark_run_due, transition_run
from optimizer.stats.paired_test import SignificanceTest
from optimizer.stats.sequential_test import SequentialTest
from store import audit, label_requests, runs, tasks, versions
from store.audit import OPTIMIZER_ACTOR_NAME, AuditActor
from store.database import Database
from store.evidence import ABTestEvidence
from store.run_state import AWAITING_STATES, RunState
from store.tables import Run, Task

_MAX_AB_TEST_SECONDS = 30 * 24 * 3600
# A long history of good scores must not hide a recent drift.
_HOLDOUT_WINDOW_SECONDS = 7 * 24 * 3600


def accept_proposal(session: Session, task: Task, run: Run, reason: RedactableText) -> None:
    """Activate the run's version, unless the task's settings leave that to the operator."""
    is_rollback = run.rollback_of_version is not None
    if run.version and run.evidence and not is_rollback:
        provenance = {"run_id": run.id, "baseline_version": run.baseline_version}
        version = versions.get_version(session, task.id, run.version)
        version.evidence = run.evidence.model_copy(update=provenance)
    if task.pinned or (task.promotion == "manual" and not is_rollback):
        action = "Roll back" if is_rollback else f"Activate version {run.version}"
        transition_run(
            session, run, RunState.PROPOSED, RedactableText(reason, f" {action} to serve it.")
        )
        return
    if is_rollback:
        reason = RedactableText(reason, f" Version {run.rollback_of_version} was rolled back.")
    transition_run(session, run, RunState.ROLLED_BACK if is_rollback else RunState.PROMOTED, reason)
    activate_version(
        session, task, run.version, _get_actor(run), is_rollback=is_rollback, model=run.model
    )


def open_ab_test(session: Session, task: Task, run: Run, reason: RedactableText) -> None:
    task.ab_test_version = run.version
    audit.add_entry(session, _get_actor(run), task.id, "trial-opened", version=run.version)
    if task.ab_test_fraction:
        next_step = (
            f" Version {run.version} goes on trial with {task.ab_test_fraction:.0%} of the traffic."
        )
    else:
        next_step = f" Set trial_share, such as 0.2, to try version {run.version} on live traffic."
    transition_run(session, run, RunState.AWAITING_AB_TEST, RedactableText(reason, next_step))


def review_proposals(database: Database) -> None:
    with database.read() as session:
        pending = runs.list_pending_proposals(session)
        ready_ids = [run.id for run in pending if is_ready_to_resolve(session, run)]
    for run_id in ready_ids:
        with database.write() as session:
            run = session.get(Run, run_id)
            if not run or run.state not in AWAITING_STATES or not is_ready_to_resolve(session, run):
                continue
            if run.state is RunState.AWAITING_LABELS:
                # Scoring may need a judge model, so a worker must execute the run again.
                transition_run(session, run, RunState.QUEUED)
            else:
                _resolve_ab_test(session, tasks.get_task(session, run.task_id), run)


def review_holdouts(database: Database) -> None:
    """Roll back versions that score below their holdout. Scores alone allow no offline check."""
    with database.read() as session:
        candidates = tasks.list_with_holdout(session)
        task_ids = [task.id for task in candidates if _is_worse_than_holdout(session, task)]
    for task_id in task_ids:
        with database.write() as session:
            if (task := session.get(Task, task_id)) and _is_worse_than_holdout(session, task):
                reason = "Requests without the block got clearly better scores."
                activate_version(
                    session, task, None, AuditActor(OPTIMIZER_ACTOR_NAME, reason), is_rollback=True
                )
                mark_run_due(task)


def describe_requirement(session: Session, task: Task, run: Run) -> str:
    """Return what the pending proposal of `run` is waiting for."""
    if run.state is RunState.AWAITING_LABELS:
        missing_count = sum(row.label is None for row in label_requests.list_by_run(session, run))
        answers = format_count(missing_count, "answer")
        return f"Labels for {answers}, which its run lists in requested_labels."
    if not task.ab_test_fraction or task.pinned:
        return (
            f"A live trial of version {run.version}. Set trial_share, on a task that is not pinned."
        )
    test = ab_tests.load_ab_test(session, task, run)
    counts = (
        f"{test.candidate.unit_count} have rated it, and {test.baseline.unit_count} what is served"
    )
    gain = f", with a gain of {test.gain * 100:+.0f} points so far" if test.has_enough_units else ""
    return f"More scores in the live trial of version {run.version}. {counts}{gain}."


def _is_worse_than_holdout(session: Session, task: Task) -> bool:
    if task.pinned or task.paused or not versions.find_active_scope(session, task):
        return False
    since = time.time() - _HOLDOUT_WINDOW_SECONDS
    active_scores, holdout_scores = ab_tests.load_holdout_scores(session, task, since)
    return SequentialTest(holdout_scores, active_scores).decide(DRIFT_TEST) == "better"


def is_ready_to_resolve(session: Session, run: Run) -> bool:
    task = tasks.get_task(session, run.task_id)
    if task.paused or runs.find_unfinished(session, task.id):
        return False
    if run.state is RunState.AWAITING_LABELS:
        rows = label_requests.list_by_run(session, run)
        return task.assume_unbiased_labels or all(row.label is not None for row in rows)
    if not task.ab_test_fraction or task.pinned:
        return False
    if time.time() > ab_tests.get_start_time(task, run) + _MAX_AB_TEST_SECONDS:
        return True
    return bool(ab_tests.load_ab_test(session, task, run).decide(_get_test(session, task)))


def _resolve_ab_test(session: Session, task: Task, run: Run) -> None:
    ab_test, test = ab_tests.load_ab_test(session, task, run), _get_test(session, task)
    run.evidence = evidence = ABTestEvidence(alpha=test.alpha, **ab_test.summarize())
    run.score, run.baseline_score = evidence.score, evidence.baseline_score
    if not ab_test.has_enough_units:
        transition_run(
            session, run, RunState.REJECTED, "In 30 days, the live trial got too few scores."
        )
        return
    summary = (
        f"In the live trial it scored {run.score:.0%} against {run.baseline_score:.0%}, "
        f"over {evidence.unit_count} and {evidence.baseline_unit_count} who rated."
    )
    if ab_test.decide(test) == "better":
        accept_proposal(session, task, run, RedactableText(summary))
    else:
        transition_run(session, run, RunState.REJECTED, f"The block was dropped. {summary}")


def _get_test(session: Session, task: Task) -> SignificanceTest:
    return SignificanceTest.from_rejection_count(runs.count_rejected_finalists(session, task.id))


def _get_actor(run: Run) -> AuditActor:
    return AuditActor(OPTIMIZER_ACTOR_NAME, f"Run {run.id}")
