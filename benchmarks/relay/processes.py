"""Server processes pinned to one CPU core."""

import os
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx

LOAD_CORE, GATEWAY_CORE = sorted(os.sched_getaffinity(0))[:2]


def pin_to_core(command, core):
    return ["taskset", "-c", str(core), *map(str, command)]


@contextmanager
def run_server(command, core, readiness_url, extra_environment=None, cwd=None):
    """Yield the process and its startup time in seconds, once `readiness_url` returns 2xx."""
    with httpx.Client(trust_env=False) as client:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            pin_to_core(command, core),
            cwd=cwd,
            env=os.environ | (extra_environment or {}),
            stdout=subprocess.DEVNULL,
        )
        try:
            while not _is_ready(client, readiness_url):
                if process.poll() is not None:
                    raise SystemExit(
                        f"{command[0]} exited with status {process.returncode} during startup."
                    )
                time.sleep(0.02)
            yield process, time.perf_counter() - start_time
        finally:
            process.terminate()
            process.wait()


def _is_ready(client, readiness_url):
    with suppress(httpx.TransportError):
        return client.get(readiness_url).is_success
    return False
