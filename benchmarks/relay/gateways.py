"""Launchers that start each gateway in front of the mock backend.

Only Shotcaller logs requests, records metrics and injects a prompt block.
"""

import json
import secrets
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx

from benchmarks.relay.mock_backend import MODEL
from benchmarks.relay.processes import GATEWAY_CORE, pin_to_core, run_server
from shotcaller.local_backend.launcher import find_free_port

DIRECT = "Backend alone"
SHOTCALLER = "Shotcaller"
BASELINE = "Baseline"
REPLICATED = "Three backends"
TENSORZERO = "TensorZero"
VLLM_ROUTER = "vllm-router"
LITELLM = "LiteLLM"
GATEWAY_NAMES = (DIRECT, SHOTCALLER, REPLICATED, BASELINE, TENSORZERO, VLLM_ROUTER, LITELLM)

TASK_ID = "tickets"
# LiteLLM does not start without a key. Requests to every gateway carry it, as an SDK's would.
API_KEY = f"sk-{secrets.token_hex(32)}"
_CURRENT_CHECKOUT = Path(__file__).resolve().parents[2]
_TENSORZERO_CONFIG = """
[gateway]
observability.enabled = false
disable_pseudonymous_usage_analytics = true
[models.{model}]
routing = ["mock"]
providers.mock = {{ type = "vllm", model_name = "{model}", api_base = "{url}/", api_key_location = "none" }}
"""  # noqa: E501
# The tensorzero package embeds the gateway, which runs on background threads.
_TENSORZERO_SCRIPT = """
import openai, signal, sys, tensorzero
client = openai.OpenAI(api_key="-")
tensorzero.patch_openai_client(client, config_file=sys.argv[1], async_setup=False)
print("URL", client.base_url, file=sys.stderr, flush=True)
signal.pause()
"""


@dataclass(frozen=True)
class Gateway:
    url: str
    model: str = MODEL
    process: subprocess.Popen | None = None
    startup_seconds: float = 0
    database_url: str = ""


def get_launchers(baseline_checkout, peer_environment):
    """Return, by gateway name, a function from the mock backend to a `Gateway` context manager.

    The baseline is omitted if `baseline_checkout` is None, and TensorZero and LiteLLM are omitted
    if `peer_environment` is None.
    """
    launchers = {DIRECT: connect_directly, SHOTCALLER: partial(run_shotcaller, _CURRENT_CHECKOUT)}
    launchers[REPLICATED] = partial(run_shotcaller, _CURRENT_CHECKOUT, backend_count=3)
    if baseline_checkout:
        launchers[BASELINE] = partial(run_shotcaller, baseline_checkout)
    if peer_environment:
        launchers[TENSORZERO] = partial(run_tensorzero, peer_environment)
        launchers[VLLM_ROUTER] = partial(run_vllm_router, peer_environment)
        launchers[LITELLM] = partial(run_litellm, peer_environment)
    return launchers


@contextmanager
def connect_directly(backend):
    yield Gateway(backend.url)


@contextmanager
def run_shotcaller(checkout, backend, backend_count=1):
    """Run the relay from the source in `checkout`, with a new database and an active block."""
    port = find_free_port()
    url, database_url = f"http://127.0.0.1:{port}", f"sqlite:///{backend.directory}/{port}.db"
    flags = ["--no-worker", "--port", port, "--database", database_url]
    flags += ["--backend", backend.url] * backend_count
    command = [sys.executable, "-m", "shotcaller", "serve", *flags]
    environment = {"PYTHONPATH": str(checkout)}
    server = run_server(command, GATEWAY_CORE, f"{url}/readyz", environment, cwd=checkout)
    with server as (process, startup_seconds):
        template = "I was charged twice for order {}, and would like one of the payments back."
        examples = [{"input": template.format(index), "output": "billing"} for index in range(16)]
        body = {"examples": examples, "activate": True}
        httpx.post(
            f"{url}/v1/tasks/{TASK_ID}/versions", json=body, trust_env=False
        ).raise_for_status()
        yield Gateway(f"{url}/v1", MODEL, process, startup_seconds, database_url)


@contextmanager
def run_tensorzero(peer_environment, backend):
    config_path = backend.directory / "tensorzero.toml"
    config_path.write_text(_TENSORZERO_CONFIG.format(model=MODEL, url=backend.url))
    command = [peer_environment / "bin/python", "-c", _TENSORZERO_SCRIPT, config_path]
    with subprocess.Popen(
        pin_to_core(command, GATEWAY_CORE),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("URL")).split()[1]
            process.stderr.close()
            yield Gateway(url.rstrip("/"), f"tensorzero::model_name::{MODEL}", process)
        finally:
            process.kill()


@contextmanager
def run_vllm_router(peer_environment, backend):
    port = find_free_port()
    flags = ["--worker-urls", backend.url.removesuffix("/v1"), "--policy", "round_robin"]
    flags += ["--host", "127.0.0.1", "--port", port, "--prometheus-port", find_free_port()]
    command = [peer_environment / "bin/vllm-router", *flags, "--log-level", "error"]
    url = f"http://127.0.0.1:{port}"
    with run_server(command, GATEWAY_CORE, f"{url}/health") as (process, startup_seconds):
        yield Gateway(f"{url}/v1", MODEL, process, startup_seconds)


@contextmanager
def run_litellm(peer_environment, backend):
    """Run LiteLLM's Python proxy, which is its default path."""
    port, config_path = find_free_port(), backend.directory / "litellm.yaml"
    model_params = {"model": f"hosted_vllm/{MODEL}", "api_base": backend.url}
    config = {"model_list": [{"model_name": MODEL, "litellm_params": model_params}]}
    config_path.write_text(json.dumps(config))
    flags = ["--config", config_path, "--host", "127.0.0.1", "--port", port]
    command = [peer_environment / "bin/litellm", *flags]
    environment = {
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_MASTER_KEY": API_KEY,
        "LITELLM_LOG": "ERROR",
        "LITELLM_MODE": "PRODUCTION",
    }
    url = f"http://127.0.0.1:{port}"
    server = run_server(command, GATEWAY_CORE, f"{url}/health/liveliness", environment)
    with server as (process, startup_seconds):
        yield Gateway(f"{url}/v1", MODEL, process, startup_seconds)
