"""Measure a run, the management API and memory on a task with many long labelled prompts."""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from random import Random

from benchmarks.process_stats import get_memory_megabytes
from tests.support.fake_backend import TEAMS, FakeBackend
from tests.support.server import Server, Task, make_messages, run_worker

MAX_MEGABYTES = 500
MAX_GET_SECONDS = 1
MAX_OVERRUN_FRACTION = 0.1
BATCH_BYTES = 10_000_000
FEEDBACK_BATCH_SIZE = 1000


def iter_rows(count, byte_count):
    """Yield rows of random words that end with their label."""
    random = Random(0)
    words = ["".join(random.choices("etaoinshrdlu", k=random.randint(2, 9))) for _ in range(5000)]
    document = " ".join(random.choices(words, k=byte_count))
    for index in range(count):
        start, team = random.randrange(len(document) - byte_count), TEAMS[index % len(TEAMS)]
        yield {"input": f"{index} {document[start : start + byte_count]} on {team}", "output": team}


def send_labelled_traffic(task, backend, rows):
    labels = []
    for row in rows:
        body = {"model": "small", "messages": make_messages(row["input"])}
        response = task.api.post(f"/tasks/{task.name}/v1/chat/completions", json=body)
        labels.append({"completion_id": response.json()["id"], "output": row["output"]})
        backend.requests.clear()
    for start in range(0, len(labels), FEEDBACK_BATCH_SIZE):
        batch = labels[start : start + FEEDBACK_BATCH_SIZE]
        task.api.post("/v1/feedback", json=batch).raise_for_status()


def upload_rows(task, rows, batch_size):
    batch = []
    for row in rows:
        answer = {"role": "assistant", "content": row["output"]}
        batch.append({"messages": [*make_messages(row["input"]), answer]})
        if len(batch) == batch_size:
            task.upload_examples(batch).raise_for_status()
            batch = []
    if batch:
        task.upload_examples(batch).raise_for_status()


def time_get(api, path):
    start_time = time.perf_counter()
    api.get(path).raise_for_status()
    return time.perf_counter() - start_time


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=2000)
    parser.add_argument("--bytes", type=int, default=100_000, help="size of each prompt")
    parser.add_argument("--time-limit", type=float, default=40, metavar="SECONDS")
    parser.add_argument("--upload", action="store_true", help="upload labels, and send no traffic")
    options = parser.parse_args()
    rows = iter_rows(options.prompts, options.bytes)
    with (
        tempfile.TemporaryDirectory() as directory,
        FakeBackend() as backend,
        Server(Path(directory), "--backend", backend.url, "--no-worker") as server,
        run_worker(server, backend) as worker,
    ):
        backend.context_length = options.bytes
        task = Task(server, "large")
        task.update_settings(share_examples=True)
        if options.upload:
            upload_rows(task, rows, max(BATCH_BYTES // options.bytes, 1))
        else:
            send_labelled_traffic(task, backend, rows)
        paths = [task.path, "/v1/tasks", "/console/tasks/large", "/console/tasks/large/label"]
        figures = [
            (f"GET {path} (s)", time_get(server.api, path), MAX_GET_SECONDS) for path in paths
        ]
        start_time = time.perf_counter()
        task.start_run(method="auto", params={}, time_limit_seconds=options.time_limit)
        run = task.wait_for_run(900)
        max_run_seconds = options.time_limit * (1 + MAX_OVERRUN_FRACTION)
        figures += [
            ("Run (s)", time.perf_counter() - start_time, max_run_seconds),
            ("Relay's peak RSS (MB)", get_memory_megabytes(server.process, "VmHWM"), MAX_MEGABYTES),
            ("Worker's peak RSS (MB)", get_memory_megabytes(worker, "VmHWM"), MAX_MEGABYTES),
        ]
    print(f"The run is {run['status']} after {run['spent']['calls']} calls: {run['reason']}")
    print("| Measure | Value | Limit |\n| --- | --- | --- |")
    for name, value, limit in figures:
        print(f"| {name} | {value:.2f} | {limit:g} |")
    sys.exit(run["status"] == "failed" or any(value > limit for _, value, limit in figures))


if __name__ == "__main__":
    main()
