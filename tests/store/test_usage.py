import time
from contextlib import closing

from sqlmodel import select

from store import tasks, usage
from store.database import Database
from store.run_state import RunState, RunTrigger
from store.server_tables import ArchivedUsage
from store.tables import Run


def add_run(session, run_id, state, finished_at):
    limits = {"seed": 0, "budget_tokens": 1, "time_limit_seconds": 1, "label_changes": 0}
    run = Run(
        id=run_id, task_id="a", trigger=RunTrigger.REQUEST, method="auto", params={}, **limits
    )
    run.state, run.finished_at = state, finished_at
    run.usage = {"tokens": 10, "waited_seconds": 0.1}
    session.add(run)


def test_archive_keeps_totals_and_merges_expired_rows(database_url):
    with closing(Database(database_url)) as database:
        database.migrate()
        now = time.time()
        for deletion_count in (1, 2, 3):
            with database.write() as session:
                tasks.get_or_create_task(session, "a")
                for index in range(5):
                    add_run(session, f"old-{deletion_count}-{index}", RunState.REJECTED, 1)
                add_run(session, f"stopping-{deletion_count}", RunState.STOPPING, now)
                add_run(session, f"running-{deletion_count}", RunState.RUNNING, None)
            with database.write() as session:
                waited_seconds = usage.sum_usage(session, "waited_seconds")
                usage.archive_task_usage(session, "a")
                session.delete(tasks.get_task(session, "a"))
            with database.read() as session:
                assert usage.sum_usage(session, "tokens") == 70 * deletion_count
                assert usage.sum_usage(session, "waited_seconds") == waited_seconds
                assert usage.sum_tokens_by_task(session, now - 60) == {"a": 20 * deletion_count}
                assert len(session.exec(select(ArchivedUsage)).all()) == 2 * deletion_count + 1
