"""Measure how the time of an evaluation and of a log import grows with the number of rows."""

import argparse
import json
import tempfile
import time
from pathlib import Path

from benchmarks.run_throughput.__main__ import create_task, run_mock_backend
from tests.support.server import Server, make_messages, make_tickets, wait_until

EVALUATION_ROW_COUNTS = (200, 2_000, 20_000)
IMPORT_ROW_COUNTS = (1_000, 10_000, 100_000)


def time_evaluation(server, row_count):
    task = create_task(server, f"evaluation-{row_count}", "instant", 60)
    task.create_version()
    started_at = time.monotonic()
    rows = make_tickets(row_count, start=100)
    task.api.post(f"{task.path}/evaluations/file", json=rows).raise_for_status()
    wait_until(lambda: task.list_items("evaluations")[0]["finished_at"], 600)
    assert task.list_items("evaluations")[0]["results"][0]["count"] == row_count
    return time.monotonic() - started_at


def time_import(server, row_count):
    content = "\n".join(
        json.dumps({"model": "instant", "messages": make_messages(row["input"])} | row)
        for row in make_tickets(row_count)
    )
    started_at = time.monotonic()
    server.api.post(f"/v1/tasks/import-{row_count}/completions", content=content).raise_for_status()
    return time.monotonic() - started_at


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    with (
        tempfile.TemporaryDirectory() as directory,
        run_mock_backend() as url,
        Server(Path(directory), "--backend", url) as server,
    ):
        # The first evaluation imports the worker's modules.
        time_evaluation(server, 10)
        for title, measure, row_counts in (
            ("Evaluation", time_evaluation, EVALUATION_ROW_COUNTS),
            ("Log import", time_import, IMPORT_ROW_COUNTS),
        ):
            for row_count in row_counts:
                print(f"{title} of {row_count:,} rows: {measure(server, row_count):.2f} s")


if __name__ == "__main__":
    main()
