"""Manages child processes, which exit with their parent even if it is killed."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from core.errors import SetupError
from shotcaller.log_format import configure_logging

_STOP_TIMEOUT_SECONDS = 15


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Use around large imports, whose objects live until exit and need never be scanned."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def start_process(target: Callable[..., object], *arguments: Any) -> BaseProcess:
    child = multiprocessing.get_context("spawn").Process(
        target=_run_child, args=(target, arguments)
    )
    child.start()
    return child


def stop_process(child: BaseProcess) -> None:
    """Send SIGTERM to `child`, then SIGKILL after `_STOP_TIMEOUT_SECONDS`."""
    child.terminate()
    child.join(_STOP_TIMEOUT_SECONDS)
    child.kill()
    child.join()


def exit_on_sigterm() -> None:
    """Raise `SystemExit` on SIGTERM, so that `finally` blocks run."""

    def handle_sigterm(*_: object) -> NoReturn:
        sys.exit(0)

    signal.signal(signal.SIGTERM, handle_sigterm)


def exit_immediately_on_signals() -> None:
    """Exit on SIGINT and SIGTERM without waiting for threads.

    The default actions do not suffice: the kernel skips them for PID 1, as in a container.
    """
    signal.signal(signal.SIGINT, lambda *_: os._exit(128 + signal.SIGINT))
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))


def exit_with_parent() -> None:
    """Send SIGTERM to this child process when its parent exits."""
    parent = multiprocessing.parent_process()

    def wait_for_parent_exit() -> None:
        if parent:
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait_for_parent_exit, daemon=True).start()


def _run_child(target: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    # Ctrl-C sends SIGINT to the whole process group. Ignore it, so that the parent controls the
    # shutdown order.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    configure_logging()
    exit_with_parent()
    try:
        target(*arguments)
    except SetupError as error:
        sys.exit(f"Error: {error}")
