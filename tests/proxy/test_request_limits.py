import asyncio
import http.client
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from starlette.responses import Response

from tests.support.fake_backend import make_chunk_event, make_stream_response
from tests.support.server import (
    CHAT_PATH,
    Server,
    Task,
    get_error_message,
    make_messages,
    make_user_message,
    wait_until,
)

MIB = 1 << 20
MANY_OBJECTS = "[" + "{}," * 300_000 + "{}]"
WIDE_OBJECT = json.dumps(dict.fromkeys(range(50_001), -100))


def create_relay(tmp_path, backend, constants, **settings):
    flags = "--backend", backend.url, "--no-worker"
    return Server(tmp_path, *flags, constants=constants, **settings)


def make_chat_body(text):
    return {"model": "small", "messages": make_messages(text)}


@pytest.mark.parametrize(
    ("route", "body", "expected_limit"),
    [
        ("chat/completions", f'{{"messages": {MANY_OBJECTS}}}', "200,000 values"),
        ("chat/completions", f'{{"a": NaN, "tools": {MANY_OBJECTS}}}', "200,000 values"),
        ("chat/completions", json.dumps(dict.fromkeys(range(300_000))), "200,000 values"),
        ("responses", f'{{"input": [{{"content": {MANY_OBJECTS}}}]}}', "200,000 values"),
        ("chat/completions", json.dumps({"messages": [make_user_message("")] * 20_001}), "20,000"),
        ("responses", json.dumps({"input": [make_user_message("")] * 20_001}), "20,000"),
        ("chat/completions", WIDE_OBJECT, "50,000 members"),
        ("chat/completions", WIDE_OBJECT[:-1], "50,000 members"),
        ("responses", f'{{"logit_bias": {WIDE_OBJECT}, "metadata": {WIDE_OBJECT}}}', "50,000 mem"),
    ],
    ids=range(9),
)
def test_inference_request_over_a_limit_is_refused(backend, task, route, body, expected_limit):
    response = task.api.post(f"/tasks/{task.name}/v1/{route}", content=body)
    assert expected_limit in get_error_message(response, 413)
    assert backend.chat_requests + backend.responses_requests == []


def test_request_at_the_message_limit_gets_its_block(backend, task):
    task.create_version()
    body = {"model": "small", "messages": [make_user_message("")] * 20_000}
    response = task.api.post(CHAT_PATH, json=body, headers={"x-task-id": task.name})
    assert response.headers["x-shotcaller-version"] == "1"


def test_logit_bias_is_exempt_from_the_member_limit(backend, task):
    task.create_version()
    response = task.send_chat(logit_bias=json.loads(WIDE_OBJECT))
    assert response.headers["x-shotcaller-version"] == "1"
    assert json.loads(backend.chat_requests[-1].raw_body)["logit_bias"] == json.loads(WIDE_OBJECT)


def test_large_body_loses_only_its_tags(backend, task):
    body = make_chat_body("".join(f"{number}é" for number in range(300_000)))
    metadata = {"team": "a"}
    task.api.post(CHAT_PATH, json=body | {"metadata": metadata | {"task_id": task.name}})
    assert json.loads(backend.chat_requests[-1].raw_body) == body | {"metadata": metadata}
    assert len(task.wait_for_completions()) == 1


def test_large_body_must_be_strict_json(server):
    body = json.dumps(make_chat_body("a" * 9 * MIB) | {"temperature": float("nan")})
    assert "8 MiB" in get_error_message(server.api.post(CHAT_PATH, content=body), 400)


def test_large_text_is_relayed_unchanged_and_large_media_is_also_logged(backend, task):
    task.create_version()
    image = [{"type": "image_url", "image_url": {"url": "a" * 9 * MIB}}]
    for content, reason in (
        ("a" * 9 * MIB, "unreadable-request"),
        (image, "media-or-tool-results"),
    ):
        body = json.dumps(make_chat_body(content)).encode()
        response = task.api.post(CHAT_PATH, content=body, headers={"x-task-id": task.name})
        assert response.headers["x-shotcaller-reason"] == reason
        assert backend.chat_requests[-1].raw_body == body
    assert [row["id"] for row in task.wait_for_completions()] == [response.json()["id"]]


def test_response_too_large_to_buffer_is_streamed(backend, server):
    content = b"0123456789abcdef" * (66 * MIB // 16)
    backend.respond = lambda body: Response(content)
    response = server.api.post(CHAT_PATH, json=make_chat_body("hi"))
    assert response.headers["transfer-encoding"] == "chunked"
    assert (response.status_code, response.content == content) == (200, True)


@pytest.mark.parametrize(
    ("method", "route"),
    [
        *(("POST", route) for route in ("/v1/feedback", "{}/versions", "{}/runs", "{}/try")),
        *(("PATCH", "{}"), ("PATCH", "{}/examples/1"), ("PUT", "{}/active")),
    ],
)
def test_management_body_over_a_limit_is_refused(task, method, route):
    for value, expected_limit in ((MANY_OBJECTS, "50,000 values"), (f'"{"a" * 9 * MIB}"', "8 MiB")):
        response = task.api.request(method, route.format(task.path), content=f'{{"a": {value}}}')
        assert expected_limit in get_error_message(response, 413)


def test_feedback_batch_over_a_limit_is_refused(task):
    def send_batch(items, status):
        return get_error_message(task.api.post("/v1/feedback", json=items), status)

    item = {"completion_id": "none", "score": 1}
    assert "500,000 values" in send_batch([{}] * 300_000, 413)
    assert "10000 items" in send_batch([item] * 10_001, 400)
    assert "body[1].output: must have at most 2,000,000" in send_batch(
        [item, item | {"output": "a" * 2_000_001}], 400
    )


@pytest.mark.parametrize(
    ("path", "expected_limit"), [("/console/sign-in", "64 KiB"), ("/console/tasks", "4 MiB")]
)
def test_oversized_console_form_is_refused(server, path, expected_limit):
    response = server.api.post(path, data={"name": "a" * 5 * MIB})
    assert (response.status_code, expected_limit in response.text) == (413, True)


@pytest.mark.parametrize(
    "headers", [{f"x-{index}": "1" for index in range(101)}, {"x-long": "a" * 20_000}]
)
def test_header_limits_are_named_in_openai_format(server, headers):
    message = get_error_message(server.api.get("/v1/models", headers=headers), 431)
    assert "100 headers, 16 kB" in message


def test_malformed_http_gets_an_error_in_openai_format(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"GET /v1/models HTTP/1.1\r\nno colon\r\n\r\n")
        response = http.client.HTTPResponse(connection)
        response.begin()
        assert response.status == 400
        assert "not valid HTTP" in json.load(response)["error"]["message"]


def test_full_body_budget_delays_only_bodies_of_its_size_class(tmp_path, backend):
    may_respond, large_body = threading.Event(), make_chat_body("a" * 5 * MIB)

    async def hold_large_requests(body):
        while body == large_body and not may_respond.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        return "done"

    backend.respond = hold_large_requests
    constants = {"proxy.body_budget:_WAIT_TIMEOUT_SECONDS": 1}
    with (
        create_relay(tmp_path, backend, constants, server__max_in_flight_mib=1) as server,
        ThreadPoolExecutor() as executor,
    ):
        held_response = executor.submit(server.api.post, CHAT_PATH, json=large_body)
        wait_until(lambda: backend.chat_requests)
        refused_response = server.api.post(CHAT_PATH, json=large_body)
        regular_response = server.api.post(CHAT_PATH, json=make_chat_body("a" * MIB))
        may_respond.set()
        assert "server.max_in_flight_mib" in get_error_message(refused_response, 503)
        assert refused_response.headers["retry-after"] == "1"
        assert regular_response.status_code == held_response.result().status_code == 200
        assert server.api.post(CHAT_PATH, json=large_body).status_code == 200


def test_stalled_body_reserves_only_received_bytes_and_times_out(tmp_path, backend):
    constants = {
        "proxy.asgi:_READ_TIMEOUT_SECONDS": 3,
        "proxy.body_budget:_WAIT_TIMEOUT_SECONDS": 0,
    }
    with create_relay(tmp_path, backend, constants) as server:
        connections = [http.client.HTTPConnection("127.0.0.1", server.port) for _ in range(8)]
        for connection in connections:
            connection.request("POST", CHAT_PATH, b" " * MIB, {"content-length": str(63 * MIB)})
        assert server.api.post(CHAT_PATH, json=make_chat_body("a" * 5 * MIB)).status_code == 200
        for connection in connections:
            assert connection.getresponse().status == 408
            connection.close()


def test_drain_timeout_ends_open_requests_with_errors(tmp_path, backend):
    async def generate_events():
        yield make_chunk_event({"content": "a"})
        await asyncio.sleep(60)

    async def respond_slowly(body):
        if not body.get("stream"):
            await asyncio.sleep(60)
        return make_stream_response(generate_events())

    backend.respond = respond_slowly
    constants = {"shotcaller.supervisor:_GRACEFUL_SHUTDOWN_SECONDS": 0.5}
    with (
        create_relay(tmp_path, backend, constants) as server,
        ThreadPoolExecutor() as executor,
    ):
        task = Task(server, "drained")
        task.create_version()
        stream = task.send_chat(stream=True).parse()
        responses = [
            executor.submit(server.api.post, CHAT_PATH, json=make_chat_body("hi")),
            executor.submit(server.api.post, f"{task.path}/try", json={"input": "hi"}),
        ]
        wait_until(lambda: len(backend.chat_requests) == 3)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        for response in responses:
            assert "shutting down" in get_error_message(response.result(), 503)
        server.process.wait()
    assert "Traceback" not in server.log_path.read_text()
