"""Daemon threads for calls that may hang, such as downloads, and must not block process exit."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def run_in_daemon_thread(function: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    # A running future cannot be cancelled, so one waiter's timeout does not affect the others.
    future.set_running_or_notify_cancel()

    def run_and_set_result() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_and_set_result, daemon=True).start()
    return future
