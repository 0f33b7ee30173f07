"""The concurrency that runs find for themselves, and runs that share a worker."""

import asyncio
import threading

import pytest

from core.settings import OptimizerSettings
from optimizer.llm.capacity import CapacityEstimator
from tests.support.fake_backend import INSTRUCTION, answer_from_examples
from tests.support.server import Server, Task, make_tickets, wait_until


@pytest.mark.parametrize(("batch_size", "expected_limit"), [(4, 16), (64, 64), (1000, 256)])
def test_limit_settles_at_the_batch_size_of_the_backend(batch_size, expected_limit):
    estimator, limits = CapacityEstimator(OptimizerSettings()), []
    for _ in range(3000):
        estimator.record_latency(
            estimator.generation, 0.05 * max(estimator.call_limit / batch_size, 1)
        )
        limits.append(estimator.call_limit)
    assert max(set(limits), key=limits.count) == expected_limit


def test_limit_falls_when_the_backend_queues_the_calls_and_never_exceeds_the_setting():
    estimator = CapacityEstimator(OptimizerSettings(concurrency=40))
    for _ in range(500):
        estimator.record_latency(estimator.generation, 0.05)
    assert estimator.call_limit == 40
    estimator.record_queue(30)
    assert estimator.call_limit == 20


@pytest.fixture
def idle_server(tmp_path, backend):
    """On the shared server, earlier tests' live traffic can limit all runs to one call."""
    with Server(tmp_path, "--backend", backend.url) as server:
        yield server


def test_run_of_one_task_does_not_wait_for_that_of_another(idle_server, backend):
    task, is_released = Task(idle_server, "fast"), threading.Event()

    async def respond(body):
        if body["model"] == "slow":
            await asyncio.to_thread(is_released.wait, 60)
        return answer_from_examples(body)

    backend.respond, slow_task = respond, Task(idle_server, "slow")
    for each, model in ((slow_task, "slow"), (task, "small")):
        each.update_settings(instruction=INSTRUCTION, model=model)
        each.upload_examples(make_tickets(40))
    slow_task.start_run()
    wait_until(lambda: backend.chat_requests)
    assert task.run_to_completion()["status"] == "promoted"
    assert slow_task.list_items("runs")[0]["status"] == "running"
    is_released.set()
    assert slow_task.wait_for_run()["status"] == "promoted"
