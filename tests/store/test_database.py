import shutil
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text
from sqlmodel import SQLModel

import store.database
import store.server_tables
from core.prompt.block import PromptBlock
from store import tasks, versions
from store.database import Database
from tests.support.server import COMMAND, Server, Task, build_environment, make_tickets, wait_until

RESOURCES = ("examples", "completions", "runs", "versions")


def run_copy_command(source, target):
    command = [*COMMAND, "copy", source, target]
    return subprocess.run(command, env=build_environment(), capture_output=True, text=True)


def test_concurrent_replica_startup_creates_schema_matching_models(tmp_path, backend, database_url):
    servers = [
        Server(tmp_path, "--backend", backend.url, "--no-worker", database_url=database_url)
        for _ in range(3)
    ]
    with ThreadPoolExecutor() as executor:
        futures = [executor.submit(server.__enter__) for server in servers]
    for server in servers:
        server.__exit__()
    assert [future.result() for future in futures] == servers
    with closing(Database(database_url)) as database, database.read() as session:
        context = MigrationContext.configure(session.connection())
        assert compare_metadata(context, SQLModel.metadata) == []


def test_database_from_newer_release_is_rejected(tmp_path, database_url):
    with closing(Database(database_url)) as database, database.write() as session:
        session.execute(text("CREATE TABLE alembic_version AS SELECT '9999' AS version_num"))
    stderr = run_copy_command(database_url, f"sqlite:///{tmp_path}/other.db").stderr
    assert "newer Shotcaller" in stderr
    assert "canary" not in stderr


@pytest.mark.slow_on_postgresql
def test_shutdown_preserves_completions_and_kill_preserves_labels(tmp_path, backend, database_url):
    server = Server(tmp_path, "--backend", backend.url, "--no-worker", database_url=database_url)
    task = Task(server, "durable")
    with server:
        task.create_version()
        completion_ids = [task.send_chat(row["input"]).parse().id for row in make_tickets(20)]
    with server:
        assert task.send_chat().headers["x-shotcaller-version"] == "1"
        for completion_id in completion_ids:
            task.send_feedback(completion_id=completion_id, output="billing").raise_for_status()
        server.process.kill()
    with server:
        assert len(task.list_items("examples")) == 20


@pytest.mark.slow_on_postgresql
def test_backup_and_restore_of_running_deployment_preserve_all_data(
    tmp_path, backend, database_url
):
    special_text = "nul \0 and 🍵"
    with Server(tmp_path, "--backend", backend.url) as server:
        task = Task(server, "moved")
        task.send_labelled_requests(
            [*make_tickets(40), {"input": special_text, "output": special_text}],
            metadata={"reference_id": special_text},
        )
        assert task.run_to_completion()["status"] == "promoted"
        expected = (
            [task.list_items(resource) for resource in RESOURCES],
            server.api.get("/v1/audit").json(),
        )
        assert "example: 41" in run_copy_command(server.database_url, database_url).stdout
        assert "not empty" in run_copy_command(server.database_url, database_url).stderr
    restored_url = f"sqlite:///{tmp_path}/restored.db"
    assert run_copy_command(database_url, restored_url).returncode == 0
    for copy_url in (database_url, restored_url):
        with Server(
            tmp_path, "--backend", backend.url, "--no-worker", database_url=copy_url
        ) as server:
            task = Task(server, "moved")
            assert (
                [task.list_items(name) for name in RESOURCES],
                server.api.get("/v1/audit").json(),
            ) == expected
            assert task.send_chat().headers["x-shotcaller-version"] == "1"
            assert task.upload_examples(make_tickets(1, start=99)).json()["added"] == 1
            assert server.api.get(f"{task.path}/runs/a%00").status_code in (400, 404)


def test_requests_are_served_while_database_is_locked(server, task):
    task.create_version()
    with closing(sqlite3.connect(server.database_path, timeout=30)) as locking_connection:
        locking_connection.execute("BEGIN IMMEDIATE")
        assert [task.send_chat().headers["x-shotcaller-version"] for _ in range(5)] == ["1"] * 5
    assert len(task.wait_for_completions(5)) == 5


def test_completion_log_queue_is_bounded_while_database_is_locked(tmp_path, backend):
    with Server(tmp_path, "--backend", backend.url, "--no-worker") as server:
        task = Task(server, "flooded")
        with closing(sqlite3.connect(server.database_path, timeout=30)) as locking_connection:
            locking_connection.execute("BEGIN IMMEDIATE")
            completion_ids = [task.send_chat("x" * 4_000_000).parse().id for _ in range(20)]
            assert "shotcaller_log_dropped_rows_total 3.0" in server.api.get("/metrics").text
        wait_until(lambda: task.send_feedback(completion_id=completion_ids[16], score=0).is_success)


def test_table_recreating_migration_preserves_referencing_rows(tmp_path, monkeypatch):
    migrations_directory = shutil.copytree(store.database.MIGRATIONS, tmp_path / "migrations")
    head = max(migrations_directory.glob("versions/*.py")).name[:4]
    with closing(Database(f"sqlite:///{tmp_path}/own.db")) as database:
        database.migrate()
        with database.write() as session:
            tasks.get_or_create_task(session, "kept")
            versions.add_version(session, "kept", PromptBlock().with_instruction("Be brief."))
        (migrations_directory / "versions" / "9998_later.py").write_text(
            "from alembic import op\n"
            f"revision, down_revision = '9998', '{head}'\n"
            "def upgrade():\n"
            "    with op.batch_alter_table('task', recreate='always') as table:\n"
            "        table.alter_column('method', nullable=True)\n"
        )
        monkeypatch.setattr(store.database, "MIGRATIONS", migrations_directory)
        database.migrate()
        with database.write() as session:
            assert versions.get_version(session, "kept", 1).block.instruction == "Be brief."
            session.delete(tasks.get_task(session, "kept"))
            session.flush()
            assert versions.find_version(session, "kept", 1) is None
