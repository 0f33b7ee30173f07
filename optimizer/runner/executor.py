"""Executes a queued run: claims it, saves its progress as it goes, and saves its outcome."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import CancelledError
from dataclasses import replace
from functools import partial
from typing import TypeVar

from sqlmodel import Session
from tenacity import retry, retry_if_exception_type, wait_fixed

from core.errors import OutOfBudgetError, RunError
from core.redactable_text import RedactableText
from core.settings import Settings
from optimizer.dataset.snapshot import RunSnapshot, load_snapshot
from optimizer.evaluation.run_progress import RunProgress
from optimizer.lifecycle.activation import switch_model
from optimizer.lifecycle.erasure import stop_after_erasure
from optimizer.lifecycle.heartbeat import LEASE_SECONDS
from optimizer.lifecycle.runs import claim_run, transition_run
from optimizer.lifecycle.teacher_labels import store_teacher_labels
from optimizer.llm.budget import Budget, Cost, UsageMeter
from optimizer.llm.rate_limiter import LimiterHandle, RateLimiter
from optimizer.llm.response_cache import ResponseCache
from optimizer.llm.roles import ModelRoles, connect_models
from optimizer.runner.dispatch import compute_outcome
from optimizer.runner.evaluations import EvaluationRunner
from optimizer.runner.results import save_evaluation, save_outcome
from optimizer.runner.run_loop import RunLoop
from optimizer.runner.run_sources import RunSources
from optimizer.runner.teacher import Teacher
from store import examples, latency_samples, response_cache, tasks
from store.audit import OPTIMIZER_ACTOR_NAME, AuditActor
from store.database import DATABASE_ERRORS, Database, describe_database_error
from store.run_state import RunKind, RunState, RunTrigger
from store.tables import Run, Task

Result = TypeVar("Result")
SaveResult = Callable[[Session, Run], None]

_SYNC_INTERVAL_SECONDS = 0.5

logger = logging.getLogger(__name__)

# A run whose outcome was never saved would block its task for ever.
_retry_database_errors = retry(retry=retry_if_exception_type(DATABASE_ERRORS), wait=wait_fixed(1))


@_retry_database_errors
def _claim_run(database: Database, settings: Settings, run_id: str) -> Run | None:
    with database.write() as session:
        return claim_run(session, run_id, settings.optimizer)


def execute_run(database: Database, settings: Settings, run_loop: RunLoop, run_id: str) -> None:
    if run := _claim_run(database, settings, run_id):
        RunExecutor(database, settings, run).execute(run_loop)


class RunExecutor:
    def __init__(self, database: Database, settings: Settings, run: Run) -> None:
        self._database, self._settings, self._run = database, settings, run
        # After a takeover, the meter resumes, so the run has only the rest of its budget.
        self._meter = UsageMeter(run.usage)
        limit = Cost(run.budget_tokens, run.time_limit_seconds)
        if run.kind is RunKind.LABEL_RESOLUTION:
            limit += self._meter.used
        self._budget = Budget.from_limit(limit, self._meter)
        self._progress = RunProgress(notes=list(run.notes))
        self._cache, self._sources = ResponseCache({}), RunSources()
        self._erased_completion_ids: set[str] = set()

    def execute(self, run_loop: RunLoop) -> None:
        try:
            save_result = self._compute_result(run_loop)
        except CancelledError:
            self._save_failure(RedactableText("The run was interrupted."))
        except RunError as error:
            self._save_failure(error.reason)
        except OutOfBudgetError:
            self._save_failure(RedactableText("The budget or the time limit ended."))
        except Exception as error:
            logger.exception("Run %s failed", self._run.id)
            reason = f"An internal error ({type(error).__name__}). The worker's log has details."
            self._save_failure(RedactableText(reason))
        else:
            self._save_result(save_result)

    def _compute_result(self, run_loop: RunLoop) -> SaveResult:
        """Execute the run, and return the function that stores its result."""
        settings, budget, progress = self._settings, self._budget, self._progress
        snapshot = self._load_snapshot()
        if self._switch_model(snapshot):
            snapshot = self._load_snapshot()

        def call_models(compute: Callable[[ModelRoles], Awaitable[Result]]) -> Result:
            return run_loop.execute(partial(self._compute_with_progress, snapshot, compute))

        if request := self._run.evaluation:
            # Waiting is discounted, so the limit alone would allow ten times as long an outage.
            budget = replace(budget, stall_timeout_seconds=self._run.time_limit_seconds)
            evaluation = call_models(
                lambda models: EvaluationRunner(
                    settings, snapshot, models, budget, progress, self._sources
                ).evaluate_versions(request)
            )
            return partial(save_evaluation, evaluation=evaluation, sources=self._sources)
        teacher = None
        if snapshot.task.teacher and self._run.kind is RunKind.SEARCH:
            teacher = Teacher(snapshot.task.teacher, self._sources.erased_completions)
            call_models(partial(teacher.label_requests, snapshot, budget=budget, progress=progress))
            self._store_teacher_labels(teacher)
            snapshot = self._load_snapshot()
        outcome = call_models(
            lambda models: compute_outcome(
                settings, snapshot, models, budget, progress, self._sources, teacher
            )
        )
        return partial(
            save_outcome,
            baseline_version=snapshot.served_number,
            outcome=outcome,
            sources=self._sources,
        )

    @_retry_database_errors
    def _switch_model(self, snapshot: RunSnapshot) -> bool:
        """If the traffic has moved to a model with its own version, make that the active one."""
        active, model = snapshot.active_version, snapshot.traffic.model
        if self._run.model or self._run.evaluation or (active and active.model == model):
            return False
        with self._database.write([self._run.task_id]) as session:
            task = session.get(Task, self._run.task_id)
            return bool(
                task and switch_model(session, task, model, AuditActor(OPTIMIZER_ACTOR_NAME))
            )

    @_retry_database_errors
    def _store_teacher_labels(self, teacher: Teacher) -> None:
        with self._database.write([self._run.task_id]) as session:
            if (run := self._find_claimed_run(session)) and self._can_continue(session, run):
                task = tasks.get_task(session, run.task_id)
                store_teacher_labels(session, task, teacher.name, teacher.outputs)
                run.label_changes = task.label_changes

    @_retry_database_errors
    def _load_snapshot(self) -> RunSnapshot:
        with self._database.snapshot() as session:
            self._cache = ResponseCache(response_cache.get_by_task(session, self._run.task_id))
            snapshot = load_snapshot(session, self._run)
            self._sources = RunSources.load(session, snapshot)
        if snapshot.new_conversation_keys:
            with self._database.write() as session:
                examples.set_conversation_keys(session, snapshot.new_conversation_keys)
        return snapshot

    async def _compute_with_progress(
        self,
        snapshot: RunSnapshot,
        compute: Callable[[ModelRoles], Awaitable[Result]],
        limiters: Mapping[str, RateLimiter],
    ) -> Result:
        """Call `compute`, and save progress. Raise `CancelledError` if the run is stopped."""
        is_requested = self._run.trigger is RunTrigger.REQUEST
        handles = {
            name: LimiterHandle(limiter, self._meter, is_requested, paused_after=0)
            for name, limiter in limiters.items()
        }

        async def connect_and_compute() -> Result:
            async with connect_models(
                self._settings,
                snapshot.task.id,
                snapshot.traffic.model,
                # An evaluation's judge must neither read nor change what searches have cached.
                ResponseCache({}) if self._run.evaluation else self._cache,
                handles.__getitem__,
                active_model=snapshot.active_version.model if snapshot.active_version else None,
                teacher=snapshot.task.teacher,
            ) as models:
                return await compute(models)

        if not await self._sync_progress(handles.values()):
            raise asyncio.CancelledError
        task = asyncio.create_task(connect_and_compute())
        try:
            while not (await asyncio.wait([task], timeout=_SYNC_INTERVAL_SECONDS))[0]:
                if not await self._sync_progress(handles.values()):
                    task.cancel()
        finally:
            # The loop outlives this run.
            task.cancel()
        return task.result()

    async def _sync_progress(self, handles: Iterable[LimiterHandle]) -> bool:
        """Save progress, and read live latencies. Return whether the run should continue."""

        def exchange_rows(responses: dict[str, bytes]) -> latency_samples.RecentLatencies | None:
            with self._database.write([self._run.task_id]) as session:
                run = self._find_claimed_run(session)
                if run is None or not self._can_continue(session, run):
                    return None
                self._copy_progress(run)
                if has_stale_rows:
                    response_cache.delete_by_task(session, run.task_id)
                response_cache.insert_responses(session, run.task_id, responses)
                return latency_samples.get_recent(session)

        has_stale_rows = self._cache.has_stale_rows
        try:
            latencies = await asyncio.to_thread(exchange_rows, self._cache.pop_unsaved())
        except DATABASE_ERRORS as error:
            logger.warning("Cannot store a run's progress: %s", describe_database_error(error))
            return True
        if latencies is None:
            return False
        if has_stale_rows:
            self._cache.has_stale_rows = False
        self._sources.erased_completions.add(self._erased_completion_ids)
        # A worker that cannot reach the database may have lost its run, so its calls must stop.
        for handle in handles:
            handle.paused_after = time.monotonic() + LEASE_SECONDS
            handle.limiter.controller.observe_latencies(latencies.timings, latencies.active_at)
        return True

    @_retry_database_errors
    def _save_failure(self, reason: RedactableText) -> None:
        with self._database.write() as session:
            if run := self._save_final_progress(session):
                # A backend's error message may quote a request that was erased meanwhile.
                reason = reason.redact() if self._erased_completion_ids else reason
                transition_run(session, run, RunState.FAILED, reason)
                logger.info("Run %s of task %s: %s", run.id, run.task_id, run.state)

    @_retry_database_errors
    def _save_result(self, save_result: SaveResult) -> None:
        with self._database.write() as session:
            if run := self._save_final_progress(session):
                save_result(session, run)
                if self._erased_completion_ids and run.reason:
                    run.reason = run.reason.redact()
                logger.info("Run %s of task %s: %s", run.id, run.task_id, run.state)

    def _save_final_progress(self, session: Session) -> Run | None:
        """Return the run, unless it was stopped or taken over and so must not get a result."""
        if (run := self._find_claimed_run(session)) is None:
            return None
        if not self._can_continue(session, run):
            run.usage = self._meter.to_json()
            if run.state is RunState.STOPPING:
                transition_run(session, run, RunState.CANCELLED)
            return None
        if self._cache.has_stale_rows:
            response_cache.delete_by_task(session, run.task_id)
        response_cache.insert_responses(session, run.task_id, self._cache.pop_unsaved())
        response_cache.evict_oldest(session, run.task_id)
        self._copy_progress(run)
        return run

    def _can_continue(self, session: Session, run: Run) -> bool:
        """Acknowledge the run's erasure notice, and stop the run if it depends on those rows."""
        notice, run.pending_erasure = run.pending_erasure, None
        if notice and run.state is RunState.RUNNING:
            self._erased_completion_ids |= notice.completion_ids
            task = tasks.get_task(session, run.task_id)
            if self._sources.is_affected(session, task, notice):
                stop_after_erasure(session, task, run)
        return run.state is RunState.RUNNING

    def _find_claimed_run(self, session: Session) -> Run | None:
        """`attempts` is a fencing token: it differs once another worker has taken the run over."""
        run = session.get(Run, self._run.id)
        return run if run and run.attempts == self._run.attempts else None

    def _copy_progress(self, run: Run) -> None:
        progress, run.reference_digest = self._progress, self._sources.reference_digest
        run.progress, run.notes, run.usage = (
            self._meter.wait_reason or progress.step,
            list(progress.notes),
            self._meter.to_json(),
        )
        if self._erased_completion_ids:
            run.notes = [note.redact() for note in run.notes]
        if run.kind is not RunKind.LABEL_RESOLUTION:
            by_gain = sorted(progress.recommendations, key=lambda item: -item.gain)
            run.recommendations = [item.to_json() for item in by_gain]
