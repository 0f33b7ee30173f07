"""The webhook, and the log line of each change."""

import json
from contextlib import closing

import pytest

from optimizer.lifecycle.activation import activate_version
from optimizer.lifecycle.notifications import enable_notifications
from optimizer.runner.webhook import deliver_notification
from store import tasks
from store.audit import AuditActor
from store.database import Database
from tests.support.fake_backend import make_error_response
from tests.support.http_receiver import HttpReceiver
from tests.support.server import Server, Task, make_tickets, run_worker, wait_until

WEBHOOK_PATH = "/services/url-canary"


@pytest.fixture(scope="module")
def receiver():
    with HttpReceiver() as running_receiver:
        yield running_receiver


@pytest.fixture(scope="module")
def server(shared_backend, receiver, tmp_path_factory):
    settings = {
        "webhook__url": receiver.url + WEBHOOK_PATH,
        "logging__format": "json",
        "logging__level": "DEBUG",
    }
    directory = tmp_path_factory.mktemp("webhook")
    with Server(directory, "--backend", shared_backend.url, **settings) as running_server:
        yield running_server
    assert all("exception" not in line for line in read_log(running_server))
    assert "canary" not in running_server.log_path.read_text()
    assert b"url-canary" not in running_server.database_path.read_bytes()


def read_log(server):
    return [json.loads(line) for line in server.log_path.read_text().splitlines()]


def wait_for_events(receiver, task, count):
    def list_events():
        return [request.body for request in receiver.requests if request.body["task"] == task.name]

    wait_until(lambda: len(list_events()) >= count)
    return list_events()


def test_operator_changes_are_logged_and_sent_in_order_with_retries(server, task, receiver):
    statuses = iter([503])
    receiver.get_status = lambda request: next(statuses, 200)
    task.create_version()
    task.create_version()
    task.api.post(f"{task.path}/rollback", params={"reason": "canary"}).raise_for_status()

    failed_attempt, *events = wait_for_events(receiver, task, 4)
    assert failed_attempt == events[0]
    expected = [("promoted", None, 1), ("promoted", 1, 2), ("rolled-back", 2, 1)]
    assert [(e["event"], e["previous_version"], e["version"]) for e in events] == expected
    assert events[2]["text"] == (
        f"Task {task.name} was rolled back from version 2 to version 1. By localhost."
    )
    request = receiver.requests[-1]
    assert (request.path, request.headers["content-type"]) == (WEBHOOK_PATH, "application/json")
    lines = [line for line in read_log(server) if line.get("task") == task.name]
    changes = [line for line in lines if line["event"] != "version-added"]
    assert [(c["event"], *c["details"].values()) for c in changes] == expected
    assert {(line["level"], line["by"]) for line in lines} == {("info", "localhost")}


def test_proposal_and_its_approval_are_each_sent_once(labelled_task, receiver):
    labelled_task.update_settings(promotion="manual")
    run = labelled_task.run_to_completion()
    labelled_task.api.put(f"{labelled_task.path}/active", json={"version": 1}).raise_for_status()
    proposal, promotion = wait_for_events(receiver, labelled_task, 2)
    assert (proposal["event"], proposal["run"], proposal["version"]) == ("proposed", run["id"], 1)
    assert "Activate version 1" in proposal["text"]
    assert promotion["event"] == "promoted"
    assert "secret" not in json.dumps([proposal, promotion])


def test_failure_is_sent_without_the_backends_error_text(labelled_task, receiver, backend):
    backend.respond = lambda body: make_error_response(401, "Cannot serve secret7")
    run = labelled_task.run_to_completion()
    assert (run["status"], "secret7" in run["reason"]) == ("failed", True)
    (event,) = wait_for_events(receiver, labelled_task, 1)
    assert (event["event"], event["run"]) == ("failed", run["id"])
    assert "401" in event["text"]
    assert "secret" not in json.dumps(event)


def test_uncommitted_change_is_neither_sent_nor_logged(server, task, receiver, caplog):
    task.create_version()
    caplog.set_level("INFO", "store.audit")
    with closing(Database(server.database_url)) as database:
        enable_notifications(database)
        for name in ("aborted", "<committed>"):
            with database.write() as session:
                task_row = tasks.get_task(session, task.name)
                activate_version(session, task_row, None, AuditActor(name))
                if name == "aborted":
                    session.rollback()
    events = wait_for_events(receiver, task, 2)
    assert [event["by"] for event in events] == ["localhost", "<committed>"]
    assert events[1]["text"].endswith("By &lt;committed&gt;.")
    assert [record.fields["by"] for record in caplog.records] == ["<committed>"]


@pytest.mark.parametrize(("status", "created_at"), [(404, float(2**40)), (503, 0.0)])
def test_rejected_or_expired_event_is_dropped(status, created_at, caplog):
    with HttpReceiver() as receiver:
        receiver.get_status = lambda request: status
        body = {"event": "failed", "task": "a", "created_at": created_at}
        deliver_notification(receiver.url + WEBHOOK_PATH, body)
    assert len(receiver.requests) == 1
    assert f"(HTTP {status}). The event is dropped." in caplog.text
    assert "canary" not in caplog.text


@pytest.mark.slow
def test_workers_send_each_event_once_and_take_over_from_a_killed_one(
    tmp_path, backend, database_url
):
    with HttpReceiver() as receiver:
        settings = {"webhook__url": receiver.url}
        flags = "--backend", backend.url, "--no-worker"
        with Server(tmp_path, *flags, database_url=database_url, **settings) as server:
            task = Task(server, "shared")
            task.upload_examples(make_tickets(1))
            task.create_version()
            receiver.get_status = lambda request: 503
            with run_worker(server, backend, **settings):
                wait_for_events(receiver, task, 1)
            task.create_version()
            receiver.get_status = lambda request: 200
            receiver.requests.clear()
            with run_worker(server, backend, **settings), run_worker(server, backend, **settings):
                wait_for_events(receiver, task, 2)
                task.create_version()
                task.create_version()
                events = wait_for_events(receiver, task, 4)
    assert [event["version"] for event in events] == [1, 2, 3, 4]
