"""Measure the worker's CPU time for one run, against a fake backend that responds immediately."""

import argparse
import os
import tempfile
import zlib
from itertools import cycle, product
from pathlib import Path

from benchmarks.datasets import load_rows, load_task_config
from benchmarks.process_stats import get_cpu_ticks
from tests.support.fake_backend import (
    FakeBackend,
    answer_from_examples,
    get_demonstrations,
    is_generator_request,
)
from tests.support.server import Server, Task, run_worker

LABEL_COUNTS = (300, 20_000)
METHOD_PARAMS = {"auto": {}, "piast": {"iterations": 1, "subsample": 20}}


def make_noisy_responder(rows):
    """Return a responder that is correct on two thirds of the requests with demonstrations.

    The noise makes candidates score differently, so that the search does not end early.
    """
    expected_outputs = {row["input"]: row["output"] for row in rows}

    def respond(body):
        if is_generator_request(body):
            return answer_from_examples(body)
        is_correct = get_demonstrations(body) and zlib.crc32(str(body).encode()) % 3
        input_text = body["messages"][-1]["content"] if is_correct else ""
        return expected_outputs.get(input_text, rows[0]["output"])

    return respond


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="dataset directory")
    dataset_directory = parser.parse_args().dataset
    instruction = load_task_config(dataset_directory)["instruction"]
    train_rows = load_rows(dataset_directory / "train.jsonl")
    rows = [
        {"input": f"{index}. {row['input']}", "output": row["output"]}
        for index, row in zip(range(max(LABEL_COUNTS)), cycle(train_rows))
    ]
    with (
        tempfile.TemporaryDirectory() as directory,
        FakeBackend() as backend,
        Server(Path(directory), "--backend", backend.url, "--no-worker") as server,
        run_worker(server, backend) as worker,
    ):
        backend.respond = make_noisy_responder(rows)
        # The first run is a warm-up: it includes the imports and loading the embedding model.
        configurations = [(LABEL_COUNTS[0], "auto"), *product(LABEL_COUNTS, METHOD_PARAMS)]
        for index, (label_count, method) in enumerate(configurations):
            task = Task(server, f"t{index}")
            task.update_settings(instruction=instruction)
            task.upload_examples(rows[:label_count], shareable=True).raise_for_status()
            start_ticks = get_cpu_ticks(worker)
            task.start_run(method=method, params=METHOD_PARAMS[method], budget_tokens=10**7)
            run = task.wait_for_run(900)
            cpu_seconds = (get_cpu_ticks(worker) - start_ticks) / os.sysconf("SC_CLK_TCK")
            status, call_count = run["status"], run["spent"]["calls"]
            print(f"| {method} | {label_count:,} | {status} | {call_count:,} | {cpu_seconds:.1f} |")


if __name__ == "__main__":
    main()
