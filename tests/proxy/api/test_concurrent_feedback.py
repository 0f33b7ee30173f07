"""Concurrent feedback is committed together, and each caller gets its own result."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from store.database import Database
from tests.support.server import Server, Task, make_tickets, wait_until


def test_each_caller_of_a_batch_gets_its_own_result(task):
    traffic = task.send_traffic(make_tickets(24))
    bodies = [
        {"completion_id": completion_id, "output": row["output"]}
        for row, completion_id, _ in traffic
    ]
    unknown = {"completion_id": "chatcmpl-unknown", "output": "billing"}
    with ThreadPoolExecutor(24) as executor:
        responses = list(
            executor.map(
                lambda body: task.api.post("/v1/feedback", json=body),
                [[bodies[0], unknown], *bodies[1:]],
            )
        )
    assert [response.status_code for response in responses] == [404] + [200] * 23
    assert [response.json()["completion_id"] for response in responses[1:]] == [
        body["completion_id"] for body in bodies[1:]
    ]
    assert task.get_state()["examples"] == 23


def test_locked_task_does_not_block_feedback_of_another_on_postgresql(postgres, backend, tmp_path):
    url = postgres.create_database()
    with (
        Server(tmp_path, "--backend", backend.url, "--no-worker", database_url=url) as server,
        closing(Database(url)) as database,
        ThreadPoolExecutor() as executor,
    ):
        locked, free = Task(server, "locked"), Task(server, "free")
        locked_id, free_id = (each.send_chat().parse().id for each in (locked, free))
        free.wait_for_completions()
        with database.write(["locked"]):
            waiting = executor.submit(locked.send_feedback, completion_id=locked_id, output="a")
            wait_until(lambda: count_lock_waiters(database))
            assert free.send_feedback(completion_id=free_id, output="a").status_code == 200
            assert not waiting.done()
        assert waiting.result().status_code == 200


def count_lock_waiters(database):
    with database.read() as session:
        query = "SELECT count(*) FROM pg_locks WHERE NOT granted"
        return session.connection().exec_driver_sql(query).scalar()
