"""Starts a local model server: vLLM if it can run, otherwise llama.cpp."""

import secrets
import shutil
import socket
import subprocess
import time
from importlib.util import find_spec
from urllib.parse import urlsplit

from core.errors import SetupError
from core.settings import BackendSettings

LOOPBACK_HOST = "127.0.0.1"


def configure_local_backend(backend: BackendSettings) -> BackendSettings:
    """Return `backend` with a free loopback URL and a random API key.

    The key prevents other programs on this machine from using the model.
    """
    check_can_start(backend.model)
    url = f"http://{LOOPBACK_HOST}:{find_free_port()}/v1"
    return backend.model_copy(update={"url": url, "api_key": secrets.token_hex(24)})


def run_local_backend(backend: BackendSettings) -> None:
    """Serve `backend.model` until the process is stopped."""
    port = urlsplit(backend.url).port or 0
    if _can_use_vllm(backend.model):
        from shotcaller.local_backend import vllm

        vllm.run_server(backend.model, LOOPBACK_HOST, port, backend.api_key, backend.vllm_flags)
    else:
        from shotcaller.local_backend import llama_cpp

        llama_cpp.run_server(backend.model, LOOPBACK_HOST, port, backend.api_key)


def wait_until_ready(backend: BackendSettings) -> None:
    import httpx

    headers = {"authorization": f"Bearer {backend.api_key}"}
    with httpx.Client(headers=headers, trust_env=False) as client:
        while True:
            try:
                client.get(f"{backend.url}/models").raise_for_status()
                return
            except httpx.HTTPError:
                time.sleep(0.25)


def check_can_start(model: str) -> None:
    """Raise `SetupError` if neither vLLM nor llama.cpp is available for `model`."""
    if not _can_use_vllm(model) and find_spec("xllamacpp") is None:
        raise SetupError(
            "Starting a model needs the extra `local`, or a GPU and the extra `vllm`. "
            "In a checkout: uv tool install '.[local]'"
        )


def find_free_port() -> int:
    with socket.create_server((LOOPBACK_HOST, 0)) as probe_socket:
        return int(probe_socket.getsockname()[1])


def _can_use_vllm(model: str) -> bool:
    if "gguf" in model.lower() or find_spec("vllm") is None or not shutil.which("nvidia-smi"):
        return False
    return b"GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout
