"""Tests that a run replays only the requests that the relay would give a block."""

import pytest

from tests.support.fake_backend import INSTRUCTION
from tests.support.server import make_messages, make_tickets

TOOL_CALL = {"id": "call_1", "type": "function", "function": {"name": "find", "arguments": "{}"}}
TOOL_TURNS = [
    {"role": "assistant", "content": None, "tool_calls": [TOOL_CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "ok"},
]


def send_stored(task, text):
    return task.sdk.responses.create(
        model="small", instructions=INSTRUCTION, input=text, store=True, top_p=0.1
    ).id


def send_echo(task, text):
    return task.send_chat(text, top_p=0.1, extra_body={"prompt_logprobs": 1}).parse().id


def send_tool_result(task, text):
    return task.send_chat(messages=make_messages(text) + TOOL_TURNS, top_p=0.1).parse().id


@pytest.mark.parametrize(
    ("send_request", "skip_reason"),
    [
        (send_stored, "stored-history"),
        (send_echo, "asks-for-prompt"),
        (send_tool_result, "media-or-tool-results"),
    ],
)
def test_ineligible_request_is_not_replayed_or_borrowed(backend, task, send_request, skip_reason):
    task.send_labelled_requests(make_tickets(25), top_p=0.9)
    task.upload_examples(make_tickets(20, start=100))
    # Most requests are unlabelled, which would start a selection bias check if they were eligible.
    for index, row in enumerate(make_tickets(90, start=200)):
        completion_id = send_request(task, row["input"])
        if index < 6:
            task.send_feedback(completion_id=completion_id, output=row["output"]).raise_for_status()
    task.wait_for_completions(115)
    run = task.run_to_completion()
    assert run["status"] == "promoted"
    assert {call.body["top_p"] for call in backend.evaluation_requests} == {0.9}
    reasons = [row["misfit"] for row in task.list_items("examples") if row["misfit"]]
    assert [skip_reason in reason for reason in reasons] == [True] * 6
    assert any(skip_reason in note for note in run["notes"])


def test_ineligible_request_is_no_negative_case(backend, task):
    backend.respond = lambda body: body["messages"][-1]["content"].split()[-1]
    for _, completion_id, _ in task.send_traffic(make_tickets(40), top_p=0.9):
        task.send_feedback(completion_id=completion_id, score=1).raise_for_status()
    for row in make_tickets(20, start=100):
        completion_id = send_stored(task, row["input"])
        task.send_feedback(completion_id=completion_id, score=0).raise_for_status()
    assert "every training label right" in task.run_to_completion()["reason"]
    assert {call.body["top_p"] for call in backend.evaluation_requests} == {0.9}


def test_upload_borrows_no_end_user_identity(backend, task):
    for index, row in enumerate(make_tickets(25)):
        task.send_chat(row["input"], user=f"user{index}", metadata={"name": "Ann"}, top_p=0.9)
    task.wait_for_completions(25)
    task.update_settings(fair_labels=True)
    task.upload_examples(make_tickets(40, start=100))
    task.run_to_completion()
    field_names = {name for call in backend.evaluation_requests for name in call.body}
    assert field_names == {"model", "messages", "top_p", "max_tokens", "logprobs", "top_logprobs"}
