import asyncio
import http.client
import json
import threading
from contextlib import closing

import openai
import pytest
from starlette.responses import JSONResponse

from tests.support.fake_backend import (
    INSTRUCTION,
    FakeBackend,
    get_demonstrations,
    make_completion,
    make_error_response,
)
from tests.support.server import (
    CHAT_PATH,
    Server,
    Task,
    get_error_message,
    make_messages,
    make_user_message,
    wait_until,
)


def test_untagged_request_and_response_are_relayed_unchanged(server, backend):
    request_body = (
        b'{ "model":"small", "x": 1.10, "messages": [{"role":"user","content":"\\u00e9"}] }'
    )
    response = server.api.post(CHAT_PATH, content=request_body)
    assert backend.chat_requests[0].raw_body == request_body
    assert response.json()["id"] == "chatcmpl-5"
    assert "x-shotcaller-version" not in response.headers


@pytest.mark.parametrize("is_streaming", [False, True])
@pytest.mark.parametrize("tag_source", ["header", "metadata", "url"])
def test_each_tag_source_logs_request_and_injects_block(
    server, backend, task, tag_source, is_streaming
):
    task.create_version()
    sdk, tag = {
        "header": (server.create_sdk_client(default_headers={"X-Task-Id": task.name}), {}),
        "metadata": (server.create_sdk_client(), {"metadata": {"task_id": task.name}}),
        "url": (task.sdk, {}),
    }[tag_source]
    response = sdk.chat.completions.with_raw_response.create(
        model="small", messages=make_messages("help on billing"), stream=is_streaming, **tag
    )
    ids = {chunk.id for chunk in response.parse()} if is_streaming else {response.parse().id}

    assert ids == {response.headers["x-request-id"]} != {"chatcmpl-5"}
    assert response.headers["x-shotcaller-version"] == "1"
    (call,) = backend.chat_requests
    assert get_demonstrations(call.body) == [("a note on billing", "billing")]
    assert task.name not in f"{call.raw_body} {call.headers}"
    (row,) = task.wait_for_completions()
    assert (row["id"], row["output"], row["version"]) == (*ids, "billing", 1)
    assert (row["status"], row["input"]) == ("completed", "help on billing")


def test_only_messages_and_tags_are_modified(backend, task):
    task.create_version()
    preserved_fields = '"response_format":{"why":1,"label":2.50,"confidence":1e400},"new_knob":[1]'
    metadata = {"task_id": task.name, "reference_id": "7", "team": "a"}
    body = (
        json.dumps({"messages": make_messages("hi"), "metadata": metadata})[:-1]
        + f",{preserved_fields}}}"
    )
    task.api.post(CHAT_PATH, content=body).raise_for_status()
    assert preserved_fields.encode() in backend.chat_requests[0].raw_body
    assert backend.chat_requests[0].body["metadata"] == {"team": "a"}


def test_completion_ids_are_unique_when_backend_repeats_id(task):
    ids = {task.send_chat(extra_headers={"x-request-id": "same"}).parse().id for _ in range(5)}
    assert {row["id"] for row in task.wait_for_completions(5)} == ids
    assert len(ids) == 5


def test_models_are_listed_under_both_base_urls(server, task):
    assert (
        server.create_sdk_client().models.list().data[0].id
        == task.sdk.models.list().data[0].id
        == "small"
    )


@pytest.mark.parametrize(
    "path", ["/v1/load_lora_adapter", "/sleep", "/tokenize", "/v1/models/%2e%2e/%2e%2e/slots"]
)
def test_administrative_routes_are_not_relayed(server, backend, path):
    for method in ("GET", "POST"):
        assert "no route" in get_error_message(server.api.request(method, path), 404)
    assert backend.requests == []


def test_version_header_bypasses_or_pins_version(backend, task):
    task.create_version([{"input": "first", "output": "1"}])
    task.create_version([{"input": "second", "output": "2"}])

    def request_version(version):
        headers = task.send_chat(extra_headers={"X-Shotcaller-Version": version}).headers
        return get_demonstrations(backend.chat_requests[-1].body), headers.get(
            "x-shotcaller-reason"
        )

    assert request_version("none") == ([], "bypassed")
    assert request_version("1") == ([("first", "1")], None)
    assert request_version("9") == ([], "unknown-version")
    with pytest.raises(openai.BadRequestError, match="X-Shotcaller-Version"):
        request_version("latest")


def test_demonstrations_are_inlined_for_multi_turn_conversation(backend, task):
    task.create_version(instruction="Be brief.")
    history = [
        *make_messages("hi"),
        {"role": "assistant", "content": "hello"},
        make_user_message("bye"),
    ]
    task.send_chat(messages=history)
    system, *turns = backend.chat_requests[0].body["messages"]
    assert turns == history[1:]
    assert system["content"].startswith(f"{INSTRUCTION}\n\nBe brief.")
    assert "a note on billing" in system["content"]


def test_block_is_skipped_when_it_would_reduce_max_tokens(backend, task):
    task.create_version([{"input": "word " * 300, "output": "billing"}])
    assert task.send_chat("word " * 3000, max_tokens=700).headers["x-shotcaller-version"] == "1"
    response = task.send_chat("word " * 3000, max_tokens=900)
    assert response.headers["x-shotcaller-reason"] == "no-room"
    assert (
        get_demonstrations(backend.chat_requests[-1].body),
        backend.chat_requests[-1].body["max_tokens"],
    ) == (
        [],
        900,
    )


def test_request_rejected_with_block_is_retried_without_it(backend, task):
    task.create_version()
    backend.respond = lambda body: (
        make_error_response(400, "roles must alternate") if get_demonstrations(body) else "fine"
    )
    response = task.send_chat()
    assert response.headers["x-shotcaller-reason"] == "refused-by-backend"
    assert task.wait_for_completions()[0]["version"] is None


@pytest.mark.parametrize("is_streaming", [False, True])
def test_backend_error_is_relayed_unchanged(backend, task, is_streaming):
    task.create_version()
    backend.respond = lambda body: make_error_response(400, "top_p must be at most 1")
    with pytest.raises(openai.BadRequestError) as raised:
        task.send_chat(top_p=7, stream=is_streaming)
    assert raised.value.body == {"message": "top_p must be at most 1", "code": 400}
    assert [len(get_demonstrations(sent.body)) for sent in backend.chat_requests] == [1, 0]
    assert task.wait_for_completions()[0]["status"] == "failed"


def test_image_request_is_relayed_without_block_and_not_stored(server, task):
    task.create_version()
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,PIXELS"}}
    response = task.send_chat(
        messages=[make_user_message([image, {"type": "text", "text": "what is it?"}])]
    )
    assert response.headers["x-shotcaller-reason"] == "media-or-tool-results"
    assert (
        task.send_feedback(completion_id=response.parse().id, output="a cat").json()["example"]
        == "none"
    )
    assert not any(
        b"PIXELS" in file.read_bytes() for file in server.database_path.parent.glob("*.db*")
    )


def test_reasoning_is_relayed_but_not_logged(backend, task):
    message = {"role": "assistant", "content": "billing", "reasoning": "hmm"}
    backend.respond = lambda body: JSONResponse(make_completion(message))
    assert task.send_chat().parse().choices[0].message.reasoning == "hmm"
    assert task.wait_for_completions()[0]["output"] == "billing"


def test_lone_surrogate_is_relayed_unchanged(backend, task):
    body = json.dumps({"model": "small", "messages": make_messages("cut \ud83d")}).encode()
    response = task.api.post(CHAT_PATH, content=body, headers={"x-task-id": task.name})
    assert response.headers["x-shotcaller-reason"] == "unreadable-request"
    assert (response.status_code, backend.chat_requests[0].raw_body) == (200, body)


@pytest.mark.parametrize(
    ("body", "headers", "expected_message"),
    [
        (b'{"messages": [', {}, "JSON"),
        (b"", {}, "JSON"),
        (b"[]", {}, "JSON object"),
        (b'{"a":' + b"[" * 100_000, {}, "nested over 256"),
        (b"{}", {"x-task-id": "-bad"}, "task id"),
        (b"{}", {"x-task-id": "x" * 65}, "task id"),
        (b'{"metadata": {"task_id": ["a"]}}', {}, "task_id"),
        (b'{"metadata": {"task_id": "a"}}', {"x-task-id": "b"}, "more than one"),
        (b"{}", {"x-task-id": "a", "x-reference-id": "r" * 600}, "reference"),
    ],
    ids=range(9),
)
def test_invalid_request_returns_400_with_cause(server, backend, body, headers, expected_message):
    assert expected_message in get_error_message(
        server.api.post(CHAT_PATH, content=body, headers=headers), 400
    )
    assert backend.requests == []


def test_oversized_body_returns_413(server, backend):
    assert "64 MiB" in get_error_message(server.api.post(CHAT_PATH, content=b" " * (65 << 20)), 413)


@pytest.mark.parametrize("is_streaming", [False, True])
def test_client_disconnect_closes_backend_connection(server, backend, task, is_streaming):
    disconnected = threading.Event()

    async def wait_for_disconnect(body):
        while not await backend.last_request.is_disconnected():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        disconnected.set()
        return "late"

    backend.respond = wait_for_disconnect
    body = {"model": "small", "messages": make_messages("hello"), "stream": is_streaming}
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("POST", f"/tasks/{task.name}{CHAT_PATH}", json.dumps(body))
        wait_until(lambda: backend.chat_requests)
    assert disconnected.wait(30)
    assert task.wait_for_completions()[0]["status"] == "incomplete"


def test_unreachable_backend_returns_502_and_fails_run(tmp_path):
    with FakeBackend() as stopped_backend:
        pass
    with Server(tmp_path, "--backend", stopped_backend.url) as server:
        task = Task(server, "orphan")
        for is_streaming in (False, True):
            with pytest.raises(openai.InternalServerError) as raised:
                task.send_chat(stream=is_streaming)
            assert "backend" in get_error_message(raised.value.response, 502)
        task.update_settings(instruction=INSTRUCTION)
        task.update_settings(model="small")
        task.upload_examples([{"input": f"text {n}", "output": "billing"} for n in range(40)])
        run = task.run_to_completion()
    assert run["status"] == "failed"
    assert f"backend at {stopped_backend.url} did not answer" in run["reason"]


def test_task_tag_is_removed_from_json_with_lone_surrogate(backend, task):
    request_body = {"messages": make_messages("cut \ud83d")}
    response = task.api.post(
        CHAT_PATH, content=json.dumps(request_body | {"metadata": {"task_id": task.name}})
    )
    assert response.headers["x-shotcaller-reason"] == "unreadable-request"
    assert backend.chat_requests[0].body == request_body


def test_non_ascii_header_bytes_do_not_fail_request(server, backend):
    backend.respond = lambda body: JSONResponse({}, headers={"x-theirs": "caf\xe9"})
    response = server.api.post(CHAT_PATH, json={"messages": []}, headers={b"x-ours": b"caf\xe9"})
    assert response.status_code == 200


def test_api_lists_completion_as_soon_as_it_is_answered(tmp_path, backend):
    constants = {"proxy.api.dependencies:_LOG_WAIT_SECONDS": 60}
    with Server(tmp_path, "--backend", backend.url, "--no-worker", constants=constants) as server:
        task = Task(server, "listed")
        for count in range(1, 6):
            task.send_chat(f"request {count}")
            assert len(task.list_items("completions")) == count
