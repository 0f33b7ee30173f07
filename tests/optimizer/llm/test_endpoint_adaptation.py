"""Runs against backends that refuse parameters, limit rates, think, or have strict templates."""

import json
import subprocess
import time

import pytest
from starlette.responses import JSONResponse

from tests.support.fake_backend import (
    INSTRUCTION,
    answer_from_examples,
    count_tokens,
    get_demonstrations,
    is_generator_request,
    make_completion,
    make_error_response,
)
from tests.support.server import (
    COMMAND,
    QUICK_AUTO_METHOD,
    build_environment,
    make_tickets,
    make_user_message,
    wait_until,
)

THINKING_TOKEN_COUNT = 600


def upload_tickets(task):
    """Use a model name of its own, since the worker remembers what each model refuses."""
    task.update_settings(instruction=INSTRUCTION, model=task.name)
    task.upload_examples(make_tickets(40)).raise_for_status()


def respond_as_mistral(body):
    if "chat_template_kwargs" in body:
        return make_error_response(400, "chat_template is not supported for Mistral tokenizers.")
    return answer_from_examples(body)


def test_refused_parameter_is_dropped_and_remembered(task, backend):
    backend.respond = respond_as_mistral
    upload_tickets(task)
    assert task.run_to_completion(**QUICK_AUTO_METHOD)["status"] == "promoted"
    assert "temperature" in backend.chat_requests[-1].body
    backend.requests.clear()
    task.api.post(f"{task.path}/rollback").raise_for_status()
    task.run_to_completion(seed=2)
    assert '"seed"' in backend.generator_prompts
    assert "chat_template_kwargs" not in backend.generator_prompts


def test_reasoning_model_with_rate_limit_is_promoted(task, backend):
    call_times, retry_times = [], []

    def respond(body):
        call_times.append(time.monotonic())
        if len(call_times) == 3:
            retry_times.append(call_times[-1] + 2)
            return JSONResponse({"error": {"message": "Slow down."}}, 429, {"retry-after": "2"})
        if 20 < len(call_times) < 24:
            return make_error_response(503, "The queue is full.")
        for name in ("max_tokens", "temperature", "chat_template_kwargs"):
            if name in body:
                return make_error_response(400, f"Unsupported parameter: '{name}'.")
        has_room = body["max_completion_tokens"] > THINKING_TOKEN_COUNT
        message = {"content": answer_from_examples(body) if has_room else ""}
        completion = make_completion(message, finish_reason="stop" if has_room else "length")
        completion["usage"]["completion_tokens_details"] = {"reasoning_tokens": 9}
        return JSONResponse(completion)

    backend.respond = respond
    upload_tickets(task)
    assert task.run_to_completion(**QUICK_AUTO_METHOD)["status"] == "promoted"
    assert call_times[3] >= retry_times[0]


@pytest.mark.parametrize(
    "template", ["Hmm, let me see. </think>{}", "analysisWe should see.assistantfinal{}"]
)
def test_model_that_thinks_without_parser_gets_room(task, backend, template):
    def respond(body):
        has_room = body["max_tokens"] > THINKING_TOKEN_COUNT
        text = template.format(answer_from_examples(body)) if has_room else template[:14]
        return JSONResponse(
            make_completion({"content": text}, finish_reason="stop" if has_room else "length")
        )

    backend.respond = respond
    upload_tickets(task)
    assert task.run_to_completion(**QUICK_AUTO_METHOD)["status"] == "promoted"


def test_template_without_system_role_gets_block_with_history(task, backend):
    def respond(body):
        if any(message["role"] == "system" for message in body["messages"]):
            return make_error_response(400, "System role not supported")
        return answer_from_examples(body)

    backend.respond = respond
    rows = [row | {"input": f"{INSTRUCTION}\n{row['input']}"} for row in make_tickets(40)]
    task.send_labelled_requests(rows, system=None, model=task.name)
    assert task.run_to_completion(**QUICK_AUTO_METHOD)["status"] == "promoted"
    task.wait_for_version(1, text=rows[0]["input"], system=None, model=task.name)

    backend.requests.clear()
    history = [make_user_message("hi"), {"role": "assistant", "content": "hello"}]
    response = task.send_chat(
        messages=[*history, make_user_message(rows[0]["input"])], model=task.name
    )
    assert response.headers["x-shotcaller-version"] == "1"
    (sent,) = backend.chat_requests
    first, *others = sent.body["messages"]
    assert "Output: billing" in first["content"]
    assert (first["content"].endswith("\n\nhi"), len(others)) == (True, 2)


@pytest.mark.parametrize("status", [400, 422])
def test_any_rejection_of_a_block_is_sent_again_without_it(task, backend, status):
    backend.respond = lambda body: (
        make_error_response(status, "Only single tool-calls at once!")
        if get_demonstrations(body)
        else "fine"
    )
    task.create_version()
    response = task.send_chat()
    assert response.parse().choices[0].message.content == "fine"
    assert response.headers["x-shotcaller-reason"] == "refused-by-backend"


def test_run_names_max_tokens_that_leaves_no_room(task, backend):
    task.send_labelled_requests(make_tickets(40), max_tokens=backend.context_length)
    reason = task.run_to_completion()["reason"]
    assert "`max_tokens` 4,096" in reason
    assert "Lower" in reason
    assert not backend.generator_prompts


def test_added_tokens_are_cached_only_if_the_backend_says_so(labelled_task, backend):
    def respond(body):
        completion = make_completion({"content": answer_from_examples(body)}, count_tokens(body))
        completion["usage"]["prompt_tokens_details"] = {"cached_tokens": 0}
        return JSONResponse(completion)

    backend.respond = respond
    added = labelled_task.run_to_completion()["evidence"]["tokens_added"]
    assert added["cached"] == 0 < added["uncached"]


def test_run_says_that_it_waits_for_the_backend(labelled_task, backend):
    def respond(body):
        return make_error_response(503, "Busy.") if is_generator_request(body) else "no idea"

    backend.respond = respond
    labelled_task.start_run()
    wait_until(
        lambda: "Waiting for the backend" in (labelled_task.list_items("runs")[0]["progress"] or "")
    )
    backend.respond = answer_from_examples
    assert labelled_task.wait_for_run()["status"] == "promoted"


def test_doctor_skips_embedding_model_and_makes_the_calls_of_a_run(backend, tmp_path):
    backend.model_names = ["e5-small", "mistral"]
    backend.respond = lambda body: (
        respond_as_mistral(body | {"seed": 0})
        if body["model"] == "mistral"
        else make_error_response(400, "The model does not support Chat Completions API")
    )
    command = [
        *COMMAND,
        "doctor",
        "--json",
        "--backend",
        backend.url,
        "--database",
        f"sqlite:///{tmp_path}/a.db",
    ]
    output = subprocess.run(command, env=build_environment(), capture_output=True, text=True).stdout
    assert "mistral answers" in output
    assert "It refuses chat_template_kwargs" in output
    assert '"problem"' not in json.dumps(json.loads(output))
