"""Measure the latency of live requests before, during and after a run, with default settings.

Arrivals follow a Poisson process. Every input is unique, so the backend has none of them cached.
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, cycle
from pathlib import Path
from random import Random

import numpy as np

from benchmarks.datasets import load_task_config, sample_rows
from shotcaller import temporary_server
from shotcaller.client.api_client import UNFINISHED_STATUSES
from shotcaller.demo.sample_app import SampleApp

REQUESTS_PER_STATUS_POLL = 10


def measure_latencies(app, rows, requests_per_second, should_continue):
    """Send requests while `should_continue(request_count)`, and return latencies in seconds."""

    def time_request(row):
        start_time = time.perf_counter()
        app.send_request(row)
        return time.perf_counter() - start_time

    random, futures = Random(0), []
    with ThreadPoolExecutor(32) as executor:
        # `should_continue` is called rarely, because polling competes with the backend for CPU.
        while len(futures) % REQUESTS_PER_STATUS_POLL or should_continue(len(futures)):
            time.sleep(random.expovariate(requests_per_second))
            futures.append(executor.submit(time_request, next(rows)))
    return [future.result() for future in futures]


def summarize_latencies(latencies):
    p50, p95, p99 = np.percentile(latencies, [50, 95, 99]).round(3).tolist()
    return {"requests": len(latencies), "p50": p50, "p95": p95, "p99": p99}


def print_report(latencies_before, latencies_during, latencies_after):
    baseline = summarize_latencies(latencies_before + latencies_after)
    during = summarize_latencies(latencies_during)
    p95_ratio = round(during["p95"] / baseline["p95"], 2)
    print(json.dumps({"baseline": baseline, "during": during, "p95_ratio": p95_ratio}))
    # If `before` and `after` differ, the CPU speed changed and `p95_ratio` is unreliable.
    before, after = summarize_latencies(latencies_before), summarize_latencies(latencies_after)
    print(json.dumps({"before": before, "after": after}))


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="dataset directory")
    parser.add_argument("--backend", required=True, metavar="URL")
    parser.add_argument("--rate", type=float, default=1, help="requests per second")
    parser.add_argument(
        "--requests", type=int, default=120, help="request count before the run, and after it"
    )
    parser.add_argument(
        "--most-during",
        dest="max_requests_during_run",
        type=int,
        default=1000,
        metavar="COUNT",
        help="maximum request count during the run, after which the run is cancelled",
    )
    return parser.parse_args()


def main():
    options = parse_options()
    instruction = load_task_config(options.dataset)["instruction"]
    test_rows = sample_rows(options.dataset / "test.jsonl", 300)
    rows = (
        row | {"input": f"{index}. {row['input']}"} for index, row in zip(count(), cycle(test_rows))
    )
    with temporary_server.run_temporary_server(["--backend", options.backend], {}) as api:
        app = SampleApp(api, "live", instruction, 8)

        def needs_more_requests(request_count):
            return request_count < options.requests

        latencies_before = measure_latencies(app, rows, options.rate, needs_more_requests)
        task_path = "/v1/tasks/tuned"
        api.patch(task_path, json={"instruction": instruction, "share_examples": True})
        api.post(f"{task_path}/examples", json=sample_rows(options.dataset / "train.jsonl", 300))
        run_path = f"{task_path}/runs/" + api.post(f"{task_path}/runs").json()["id"]

        def should_continue(request_count):
            return (
                request_count < options.max_requests_during_run
                and api.get(run_path).json()["status"] in UNFINISHED_STATUSES
            )

        latencies_during = measure_latencies(app, rows, options.rate, should_continue)
        run = api.get(run_path).json()
        if run["status"] in UNFINISHED_STATUSES:
            api.delete(run_path).raise_for_status()
        latencies_after = measure_latencies(app, rows, options.rate, needs_more_requests)
    print_report(latencies_before, latencies_during, latencies_after)
    print(run["status"], run["reason"], run["spent"])


if __name__ == "__main__":
    main()
