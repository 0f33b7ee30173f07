"""Enqueueing, recovery and scheduling on DBOS."""

import asyncio
import subprocess
import sys
from contextlib import closing, contextmanager

import psycopg
import pytest
from dbos import DBOSClient, run_dbos_database_migrations
from sqlalchemy import make_url

from core.errors import SetupError
from core.settings import OptimizerSettings
from optimizer.lifecycle.heartbeat import MAX_MISSED_HEARTBEATS, FailureDetector
from optimizer.lifecycle.run_queue import (
    APPLICATION_NAME,
    RUN_QUEUE_NAME,
    check_queue_privileges,
    enqueue_run,
)
from optimizer.lifecycle.runs import RunRequest, create_run
from optimizer.worker import PeriodicJob
from store import runs, tasks
from store.backup import copy_database
from store.database import Database
from tests.support.server import Server, Task, make_tickets, wait_until


@pytest.fixture
def database(database_url):
    with closing(Database(database_url)) as database:
        database.migrate()
        yield database


def get_dbos_url(database):
    return database.url.render_as_string(hide_password=False)


@contextmanager
def open_dbos_client(database):
    client = DBOSClient(
        system_database_url=get_dbos_url(database), application_name=APPLICATION_NAME
    )
    try:
        yield client
    finally:
        client.destroy()


def list_enqueued_run_ids(database):
    with open_dbos_client(database) as client:
        workflows = client.list_workflows(queue_name=RUN_QUEUE_NAME, status="ENQUEUED")
    return [workflow.input["args"][0] for workflow in workflows]


def add_run(session, task_id):
    task = tasks.get_or_create_task(session, task_id)
    return create_run(session, task, RunRequest(), OptimizerSettings(), "request")


def create_restricted_role(admin_url):
    """Return the URL of a new role that can create tables but not schemas."""
    role_name = f"restricted_{make_url(admin_url).database}"
    with psycopg.connect(admin_url, autocommit=True) as connection:
        connection.execute(f"CREATE ROLE {role_name} LOGIN PASSWORD 'canary'")
        connection.execute(f"GRANT ALL ON SCHEMA public TO {role_name}")
    role_url = make_url(admin_url).set(username=role_name, password="canary")
    return role_url.render_as_string(hide_password=False)


def execute_suggested_grants(admin_url, error_message):
    with psycopg.connect(admin_url, autocommit=True) as connection:
        connection.execute(error_message[error_message.index("GRANT") :])


def get_worker_count(server):
    lines = server.api.get("/metrics").text.splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith("shotcaller_workers "))


def test_workflow_commits_and_rolls_back_with_the_run(database):
    run_dbos_database_migrations(get_dbos_url(database))
    with database.write() as session:
        committed_run = add_run(session, "committed")
    with database.write() as session:
        add_run(session, "rolled-back")
        session.rollback()
    assert list_enqueued_run_ids(database) == [committed_run.id]


def test_run_is_deduplicated_until_its_workflow_ends(database):
    run_dbos_database_migrations(get_dbos_url(database))
    with database.write() as session:
        run = add_run(session, "duplicated")
        enqueue_run(session, run)
    assert list_enqueued_run_ids(database) == [run.id]

    with open_dbos_client(database) as client:
        client.cancel_workflow(client.list_workflows()[0].workflow_id)
    assert list_enqueued_run_ids(database) == []
    with database.write() as session:
        enqueue_run(session, run)
    assert list_enqueued_run_ids(database) == [run.id]


def test_run_is_stored_before_dbos_tables_exist(database):
    with database.write() as session:
        run = add_run(session, "early")
    with database.read() as session:
        assert runs.list_unfinished_ids(session) == [run.id]


@pytest.mark.slow_on_postgresql
def test_running_run_in_a_copied_database_is_executed(tmp_path, backend, database_url):
    async def respond_after_delay(body):
        await asyncio.sleep(60)

    with Server(tmp_path, "--backend", backend.url) as server:
        task = Task(server, "copied")
        task.send_labelled_requests(make_tickets(40))
        backend.respond = respond_after_delay
        task.start_run()
        wait_until(lambda: task.list_items("runs")[0]["status"] == "running")
    copy_database(server.database_url, database_url)
    backend.reset()
    with Server(tmp_path, "--backend", backend.url, database_url=database_url) as server:
        run = Task(server, "copied").wait_for_run()
    assert (run["status"], run["attempts"]) == ("promoted", 2)


def test_interrupted_run_has_priority_over_queued_runs(database):
    with database.write() as session:
        queued_run, interrupted_run = add_run(session, "queued"), add_run(session, "interrupted")
        interrupted_run.attempts = 1
    run_dbos_database_migrations(get_dbos_url(database))
    with database.write() as session:
        enqueue_run(session, queued_run)
        enqueue_run(session, interrupted_run)
    with open_dbos_client(database) as client:
        priorities = {
            workflow.deduplication_id: workflow.priority for workflow in client.list_workflows()
        }
    assert priorities[interrupted_run.id] < priorities[queued_run.id]


def test_finished_workflows_are_deleted(server, task):
    task.send_labelled_requests(make_tickets(40))
    task.run_to_completion()
    with closing(Database(server.database_url)) as database, open_dbos_client(database) as client:
        workflows = wait_until(lambda: client.list_workflows(status="SUCCESS"))
        workflow_ids = [workflow.workflow_id for workflow in workflows]
        wait_until(lambda: not client.list_workflows(workflow_ids=workflow_ids))
        assert client.list_workflow_steps(workflow_ids[0]) == []


def test_worker_without_create_privilege_is_down_until_granted(tmp_path, backend, postgres):
    admin_url = postgres.create_database()
    role_url = create_restricted_role(admin_url)
    with Server(tmp_path, "--backend", backend.url, database_url=role_url) as server:
        task = Task(server, "restricted")
        task.send_labelled_requests(make_tickets(40))
        task.start_run()
        error_lines = wait_until(
            lambda: [line for line in server.log_path.read_text().splitlines() if "GRANT" in line]
        )
        assert "GRANT CREATE ON DATABASE" in error_lines[0]
        assert get_worker_count(server) == 0

        execute_suggested_grants(admin_url, error_lines[0])
        assert task.wait_for_run()["status"] == "promoted"
        assert get_worker_count(server) == 1
    assert "canary" not in server.log_path.read_text()


def test_role_without_privileges_on_dbos_tables_can_store_a_run(postgres):
    admin_url = postgres.create_database()
    run_dbos_database_migrations(admin_url)
    with closing(Database(create_restricted_role(admin_url))) as database:
        database.migrate()
        with database.write() as session:
            run = add_run(session, "restricted")
        with database.read() as session:
            assert runs.list_unfinished_ids(session) == [run.id]

        with pytest.raises(SetupError, match="GRANT USAGE ON SCHEMA dbos") as raised:
            check_queue_privileges(database)
        execute_suggested_grants(admin_url, str(raised.value))
        check_queue_privileges(database)
        with database.write() as session:
            enqueue_run(session, run)
        assert list_enqueued_run_ids(database) == [run.id]


def test_worker_is_dead_only_after_the_maximum_of_missed_heartbeats():
    detector = FailureDetector()
    detector.find_dead_workers({"live": -1.0, "stopped": 0.0}, [])
    dead_ids_by_observation = [
        detector.find_dead_workers({"live": float(index), "stopped": 0.0}, ["live", "unknown"])
        for index in range(MAX_MISSED_HEARTBEATS)
    ]
    assert not any(dead_ids_by_observation[:-1])
    assert dead_ids_by_observation[-1] == {"stopped", "unknown"}


@pytest.mark.parametrize("interval_seconds", [1, 45, 77, 3600, 10**9])
def test_job_is_due_once_per_interval_starting_one_interval_after_start(interval_seconds):
    job = PeriodicJob("tick", print, interval_seconds, initial_delay_seconds=interval_seconds)
    started_at, step_seconds = 1_800_000_007.5, job.cron_step_seconds
    for interval_index in range(4):
        due_at = started_at + interval_index * interval_seconds
        next_firing = (due_at // step_seconds + 1) * step_seconds
        assert job.is_due(next_firing, started_at) == (interval_index > 0)
        if interval_seconds > step_seconds:
            assert not job.is_due(next_firing - step_seconds, started_at)
            assert not job.is_due(next_firing + step_seconds, started_at)


def test_server_does_not_import_dbos_at_startup():
    script = "import sys, proxy.app, proxy.api.app; sys.exit('dbos' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
