"""Tests that generated demonstrations match the output format of the task."""

import itertools
import json

import jsonschema
import pytest
from starlette.responses import JSONResponse

from tests.support.fake_backend import (
    INSTRUCTION,
    answer_from_examples,
    get_demonstrations,
    is_generator_request,
    make_completion,
    make_error_response,
)
from tests.support.server import make_messages, make_tickets, make_user_message

ORDER_SCHEMA = {
    "type": "object",
    "properties": {"item": {"type": "string"}, "count": {"type": "integer"}},
    "required": ["item", "count"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "order", "parameters": ORDER_SCHEMA}}]
ORDER_ROWS = [
    {"input": f"secret{n}", "output": {"item": f"secret{n}", "count": 1}} for n in range(40)
]


def is_from_generator(body):
    return "chat_template_kwargs" in body


def make_unreliable_generator():
    """Return a generator responder whose every second output violates ORDER_SCHEMA."""
    call_counter = itertools.count()

    def generate_example(body):
        if is_generator_request(body):
            return answer_from_examples(body)
        return json.dumps(
            {"item": "pen", "count": "two" if next(call_counter) % 2 else 2}, indent=2
        )

    return generate_example


def make_extraction_responder():
    generate_example = make_unreliable_generator()

    def respond(body):
        if is_from_generator(body):
            return generate_example(body)
        item = body["messages"][-1]["content"]
        return json.dumps({"item": item, "count": 1}) if get_demonstrations(body) else "{}"

    return respond


@pytest.mark.parametrize(
    "response_format",
    [
        {"type": "json_schema", "json_schema": {"name": "o", "schema": ORDER_SCHEMA}},
        {"type": "json_object"},
        None,
    ],
    ids=["json-schema", "json-object", "no-format"],
)
def test_generated_json_matches_schema_or_label_keys(backend, task, response_format):
    backend.respond = make_extraction_responder()
    task.send_labelled_requests(
        ORDER_ROWS, **({"response_format": response_format} if response_format else {})
    )
    run = task.run_to_completion()
    assert (run["status"], run["evidence"]["scorer"]) == ("promoted", "json-fields")
    for example in task.list_items("versions")[0]["examples"]:
        jsonschema.validate(json.loads(example["output"]), ORDER_SCHEMA)
    generator_requests = [call for call in backend.chat_requests if is_from_generator(call.body)]
    assert generator_requests[-1].body["response_format"]["json_schema"]["schema"] == ORDER_SCHEMA
    assert not any(b"secret" in call.raw_body for call in generator_requests)


def test_json_keys_containing_user_text_are_not_sent_to_generator(backend, task):
    backend.respond = make_extraction_responder()
    task.send_labelled_requests(
        [{"input": f"text {n}", "output": {"item": "a", f"secret{n}": 1}} for n in range(40)]
    )
    task.run_to_completion()
    generator_bodies = [
        call.raw_body for call in backend.chat_requests if is_from_generator(call.body)
    ]
    assert b"that gives: item" in generator_bodies[0]
    assert not any(b"secret" in raw_body for raw_body in generator_bodies)


def matches_strict_chat_template(turns):
    """Check Mistral's rules: each tool call has a result, and all other roles alternate."""
    call_ids = [call["id"] for turn in turns for call in turn.get("tool_calls", [])]
    result_ids = [turn["tool_call_id"] for turn in turns if turn["role"] == "tool"]
    roles = [turn["role"] for turn in turns if turn["role"] != "tool" and "tool_calls" not in turn]
    return (
        call_ids == result_ids == list(dict.fromkeys(call_ids))
        and all(len(id_) == 9 and id_.isalnum() for id_ in call_ids)
        and roles == ["user", "assistant"] * (len(roles) // 2) + ["user"]
    )


def test_tool_demonstrations_are_valid_tool_calls(backend, task):
    generate_example = make_unreliable_generator()

    def respond_with_tool_call(body):
        if is_from_generator(body):
            return generate_example(body)
        turns = body["messages"][1:]
        if not matches_strict_chat_template(turns):
            return make_error_response(400, "bad sequence")
        if len(turns) == 1:
            return "I cannot order."
        arguments = json.dumps({"item": turns[-1]["content"], "count": 1})
        call = {
            "id": "c",
            "type": "function",
            "function": {"name": "order", "arguments": arguments},
        }
        return JSONResponse(make_completion({"role": "assistant", "tool_calls": [call]}))

    backend.respond = respond_with_tool_call
    rows = [row | {"output": {"name": "order", "arguments": row["output"]}} for row in ORDER_ROWS]
    task.send_labelled_requests(rows, tools=TOOLS)
    run = task.run_to_completion()
    assert (run["score"], run["evidence"]["scorer"]) == (1, "tool-call")
    task.wait_for_version(1, tools=TOOLS)
    tool_calls = [
        c for turn in backend.chat_requests[-1].body["messages"] for c in turn.get("tool_calls", [])
    ]
    assert tool_calls
    for call in tool_calls:
        jsonschema.validate(json.loads(call["function"]["arguments"]), ORDER_SCHEMA)


def test_generated_solutions_include_final_number(backend, task):
    call_counter = itertools.count()

    def solve_problem(body):
        if is_generator_request(body):
            return answer_from_examples(body)
        if is_from_generator(body):
            return "It is hard to say." if next(call_counter) % 2 else "Add them.\nFinal answer: 3"
        number = body["messages"][-1]["content"].split()[-1]
        return (
            f"Final answer: {number}" if get_demonstrations(body) else f"Maybe {number}, maybe not."
        )

    backend.respond = solve_problem
    task.send_labelled_requests(
        [{"input": f"sum {n}", "output": f"So.\nFinal answer: {n}"} for n in range(40)]
    )
    assert task.run_to_completion()["score"] == 1
    outputs = {example["output"] for example in task.list_items("versions")[0]["examples"]}
    assert outputs == {"Add them.\nFinal answer: 3"}


def test_multi_part_conversations_are_evaluated_as_served(backend, task):
    def make_parts(text):
        return [{"type": "text", "text": text}]

    def make_conversation(row):
        history = [
            make_user_message(make_parts(f"hello {row['input'][:8]}")),
            {"role": "assistant", "content": "Yes?"},
        ]
        return [
            {"role": "system", "content": make_parts(INSTRUCTION)},
            *history,
            make_user_message(make_parts(row["input"])),
        ]

    def respond_from_inline_block(body):
        system, last_content = (str(body["messages"][index]["content"]) for index in (0, -1))
        teams = [
            team for team in ("billing", "shipping", "returns") if f"on {team}" in last_content
        ]
        return (
            answer_from_examples(body)
            if is_from_generator(body) or f"Output: {teams[0]}" not in system
            else teams[0]
        )

    backend.respond = respond_from_inline_block
    for row in make_tickets(40):
        task.send_labelled_requests([row], messages=make_conversation(row))
    assert task.run_to_completion()["score"] == 1
    messages = make_conversation(make_tickets(1, start=99)[0])
    task.wait_for_version(1, messages=messages)
    assert backend.chat_requests[-1].body["messages"][1:] == messages[1:]


@pytest.mark.parametrize("style", ["reasoning", "tags"])
def test_reasoning_model_gets_more_tokens_and_is_scored_on_final_output(backend, task, style):
    def respond_with_reasoning(body):
        has_enough_tokens = body["max_tokens"] > 500
        output, finish_reason = (
            (answer_from_examples(body), "stop") if has_enough_tokens else (None, "length")
        )
        message = {"role": "assistant", "reasoning": "hmm", "content": output}
        if style == "tags":
            suffix = f"</think>\n{output}" if has_enough_tokens else ""
            message = {"role": "assistant", "content": f"<think>hmm{suffix}"}
        return JSONResponse(make_completion(message, finish_reason=finish_reason))

    backend.respond = respond_with_reasoning
    task.update_settings(instruction=INSTRUCTION)
    task.upload_examples(
        [
            {"messages": make_messages(row["input"], None), "output": row["output"]}
            for row in make_tickets(40)
        ]
    )
    assert task.run_to_completion()["score"] == 1
    assert "hmm" not in json.dumps(task.list_items("versions"))


@pytest.mark.parametrize(
    ("input_template", "label_template"),
    [
        ("note {n} from {who}@example.org", '{{"email": "{who}@example.org"}}'),
        ("note {n} from {who}", "Reply to {who}"),
        ("第{n}号是{who}的退款", "{who}"),
    ],
)
def test_label_containing_recurring_user_name_is_not_treated_as_class(
    backend, task, input_template, label_template
):
    names = (
        ["王小明", "李大力", "张三丰"] if "号" in input_template else ["alba", "bruno", "chiara"]
    )
    values = [{"n": n, "who": names[n % 3]} for n in range(60)]
    task.send_labelled_requests(
        [
            {"input": input_template.format(**v), "output": label_template.format(**v)}
            for v in values
        ]
    )
    task.run_to_completion()
    generator_text = " ".join(
        str(call.body) for call in backend.chat_requests if is_from_generator(call.body)
    )
    assert generator_text
    assert not any(name in generator_text for name in names)


def test_uploaded_tools_are_kept_and_tool_call_in_plain_text_scores_zero(backend, task):
    generate_example = make_unreliable_generator()

    def respond_with_call_as_text(body):
        arguments = {"item": body["messages"][-1]["content"], "count": 1}
        call_text = json.dumps({"name": "order", "arguments": arguments})
        return generate_example(body) if is_from_generator(body) else call_text

    backend.respond = respond_with_call_as_text
    task.update_settings(instruction=INSTRUCTION)
    calls = [{"name": "order", "arguments": row["output"]} for row in ORDER_ROWS]
    task.upload_examples(
        [
            row | {"output": call, "tools": TOOLS}
            for row, call in zip(ORDER_ROWS, calls, strict=True)
        ]
    )
    run = task.run_to_completion()
    assert (run["status"], run["baseline_score"], run["score"]) == ("rejected", 0, 0)


def test_block_is_promoted_when_backend_rejects_system_role(backend, task):
    def reject_system_role(body):
        has_system = body["messages"][0]["role"] == "system"
        return (
            make_error_response(400, "System role not supported")
            if has_system
            else answer_from_examples(body)
        )

    backend.respond = reject_system_role
    rows = [row | {"input": f"{INSTRUCTION}\nTicket: {row['input']}"} for row in make_tickets(40)]
    task.send_labelled_requests(rows, system=None)
    assert task.run_to_completion()["status"] == "promoted"


def test_generator_with_implicit_think_tag_gets_more_tokens(backend, task):
    def respond_with_reasoning(body):
        if is_from_generator(body) and body["max_tokens"] < 500:
            return JSONResponse(make_completion({"content": "hmm, so"}, finish_reason="length"))
        return f"hmm</think>{answer_from_examples(body)}"

    backend.respond = respond_with_reasoning
    task.send_labelled_requests(make_tickets(40))
    assert task.run_to_completion()["status"] == "promoted"
