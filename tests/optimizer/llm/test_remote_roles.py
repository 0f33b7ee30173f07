"""What a writer, discriminator or judge on another endpoint receives. No request has `user`."""

import json

import pytest

from tests.optimizer.methods import test_gepa
from tests.optimizer.methods.test_adv_icl import SINGLE_ITERATION_PARAMS, respond_to_adv_icl
from tests.optimizer.scorers.test_rubric import RUBRIC, log_requests
from tests.optimizer.scorers.test_scorers import respond_as_judge
from tests.support.fake_backend import (
    INSTRUCTION,
    TEAMS,
    FakeBackend,
    answer_from_examples,
    is_generator_request,
)
from tests.support.server import AUTO_METHOD, Server, Task, make_tickets

IBAN, SIGNATURE = "DE89370400440532013000", "Regards, Ann Lee, 12 Elm Street"
SYSTEM_PROMPT = f"{INSTRUCTION} The customer's IBAN is {IBAN}."
ADV_ICL_METHOD = {"method": "adv-icl", "params": SINGLE_ITERATION_PARAMS}


@pytest.fixture(scope="module")
def shared_remote():
    with FakeBackend() as remote:
        yield remote


@pytest.fixture
def remote(shared_remote):
    shared_remote.reset()
    return shared_remote


@pytest.fixture(scope="module")
def remote_server(shared_backend, shared_remote, tmp_path_factory):
    urls = {f"{role}__url": shared_remote.url for role in ("writer", "discriminator", "judge")}
    directory = tmp_path_factory.mktemp("remote")
    with Server(directory, "--backend", shared_backend.url, **urls) as server:
        yield server


@pytest.fixture
def task(remote_server, backend, remote, task_name):
    yield Task(remote_server, task_name)
    remote_server.stop_runs()


def send_signed_tickets(task, **fields):
    rows = [row | {"input": f"{row['input']}\n\n{SIGNATURE}"} for row in make_tickets(40)]
    task.send_labelled_requests(rows, **{"system": SYSTEM_PROMPT} | fields)


def get_received_text(server):
    return json.dumps([call.body for call in server.chat_requests])


def assert_not_received(server, *texts):
    received_text = get_received_text(server)
    assert [text for text in texts if text in received_text] == []


def test_backend_writes_until_instruction_is_confirmed(remote, task):
    send_signed_tickets(task)
    run = task.run_to_completion(**AUTO_METHOD)
    (notice,) = task.get_state()["privacy_notices"]
    assert (run["status"], remote.chat_requests) == ("promoted", [])
    assert "set the task's `instruction`" in notice
    assert notice in run["notes"]


def test_remote_writer_gets_confirmed_instruction_without_template(backend, remote, task):
    send_signed_tickets(task)
    assert task.update_settings(instruction=INSTRUCTION)["privacy_notices"] == []
    assert task.run_to_completion()["status"] == "promoted"
    assert INSTRUCTION in remote.generator_prompts
    assert backend.generator_prompts == ""
    assert_not_received(remote, IBAN, "Ann Lee", "secret")
    assert all(SIGNATURE in row["input"] for row in task.list_items("versions")[0]["examples"])


def test_remote_writer_gets_only_confirmed_classes(backend, remote, task):
    rows = [row | {"input": f"secret{n} text"} for n, row in enumerate(make_tickets(40))]
    task.send_labelled_requests(rows, system="Route it.")
    state = task.update_settings(instruction="Route it.", classes=TEAMS[:2])
    assert "`classes`" in state["privacy_notices"][0]
    task.run_to_completion()
    assert TEAMS[0] in remote.generator_prompts
    assert TEAMS[2] in backend.generator_prompts
    assert_not_received(remote, TEAMS[2])


def test_remote_writer_rewrites_nothing_derived_from_template(backend, remote, task):
    def echo_prompt(body):
        if is_generator_request(body):
            return answer_from_examples(body)
        return f"Reply to this: {body['messages'][-1]['content']}"

    backend.respond = remote.respond = echo_prompt
    rows = [
        {"input": f"secret{n}\n\n{SIGNATURE}", "output": f"a b c d e f g {n}"} for n in range(40)
    ]
    task.send_labelled_requests(rows, system=SYSTEM_PROMPT)
    task.create_version([{"input": "a note", "output": f"Pay to {IBAN}."}])
    task.update_settings(instruction="Reply to the customer.")
    task.run_to_completion(method="auto", params={"rounds": 3})
    assert remote.generator_prompts
    assert_not_received(remote, IBAN, "Ann Lee", "secret")


def test_remote_writer_gets_no_template_with_several_slots(backend, remote, task):
    text = "Subject: a{0} b{0} c{0} d{0}\nFrom: Ann Lee\nBody: e{0} f{0} g{0} h{0}"
    rows = [row | {"input": text.format(n)} for n, row in enumerate(make_tickets(40))]
    task.send_labelled_requests(rows)
    assert "template" in task.update_settings(instruction=INSTRUCTION)["privacy_notices"][0]
    task.run_to_completion()
    assert "Ann Lee" in backend.generator_prompts
    assert remote.chat_requests == []


@pytest.mark.parametrize("output_type", ["tool", "schema"])
def test_remote_writer_gets_no_tool_description_or_schema(backend, remote, task, output_type):
    schema = {"type": "object", "properties": {"item": {"type": "string", "description": IBAN}}}
    outputs = [{"item": f"secret{n} b c d e f g h"} for n in range(40)]
    if output_type == "tool":
        function = {"name": "order", "description": SIGNATURE, "parameters": schema}
        fields = {"tools": [{"type": "function", "function": function}]}
        calls = [{"name": "order", "arguments": json.dumps(output)} for output in outputs]
        outputs = [
            {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]}
            for call in calls
        ]
    else:
        json_schema = {"name": "order", "schema": schema}
        fields = {"response_format": {"type": "json_schema", "json_schema": json_schema}}
    backend.respond = lambda body: '{"item": "mug"}'
    rows = [{"input": f"secret{n}", "output": output} for n, output in enumerate(outputs)]
    task.send_labelled_requests(rows, **fields)
    state = task.update_settings(instruction="Order the item.")
    assert "tools or schema" in state["privacy_notices"][0]
    assert task.run_to_completion()["status"] == "rejected"
    assert remote.generator_prompts
    assert_not_received(remote, IBAN, "Ann Lee", "secret")


@pytest.mark.parametrize("is_confirmed", [False, True])
def test_remote_discriminator_needs_confirmed_instruction(backend, remote, task, is_confirmed):
    backend.respond = remote.respond = respond_to_adv_icl
    task.send_labelled_requests(make_tickets(40), system=SYSTEM_PROMPT)
    task.update_settings(share_examples=True, instruction=INSTRUCTION if is_confirmed else None)
    run = task.run_to_completion(**ADV_ICL_METHOD)
    assert run["status"] != "failed"
    assert any(call.body.get("logprobs") for call in remote.chat_requests) == is_confirmed
    assert any("The discriminator" in note for note in run["notes"]) != is_confirmed
    assert_not_received(remote, IBAN)


def test_remote_judge_gets_no_inferred_instruction(remote, task):
    remote.respond = respond_as_judge
    task.send_labelled_requests(make_tickets(40), system=SYSTEM_PROMPT)
    state = task.update_settings(scorer="judge", share_examples=True)
    assert "The judge" in state["privacy_notices"][-1]
    assert task.run_to_completion()["status"] == "promoted"
    assert remote.chat_requests
    assert_not_received(remote, IBAN)


def test_remote_judge_gets_no_output_for_upload_with_inferred_system_prompt(remote, task):
    task.send_traffic(make_tickets(25, start=100), system=SYSTEM_PROMPT)
    task.upload_examples(make_tickets(40), shareable=True)
    task.update_settings(scorer="judge")
    assert "may_see_private" in task.run_to_completion()["reason"]
    assert remote.chat_requests == []


@pytest.mark.slow
def test_may_see_private_gives_writer_inferred_text_but_no_examples(tmp_path, backend, remote):
    settings = {"writer__url": remote.url, "writer__may_see_private": True}
    with Server(tmp_path, "--backend", backend.url, **settings) as server:
        task = Task(server, "trusted")
        send_signed_tickets(task)
        assert task.run_to_completion()["status"] == "promoted"
        assert task.get_state()["privacy_notices"] == []
    assert IBAN in remote.generator_prompts
    assert_not_received(remote, "secret")


@pytest.mark.parametrize("has_inferred_text", [False, True])
def test_remote_writer_reflects_only_on_confirmed_text(backend, remote, task, has_inferred_text):
    backend.respond = remote.respond = test_gepa.respond_to_gepa
    task.update_settings(instruction=INSTRUCTION, model="small", scorer="rouge")
    task.upload_examples(test_gepa.make_rows(30), shareable=True)
    if has_inferred_text:
        task.create_version([], instruction=f"Pay to {IBAN}.")
    run = task.run_to_completion(**test_gepa.GEPA_METHOD)
    assert run["status"] == "promoted"
    assert bool(test_gepa.get_reflection_prompts(remote)) is not has_inferred_text
    assert any("own model revised" in note for note in run["notes"]) is has_inferred_text
    assert_not_received(remote, IBAN)


def test_remote_judge_receives_no_logged_request(remote, task):
    state = task.update_settings(rubric=RUBRIC, instruction=INSTRUCTION, share_examples=True)
    assert "gets no logged request" in state["privacy_notices"][0]
    log_requests(task, 30)
    assert "may_see_private" in task.run_to_completion(**AUTO_METHOD)["reason"]
    assert remote.chat_requests == []
