import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest
from starlette.responses import Response

from store import versions
from store.database import Database
from tests.support.documentation import read_code_blocks, run_shell_block
from tests.support.fake_backend import (
    INSTRUCTION,
    FakeBackend,
    make_error_response,
)
from tests.support.paths import REPOSITORY_ROOT
from tests.support.responders import make_delayed_responder
from tests.support.server import (
    Server,
    Task,
    get_error_message,
    make_messages,
    make_tickets,
    wait_until,
)

# It prints its URL, and then the input of each request that it begins. It answers none.
UNRESPONSIVE_BACKEND = """
import asyncio, signal
from tests.support.fake_backend import FakeBackend

async def respond(body):
    print(body["messages"][-1]["content"], flush=True)
    await asyncio.Event().wait()

with FakeBackend() as backend:
    backend.respond = respond
    print(backend.url, flush=True)
    signal.pause()
"""


def get_inputs(backend):
    return [request.body["messages"][-1]["content"] for request in backend.chat_requests]


def get_served_version(task, model):
    return task.send_chat(model=model).headers["x-shotcaller-version"]


def test_request_goes_to_a_backend_of_its_model_with_that_key(task, replicas, large_backend):
    assert sorted(model.id for model in task.sdk.models.list()) == ["large", "small"]
    task.send_chat("for large", model="large")
    for _ in range(6):
        task.send_chat("for small")
    assert get_inputs(large_backend) == ["for large"]
    assert large_backend.chat_requests[0].headers["authorization"] == "Bearer key-of-large"
    assert sorted(map(get_inputs, replicas)) == [[], ["for small"] * 6]
    for replica in replicas:
        assert not any("authorization" in request.headers for request in replica.requests)


def test_tasks_spread_over_replicas(routing_server, replicas):
    for number in range(12):
        Task(routing_server, f"spread-{number}").send_chat()
    assert all(replica.chat_requests for replica in replicas)


@pytest.mark.parametrize(("status", "fails_over"), [(429, True), (503, True), (500, False)])
def test_only_a_refusal_moves_a_request_to_the_replica(task, replicas, status, fails_over):
    task.send_chat()
    other, preferred = sorted(replicas, key=get_inputs)
    preferred.respond = lambda body: make_error_response(status, "No.")
    if fails_over:
        task.send_chat("second")
    else:
        with pytest.raises(openai.InternalServerError):
            task.send_chat("second")
    assert get_inputs(other) == ["second"] * fails_over


def test_sidecar_error_does_not_send_a_request_again(task, replicas):
    for replica in replicas:
        replica.respond = lambda body: Response("upstream reset before headers", 503)
    with pytest.raises(openai.InternalServerError):
        task.send_chat()
    assert sum(len(replica.chat_requests) for replica in replicas) == 1


def test_killed_replica_fails_only_the_requests_that_it_had_begun(tmp_path):
    command = [sys.executable, "-c", UNRESPONSIVE_BACKEND]
    output_path = tmp_path / "victim.txt"

    def read_lines():
        return output_path.read_text().split("\n")[:-1]

    with (
        output_path.open("w") as output,
        subprocess.Popen(command, cwd=REPOSITORY_ROOT, stdout=output) as victim,
        FakeBackend() as survivor,
        ThreadPoolExecutor(16) as executor,
    ):
        survivor.respond = make_delayed_responder(0.01)
        flags = "--backend", wait_until(read_lines)[0], "--backend", survivor.url
        try:
            with Server(tmp_path, "--no-worker", *flags) as server:
                client = server.create_sdk_client()

                def submit_requests(numbers):
                    return {
                        str(number): executor.submit(
                            client.chat.completions.create,
                            model="small",
                            messages=make_messages(str(number)),
                            extra_headers={"x-task-id": f"task-{number}"},
                        )
                        for number in numbers
                    }

                futures = submit_requests(range(16))
                wait_until(lambda: len(read_lines()[1:]) + len(survivor.chat_requests) == 16)
                begun = set(read_lines()[1:])
                victim.kill()
                victim.wait()
                futures |= submit_requests(range(16, 80))
                failed = {text for text, future in futures.items() if future.exception()}
        finally:
            victim.kill()
    assert failed == begun != set()
    assert sorted(get_inputs(survivor)) == sorted(futures.keys() - begun)


def test_each_model_is_served_its_own_version(task, large_backend, tmp_path):
    task.update_settings(instruction=INSTRUCTION, model="small")
    task.upload_examples(make_tickets(60))
    assert task.run_to_completion()["status"] == "promoted"
    task.wait_for_version(1)
    assert get_served_version(task, "large") == "none"
    assert not large_backend.evaluation_requests

    optimize, rollback = read_code_blocks("docs/backends.md", "sh")[0].splitlines()
    run_shell_block(optimize, task, tmp_path)
    task.wait_for_version(2, model="large")
    state = task.get_state()
    assert (state["active_version"], state["active_versions"]) == (1, {"small": 1, "large": 2})
    assert get_served_version(task, "small") == "1"

    state = task.update_settings(model="large")
    assert (state["active_version"], state["active_versions"]) == (2, {"small": 1, "large": 2})
    assert task.update_settings(model="small")["active_version"] == 1

    run_shell_block(rollback, task, tmp_path)
    assert [get_served_version(task, model) for model in ("small", "large")] == ["1", "none"]


def test_hand_written_version_is_the_baseline_of_another_model(task):
    task.update_settings(instruction=INSTRUCTION, model="small")
    task.upload_examples(make_tickets(60))
    task.create_version()
    response = task.api.post(f"{task.path}/rollback", params={"model": "large"})
    assert "every model" in get_error_message(response, 409)

    run = task.run_to_completion(model="large")
    assert run["status"] == "promoted", run["reason"]
    assert run["baseline_score"] > 0
    task.wait_for_version(2, model="large")
    assert get_served_version(task, "small") == "1"


@pytest.mark.parametrize("model_setting", [None, "large"])
def test_rollback_replaces_a_version_whose_predecessor_is_for_another_model(
    task, routing_server, model_setting
):
    task.update_settings(model=model_setting)
    task.create_version()
    task.create_version()
    # The first release recorded such a predecessor after a change of model.
    with closing(Database(routing_server.database_url)) as database, database.write() as session:
        for number, model in ((1, "small"), (2, "large")):
            versions.get_version(session, task.name, number).model = model
    task.api.post(f"{task.path}/rollback").raise_for_status()
    state = task.get_state()
    assert (state["active_version"], state["active_versions"]) == (1, {"small": 1})
