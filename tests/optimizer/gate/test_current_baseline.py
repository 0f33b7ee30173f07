"""Tests that a run commits only against the version that it was tested against."""

import asyncio
import threading

from core.settings import OptimizerSettings
from tests.optimizer.gate.test_biased_feedback import send_corrections, send_ratings
from tests.support.fake_backend import INSTRUCTION
from tests.support.responders import make_rule_based_responder
from tests.support.server import Task, make_tickets, wait_until


def label_requested_completions(task, run):
    labels = [
        {"completion_id": request["completion_id"], "output": request["input"].split()[-1]}
        for request in run["requested_labels"]
    ]
    task.api.post("/v1/feedback", json=labels).raise_for_status()


def activate_version_while_queued(server, backend, task, run):
    """Label the requests of `run` while other tasks have the worker, and activate a version."""
    backend.waiting_count, blocking_runs = 1, {}
    for index in range(OptimizerSettings().concurrent_runs):
        other = Task(server, f"{task.name}-blocking-{index}")
        other.update_settings(instruction=INSTRUCTION)
        other.upload_examples(make_tickets(40))
        blocking_runs[other] = other.start_run()
    wait_until(
        lambda: all(other.list_items("runs")[0]["status"] == "running" for other in blocking_runs)
    )
    label_requested_completions(task, run)
    wait_until(lambda: task.list_items("runs")[0]["status"] == "queued")
    task.create_version()
    for other, blocking_run in blocking_runs.items():
        task.api.delete(f"{other.path}/runs/{blocking_run['id']}").raise_for_status()
    backend.waiting_count = 0
    return task.wait_for_run()


def activate_version_during_run(backend, task):
    respond, has_request, is_released = backend.respond, threading.Event(), threading.Event()

    async def respond_after_release(body):
        has_request.set()
        await asyncio.to_thread(is_released.wait, 60)
        return respond(body)

    backend.respond = respond_after_release
    task.start_run()
    wait_until(has_request.is_set)
    task.create_version()
    is_released.set()
    return task.wait_for_run()


def assert_only_version_is_served(task, number):
    state = task.get_state()
    assert (state["active_version"], state["trial_version"]) == (number, None)
    assert not any(version["rolled_back"] for version in task.list_items("versions"))


def test_confirmed_proposal_does_not_replace_version_activated_meanwhile(server, backend, task):
    backend.respond = make_rule_based_responder(lambda n: n % 4, lambda n: True)
    send_corrections(task, make_tickets(120))
    task.send_traffic(make_tickets(150, start=120))
    run = activate_version_while_queued(server, backend, task, task.run_to_completion())
    assert (run["status"], run["is_open"]) == ("proposed", False)
    assert "active version changed" in run["reason"]
    assert_only_version_is_served(task, 2)
    assert not task.list_items("versions")[0]["proven"]


def test_confirmed_rollback_does_not_affect_version_activated_meanwhile(server, backend, task):
    task.send_labelled_requests(make_tickets(40))
    task.run_to_completion()
    task.wait_for_version(1, text="secret1")
    backend.respond = make_rule_based_responder(lambda n: True, lambda n: n % 4)
    send_corrections(task, make_tickets(120, start=40))
    task.send_traffic(make_tickets(150, start=160))
    proposal = task.run_to_completion()
    assert (proposal["awaits"], proposal["challenges"]) == ("labels", 1)
    assert activate_version_while_queued(server, backend, task, proposal)["status"] == "cancelled"
    assert_only_version_is_served(task, 2)


def test_drift_check_does_not_roll_back_version_activated_meanwhile(backend, labelled_task):
    labelled_task.run_to_completion()
    backend.respond = make_rule_based_responder(lambda n: True, lambda n: False)
    labelled_task.send_labelled_requests(make_tickets(20, start=40))
    assert activate_version_during_run(backend, labelled_task)["status"] == "cancelled"
    assert_only_version_is_served(labelled_task, 2)


def test_ab_test_does_not_open_against_version_activated_meanwhile(backend, task):
    backend.respond = make_rule_based_responder(lambda n: n % 2, lambda n: True)
    send_ratings(task, make_tickets(80))
    run = activate_version_during_run(backend, task)
    assert (run["status"], run["version"]) == ("cancelled", None)
    assert_only_version_is_served(task, 1)


def test_open_ab_test_ends_when_another_version_is_activated(backend, task):
    backend.respond = make_rule_based_responder(lambda n: n % 2, lambda n: True)
    task.update_settings(trial_share=0.5)
    send_ratings(task, make_tickets(80))
    assert task.run_to_completion()["awaits"] == "trial"
    task.create_version()
    assert task.list_items("runs")[0]["status"] == "rejected"
    assert_only_version_is_served(task, 2)
