"""Measure test accuracy before and after traffic, feedback and an automatically scheduled run.

All settings have their default values.
"""

import argparse
import json
import time
from pathlib import Path

from benchmarks.datasets import load_task_config, sample_rows
from core.text.normalization import normalize_text
from shotcaller import temporary_server
from shotcaller.demo.sample_app import SampleApp


def measure_accuracy(app, test_rows):
    return sum(app.send_request(row).is_correct for row in test_rows) / len(test_rows)


def run_benchmark(api, options):
    directory = options.dataset
    instruction = load_task_config(directory)["instruction"]
    train_rows = sample_rows(directory / "train.jsonl", options.labels, options.seed)
    test_rows = sample_rows(directory / "test.jsonl", options.test_rows, options.seed)
    app = SampleApp(api, directory.name, instruction, options.max_tokens)
    accuracy_before = measure_accuracy(app, test_rows)
    app.send_feedback([app.send_request(row) for row in train_rows])
    feedback_time = time.monotonic()
    *_, run = app.poll_run()
    elapsed_seconds = time.monotonic() - feedback_time
    demonstrations = app.get_version(run["version"])["examples"] if run["version"] else []
    block_text = normalize_text(
        " ".join(demonstration["input"] for demonstration in demonstrations)
    )
    return {
        "dataset": directory.name,
        "accuracy_before": accuracy_before,
        "accuracy_after": measure_accuracy(app, test_rows),
        "seconds_to_decision": round(elapsed_seconds),
        "leaked_input_count": sum(normalize_text(row["input"]) in block_text for row in train_rows),
        "run": run,
        "demonstrations": demonstrations,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="dataset directory")
    backend_group = parser.add_mutually_exclusive_group(required=True)
    backend_group.add_argument("--backend", metavar="URL")
    backend_group.add_argument("--model", metavar="NAME")
    parser.add_argument("--labels", type=int, default=120, help="number of labelled requests")
    parser.add_argument("--test-rows", type=int, default=100)
    parser.add_argument("--max-tokens", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    flags = ["--backend", options.backend] if options.backend else ["--model", options.model]
    with temporary_server.run_temporary_server(flags, {}) as api:
        print(json.dumps(run_benchmark(api, options)))


if __name__ == "__main__":
    main()
