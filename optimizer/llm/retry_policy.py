"""The retry policy of all calls to one model server."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from core.errors import BackendError, CallTimeoutError
from optimizer.llm.budget import Budget
from optimizer.llm.transport import OverloadError, TransientBackendError

Result = TypeVar("Result")

_MAX_ATTEMPTS = 5
_FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.25, 30
_POLL_SECONDS = 1


class RetryPolicy:
    """Retries a failed call a few times, and waits out an overload or an outage.

    An overload pauses every call to the server, and halves the number in flight. That limit then
    grows by one for each round of successful calls.
    """

    def __init__(self, description: str, is_down: Callable[[], Awaitable[bool]]) -> None:
        self._description, self._is_down = description, is_down
        self._limit, self._in_flight_count = math.inf, 0
        self._resume_at = self._paused_at = 0.0
        self._overload_count = 0
        """The number of pauses since the last success."""
        self._overload: OverloadError | None = None
        self._admission_lock, self._call_finished = asyncio.Lock(), asyncio.Event()

    async def call_with_retries(
        self, send: Callable[[], Awaitable[Result]], budget: Budget
    ) -> Result:
        failure_count = 0
        while True:
            await self._wait_for_admission(budget)
            try:
                return await self._send_admitted(send)
            except OverloadError:
                continue
            except (TransientBackendError, CallTimeoutError):
                if (failure_count := failure_count + 1) == _MAX_ATTEMPTS or budget.is_stalled:
                    raise
            await self._wait_for_restart(budget)
            await asyncio.sleep(_get_backoff_seconds(failure_count - 1))

    async def _send_admitted(self, send: Callable[[], Awaitable[Result]]) -> Result:
        started_at = time.monotonic()
        self._in_flight_count += 1
        try:
            result = await send()
        except OverloadError as error:
            self._record_overload(error, started_at)
            raise
        finally:
            self._in_flight_count -= 1
            self._call_finished.set()
        self._limit += 1 / self._limit
        self._overload_count = 0
        return result

    def _record_overload(self, error: OverloadError, started_at: float) -> None:
        now, delay_seconds = time.monotonic(), error.retry_after_seconds or 0
        # The calls that were in flight together are one signal.
        if started_at >= self._paused_at:
            self._limit = max(min(self._limit, self._in_flight_count) / 2, 1)
            delay_seconds = max(delay_seconds, _get_backoff_seconds(self._overload_count))
            self._paused_at, self._overload_count = now, self._overload_count + 1
        self._resume_at, self._overload = max(self._resume_at, now + delay_seconds), error

    async def _wait_for_admission(self, budget: Budget) -> None:
        async with self._admission_lock:
            while True:
                if self._overload and (delay_seconds := self._resume_at - time.monotonic()) > 0:
                    if budget.is_stalled or delay_seconds > budget.stall_timeout_seconds:
                        raise BackendError(self._overload.reason)
                    await self._sleep_reporting(delay_seconds, "is overloaded", budget)
                elif self._in_flight_count + 1 > self._limit:
                    self._call_finished.clear()
                    await self._call_finished.wait()
                else:
                    return

    async def _wait_for_restart(self, budget: Budget) -> None:
        """Wait while a server that was up is down, so that it can reload its model."""
        async with self._admission_lock:
            while await self._is_down():
                if budget.remaining.seconds <= 0 or budget.is_stalled:
                    raise BackendError(
                        f"{self._description} went down and did not restart in time."
                    )
                await self._sleep_reporting(_POLL_SECONDS, "does not answer", budget)

    async def _sleep_reporting(self, seconds: float, problem: str, budget: Budget) -> None:
        subject = self._description[0].lower() + self._description[1:]
        budget.meter.report_wait(f"Waiting for {subject}, which {problem}")
        seconds = min(seconds, _POLL_SECONDS)
        await asyncio.sleep(seconds)
        budget.meter.record_wait(seconds)


def _get_backoff_seconds(retry_count: int) -> float:
    return float(min(_FIRST_DELAY_SECONDS * 2 ** min(retry_count, 16), _MAX_DELAY_SECONDS))
