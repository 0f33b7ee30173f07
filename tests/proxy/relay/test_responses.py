import json

import openai
import pytest
from starlette.responses import JSONResponse

from tests.support.fake_backend import (
    INSTRUCTION,
    convert_to_chat,
    generate_responses_events,
    get_demonstrations,
    make_responses_body,
    make_stream_response,
)
from tests.support.server import make_tickets, make_user_message

TOOLS = [{"type": "function", "name": "track", "parameters": {"why": 1, "order": 2}}]
TOOL_CALL = {"name": "track", "arguments": '{"order":7}'}


def create_response(task, request_input="help on billing", **fields):
    fields = {"model": "small", "instructions": INSTRUCTION, "input": request_input} | fields
    return task.sdk.responses.with_raw_response.create(**fields)


@pytest.mark.parametrize("is_streaming", [False, True])
def test_request_is_tagged_logged_labelled_and_gets_block(backend, task, is_streaming):
    task.create_version(instruction="Be brief.")
    response = create_response(
        task, stream=is_streaming, metadata={"reference_id": "7", "team": "a"}
    )
    response_objects = (
        [e.response for e in response.parse() if hasattr(e, "response")] if is_streaming else []
    )
    response_objects = response_objects or [response.parse()]
    upstream_body = backend.responses_requests[0].body
    assert get_demonstrations(convert_to_chat(upstream_body)) == [("a note on billing", "billing")]
    assert (upstream_body["instructions"], upstream_body["metadata"]) == (
        f"{INSTRUCTION}\n\nBe brief.",
        {"team": "a"},
    )
    id_ = response.headers["x-request-id"]
    assert {(item.id, item.instructions) for item in response_objects} == {(id_, INSTRUCTION)}
    assert task.send_feedback(completion_id=id_, score=1).json()["completion_id"] == id_
    (row,), (example,) = task.wait_for_completions(), task.list_items("examples")
    assert (row["id"], row["status"], row["version"]) == (id_, "completed", 1)
    assert (example["input"], example["output"]) == ("help on billing", "billing")


def test_responses_traffic_alone_produces_promoted_block(backend, task):
    text_config = {"format": {"type": "text"}}
    for row in make_tickets(40):
        id_ = (
            create_response(task, row["input"], max_output_tokens=16, store=False, text=text_config)
            .parse()
            .id
        )
        task.send_feedback(completion_id=id_, output=row["output"]).raise_for_status()
    assert task.run_to_completion()["status"] == "promoted"
    assert set(backend.evaluation_requests[0].body) == {
        "model",
        "messages",
        "max_tokens",
        "response_format",
    }
    task.wait_for_version(1, response_format=text_config["format"])
    assert (
        create_response(task, "new on returns", text=text_config).parse().output_text == "returns"
    )


def test_block_follows_system_items_and_renders_tool_calls_as_items(backend, task):
    task.create_version([{"input": "order 7?", "output": TOOL_CALL}], instruction="Be brief.")
    part = {"type": "input_text", "text": INSTRUCTION}
    input_items = [{"role": "developer", "content": [part]}, make_user_message("order 8?")]
    create_response(task, input_items, instructions=openai.omit, tools=TOOLS)
    upstream_body = backend.responses_requests[0].body
    first_item, *injected_items, last_item = upstream_body["input"]
    assert first_item["content"] == [part, {"type": "input_text", "text": "\n\nBe brief."}]
    item_types = [item.get("role") or item["type"] for item in injected_items]
    assert item_types == ["user", "function_call", "function_call_output", "assistant"]
    assert (last_item, upstream_body["tools"], "instructions" in upstream_body) == (
        input_items[1],
        TOOLS,
        False,
    )


def test_tool_call_is_logged_without_reasoning(backend, task):
    reasoning_item = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "hmm"}]}
    output = [reasoning_item, {"type": "function_call", "call_id": "c"} | TOOL_CALL]
    backend.respond = lambda body: JSONResponse(
        make_responses_body(body, None) | {"output": output}
    )
    create_response(task, tools=TOOLS)
    assert json.loads(task.wait_for_completions()[0]["output"]) == [TOOL_CALL]


def test_stored_history_request_uses_backend_response_ids(server, backend, task):
    first_id = create_response(task).parse().id
    task.create_version()
    response = create_response(task, "and then?", previous_response_id=first_id)
    assert response.headers["x-shotcaller-reason"] == "stored-history"
    upstream_body = backend.responses_requests[-1].body
    assert (upstream_body["input"], upstream_body["previous_response_id"]) == (
        "and then?",
        "resp_own5",
    )
    assert response.parse().previous_response_id == first_id
    assert (
        task.send_feedback(completion_id=response.parse().id, output="a").json()["example"]
        == "none"
    )
    assert server.api.get(f"/v1/responses/{first_id}").json() == {"path": "/v1/responses/resp_own5"}
    assert create_response(task, store=True).headers["x-shotcaller-reason"] == "stored-history"


def test_block_is_skipped_when_it_would_reduce_max_output_tokens(task):
    task.create_version([{"input": "word " * 300, "output": "billing"}])
    response_headers = [
        create_response(task, "word " * 3000, max_output_tokens=n).headers for n in (700, 900)
    ]
    assert [headers.get("x-shotcaller-reason") for headers in response_headers] == [None, "no-room"]


def test_stream_without_final_event_is_an_error(backend, task):
    backend.respond = lambda body: make_stream_response(
        [*generate_responses_events(body, "ok")][:-1]
    )
    with pytest.raises(openai.APIError, match="broke off"):
        list(create_response(task, stream=True).parse())
    assert task.wait_for_completions()[0]["status"] == "incomplete"


def test_backend_id_with_special_characters_and_tool_results_are_preserved(backend, task):
    backend.respond = lambda body: JSONResponse(
        make_responses_body(body, "ok") | {"id": "resp_a.b/=="}
    )
    tool_result = {"type": "function_call_output", "call_id": "c", "output": "ok", "name": None}
    create_response(
        task,
        previous_response_id=create_response(task, [make_user_message("hi"), tool_result])
        .parse()
        .id,
    )
    assert backend.responses_requests[-1].body["previous_response_id"] == "resp_a.b/=="
    assert len(task.wait_for_completions(2)) == 2


def test_response_id_cannot_encode_path_traversal(server, backend):
    path = f"/v1/responses/resp_{'0' * 32}-{b'../../sleep'.hex()}"
    assert server.api.get(path).json() == {"path": path}
