"""Measure runs on fast mock backends, with default settings. Requires two idle cores."""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from contextlib import chdir, contextmanager
from pathlib import Path
from random import Random

import httpx
import numpy as np
import uvloop

from benchmarks.relay.processes import LOAD_CORE, run_server
from benchmarks.run_throughput import mock_backend
from core.http.client import JSON_CONTENT_TYPE, HttpClient
from shotcaller.local_backend.launcher import find_free_port
from tests.support.fake_backend import INSTRUCTION
from tests.support.server import Server, Task, make_messages, make_tickets, wait_until

SMALL_TASK_COUNT = 100
BASELINE_SECONDS = 12


@contextmanager
def run_mock_backend():
    port = find_free_port()
    url, command = f"http://127.0.0.1:{port}", [sys.executable, "-m", mock_backend.__name__, port]
    with run_server(command, LOAD_CORE, f"{url}/v1/models"):
        yield url


def create_task(server, name, model, label_count, **settings):
    task = Task(server, name)
    task.update_settings(instruction=INSTRUCTION, model=model, **settings)
    task.upload_examples(make_tickets(label_count)).raise_for_status()
    return task


def measure_piast(server, backend_url, model, iterations):
    task = create_task(server, f"{model}-{time.monotonic_ns()}", model, 300)
    httpx.get(f"{backend_url}/usage", trust_env=False)
    task.start_run(params={"iterations": iterations}, budget_tokens=10**7)
    task.wait_for_run(900)
    call_count, call_seconds, seconds = httpx.get(f"{backend_url}/usage", trust_env=False).json()
    print(
        f"PIAST on `{model}`: {call_count:,} calls in {seconds:.1f} s, {call_count / seconds:,.0f} "
        f"a second, {call_seconds / seconds:.1f} in flight",
        flush=True,
    )
    return seconds


async def measure_live_latencies(server, is_finished):
    """Send Poisson traffic at half of the batching mock's capacity until `is_finished` is done."""
    client, random, latencies = HttpClient(server.url, ""), Random(0), []
    body = json.dumps({"model": "batching", "messages": make_messages("hello")}).encode()

    async def time_request():
        sent_at = time.monotonic()
        await client.send("POST", "/v1/chat/completions", [JSON_CONTENT_TYPE], body)
        latencies.append(time.monotonic() - sent_at)

    async with asyncio.TaskGroup() as group:
        next_time = time.monotonic()
        while not is_finished.done():
            next_time += random.expovariate(mock_backend.BATCHING_CAPACITY / 2)
            await asyncio.sleep(next_time - time.monotonic())
            group.create_task(time_request())
    return np.percentile(latencies, 95)


async def measure_interference(server, backend_url):
    def start_run():
        return asyncio.create_task(
            asyncio.to_thread(measure_piast, server, backend_url, "batching", 1)
        )

    seconds_alone = await start_run()
    baseline = await measure_live_latencies(
        server, asyncio.create_task(asyncio.sleep(BASELINE_SECONDS))
    )
    during = await measure_live_latencies(server, run := start_run())
    print(
        f"Live p95: {baseline * 1000:.0f} ms alone, {during / baseline:.2f} times that during the "
        f"run, which took {run.result() / seconds_alone:.1f} times as long as alone"
    )


def measure_small_tasks(server, task_count):
    tasks = [create_task(server, f"small-{index}", "fixed", 60) for index in range(task_count)]
    started_at = time.monotonic()
    for task in tasks:
        task.start_run(method="auto", params={})
    for task in tasks:
        wait_until(lambda task=task: task.list_items("runs")[0]["finished_at"], 3600)
    print(f"{task_count} tasks of 60 labels: {time.monotonic() - started_at:.0f} s")


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.run_throughput", description=__doc__
    )
    parser.add_argument("--checkout", type=Path, default=Path(), help="the source to measure")
    parser.add_argument("--only", nargs="+", default=["piast", "live", "tasks"])
    parser.add_argument("--tasks", type=int, default=SMALL_TASK_COUNT)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as directory,
        run_mock_backend() as url,
        chdir(options.checkout),
        Server(Path(directory), "--backend", url) as server,
    ):
        # The first run imports the worker's modules.
        create_task(server, "warm-up", "instant", 60).run_to_completion()
        if "piast" in options.only:
            measure_piast(server, url, "fixed", 3)
            measure_piast(server, url, "instant", 3)
        if "live" in options.only:
            uvloop.run(measure_interference(server, url))
        if "tasks" in options.only:
            measure_small_tasks(server, options.tasks)


if __name__ == "__main__":
    main()
