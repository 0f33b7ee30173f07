"""A thread pool that takes turns between queues, so that a busy one cannot delay the others."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")


class FairExecutor:
    def __init__(self, thread_count: int, name: str) -> None:
        self._queues: dict[Hashable, deque[tuple[Future[Any], Callable[[], Any]]]] = {}
        """In the order of their turns. None is empty."""
        self._condition = threading.Condition()
        self._unstarted_threads = [
            threading.Thread(target=self._process_jobs, name=name, daemon=True)
            for _ in range(thread_count)
        ]

    def submit(self, queue_key: Hashable, function: Callable[[], Result]) -> Future[Result]:
        """Queue `function`. It is skipped if its future is cancelled before its turn."""
        future: Future[Result] = Future()
        with self._condition:
            self._queues.setdefault(queue_key, deque()).append((future, function))
            self._condition.notify()
            if self._unstarted_threads:
                self._unstarted_threads.pop().start()
        return future

    def _process_jobs(self) -> None:
        while True:
            self._process_next_job()

    def _process_next_job(self) -> None:
        with self._condition:
            self._condition.wait_for(lambda: self._queues)
            queue_key = next(iter(self._queues))
            queue = self._queues.pop(queue_key)
            future, function = queue.popleft()
            if queue:
                self._queues[queue_key] = queue
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)
