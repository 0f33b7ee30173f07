"""A temporary `shotcaller serve` for the demo, `optimize --backend` and the benchmarks."""

import os
import runpy
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess

import httpx

from core.errors import SetupError
from shotcaller import processes
from shotcaller.local_backend.launcher import LOOPBACK_HOST, find_free_port


@contextmanager
def run_temporary_server(
    flags: Sequence[str], settings: Mapping[str, str]
) -> Iterator[httpx.Client]:
    """Start a server with a temporary database, and yield a client when it is ready.

    `settings` replaces the user's `SHOTCALLER_*` environment variables.
    """
    port = find_free_port()
    inherited_environment = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith("SHOTCALLER_")
    }
    with httpx.Client(
        base_url=f"http://{LOOPBACK_HOST}:{port}", timeout=600, trust_env=False
    ) as api:
        server = processes.start_process(
            _run_server, ["--port", str(port), *flags], {**inherited_environment, **settings}
        )
        try:
            _wait_until_ready(server, api)
            yield api
        finally:
            processes.stop_process(server)


def _run_server(flags: Sequence[str], environment: Mapping[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)
    processes.exit_on_sigterm()
    # The child creates the directory, so that its labels are deleted even if the parent is killed.
    with tempfile.TemporaryDirectory(prefix="shotcaller-") as directory:
        sys.argv[1:] = ["serve", "--database", f"sqlite:///{directory}/shotcaller.db", *flags]
        runpy.run_module("shotcaller")


def _wait_until_ready(server: BaseProcess, api: httpx.Client) -> None:
    while server.is_alive():
        with suppress(httpx.TransportError):
            if api.get("/readyz").is_success:
                return
        time.sleep(0.1)
    raise SetupError("The server did not start. See its error message above.")
