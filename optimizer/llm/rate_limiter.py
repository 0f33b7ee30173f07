"""Admits the calls of a worker's runs to the backend when live traffic leaves capacity for them."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass

from core.backend_info import BackendLoad
from core.errors import CallTimeoutError, OutOfBudgetError, RunError
from core.settings import OptimizerSettings
from optimizer.llm.budget import Budget, UsageMeter
from optimizer.llm.capacity import CapacityEstimator
from optimizer.llm.concurrency_controller import ConcurrencyController

BUSY_BACKEND_MESSAGE = "The backend was too busy with live requests for the run to progress."
_IDLE_WAIT_SECONDS = 2
_QUEUE_POLL_SECONDS = 1
_SLEEP_SECONDS = 0.1

FetchLoad = Callable[[], Awaitable[BackendLoad]]


@dataclass(eq=False)
class LimiterHandle:
    """One run's use of a `RateLimiter`."""

    limiter: "RateLimiter"
    meter: UsageMeter
    is_requested: bool
    """An operator asked for the run, so its calls go first."""
    paused_after: float = math.inf
    """A monotonic time after which no call is admitted, until the caller extends it."""
    pending_count: int = 0
    in_flight_count: int = 0


class RateLimiter:
    """All runs that share it must be on one event loop."""

    def __init__(self, settings: OptimizerSettings, max_calls: int = 0) -> None:
        """`max_calls` is the backend's own `concurrency`, or 0 if it has none."""
        self.capacity = CapacityEstimator(settings)
        if max_calls:
            self.capacity.restrict_calls(max_calls)
        self.controller = ConcurrencyController(self.capacity.call_limit)
        self._in_flight_calls = self._in_flight_tokens = 0
        self._last_call_start = self._last_call_end = self._accounted_at = time.time()
        self._queue_polled_at, self._is_queue_contended = -math.inf, False
        self._busy_handles: set[LimiterHandle] = set()
        self._admission_lock, self._scheduled_run_lock = asyncio.Lock(), asyncio.Lock()
        self._call_finished = asyncio.Event()

    @asynccontextmanager
    async def acquire(
        self, handle: LimiterHandle, tokens: int, fetch_load: FetchLoad, budget: Budget
    ) -> AsyncIterator[None]:
        """Wait until a call of about `tokens` may start, and count it while the block runs."""
        self._update_counts(handle, pending_change=1)
        try:
            while time.monotonic() > handle.paused_after:
                await self._sleep_interval(budget, is_discounted=False)
            # Scheduled runs together hold one position in the queue for admission.
            async with (
                nullcontext() if handle.is_requested else self._scheduled_run_lock,
                self._admission_lock,
            ):
                await self._wait_for_capacity(tokens, fetch_load, budget)
            async with self._count_call(handle, tokens):
                yield
        finally:
            self._update_counts(handle, pending_change=-1)

    @asynccontextmanager
    async def _count_call(self, handle: LimiterHandle, tokens: int) -> AsyncIterator[None]:
        capacity, started_at = self.capacity, time.time()
        if not self._in_flight_calls:
            self.controller.record_busy_start(started_at)
        self._update_counts(handle, call_change=1, token_change=tokens)
        generation = capacity.generation
        is_saturated = capacity.is_saturated(self._in_flight_calls, self._in_flight_tokens)
        try:
            yield
            if is_saturated:
                capacity.record_latency(generation, time.time() - started_at)
        except CallTimeoutError:
            capacity.record_timeout(generation, math.ceil(capacity.token_limit / tokens))
            raise
        finally:
            self._update_counts(handle, call_change=-1, token_change=-tokens)
            self._last_call_start, self._last_call_end = started_at, time.time()
            if not self._in_flight_calls:
                self.controller.record_busy_end(time.time())
            self._call_finished.set()

    def _update_counts(
        self,
        handle: LimiterHandle,
        pending_change: int = 0,
        call_change: int = 0,
        token_change: int = 0,
    ) -> None:
        """Discount the time that each run has lost to the other runs, and apply the changes."""
        now = time.time()
        if len(self._busy_handles) > 1 and self._in_flight_calls:
            for other in self._busy_handles:
                lost_fraction = 1 - other.in_flight_count / self._in_flight_calls
                other.meter.record_throttling((now - self._accounted_at) * lost_fraction)
        self._accounted_at = now
        handle.pending_count += pending_change
        handle.in_flight_count += call_change
        self._in_flight_calls += call_change
        self._in_flight_tokens += token_change
        (self._busy_handles.add if handle.pending_count else self._busy_handles.discard)(handle)

    async def _wait_for_capacity(self, tokens: int, fetch_load: FetchLoad, budget: Budget) -> None:
        capacity = self.capacity
        while True:
            now = time.time()
            self.controller.max_concurrency = capacity.call_limit
            limit = self.controller.get_limit(now)
            last_call_seconds = self._last_call_end - self._last_call_start
            next_start = self._last_call_start + last_call_seconds / min(limit, 1)
            if self._in_flight_calls and (
                self._in_flight_calls + 1 > limit
                or self._in_flight_tokens + tokens > capacity.token_limit
            ):
                self._call_finished.clear()
                await self._call_finished.wait()
                unthrottled_limit = min(capacity.call_limit, capacity.token_limit / tokens)
                unused_fraction = max(1 - max(limit, 1) / unthrottled_limit, 0)
                for handle in self._busy_handles:
                    run_fraction = 1 / len(self._busy_handles)
                    handle.meter.record_throttling(
                        (time.time() - now) * unused_fraction * run_fraction
                    )
            elif (
                now < next_start
                or await self._has_queued_live_requests(fetch_load)
                # A call that starts on an idle backend is half done when a live request arrives.
                or (
                    limit < 2 <= capacity.call_limit
                    and now < next_start + _IDLE_WAIT_SECONDS
                    and (await fetch_load()).running
                )
            ):
                await self._sleep_interval(budget, is_discounted=True)
            else:
                return

    async def _has_queued_live_requests(self, fetch_load: FetchLoad) -> bool:
        if time.monotonic() > self._queue_polled_at + _QUEUE_POLL_SECONDS:
            run_call_count = self._in_flight_calls
            waiting_count = (await fetch_load()).waiting
            self._is_queue_contended = waiting_count > run_call_count
            self._queue_polled_at = time.monotonic()
            if not self._is_queue_contended:
                self.capacity.record_queue(waiting_count)
        return self._is_queue_contended

    async def _sleep_interval(self, budget: Budget, *, is_discounted: bool) -> None:
        if budget.remaining.seconds <= 0:
            raise OutOfBudgetError
        is_idle = not self._in_flight_calls
        if is_idle and budget.is_stalled:
            raise RunError(BUSY_BACKEND_MESSAGE)
        await asyncio.sleep(_SLEEP_SECONDS)
        for handle in self._busy_handles if is_idle and is_discounted else ():
            handle.meter.record_wait(_SLEEP_SECONDS)
