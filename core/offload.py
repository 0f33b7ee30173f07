"""Runs the parsing of large bodies on threads, so that the event loop serves other requests.

A single C call holds the GIL even on a thread, so callers must also bound the size of each call,
and call `yield_gil` between long ones.
"""

import asyncio
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

# Up to this size, typical JSON takes less time to parse than to hand to a thread.
MAX_INLINE_BYTES = 256 * 1024
MAX_REGULAR_BYTES = 4 * 1024 * 1024
_MIN_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.005, 0.05


class _ParserThread(ThreadPoolExecutor):
    """One thread that pauses after long work, for as long as that work took.

    The event loop releases the GIL at each system call, and a busy thread then keeps it until its
    C call returns. Without pauses, one small request would wait for dozens of such calls.
    """

    def __init__(self, name: str) -> None:
        super().__init__(1, name)
        self._cpu_checkpoint = self._resume_at = 0.0

    def run(self, parse: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        _thread_state.parser_thread = self
        self._cpu_checkpoint = time.thread_time()
        self._sleep_until_resume()
        try:
            return parse(*arguments)
        finally:
            # The pause delays the next job, and not this result.
            self._schedule_pause()

    def pause(self) -> None:
        self._schedule_pause()
        self._sleep_until_resume()

    def _schedule_pause(self) -> None:
        busy_seconds = time.thread_time() - self._cpu_checkpoint
        if busy_seconds > _MIN_PAUSE_SECONDS:
            self._cpu_checkpoint += busy_seconds
            self._resume_at = time.monotonic() + min(busy_seconds, _MAX_PAUSE_SECONDS)

    def _sleep_until_resume(self) -> None:
        if (remaining_seconds := self._resume_at - time.monotonic()) > 0:
            time.sleep(remaining_seconds)


class _ThreadState(threading.local):
    parser_thread: _ParserThread | None = None


_thread_state = _ThreadState()
# Each busy thread competes with the event loop for the GIL, so a size class has only one. A regular
# body never waits behind a large one.
_REGULAR_THREAD = _ParserThread("regular-parser")
_LARGE_THREAD = _ParserThread("large-parser")


def yield_gil() -> None:
    """Pause if `run_parser` runs the caller on a thread that has been busy. Else do nothing."""
    if parser_thread := _thread_state.parser_thread:
        parser_thread.pause()


class _ShortGilInterval:
    """Shortens the GIL switch interval while any coroutine waits for CPU work on a thread.

    The event loop waits that long after each system call, and at the default of 5 ms those waits
    add up to over 100 ms for one request. A permanently short interval would lower throughput.
    """

    def __init__(self) -> None:
        self._default_seconds, self._user_count = sys.getswitchinterval(), 0

    def __enter__(self) -> None:
        self._user_count += 1
        sys.setswitchinterval(0.001)

    def __exit__(self, *_: object) -> None:
        self._user_count -= 1
        if not self._user_count:
            sys.setswitchinterval(self._default_seconds)


SHORT_GIL_INTERVAL = _ShortGilInterval()


async def run_parser(
    byte_count: int, parse: Callable[[*Arguments], T], *arguments: *Arguments
) -> T:
    """Return `parse(*arguments)`, called on a thread if `byte_count` exceeds `MAX_INLINE_BYTES`."""
    if byte_count <= MAX_INLINE_BYTES:
        return parse(*arguments)
    thread = _LARGE_THREAD if byte_count > MAX_REGULAR_BYTES else _REGULAR_THREAD
    with SHORT_GIL_INTERVAL:
        return await asyncio.wrap_future(thread.submit(lambda: thread.run(parse, *arguments)))
