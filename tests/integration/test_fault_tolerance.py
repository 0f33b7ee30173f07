import asyncio
import resource
import time
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.fake_backend import FakeBackend, answer_from_examples
from tests.support.responders import make_delayed_responder
from tests.support.server import (
    Server,
    Task,
    get_child_pids,
    get_error_message,
    make_tickets,
    run_worker,
    wait_until,
)


def make_hanging_responder(backend):
    async def hang_after_ten_calls(body):
        await asyncio.sleep(60 if len(backend.evaluation_requests) > 10 else 0)
        return answer_from_examples(body)

    return hang_after_ten_calls


@pytest.mark.slow_on_postgresql
def test_killed_workers_run_is_resumed_without_repeating_cached_calls(
    tmp_path, backend, database_url
):
    with Server(
        tmp_path, "--backend", backend.url, "--no-worker", database_url=database_url
    ) as server:
        task = Task(server, "resumed")
        task.send_labelled_requests(make_tickets(60))
        backend.respond = make_hanging_responder(backend)
        task.start_run()
        with run_worker(server, backend) as first_worker:
            wait_until(lambda: len(backend.evaluation_requests) > 10)
            with run_worker(server, backend):
                wait_until(lambda: "shotcaller_workers 2" in server.api.get("/metrics").text)
                assert task.list_items("runs")[0]["attempts"] == 1
                first_worker.kill()
                cached_bodies = {call.raw_body for call in backend.evaluation_requests[:10]}
                backend.reset()
                run = task.wait_for_run()
        assert (run["status"], run["attempts"], len(task.list_items("runs"))) == ("promoted", 2, 1)
        # The run sends only the sample that checks whether the cache is stale.
        repeated_bodies = cached_bodies & {call.raw_body for call in backend.evaluation_requests}
        assert (len(cached_bodies), len(repeated_bodies)) == (10, 6)
        task.wait_for_version(1)


def test_two_relays_and_two_workers_share_state(tmp_path, backend, database_url):
    with ExitStack() as stack:
        servers = [
            Server(tmp_path, "--backend", backend.url, database_url=database_url) for _ in range(2)
        ]
        first_client, second_client = (
            Task(stack.enter_context(server), "shared") for server in servers
        )
        for row in make_tickets(40):
            label = {
                "completion_id": first_client.send_chat(row["input"]).parse().id,
                "output": row["output"],
            }
            second_client.send_feedback(**label).raise_for_status()
        run = first_client.run_to_completion()
        assert (run["status"], run["attempts"]) == ("promoted", 1)
        first_client.wait_for_version(1)
        second_client.wait_for_version(1)


@contextmanager
def simulate_database_outage(request, server):
    """Crash PostgreSQL, or for SQLite set RLIMIT_FSIZE to 0 to simulate a full disk."""
    if server.database_url.startswith("postgresql"):
        postgres = request.getfixturevalue("postgres")
        postgres.stop()
        try:
            yield
        finally:
            postgres.start()
        return
    if not hasattr(resource, "prlimit"):
        pytest.skip("only Linux can limit another process")
    pids, unlimited = (
        [server.process.pid, *map(int, get_child_pids(server.process))],
        resource.RLIM_INFINITY,
    )
    for size in (0, unlimited):
        for pid in pids:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, unlimited))
        if not size:
            yield


def test_relay_serves_during_database_outage_and_recovers(request, tmp_path, backend, database_url):
    with Server(tmp_path, "--backend", backend.url, database_url=database_url) as server:
        task = Task(server, "steady")
        task.create_version()
        task.send_labelled_requests(make_tickets(40))
        earlier_id, backend.respond = (
            task.wait_for_completions()[0]["id"],
            make_delayed_responder(0.05),
        )
        task.start_run()
        wait_until(lambda: backend.evaluation_requests)
        with simulate_database_outage(request, server):
            time.sleep(2)
            response = task.send_chat("during")
            assert response.headers["x-shotcaller-version"] == "1"
            for id_ in (earlier_id, response.parse().id):
                assert "database" in get_error_message(
                    task.send_feedback(completion_id=id_, output="a"), 503
                )
            assert server.api.get("/metrics").is_success
        wait_until(
            lambda: task.send_feedback(completion_id=response.parse().id, output="a").is_success
        )
        assert task.wait_for_run()["status"] == "promoted"
    assert "canary" not in server.log_path.read_text()
    assert "secret" not in server.log_path.read_text()


def test_run_survives_backend_restart(tmp_path):
    with ExitStack() as stack:
        with FakeBackend() as first_backend:
            server = stack.enter_context(Server(tmp_path, "--backend", first_backend.url))
            task = Task(server, "patient")
            task.send_labelled_requests(make_tickets(40))
            first_backend.respond = make_hanging_responder(first_backend)
            task.start_run()
            wait_until(lambda: len(first_backend.evaluation_requests) > 10)
        wait_until(lambda: task.get_waited_seconds() > 5)
        with FakeBackend(first_backend.port):
            run = task.wait_for_run()
    assert (run["status"], run["score"]) == ("promoted", 1)
