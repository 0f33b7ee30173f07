import asyncio
import itertools
from contextlib import closing
from random import Random
from statistics import median

import pytest

from core.settings import OptimizerSettings
from optimizer.llm.capacity import CapacityEstimator
from optimizer.llm.concurrency_controller import ConcurrencyController
from store import latency_samples
from store.database import Database
from tests.support.fake_backend import answer_from_examples
from tests.support.server import Server, Task, make_tickets, wait_until


def make_latency_samples(start_time, count, latency_seconds, task="quick"):
    return [(start_time + n + 1, latency_seconds, task) for n in range(count)]


@pytest.mark.parametrize(
    ("latency_seconds", "min_limit", "max_limit"), [(0.22, 2, 16), (0.4, 0.05, 0.05)]
)
def test_concurrency_limit_follows_live_latency(latency_seconds, min_limit, max_limit):
    controller = ConcurrencyController(16)
    controller.observe_latencies(
        make_latency_samples(-20, 20, 10, "slow") + make_latency_samples(0, 20, 0.2), active_at=20
    )
    assert controller.get_limit(now=20) == 1
    controller.record_busy_start(20)
    for sample in make_latency_samples(20, 50, latency_seconds):
        controller.observe_latencies([sample], active_at=sample[0])
    assert min_limit <= controller.get_limit(now=70) <= max_limit
    assert controller.get_limit(now=200) == 16
    controller.observe_latencies([], active_at=200)
    assert min_limit <= controller.get_limit(now=200) <= max_limit


def test_high_variance_live_latency_does_not_reduce_concurrency():
    def compute_final_limit(seed):
        random, controller = Random(seed), ConcurrencyController(16)
        samples = [(100.0 * n, random.lognormvariate(0, 0.8), "chat") for n in range(1, 800)]
        controller.observe_latencies(samples[:200], active_at=samples[199][0])
        controller.record_busy_start(samples[199][0])
        for sample in samples[200:]:
            controller.observe_latencies([sample], active_at=sample[0])
        return controller.get_limit(now=samples[-1][0])

    assert median(map(compute_final_limit, range(9))) > 8


def test_run_waits_until_backend_queue_is_empty(backend, task):
    task.send_labelled_requests(make_tickets(40))
    backend.waiting_count = 3
    task.start_run()
    wait_until(lambda: task.get_waited_seconds() > 1)
    assert backend.evaluation_requests == []
    backend.waiting_count = 0
    assert task.wait_for_run()["status"] == "promoted"


def test_live_traffic_delays_optimizer_calls_without_starving_them(server, backend, task):
    def is_reported():
        with closing(Database(server.database_url)) as database, database.read() as session:
            return any(
                sample[2] == task.name for sample in latency_samples.get_recent(session).timings
            )

    task.send_labelled_requests(make_tickets(40))
    wait_until(lambda: task.send_chat() and is_reported())
    backend.running_count = 1
    run = task.start_run()
    wait_until(lambda: task.send_chat() and len(backend.evaluation_requests) >= 2)
    wait_until(lambda: task.send_chat() and task.get_waited_seconds() > 1)
    cancelled = task.api.delete(f"{task.path}/runs/{run['id']}").json()
    assert cancelled["spent"]["waited_seconds"] > 1


def test_run_fails_and_schedules_retry_when_backend_stays_busy(backend, task):
    task.send_labelled_requests(make_tickets(60))
    backend.waiting_count = 3
    run = task.run_to_completion(time_limit_seconds=2)
    assert (run["status"], "busy" in run["reason"]) == ("failed", True)
    assert "A retry" in task.get_state()["waiting_for"]


def test_concurrent_tokens_limits_in_flight_calls_by_estimated_size(tmp_path, backend):
    in_flight_counts = [0]

    async def count_in_flight(body):
        in_flight_counts.append(in_flight_counts[-1] + 1)
        await asyncio.sleep(0.03)
        in_flight_counts.append(in_flight_counts[-1] - 1)
        return answer_from_examples(body)

    with Server(tmp_path, "--backend", backend.url, optimizer__concurrent_tokens=1000) as server:
        task = Task(server, "capped")
        task.send_labelled_requests(make_tickets(60), max_tokens=1000)
        backend.respond = count_in_flight
        assert task.run_to_completion()["status"] == "promoted"
    assert 1 < max(in_flight_counts) <= 3


def test_calls_that_time_out_together_halve_concurrency_once():
    capacity = CapacityEstimator(OptimizerSettings())
    for _ in range(3):
        capacity.record_timeout(generation=0, call_count=12)
    assert (capacity.call_limit, capacity.token_limit) == (6, 8000)


def test_call_that_times_out_is_sent_again(backend, short_timeout_task):
    async def time_out_once(body):
        backend.respond = answer_from_examples
        await asyncio.sleep(60)
        return "too late"

    backend.requests.clear()
    backend.respond = time_out_once
    assert short_timeout_task.run_to_completion()["status"] == "promoted"
    assert backend.chat_requests[0].raw_body == backend.chat_requests[1].raw_body


def spend_tokens(task, min_token_count):
    seeds = itertools.count(2)
    while sum(run["spent"]["tokens"] for run in task.list_items("runs")) <= min_token_count:
        task.api.put(f"{task.path}/active", json={"version": None})
        task.run_to_completion(seed=next(seeds), budget_tokens=10_000)


def test_daily_budget_is_enforced_globally_and_per_task(tmp_path, backend):
    settings = {"optimizer__interval_seconds": 1, "optimizer__daily_budget_tokens": 60_000}
    with Server(tmp_path, "--backend", backend.url, **settings) as server:
        heavy_task, *other_tasks = (Task(server, name) for name in ("greedy", "a", "b"))
        for task in (heavy_task, *other_tasks):
            task.update_settings(budget_tokens=25_000)
            task.upload_examples(make_tickets(50))
        heavy_task.send_labelled_requests(make_tickets(20))
        heavy_task.wait_for_run()
        spend_tokens(heavy_task, 20_000)
        heavy_task.upload_examples(make_tickets(50, start=50))
        assert "Its share" in heavy_task.get_state()["waiting_for"]
        other_tasks[0].send_labelled_requests(make_tickets(20))
        other_tasks[0].wait_for_run()
        spend_tokens(other_tasks[0], 15_000)
        other_tasks[1].send_labelled_requests(make_tickets(20), max_tokens=1)
        wait_until(lambda: "Room in" in other_tasks[1].get_state()["waiting_for"])
        last_run = other_tasks[1].run_to_completion(params={}, seed=3, budget_tokens=10**9)
        assert "daily_budget_tokens" in last_run["notes"][0]
        token_counts = [
            run["spent"]["tokens"]
            for task in (heavy_task, *other_tasks)
            for run in task.list_items("runs")
        ]
    assert sum(token_counts) <= 60_000
