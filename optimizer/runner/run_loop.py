"""The event loop on which a worker executes all of its runs, so that they share rate limiters."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import uvloop

from core.settings import Settings
from optimizer.llm.rate_limiter import RateLimiter

Result = TypeVar("Result")

# Every run must find a thread to renew its lease, while the others use theirs for computation.
_MAX_THREADS = 64


class RunLoop:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._loop = settings, uvloop.new_event_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(_MAX_THREADS, "run"))
        self._limiters: dict[str, RateLimiter] = {}
        self._run_count = 0
        threading.Thread(target=self._loop.run_forever, name="runs", daemon=True).start()

    def execute(self, compute: Callable[[Mapping[str, RateLimiter]], Awaitable[Result]]) -> Result:
        """Block until `compute` returns. Raise `concurrent.futures.CancelledError` if cancelled."""
        return asyncio.run_coroutine_threadsafe(self._count_run(compute), self._loop).result()

    async def _count_run(
        self, compute: Callable[[Mapping[str, RateLimiter]], Awaitable[Result]]
    ) -> Result:
        if not self._run_count:
            # The backend and its traffic may have changed since the last run.
            self._limiters = {
                name: RateLimiter(self._settings.optimizer, server.concurrency)
                for name, server in self._settings.backend_servers.items()
            }
        self._run_count += 1
        try:
            return await compute(self._limiters)
        finally:
            self._run_count -= 1
