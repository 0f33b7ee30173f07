"""Time each route, page and command on a large database and on one a tenth of its size.

Half of all rows belong to the queried task. Bulk request bodies scale with the database.
"""

import argparse
import json
import time
from contextlib import ExitStack
from statistics import median

from sqlmodel import update

from benchmarks.scale.operations import OPERATIONS, BenchmarkClient
from benchmarks.scale.servers import run_populated_server
from core import ids
from core.demonstration import Demonstration
from core.prompt.block import PromptBlock
from core.text.normalization import compute_digest
from store import completions, examples, versions
from store.completions import CompletionRow
from store.tables import Run, Task
from tests.support.fake_backend import TEAMS, FakeBackend
from tests.support.postgres import Postgres
from tests.support.server import make_messages

MAX_REPETITIONS = 15


def build_request_body(index):
    return json.dumps({"model": "small", "messages": make_messages(f"ticket {index}")}).encode()


def build_example_row(task, index):
    digest = compute_digest(build_request_body(index))
    row = {
        "messages_digest": digest,
        "input_fingerprint": digest,
        "request": build_request_body(index),
        "references": [],
        **dict.fromkeys(("shareable", "from_positive_feedback", "is_correction"), False),
        **dict.fromkeys(("created_at", "labelled_at"), time.time()),
    }
    return row | {"task_id": task.id, "output": TEAMS[index % 3]}


def populate_database(database, task_count):
    """Insert `task_count` tasks, with an average of 1,000 completions and 100 labels each."""
    for task_index in range(task_count):
        weight = task_count // 2 if task_index == 0 else 0.5
        with database.write() as session:
            session.add(task := Task(id=f"t{task_index}", active_version=1))
            session.flush()
            examples.insert_rows(
                session,
                task,
                [build_example_row(task, index) for index in range(int(100 * weight))],
            )
            versions.add_version(
                session, task.id, PromptBlock.from_demonstrations([Demonstration("a", "billing")])
            )
            limits = {"seed": 0, "budget_tokens": 1, "time_limit_seconds": 1, "label_changes": 0}
            outcome = {"state": "promoted", "finished_at": time.time(), "usage": {"tokens": 1}}
            run = Run(
                id=ids.generate_id(ids.RUN_PREFIX),
                task_id=task.id,
                trigger="request",
                method="",
                params={},
            )
            session.add(run.sqlmodel_update(limits | outcome))
        rows = [
            CompletionRow(
                ids.generate_id(ids.COMPLETION_PREFIX),
                task.id,
                0,
                "completed",
                ["a"],
                request=build_request_body(index),
                reference_id=str(index),
                input_checksum=completions.compute_input_checksum(f"ticket {index}"),
            )
            for index in range(int(1000 * weight))
        ]
        completions.insert_rows(database, rows)
    with database.write() as session:
        session.exec(update(Task).values(label_changes=1))
        if not database.is_sqlite:
            session.connection().exec_driver_sql("ANALYZE")


def measure_latency_ms(prepare_operation, clients):
    """Return the median latency for each client, over the repetitions that fit in about 1 s."""
    repetitions, deadline = [], time.perf_counter() + 1
    while not repetitions or (
        len(repetitions) < MAX_REPETITIONS and time.perf_counter() < deadline
    ):
        repetitions.append([time_operation(prepare_operation(client)) for client in clients])
    return [median(durations) * 1000 for durations in zip(*repetitions, strict=True)]


def time_operation(operation):
    start_time = time.perf_counter()
    operation()
    return time.perf_counter() - start_time


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--tasks", type=int, default=1000, help="tasks in the large database")
    parser.add_argument(
        "--postgresql", action="store_true", help="use PostgreSQL instead of SQLite"
    )
    options = parser.parse_args()
    with ExitStack() as stack:
        backend, clients = stack.enter_context(FakeBackend()), []
        postgres = stack.enter_context(Postgres()) if options.postgresql else None
        for task_count in (options.tasks // 10, options.tasks):
            server = run_populated_server(backend, postgres, populate_database, task_count)
            clients.append(BenchmarkClient(stack.enter_context(server), backend, task_count))
        for name, prepare_operation in OPERATIONS.items():
            small_ms, large_ms = measure_latency_ms(prepare_operation, clients)
            ratio = large_ms / small_ms
            print(f"| `{name}` | {small_ms:,.0f} | {large_ms:,.0f} | {ratio:.1f} |", flush=True)


if __name__ == "__main__":
    main()
