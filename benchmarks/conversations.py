"""Optimize on a dataset of whole conversations, such as RAG requests, and evaluate the result."""

import argparse
import json
from contextlib import contextmanager
from pathlib import Path

from benchmarks.datasets import load_task_config, sample_rows
from shotcaller import temporary_server
from shotcaller.client import formatting, operations
from shotcaller.client.api_client import ApiClient

SETTINGS = {
    "SHOTCALLER_OPTIMIZER__INTERVAL_SECONDS": str(10**9),
    "SHOTCALLER_OPTIMIZER__CALL_TIMEOUT_SECONDS": "600",
}


def create_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("dataset", type=Path, help="a directory whose rows have `messages`")
    parser.add_argument("--backend", required=True, metavar="URL")
    parser.add_argument("--labels", type=int, default=300, help="training conversations")
    parser.add_argument("--test-rows", type=int, default=200, help="test conversations")
    parser.add_argument("--params", type=json.loads, default={}, help="of `auto`, as JSON")
    parser.add_argument("--time-limit-seconds", type=int)
    return parser


def sample_conversations(dataset, filename, count):
    tools = load_task_config(dataset).get("tools")
    return [row | {"tools": tools} for row in sample_rows(dataset / filename, count, 0)]


@contextmanager
def start_server(options):
    with temporary_server.run_temporary_server(["--backend", options.backend], SETTINGS) as http:
        yield http


def run_job(api, task_id, route, **request_options):
    job = api.request("POST", f"/v1/tasks/{task_id}/{route}", **request_options)
    resource = route.partition("/")[0]
    return operations.wait_for_job(api, f"/v1/tasks/{task_id}/{resource}/{job['id']}")


def optimize_task(api, task_id, options, is_shareable):
    rows = sample_conversations(options.dataset, "train.jsonl", options.labels)
    sharing = {"shareable": is_shareable}
    api.request("POST", f"/v1/tasks/{task_id}/examples", json=rows, params=sharing)
    limits = {"seed": 0, "time_limit_seconds": options.time_limit_seconds}
    formatting.print_run(run_job(api, task_id, "runs", json={"params": options.params} | limits))
    print(json.dumps(api.request("GET", f"/v1/tasks/{task_id}/versions")["data"]), flush=True)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--shareable", action="store_true")
    options = parser.parse_args()
    with start_server(options) as http:
        api, task_id = ApiClient(http), "conversations"
        optimize_task(api, task_id, options, options.shareable)
        rows = sample_conversations(options.dataset, "test.jsonl", options.test_rows)
        versions = {"version": ["active", "none"]}
        evaluation = run_job(api, task_id, "evaluations/file", json=rows, params=versions)
        print(json.dumps(evaluation))
        formatting.print_evaluation(evaluation)


if __name__ == "__main__":
    main()
