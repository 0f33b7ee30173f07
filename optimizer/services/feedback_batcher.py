"""Commits the feedback of concurrent callers together, and answers each after that commit."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence

from anyio import to_thread

from optimizer.services.context import ServiceContext
from optimizer.services.feedback import FeedbackSender, Submission, UnloggedError, store_submissions
from optimizer.services.schemas.completions import FeedbackRequest, FeedbackResponse
from store.database import DATABASE_ERRORS

_LOG_TIMEOUT_SECONDS = 2
_POLL_SECONDS = 0.02
_MAX_BATCH_ITEMS = 1000
# An episode's last step may still be in the log queue of another relay.
_EPISODE_DELAY_SECONDS = 0.3
# SQLite has one write lock. On PostgreSQL, a task whose lock is held must not block the others.
_SQLITE_WRITER_COUNT, _POSTGRESQL_WRITER_COUNT = 1, 4
_MAX_JOIN_SECONDS = 0.25

Outcome = list[FeedbackResponse] | Exception


class FeedbackBatcher:
    def __init__(self, context: ServiceContext) -> None:
        self._context = context
        self._queue: deque[tuple[Submission, asyncio.Future[Outcome]]] = deque()
        self._writers: dict[asyncio.Task[None], float] = {}
        """With the time at which each started its present batch."""
        is_sqlite = context.database.is_sqlite
        self._max_writers = _SQLITE_WRITER_COUNT if is_sqlite else _POSTGRESQL_WRITER_COUNT

    async def submit_feedback(
        self, sender: FeedbackSender, requests: Sequence[FeedbackRequest]
    ) -> list[FeedbackResponse]:
        """Store `requests`. Feedback can arrive before its completion is logged, so wait for it."""
        deadline = None
        if any(request.is_for_episode for request in requests):
            await asyncio.sleep(_EPISODE_DELAY_SECONDS)
            await self._context.relay.wait_for_completion_log()
        while True:
            future: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
            self._queue.append((Submission(sender, requests), future))
            self._start_writer()
            if isinstance(outcome := await future, list):
                return outcome
            if not isinstance(outcome, UnloggedError):
                raise outcome
            deadline = deadline or time.monotonic() + _LOG_TIMEOUT_SECONDS
            if not outcome.is_retryable or time.monotonic() > deadline:
                raise outcome.error
            await asyncio.sleep(_POLL_SECONDS)
            if not self._context.relay.is_completion_log_stalled():
                await self._context.relay.wait_for_completion_log()

    def _start_writer(self) -> None:
        """Start one unless the queue can join the next batch of a writer that is not blocked."""
        blocked_since = time.monotonic() - _MAX_JOIN_SECONDS
        is_blocked = all(started_at < blocked_since for started_at in self._writers.values())
        if self._queue and is_blocked and len(self._writers) < self._max_writers:
            self._writers[asyncio.create_task(self._write_batches())] = time.monotonic()

    async def _write_batches(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        try:
            while batch := self._take_batch():
                self._writers[task] = time.monotonic()
                timer = task.get_loop().call_later(2 * _MAX_JOIN_SECONDS, self._start_writer)
                submissions, futures = zip(*batch, strict=True)
                outcomes = await to_thread.run_sync(self._store_batch, submissions)
                timer.cancel()
                for future, outcome in zip(futures, outcomes, strict=True):
                    if not future.done():
                        future.set_result(outcome)
        finally:
            del self._writers[task]

    def _take_batch(self) -> list[tuple[Submission, asyncio.Future[Outcome]]]:
        batch, item_count = [], 0
        while self._queue and item_count < _MAX_BATCH_ITEMS:
            batch.append(self._queue.popleft())
            item_count += len(batch[-1][0].requests)
        return batch

    def _store_batch(self, submissions: Sequence[Submission]) -> Sequence[Outcome]:
        try:
            return store_submissions(self._context, submissions)
        except Exception as error:
            if len(submissions) == 1 or isinstance(error, DATABASE_ERRORS):
                return [error] * len(submissions)
        # One caller's error must not fail the others.
        return [self._store_batch([submission])[0] for submission in submissions]
