"""Time each console page for a task with 10,000 labels, and for one with 100,000.

Each label is from feedback on its own logged request. The task has a teacher and a version that
awaits approval, because its status then counts labels.
"""

import argparse
import time
from contextlib import ExitStack
from functools import partial

from sqlmodel import update

from benchmarks.scale.__main__ import build_example_row, build_request_body, measure_latency_ms
from benchmarks.scale.servers import run_populated_server
from core import ids
from core.demonstration import Demonstration
from core.prompt.block import PromptBlock
from store import completions, examples, versions
from store.completions import CompletionRow
from store.evaluations import Evaluation
from store.run_state import RunKind, RunState, RunTrigger
from store.tables import Completion, Example, Run, Task
from tests.support.fake_backend import FakeBackend
from tests.support.postgres import Postgres

TASK_ID, RUN_ID, EVALUATION_ID = "large", "run-1", "evaluation-1"
UNLABELLED_COUNT = 20
SUBPATHS = (
    *("", "/label", "/examples", "/examples?q=ticket", "/examples?q=absent"),
    *("/examples?filter=excluded", "/examples/1", "/upload", "/completions"),
    *("/completions?q=absent", "/episode?id=7", "/versions", "/versions/2", "/editor?version=1"),
    *("/runs", f"/runs/{RUN_ID}", f"/evaluations/{EVALUATION_ID}", "/settings"),
)


def insert_completions(database, indexes):
    rows = [
        CompletionRow(
            ids.generate_id(ids.COMPLETION_PREFIX),
            TASK_ID,
            time.time(),
            "completed",
            ["billing"],
            version=1,
            episode_id=str(index // 4),
            request=build_request_body(index),
        )
        for index in indexes
    ]
    completions.insert_rows(database, rows)


def add_runs(session, label_count):
    fields = {"task_id": TASK_ID, "trigger": RunTrigger.REQUEST, "method": "auto", "params": {}}
    fields |= {"seed": 0, "budget_tokens": 1, "time_limit_seconds": 1, "finished_at": time.time()}
    fields |= {"label_changes": label_count}
    session.add(Run(id=RUN_ID, state=RunState.PROPOSED, version=2, **fields))
    evaluation = Evaluation(versions=[1], models=[], source="labels")
    fields |= {"kind": RunKind.EVALUATION, "state": RunState.COMPLETED, "evaluation": evaluation}
    session.add(Run(id=EVALUATION_ID, **fields))


def populate_database(database, label_count):
    with database.write() as session:
        task = Task(id=TASK_ID, active_version=1, teacher="large", label_changes=label_count)
        session.add(task)
        session.flush()
        rows = [build_example_row(task, index) for index in range(label_count)]
        examples.insert_rows(session, task, rows)
        for text in ("a", "b"):
            block = PromptBlock.from_demonstrations([Demonstration(text, "billing")])
            versions.add_version(session, TASK_ID, block)
        add_runs(session, label_count)
    insert_completions(database, range(label_count))
    with database.write() as session:
        session.exec(update(Completion).values(label="billing"))
        session.exec(update(Example).values(completion_id=ids.COMPLETION_PREFIX))
        session.exec(update(Example).where(Example.id <= 300).values(teacher="large"))
    insert_completions(database, range(label_count, label_count + UNLABELLED_COUNT))
    if not database.is_sqlite:
        with database.write() as session:
            session.connection().exec_driver_sql("ANALYZE")


def prepare_page_request(path, server):
    return lambda: server.api.get(path).raise_for_status()


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale.console", description=__doc__)
    parser.add_argument("--labels", type=int, default=100_000, help="labels in the large database")
    parser.add_argument(
        "--postgresql", action="store_true", help="use PostgreSQL instead of SQLite"
    )
    options = parser.parse_args()
    with ExitStack() as stack:
        backend, servers = stack.enter_context(FakeBackend()), []
        postgres = stack.enter_context(Postgres()) if options.postgresql else None
        for label_count in (options.labels // 10, options.labels):
            server = run_populated_server(backend, postgres, populate_database, label_count)
            servers.append(stack.enter_context(server))
        for path in ("/", *(f"/console/tasks/{TASK_ID}{subpath}" for subpath in SUBPATHS)):
            for server in servers:
                # The first request compiles the page's template.
                prepare_page_request(path, server)()
            small_ms, large_ms = measure_latency_ms(partial(prepare_page_request, path), servers)
            ratio = large_ms / small_ms
            print(f"| `{path}` | {small_ms:,.0f} | {large_ms:,.0f} | {ratio:.1f} |", flush=True)


if __name__ == "__main__":
    main()
