"""The workloads, and the HTTP clients that send them."""

import http.client
import json
import subprocess
import time
from dataclasses import dataclass
from urllib.parse import urlsplit

import numpy as np

from benchmarks.relay.gateways import API_KEY, TASK_ID
from benchmarks.relay.processes import LOAD_CORE, pin_to_core

_TICKET = "My parcel was due on Monday and has not come. Where is it?\n"
_WRK_SCRIPT = """
wrk.method = "POST"
wrk.body = io.open("{body_path}"):read("*a")
{headers}
function done(summary, latency)
  local errors = summary.errors
  print(string.format('{{"requests": %d, "seconds": %f, "errors": %d, "p50": %f, "p99": %f}}',
    summary.requests, summary.duration / 1e6,
    errors.connect + errors.read + errors.write + errors.status + errors.timeout,
    latency:percentile(50) / 1000, latency:percentile(99) / 1000))
end
"""


@dataclass(frozen=True)
class Workload:
    is_tagged: bool = True
    response_mode: str = "json"
    text: str = _TICKET
    task_id: str = TASK_ID

    @property
    def headers(self):
        common_headers = {"content-type": "application/json", "authorization": f"Bearer {API_KEY}"}
        return common_headers | ({"x-task-id": self.task_id} if self.is_tagged else {})

    def build_body(self, gateway):
        messages = [
            {"role": "system", "content": "Route the ticket to billing, shipping or returns."},
            {"role": "user", "content": self.text},
        ]
        stream_field = {} if self.response_mode == "json" else {"stream": True}
        return json.dumps({"model": gateway.model, "messages": messages, **stream_field})


WORKLOADS = {
    "Untagged": Workload(is_tagged=False),
    "Tagged, 16 demonstrations": Workload(),
    "Streams of 200 chunks": Workload(response_mode="stream"),
    "100 kB prompts": Workload(text=_TICKET * (100_000 // len(_TICKET))),
}


def run_wrk(backend, gateway, workload, connection_count, seconds):
    """Return wrk's `requests`, `seconds` and `errors`, and its `p50` and `p99` in milliseconds."""
    backend.set_response_mode(workload.response_mode)
    body_path, script_path = backend.directory / "body.json", backend.directory / "post.lua"
    body_path.write_text(workload.build_body(gateway))
    headers = "\n".join(
        f'wrk.headers["{name}"] = "{value}"' for name, value in workload.headers.items()
    )
    script_path.write_text(_WRK_SCRIPT.format(body_path=body_path, headers=headers))
    flags = ["-t1", f"-c{connection_count}", f"-d{seconds}s", "--timeout", "120s"]
    command = ["wrk", *flags, "-s", script_path, f"{gateway.url}/chat/completions"]
    stdout = subprocess.run(pin_to_core(command, LOAD_CORE), capture_output=True, check=True).stdout
    result = json.loads(stdout.splitlines()[-1])
    if result["errors"]:
        raise SystemExit(f"{result['errors']} requests to {gateway.url} failed.")
    return result


def send_request(gateway, workload, connection=None):
    """Send one request and return its connection, without reading the response."""
    url = urlsplit(gateway.url)
    connection = connection or http.client.HTTPConnection(url.netloc, timeout=120)
    body = workload.build_body(gateway)
    connection.request("POST", f"{url.path}/chat/completions", body, workload.headers)
    return connection


def measure_time_to_first_token(backend, gateway, workload, seconds):
    """Return the median time to the first token, in milliseconds."""
    backend.set_response_mode(workload.response_mode)
    latencies, connection, deadline = [], None, time.perf_counter() + seconds
    while (start_time := time.perf_counter()) < deadline:
        connection = send_request(gateway, workload, connection)
        response = connection.getresponse()
        next(line for line in response if b"word" in line)
        latencies.append(time.perf_counter() - start_time)
        response.read()
    return float(np.median(latencies)) * 1000
