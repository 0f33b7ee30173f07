"""Tests that the relay changes only the block, tags and ID, for any body and any chunking."""

import asyncio
import http.client
import json
import re
import time
from itertools import pairwise

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from starlette.responses import JSONResponse, Response

from store.database import Database
from store.tables import Task as TaskRow
from store.tasks import MAX_TASKS
from tests.support.fake_backend import (
    DONE_EVENT,
    make_chunk_event,
    make_completion,
    make_stream_response,
)
from tests.support.server import (
    CHAT_PATH,
    Server,
    Task,
    get_error_message,
    make_messages,
    wait_until,
)

# JSON stays serialized, so that number literals and key order are compared too.
NUMBERS = st.sampled_from(["0", "-0.0", "1.10", "1E+2", "1e400", "12345678901234567890123"])
texts = st.text(max_size=8) | st.sampled_from(['"id":"chatcmpl-5"', "data: [DONE]\n\n", "\\", "[{"])
json_strings = st.builds(json.dumps, texts, ensure_ascii=st.booleans())


def format_json_object(fields, whitespace=""):
    pairs = (f"{json.dumps(name)}:{whitespace}{value}" for name, value in fields.items())
    return "{" + f",{whitespace}".join(pairs) + "}"


json_values = st.recursive(
    NUMBERS | json_strings | st.sampled_from(["null", "true"]),
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]")
        | st.dictionaries(texts | st.just("id"), inner, max_size=3).map(format_json_object)
    ),
    max_leaves=6,
)
extra_field_sets = st.dictionaries(texts.map("x{}".format), json_values, max_size=3)
separators = st.sampled_from(["", " ", "\n"])
server_test_settings = settings(
    max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


def parse_losslessly(text):
    return json.loads(text, object_pairs_hook=list, parse_float=list, parse_int=list)


def replace_field(text, name, value):
    return [
        (key, value if key == name else original_value)
        for key, original_value in parse_losslessly(text)
    ]


@server_test_settings
@given(extra_field_sets, extra_field_sets, json_strings, separators, st.booleans())
def test_request_changes_only_by_block_injection_and_tag_removal(
    backend, task, top_level_fields, nested_fields, content, whitespace, is_tagged
):
    if not task.list_items("versions"):
        task.create_version([{"input": "shot", "output": "billing"}])
    user_message = format_json_object(
        {"role": '"user"', **nested_fields, "content": content}, whitespace
    )
    fields = {
        **top_level_fields,
        "messages": f"[{user_message}]",
        "metadata": format_json_object(nested_fields | {"k": "1"}),
    }
    tag = {"metadata": format_json_object(nested_fields | {"task_id": f'"{task.name}"', "k": "1"})}
    request_body = format_json_object(fields | tag if is_tagged else fields, whitespace).encode()
    task.api.post(CHAT_PATH, content=request_body).raise_for_status()
    demonstration_turns = (
        '{"role":"user","content":"shot"},{"role":"assistant","content":"billing"}'
    )
    if is_tagged:
        expected = format_json_object(
            fields | {"messages": f"[{demonstration_turns},{user_message}]"}
        )
        assert parse_losslessly(backend.chat_requests[-1].raw_body) == parse_losslessly(expected)
    else:
        assert backend.chat_requests[-1].raw_body == request_body


def parse_sse_events(text):
    for lines in re.sub(r"\r\n?", "\n", text).split("\n\n"):
        data = [line[5:] for line in lines.split("\n") if line.startswith("data:")]
        yield [line for line in lines.split("\n") if line[:5] != "data:"], "\n".join(data).strip()


@server_test_settings
@given(
    st.lists(st.tuples(json_strings, extra_field_sets), min_size=1, max_size=4),
    separators,
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.lists(st.floats(0, 1), max_size=8),
    st.booleans(),
)
def test_stream_changes_only_in_id(
    backend, task, deltas, whitespace, line_ending, split_fractions, is_tagged
):
    def format_chunk(content, extra_fields):
        choices = f'[{{"delta":{{"content":{content}}},"finish_reason":"stop"}}]'
        data = format_json_object(
            {**extra_fields, "id": '"chatcmpl-5"', "choices": choices}, whitespace
        )
        return ": ping\nid: 1\ndata: " + data.replace("\n", "\ndata: ") + "\n\n"

    stream_bytes = "".join(format_chunk(*delta) for delta in deltas).encode() + DONE_EVENT
    stream_bytes = stream_bytes.replace(b"\n", line_ending.encode())

    async def generate_chunks():
        for start, end in pairwise(
            round(fraction * len(stream_bytes)) for fraction in sorted([0, *split_fractions, 1])
        ):
            yield stream_bytes[start:end]
            await asyncio.sleep(0.001)

    backend.respond = lambda body: make_stream_response(generate_chunks())
    headers = {"x-task-id": task.name} if is_tagged else {}
    response = task.api.post(
        CHAT_PATH, json={"messages": make_messages("hi"), "stream": True}, headers=headers
    )
    if not is_tagged:
        assert response.content == stream_bytes
        return
    id_ = response.headers["x-request-id"]
    event_pairs = zip(
        parse_sse_events(stream_bytes.decode()),
        parse_sse_events(response.content.decode()),
        strict=True,
    )
    for (lines, data), (relayed_lines, relayed_data) in event_pairs:
        assert relayed_lines == lines
        assert (
            parse_losslessly(relayed_data) == replace_field(data, "id", id_)
            if "{" in data
            else relayed_data == data
        )
    task.send_feedback(completion_id=id_, score=0).raise_for_status()
    assert task.wait_for_completions()[0]["output"] == "".join(
        json.loads(content) for content, _ in deltas
    )


@server_test_settings
@given(extra_field_sets, separators)
def test_non_streaming_response_changes_only_in_id(backend, task, extra_fields, whitespace):
    response_body = format_json_object(
        {**extra_fields, "id": "null", "choices": '[{"message":{"content":"a"}}]'}, whitespace
    )
    backend.respond = lambda body: Response(response_body, media_type="application/json")
    response = task.send_chat()
    assert parse_losslessly(response.text) == replace_field(
        response_body, "id", response.headers["x-request-id"]
    )


def test_response_with_non_finite_number_gets_proxy_id(backend, task):
    response_body = json.dumps(make_completion({"content": "a"}) | {"logprob": float("-inf")})
    backend.respond = lambda body: Response(response_body, media_type="application/json")
    response = task.send_chat()
    assert json.loads(response.text) == json.loads(response_body) | {
        "id": response.headers["x-request-id"]
    }


@pytest.mark.parametrize(
    "transfer_mode", ["chunked", "expect-continue", "upgrade", "byte order mark"]
)
def test_request_body_is_accepted_in_each_transfer_mode(server, task, transfer_mode):
    body, headers = (
        json.dumps({"messages": make_messages("thé")}).encode(),
        {"x-task-id": task.name},
    )
    upgrade = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": ""}
    headers |= {"expect-continue": {"expect": "100-continue"}, "upgrade": upgrade}.get(
        transfer_mode, {}
    )
    body = {"chunked": iter([body[:9], body[9:]]), "byte order mark": b"\xef\xbb\xbf" + body}.get(
        transfer_mode, body
    )
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)
    connection.request("POST", CHAT_PATH, body, headers)
    assert connection.getresponse().status == 200
    connection.close()
    assert task.wait_for_completions()[0]["input"] == "thé"


@pytest.mark.parametrize("route", ["completions", "embeddings", "audio/transcriptions"])
def test_other_routes_preserve_body_query_and_headers(backend, task, route):
    headers = {b"x-title": "café".encode(), b"content-type": b"multipart/form-data; boundary=a"}
    task.api.post(f"/tasks/{task.name}/v1/{route}?a=%2F+b", content=b"\xff[", headers=headers)
    call = backend.requests[-1]
    assert (call.path, call.raw_body, backend.last_request.url.query) == (
        f"/v1/{route}",
        b"\xff[",
        "a=%2F+b",
    )
    assert all(call.headers[k.decode()].encode("latin-1") == v for k, v in headers.items())


def test_redirect_is_not_followed_and_cookie_is_not_stored(backend, task):
    headers = {"location": f"{backend.url}/sleep", "set-cookie": "a=1"}
    backend.respond = lambda body: JSONResponse({}, 307, headers)
    responses = [task.api.post(CHAT_PATH, json={"messages": []}) for _ in range(2)]
    task.api.cookies.clear()
    assert [response.headers["location"] for response in responses] == [headers["location"]] * 2
    assert [(call.path, "cookie" in call.headers) for call in backend.requests] == [
        (CHAT_PATH, False)
    ] * 2


def test_prompt_logprobs_request_skips_block(task):
    task.create_version()
    responses = [task.send_chat(extra_body={"prompt_logprobs": value}) for value in (0, None)]
    assert [response.headers.get("x-shotcaller-reason") for response in responses] == [
        "asks-for-prompt",
        None,
    ]


def test_slow_client_applies_backpressure_and_disconnect_stops_backend(backend, task):
    written_chunks = []

    async def generate_chunks():
        while len(written_chunks) < 2000:
            written_chunks.append(None)
            yield make_chunk_event({"content": "x" * 100_000})
            await asyncio.sleep(0)

    def has_stalled():
        initial_count = len(written_chunks)
        time.sleep(0.5)
        return len(written_chunks) == initial_count

    backend.respond = lambda body: make_stream_response(generate_chunks())
    with task.send_chat(stream=True).parse():
        wait_until(has_stalled)
        assert len(written_chunks) < 500
    assert task.wait_for_completions()[0]["status"] == "incomplete"
    wait_until(has_stalled)
    assert len(written_chunks) < 2000


def test_requests_are_relayed_beyond_max_tasks(tmp_path, backend):
    with Server(tmp_path, "--backend", backend.url, "--no-worker") as server:
        with Database(server.database_url).write() as session:
            session.add_all(TaskRow(id=f"t{number}") for number in range(MAX_TASKS))
        existing_task, excess_task = Task(server, "t1"), Task(server, "extra")
        existing_task.update_settings()
        assert excess_task.send_chat().headers["x-shotcaller-reason"] == "too-many-tasks"
        assert "10,000 tasks" in get_error_message(server.api.patch(excess_task.path, json={}), 409)
        existing_task.send_chat()
        assert (
            len(existing_task.wait_for_completions()),
            excess_task.list_items("completions"),
        ) == (1, [])
