"""Starts the server, the worker and a local backend, and stops them together."""

import logging
import os
import resource
import signal
import socket
import tempfile
import threading
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from core.errors import SetupError
from core.settings import Settings
from shotcaller import processes
from shotcaller.local_backend import launcher
from shotcaller.log_format import configure_logging
from store.database import Database

# Longer than the idle timeouts of client pools (5 s) and load balancers (60 s), so that the client
# closes an idle connection first.
_KEEP_ALIVE_SECONDS = 75
_GRACEFUL_SHUTDOWN_SECONDS = 30
_FALLBACK_OPEN_FILE_LIMIT = 10_240
_POLL_INTERVAL_SECONDS = 0.25
_RESTART_DELAY_SECONDS = 2

logger = logging.getLogger(__name__)


def run_server(settings: Settings, *, with_worker: bool) -> None:
    """Serve until stopped, with a worker and a local backend as child processes if configured."""
    from proxy.auth import validate_exposure

    if bool(settings.backend_servers) == bool(settings.backend.model):
        raise SetupError("Set either --backend URL, for a running server, or --model NAME.")
    validate_exposure(settings)
    _raise_open_file_limit()
    with ExitStack() as stack:
        listener = stack.enter_context(_create_listener(settings.server.host, settings.server.port))
        _configure_logging(settings)
        _migrate_database(settings)
        processes.exit_on_sigterm()
        backend_process = None
        if settings.backend.model:
            settings = settings.model_copy(
                update={"backend": launcher.configure_local_backend(settings.backend)}
            )
            backend_process = processes.start_process(_run_backend_process, settings)
            stack.callback(processes.stop_process, backend_process)
        supervisor = _ProcessSupervisor(settings, backend_process, with_worker)
        supervisor.start()
        stack.callback(supervisor.stop)
        if settings.server.workers > 1:
            metrics_directory = stack.enter_context(
                tempfile.TemporaryDirectory(prefix="shotcaller-metrics-")
            )
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics_directory
        try:
            _run_uvicorn(settings, listener)
        finally:
            if supervisor.has_backend_crashed:
                raise SetupError("The local backend exited with an error. Its output is above.")


def run_standalone_worker(settings: Settings, heartbeat_path: Path | None) -> None:
    """Run a worker in this process until it is stopped."""
    if not settings.backend_servers:
        raise SetupError("--backend URL is required: the server that `serve` relays to.")
    _configure_logging(settings)
    _migrate_database(settings)
    # An interrupted run is always recovered, so the worker needs no graceful shutdown.
    processes.exit_immediately_on_signals()
    _run_worker_process(settings, heartbeat_path)


def _configure_logging(settings: Settings) -> None:
    configure_logging(settings.logging.format, settings.logging.level)


def _migrate_database(settings: Settings) -> None:
    database = Database(settings.database)
    database.migrate()
    if settings.webhook.url:
        from optimizer.lifecycle.run_queue import create_queue_tables

        # A relay can have an event to enqueue before the first worker has started.
        create_queue_tables(database)
    database.close()


def _run_backend_process(settings: Settings) -> None:
    _configure_logging(settings)
    launcher.run_local_backend(settings.backend)


def _run_worker_process(settings: Settings, heartbeat_path: Path | None = None) -> None:
    _configure_logging(settings)
    with processes.suspend_garbage_collection():
        from optimizer.worker import run_worker

    if settings.backend.model:
        launcher.wait_until_ready(settings.backend)
    run_worker(settings, heartbeat_path)


def _raise_open_file_limit() -> None:
    """Raise the soft limit, typically 1,024, because each open stream uses two file descriptors."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    target_limit = _FALLBACK_OPEN_FILE_LIMIT if hard_limit == resource.RLIM_INFINITY else hard_limit
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, target_limit), hard_limit))


def _create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        raise SetupError(f"Cannot listen on {host} port {port}: {error.strerror}.") from None


def _create_app(settings: Settings) -> Any:
    with processes.suspend_garbage_collection():
        from proxy.app import App

    _configure_logging(settings)
    if settings.server.workers > 1:
        processes.exit_with_parent()
    return App(settings)


def _run_uvicorn(settings: Settings, listener: socket.socket) -> None:
    import uvicorn
    from uvicorn.supervisors import Multiprocess

    from proxy.http_protocol import HttpProtocol

    config = uvicorn.Config(
        partial(_create_app, settings),
        factory=True,
        workers=settings.server.workers,
        lifespan="on",
        # This uses zttp. httptools drops the body of a request that offers an upgrade, as Java's
        # client does.
        http=HttpProtocol,
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_GRACEFUL_SHUTDOWN_SECONDS,
    )
    server = settings.server
    logger.info("Listening on http://%s:%d%s/v1", server.host, server.port, server.root_path)
    if config.workers > 1:
        Multiprocess(config, [listener]).run()
    else:
        uvicorn.Server(config).run([listener])


class _ProcessSupervisor(threading.Thread):
    """Restarts the worker when it exits, and stops the server when the local backend exits."""

    def __init__(
        self, settings: Settings, backend_process: BaseProcess | None, with_worker: bool
    ) -> None:
        super().__init__(daemon=True)
        self._settings, self._backend_process = settings, backend_process
        self._worker_process = (
            processes.start_process(_run_worker_process, settings) if with_worker else None
        )
        self._stop_event = threading.Event()
        self.has_backend_crashed = False

    def run(self) -> None:
        while not self._stop_event.wait(_POLL_INTERVAL_SECONDS):
            if self._backend_process and self._backend_process.exitcode not in (
                None,
                0,
                -signal.SIGTERM,
            ):
                self.has_backend_crashed = True
            if self._backend_process and not self._backend_process.is_alive():
                os.kill(os.getpid(), signal.SIGTERM)
                return
            if self._worker_process and not self._worker_process.is_alive():
                if self._stop_event.wait(_RESTART_DELAY_SECONDS):
                    return
                logger.warning(
                    "The worker exited with code %s. Restarting it.", self._worker_process.exitcode
                )
                self._worker_process = processes.start_process(_run_worker_process, self._settings)

    def stop(self) -> None:
        self._stop_event.set()
        self.join()
        if self._worker_process:
            processes.stop_process(self._worker_process)
