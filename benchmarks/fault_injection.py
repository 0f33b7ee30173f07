"""Kill relays and workers at random under mixed load, then stop their database.

Two relays and two workers run against the test suite's fake backend, so the benchmark measures
fault tolerance and not model quality.
"""

import argparse
import asyncio
import itertools
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from random import Random

import httpx

from tests.support.fake_backend import FakeBackend, answer_from_examples, get_demonstrations
from tests.support.postgres import Postgres
from tests.support.server import Server, Task, make_messages, make_tickets, run_worker, wait_until

TASK_IDS = ("a", "b", "c")
OUTAGE_SECONDS = 60


async def respond_with_delay(body):
    await asyncio.sleep(0.02)
    return answer_from_examples(body)


class LoadGenerator(threading.Thread):
    """Sends each request and its feedback to randomly chosen relays, and starts runs regularly."""

    def __init__(self, relays):
        super().__init__(daemon=True)
        self.relays, self.stop_event, self.random = relays, threading.Event(), Random(0)
        self.acknowledged_labels, self.served_versions, self.status_counts = set(), {}, Counter()

    def run(self):
        for index in itertools.count():
            if self.stop_event.wait(0.03):
                return
            with suppress(httpx.TransportError):
                self.send_labelled_request(index, self.random.choice(TASK_IDS))

    def send_labelled_request(self, index, task_id):
        (row,), task_path = make_tickets(1, start=index), f"/v1/tasks/{task_id}"
        chat_api, feedback_api = (self.random.choice(self.relays).api for _ in range(2))
        body = {"model": "small", "messages": make_messages(row["input"])}
        response = chat_api.post(f"/tasks/{task_id}/v1/chat/completions", json=body)
        self.status_counts["completion", response.status_code] += 1
        self.served_versions[row["input"]] = task_id, response.headers["x-shotcaller-version"]
        label = {"completion_id": response.json()["id"], "output": row["output"]}
        status_code = feedback_api.post("/v1/feedback", json=label).status_code
        self.status_counts["feedback", status_code] += 1
        if status_code == 200:
            self.acknowledged_labels.add((task_id, row["input"]))
        if (
            index % 10 == 0
            and feedback_api.post(f"{task_path}/runs", json={"seed": index}).is_success
        ):
            feedback_api.put(f"{task_path}/active", json={"version": None})


def iterate_examples(task):
    page = {"data": [], "has_more": True}
    while page["has_more"]:
        cursor = {"after": page["data"][-1].get("id")} if page["data"] else {}
        page = task.api.get(f"{task.path}/examples", params={"limit": 1000} | cursor).json()
        yield from page["data"]


def report_label_durability(tasks, acknowledged_labels):
    stored_labels = {
        (task.name, example["input"]) for task in tasks for example in iterate_examples(task)
    }
    lost_count = len(acknowledged_labels - stored_labels)
    print(f"{len(acknowledged_labels)} labels acknowledged, {lost_count} lost.")


def report_block_consistency(tasks, served_versions, backend):
    """Count requests whose demonstrations differ from those of the version in their header."""
    expected_blocks = {(task.name, "none"): [] for task in tasks} | {
        (task.name, str(version["number"])): [
            (example["input"], example["output"]) for example in version["examples"]
        ]
        for task in tasks
        for version in task.list_items("versions")
    }
    live_bodies = [
        request.body for request in backend.chat_requests if not request.is_from_optimizer
    ]
    served_blocks = [
        (served_versions.get(body["messages"][-1]["content"]), get_demonstrations(body))
        for body in live_bodies
    ]
    block_count = sum(bool(block) for _, block in served_blocks)
    mismatch_count = sum(
        expected_blocks[version] != block for version, block in served_blocks if version
    )
    print(f"{block_count} requests had a prompt block, {mismatch_count} an incorrect one.")


def report_runs(tasks):
    runs_by_task = [[task.wait_for_run(120), *task.list_items("runs")[1:]] for task in tasks]
    overlap_count = sum(
        earlier["finished_at"] > later["created_at"]
        for task_runs in runs_by_task
        for later, earlier in itertools.pairwise(task_runs)
    )
    runs = [run for task_runs in runs_by_task for run in task_runs]
    print(f"Runs: {dict(Counter(run['status'] for run in runs))}, {overlap_count} overlapping.")
    print(f"{sum(run['attempts'] > 1 for run in runs)} failed over to another worker.")
    print(*(run["reason"] for run in runs if run["status"] == "failed"), sep="\n")


def kill_random_processes(relays, backend, kill_count):
    """Start two workers, kill and restart random processes, and return the workers' exit stacks."""
    random, worker_stacks = Random(1), [ExitStack(), ExitStack()]
    workers = [stack.enter_context(run_worker(relays[0], backend)) for stack in worker_stacks]
    for _ in range(kill_count):
        time.sleep(random.uniform(0, 4))
        index = random.randrange(2)
        if random.random() < 0.5:
            relays[index].process.kill()
            relays[index].process.wait()
            relays[index].__enter__()
        else:
            workers[index].kill()
            workers[index] = worker_stacks[index].enter_context(run_worker(relays[0], backend))
    return worker_stacks


def measure_propagation_delay(relays):
    local_task, remote_task = (Task(relay, "promoted") for relay in relays)
    delays = []
    for version in range(1, 11):
        start_time = time.perf_counter()
        local_task.create_version()
        remote_task.wait_for_version(version)
        delays.append(time.perf_counter() - start_time)
    print(f"A promotion propagated to both relays within {max(delays):.2f} s.")


def simulate_database_outage(load, postgres):
    probe_task = Task(load.relays[0], "promoted")
    postgres.stop()
    load.status_counts.clear()
    time.sleep(OUTAGE_SECONDS)
    version = probe_task.send_chat().headers["x-shotcaller-version"]
    print(f"During the outage: version {version} served, {dict(load.status_counts)}.")
    postgres.start()
    start_time = time.perf_counter()
    wait_until(lambda: load.status_counts["feedback", 200])
    print(f"Feedback writes recovered after {time.perf_counter() - start_time:.1f} s.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="number of SIGKILLs to send")
    parser.add_argument("--sqlite", action="store_true", help="use SQLite instead of PostgreSQL")
    options = parser.parse_args()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        backend = stack.enter_context(FakeBackend())
        postgres = None if options.sqlite else stack.enter_context(Postgres())
        flags, database_url = (
            ("--backend", backend.url, "--no-worker"),
            postgres and postgres.create_database(),
        )
        relays = [
            stack.enter_context(Server(directory, *flags, database_url=database_url))
            for _ in range(2)
        ]
        measure_propagation_delay(relays)
        backend.respond, load = respond_with_delay, LoadGenerator(relays)
        load.start()
        for worker_stack in kill_random_processes(relays, backend, options.kills):
            stack.enter_context(worker_stack)
        if postgres:
            simulate_database_outage(load, postgres)
        load.stop_event.set()
        load.join()
        tasks = [Task(relays[0], task_id) for task_id in TASK_IDS]
        report_label_durability(tasks, load.acknowledged_labels)
        report_block_consistency(tasks, load.served_versions, backend)
        report_runs(tasks)


if __name__ == "__main__":
    main()
