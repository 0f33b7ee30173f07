"""A `shotcaller serve` subprocess, a client for one of its tasks, and test data."""

import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress

import httpx
import openai

from tests.support.fake_backend import INSTRUCTION, TEAMS
from tests.support.ports import allocate_port

COMMAND = [sys.executable, "-m", "shotcaller"]
CHAT_PATH = "/v1/chat/completions"
PRODUCTS = [f"{name}{'s' * n}" for name in ("kettle", "ladder", "violin") for n in range(8)]
AUTO_METHOD = {"method": "auto", "params": {}}
QUICK_AUTO_METHOD = {"method": "auto", "params": {"rounds": 0}}
QUICK_PIAST_PARAMS = {
    "examples": 3,
    "subsample": 6,
    "iterations": 1,
    "candidates": 2,
    "permutations": 1,
}
# A run without attempts that is not queued was inserted by a test, and no worker will end it.
_UNFINISHED_RUNS_QUERY = """
    SELECT task_id, id, kind = 'evaluation' FROM run
    WHERE status = 'queued' OR (status IN ('running', 'stopping') AND attempts > 0)
"""


def wait_until(condition, timeout_seconds=60):
    """Poll `condition` and return its first truthy value.

    `timeout_seconds` only keeps a failing test from hanging.
    """
    started_at = time.monotonic()
    while not (value := condition()):
        elapsed_seconds = time.monotonic() - started_at
        assert elapsed_seconds < timeout_seconds, f"condition not met within {timeout_seconds} s"
        # Polling competes for the CPU with the server, so a long wait polls less often.
        time.sleep(min(0.03 + elapsed_seconds / 5, 0.4))
    return value


def build_environment(**settings):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("SHOTCALLER_")}
    return inherited | {f"SHOTCALLER_{k.upper()}": str(v) for k, v in settings.items()}


def _build_command(constants):
    statements = [
        "import {0}; assert {0}.{1}; {0}.{1} = {2}".format(*name.split(":"), value)
        for name, value in constants.items()
    ]
    script = "; ".join([*statements, "from shotcaller.cli import main; main()"])
    return [sys.executable, "-c", script]


class Server:
    def __init__(
        self, directory, *flags, database_url=None, variables=None, constants=None, **settings
    ):
        """`constants` overrides timeouts that are not settings, each named `module:constant`."""
        self._command = _build_command(constants) if constants else COMMAND
        self.port, self.log_path = allocate_port(), directory / "log.txt"
        self.url, self.database_path = f"http://127.0.0.1:{self.port}", directory / "shotcaller.db"
        self.database_url = database_url or f"sqlite:///{self.database_path}"
        self._flags = ["--port", str(self.port), "--database", self.database_url, *flags]
        self._settings = {
            "optimizer__interval_seconds": 3600,
            "optimizer__embedding_model": "",
        } | settings
        self._variables = variables or {}
        self.api = httpx.Client(base_url=self.url, timeout=60, trust_env=False)

    def __enter__(self):
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen(
                [*self._command, "serve", *self._flags],
                env=build_environment(**self._settings) | self._variables,
                stdout=log,
                stderr=log,
            )
        wait_until(self._is_ready, timeout_seconds=600)
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()

    def _is_ready(self):
        assert self.process.poll() is None, self.log_path.read_text()
        with suppress(httpx.TransportError):
            return self.api.get("/readyz").is_success

    def stop_runs(self):
        """Cancel every run and wait for the worker, so that no call reaches the next test."""

        def cancel_remaining_runs():
            with closing(sqlite3.connect(self.database_path, timeout=60)) as connection:
                rows = connection.execute(_UNFINISHED_RUNS_QUERY).fetchall()
            for task_id, run_id, is_evaluation in rows:
                resource = "evaluations" if is_evaluation else "runs"
                self.api.delete(f"/v1/tasks/{task_id}/{resource}/{run_id}")
            return rows

        wait_until(lambda: not cancel_remaining_runs())

    def create_sdk_client(self, path="/v1", key="unused", **options):
        return openai.OpenAI(base_url=self.url + path, api_key=key, max_retries=0, **options)


@contextmanager
def run_worker(server, backend, **settings):
    command = [*COMMAND, "worker", "--backend", backend.url, "--database", server.database_url]
    with server.log_path.open("a") as log:
        environment = build_environment(optimizer__interval_seconds=3600, **settings)
        process = subprocess.Popen(command, env=environment, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def get_child_pids(process):
    result = subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True, text=True)
    return result.stdout.split()


def have_exited(pids):
    states = subprocess.run(["ps", "-o", "stat=", "-p", ",".join(pids)], capture_output=True)
    return all(state.startswith(b"Z") for state in states.stdout.split())


def make_messages(text, system=INSTRUCTION):
    return [*([{"role": "system", "content": system}] if system else []), make_user_message(text)]


def make_user_message(text):
    return {"role": "user", "content": text}


def make_tickets(count, start=0):
    numbers = range(start, start + count)
    return [{"input": f"secret{n} on {TEAMS[n % 3]}", "output": TEAMS[n % 3]} for n in numbers]


def make_product_rows(count):
    """Return rows whose team depends on the product, so only retrieval by product helps."""
    return [
        {"input": f"secret{n} has {PRODUCTS[n % 24]} {PRODUCTS[n % 24]}", "output": TEAMS[n % 3]}
        for n in range(count)
    ]


class Task:
    def __init__(self, server, name):
        self.name, self.api, self.path = name, server.api, f"/v1/tasks/{name}"
        self.sdk = server.create_sdk_client(f"/tasks/{name}/v1")

    def send_chat(self, text="hello", system=INSTRUCTION, **fields):
        """Return the SDK's raw response, which has `.headers` and `.parse()`."""
        fields = {"model": "small", "messages": make_messages(text, system)} | fields
        return self.sdk.chat.completions.with_raw_response.create(**fields)

    def send_feedback(self, **fields):
        return self.api.post("/v1/feedback", json=fields)

    def send_labelled_requests(self, rows, **fields):
        """Send a chat request per row, then label each completion with the row's output."""
        labels = [
            {
                "completion_id": self.send_chat(row["input"], **fields).parse().id,
                "output": row["output"],
            }
            for row in rows
        ]
        self.api.post("/v1/feedback", json=labels).raise_for_status()

    def send_traffic(self, rows, **fields):
        """Send a chat request per row and return (row, completion ID, output) tuples."""
        completions = [self.send_chat(row["input"], **fields).parse() for row in rows]
        return [
            (row, completion.id, completion.choices[0].message.content)
            for row, completion in zip(rows, completions, strict=True)
        ]

    def upload_examples(self, rows, **params):
        return self.api.post(f"{self.path}/examples", json=rows, params=params)

    def update_settings(self, **settings):
        return self.api.patch(self.path, json=settings).raise_for_status().json()

    def get_state(self):
        return self.api.get(self.path).raise_for_status().json()

    def list_items(self, resource):
        response = self.api.get(f"{self.path}/{resource}", params={"limit": 1000})
        return [] if response.status_code == 404 else response.raise_for_status().json()["data"]

    def wait_for_completions(self, count=1):
        wait_until(lambda: len(self.list_items("completions")) >= count)
        return self.list_items("completions")

    def create_version(
        self, examples=({"input": "a note on billing", "output": "billing"},), **block
    ):
        body = {"examples": examples, "activate": True} | block
        return self.api.post(f"{self.path}/versions", json=body).raise_for_status().json()

    def start_run(self, **request):
        body = {"method": "piast", "params": QUICK_PIAST_PARAMS, "seed": 1} | request
        return self.api.post(f"{self.path}/runs", json=body).raise_for_status().json()

    def wait_for_run(self, timeout_seconds=60):
        def get_finished_run():
            runs = self.list_items("runs")
            return runs and runs[0]["status"] not in ("queued", "running") and runs[0]

        return wait_until(get_finished_run, timeout_seconds)

    def get_waited_seconds(self):
        """Return how long the newest run has waited for the backend."""
        return self.list_items("runs")[0]["spent"].get("waited_seconds", 0)

    def run_to_completion(self, **request):
        self.start_run(**request)
        return self.wait_for_run()

    def wait_for_version(self, number, **request):
        wait_until(lambda: self.send_chat(**request).headers["x-shotcaller-version"] == str(number))


def get_error_message(response, status):
    """Assert the status and OpenAI's error schema, and return the error message."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error["message"]
