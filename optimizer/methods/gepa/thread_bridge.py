"""Runs a synchronous library on a thread, and its callbacks' coroutines in the caller's task."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, TypeVar

Result = TypeVar("Result")
_Call = tuple[Callable[[], Awaitable[Any]], Future[Any]]


class _BridgeClosed(BaseException):
    """Unwinds the thread. It is no `Exception`, which the library would catch and retry."""


class ThreadBridge:
    """Errors and cancellation reach the task that awaits `run_thread`, and never the library."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._calls: asyncio.Queue[_Call | None] = asyncio.Queue()
        self._closed: Future[None] = Future()

    async def run_thread(self, target: Callable[[], None], thread_name: str) -> None:
        """Run `target` on a new thread. However this call ends, the thread ends with it."""
        errors: list[BaseException] = []

        def run_target() -> None:
            try:
                target()
            except BaseException as error:
                errors.append(error)
            finally:
                self._enqueue_call(None)

        thread = threading.Thread(target=run_target, name=thread_name, daemon=True)
        thread.start()
        try:
            while call := await self._calls.get():
                function, future = call
                future.set_result(await function())
        finally:
            self._closed.set_result(None)
            await asyncio.to_thread(thread.join)
        if errors:
            raise errors[0]

    def call_async(self, function: Callable[[], Awaitable[Result]]) -> Result:
        """Block the thread until the event loop has awaited `function`, and return its result."""
        future: Future[Any] = Future()
        self._enqueue_call((function, future))
        wait([future, self._closed], return_when=FIRST_COMPLETED)
        if self._closed.done():
            raise _BridgeClosed
        result: Result = future.result()
        return result

    def _enqueue_call(self, call: _Call | None) -> None:
        if not self._closed.done():
            self._loop.call_soon_threadsafe(self._calls.put_nowait, call)
