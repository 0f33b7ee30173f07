"""Runs `vllm serve` with the flags that the optimizer needs."""

import os
import shlex
import signal
import subprocess
import sys
from contextlib import suppress

from core.errors import SetupError
from shotcaller import processes

# Shorter than the timeout after which `processes.stop_process` kills this process.
_STOP_TIMEOUT_SECONDS = 10
_DEFAULT_FLAGS = (
    "--enable-prefix-caching",
    "--enable-prompt-tokens-details",
    # Without this flag, vLLM ignores the low priority of the optimizer's requests.
    "--scheduling-policy=priority",
)


def run_server(model: str, host: str, port: int, api_key: str, extra_flags: str) -> None:
    """Run vLLM as a subprocess, and exit with its exit code."""
    processes.exit_on_sigterm()
    # vLLM runs in a new session and gets no SIGHUP when the terminal closes, so handle it here.
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.getsignal(signal.SIGTERM))
    try:
        flags = [*_DEFAULT_FLAGS, *shlex.split(extra_flags), f"--host={host}", f"--port={port}"]
    except ValueError as error:
        raise SetupError(f"Bad setting: backend.vllm_flags: {error}.") from None
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
    # Command-line arguments are visible to all users, so pass the key in the environment.
    server = subprocess.Popen(
        [*command, *flags],
        env=os.environ | {"VLLM_API_KEY": api_key},
        start_new_session=True,
    )
    try:
        sys.exit(server.wait())
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(_STOP_TIMEOUT_SECONDS)
        # Kill the whole process group, or vLLM's engine processes would keep holding GPU memory.
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
