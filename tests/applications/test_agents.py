import json
import re
import subprocess
import sys

import pytest
from starlette.responses import JSONResponse

from tests.support.documentation import DEFAULT_URL, read_code_blocks
from tests.support.fake_backend import answer_from_examples, is_generator_request, make_completion
from tests.support.server import QUICK_AUTO_METHOD, get_error_message, make_messages, wait_until
from tests.support.storage import dump_tables

SYSTEM = "Help the customer."
PARAMETERS = {"type": "object", "properties": {"number": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "find_order", "parameters": PARAMETERS}}]


def make_call_message(number):
    function = {"name": "find_order", "arguments": json.dumps({"number": str(number)})}
    calls = [{"id": "call00001", "type": "function", "function": function}]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def make_call_response(number):
    return JSONResponse(make_completion(make_call_message(number), finish_reason="tool_calls"))


def make_episode(number):
    return [
        *make_messages(f"where is my order {number}", SYSTEM),
        make_call_message(number),
        {"role": "tool", "tool_call_id": "call00001", "content": f"secret{number} has shipped"},
        {"role": "assistant", "content": "It has shipped."},
    ]


def make_responder(knows_when_to_reply):
    """Without a block it always calls the tool, and with the wrong number."""

    def respond(body):
        if is_generator_request(body):
            return answer_from_examples(body)
        if "tools" not in body:
            return '{"number": "1"}' if "response_format" in body else "Hello."
        system, *messages = body["messages"]
        has_block = "Input: " in system["content"] or len(messages) > 3
        if messages[-1]["role"] == "tool" and knows_when_to_reply(body):
            return "It has shipped."
        text = [message for message in messages if message["role"] == "user"][-1]["content"]
        return make_call_response(text.split()[4] if has_block and "order" in text else 0)

    return respond


def shows_a_reply_to_a_result(body):
    pattern = r"Tool result: secret\d+ has shipped\n(.*\n){0,2}Output: It has shipped"
    return re.search(pattern, body["messages"][0]["content"])


def upload_episodes(task, count, **params):
    task.update_settings(instruction=SYSTEM)
    rows = [{"messages": make_episode(100 + n), "tools": TOOLS} for n in range(count)]
    return task.upload_examples(rows, **params).raise_for_status().json()


def send_step(task, number, message_count, **fields):
    return task.send_chat(messages=make_episode(number)[:message_count], tools=TOOLS, **fields)


def test_steps_after_tool_results_get_a_block_once_it_is_proven_on_them(backend, task):
    backend.respond = make_responder(shows_a_reply_to_a_result)
    assert upload_episodes(task, 50, shareable=True)["added"] == 100
    run = task.run_to_completion(**QUICK_AUTO_METHOD)
    assert run["status"] == "promoted", run["reason"]
    assert {
        row["name"]: (row["baseline_score"], row["score"]) for row in run["breakdown"]["steps"]
    } == {
        "before any tool result: call": (0, 1),
        "directly after a tool result: reply": (0, 1),
    }
    assert run["evidence"]["held_out"] < 40

    wait_until(lambda: send_step(task, 7, 2).headers["x-shotcaller-version"] == "1")
    assert send_step(task, 7, 4).parse().choices[0].message.content == "It has shipped."
    first, second = (call.body["messages"] for call in backend.chat_requests[-2:])
    assert second[:2] == first
    assert second[1:] == make_episode(7)[1:4]


def test_private_steps_get_a_hint_after_the_tool_result_and_are_not_quoted(backend, task):
    backend.respond = make_responder(
        lambda body: body["messages"][-1]["content"].endswith("(Now reply to the user.)")
    )
    upload_episodes(task, 50)
    run = task.run_to_completion(**QUICK_AUTO_METHOD)
    assert (run["status"], run["score"]) == ("promoted", 1), run["reason"]
    wait_until(lambda: send_step(task, 7, 4).headers["x-shotcaller-version"] == "1")
    assert send_step(task, 7, 4).parse().choices[0].message.content == "It has shipped."
    assert "secret1" not in backend.chat_requests[-1].raw_body.decode() + backend.generator_prompts


def test_gain_on_first_steps_does_not_extend_the_block_to_later_ones(backend, task):
    backend.respond = make_responder(lambda body: True)
    upload_episodes(task, 50, shareable=True)
    assert task.run_to_completion(**QUICK_AUTO_METHOD)["version"] == 1
    wait_until(lambda: send_step(task, 7, 2).headers["x-shotcaller-version"] == "1")
    assert send_step(task, 7, 4).headers["x-shotcaller-reason"] == "media-or-tool-results"


def test_uploaded_turns_can_be_chosen(task):
    assert upload_episodes(task, 2, turns="last")["added"] == 2
    chat = [*make_messages("one"), {"role": "assistant", "content": "1"}]
    chat += [{"role": "user", "content": "two"}, {"role": "assistant", "content": "2"}]
    assert task.upload_examples([{"messages": chat}], dry_run=True).json()["added"] == 1
    assert task.upload_examples([{"messages": chat}], turns="all").json()["added"] == 2
    assert "all or last" in get_error_message(task.upload_examples([], turns="some"), 400)


def test_documented_agent_scores_its_episode_and_erasure_removes_it(backend, server, task):
    backend.respond = lambda body: (
        "It has shipped." if body["messages"][-1]["role"] == "tool" else make_call_response(17)
    )
    (code,) = read_code_blocks("docs/agents.md", "python")
    code = code.replace(DEFAULT_URL, server.url).replace("tickets", task.name)
    subprocess.run([sys.executable, "-c", code], check=True)
    assert not any("x-episode-id" in call.headers for call in backend.chat_requests)
    examples = task.list_items("examples")
    assert ["find_order" in row["output"] for row in examples] == [True, False]
    assert len({(row["episode_id"], row["comment"]) for row in examples}) == 1

    task.api.delete(f"{task.path}/examples/{examples[0]['id']}").raise_for_status()
    assert (task.list_items("examples"), task.list_items("completions")) == ([], [])
    assert "Found it." not in dump_tables(server)


def test_episode_is_one_observation_in_one_arm(task):
    task.create_version()
    task.update_settings(holdout_share=0.5)
    for number in range(30):
        for step in range(3):
            task.send_chat(f"step {step} of {number}", metadata={"episode_id": f"e{number}"})
    scores = [{"task": task.name, "episode_id": f"e{number}", "score": 1} for number in range(30)]
    replies = task.api.post("/v1/feedback", json=scores).json()["data"]
    assert [reply["steps"] for reply in replies] == [3] * 30
    rows = task.list_items("completions")
    assert len({(row["episode_id"], row["side"]) for row in rows}) == 30
    assert {row["side"] for row in rows} == {"active", "holdout"}
    live_gain = task.get_state()["live_gain"]
    assert live_gain["rated"] + live_gain["baseline_rated"] == 30

    task.send_feedback(task=task.name, episode_id="e0", score=0).raise_for_status()
    assert len(task.list_items("examples")) == 87
    response = task.send_feedback(task=task.name, episode_id="e1", output="billing")
    assert "completion_id" in get_error_message(response, 400)


def test_steps_of_an_episode_share_a_half_of_the_split(task):
    task.update_settings(instruction="Route the ticket to billing, shipping or returns.")
    rows = [
        {"input": f"secret{number}-{team} on {team}", "output": team, "episode_id": number}
        for number in range(30)
        for team in ("billing", "shipping", "returns")
    ]
    task.upload_examples(rows)
    evidence = task.run_to_completion()["evidence"]
    assert len(evidence["fixed"]) == 3 * evidence["held_out"]


def test_model_that_ignores_examples_in_text_gets_them_as_messages_in_every_step(backend, task):
    def respond(body):
        if "tools" not in body:
            return make_responder(None)(body)
        *history, last = body["messages"]
        if last["role"] == "tool":
            return "It has shipped."
        number = re.search(r"order (\d+)", last["content"])
        has_seen_call = any("tool_calls" in message for message in history)
        return make_call_response(number[1]) if has_seen_call and number else "I cannot say."

    backend.respond = respond
    upload_episodes(task, 50, shareable=True)
    run = task.run_to_completion(**QUICK_AUTO_METHOD)
    assert (run["status"], run["score"]) == ("promoted", 1), run["reason"]
    assert task.list_items("versions")[0]["layout"] == "dialogue"


def test_dialogue_layout_is_a_fixed_prefix_without_placeholder_results(backend, task):
    call = '[{"name": "find_order", "arguments": {"number": "1"}}]'
    task.create_version([{"input": "order 1?", "output": call}], layout="dialogue")
    history = [*make_episode(7)[:2], {"role": "assistant", "content": "Which?"}]
    history.append({"role": "user", "content": "Order 7."})
    for messages in (history[:2], history):
        task.send_chat(messages=messages, tools=TOOLS)
    first, second = (call.body["messages"] for call in backend.chat_requests[-2:])
    assert [message["role"] for message in first] == ["system", "user", "assistant", "user"]
    assert first[2]["tool_calls"][0]["function"]["name"] == "find_order"
    assert second == [*first, *history[2:]]


@pytest.mark.parametrize("is_episode_first", [False, True])
def test_feedback_on_a_step_takes_precedence_over_the_episode(task, is_episode_first):
    tag = {"metadata": {"episode_id": "e"}}
    step_ids = [task.send_chat(f"step {index}", **tag).parse().id for index in range(3)]
    feedback = [
        {"completion_id": step_ids[0], "score": 0, "comment": "Wrong number."},
        {"completion_id": step_ids[1], "output": "billing", "comment": "Name the team."},
    ]
    episode = {"task": task.name, "episode_id": "e", "score": 1, "comment": "Solved."}
    feedback.insert(0 if is_episode_first else 2, episode)
    for item in feedback:
        task.send_feedback(**item).raise_for_status()
    assert [(row["score"], row["comment"]) for row in task.list_items("completions")][::-1] == [
        (0, "Wrong number."),
        (1, "Name the team."),
        (1, "Solved."),
    ]
    assert {row["input"]: row["output"] for row in task.list_items("examples")} == {
        "step 1": "billing",
        "step 2": "no idea",
    }


def test_assistant_message_is_accepted_as_a_correction(task):
    completion = task.send_chat().parse()
    message = completion.choices[0].message.model_dump() | {"content": "It has shipped."}
    task.send_feedback(completion_id=completion.id, output=message).raise_for_status()
    (example,) = task.list_items("examples")
    assert example["output"] == "It has shipped."
    path = f"{task.path}/examples/{example['id']}"
    for output, expected in (
        (message | {"content": "It is late."}, "It is late."),
        ({"role": "assistant", "name": "Kim"}, '{"role":"assistant","name":"Kim"}'),
    ):
        assert task.api.patch(path, json={"output": output}).json()["output"] == expected
    response = task.api.patch(path, json={"output": message | {"content": None}})
    assert "empty" in get_error_message(response, 400)


def test_feedback_adds_no_text_to_an_example_that_the_operator_shared(task):
    task.upload_examples([{"messages": make_episode(7), "tools": TOOLS}], shareable=True)
    messages = make_episode(7)[:4]
    messages[2] = make_call_message("private-argument")
    completion_id = task.send_chat(messages=messages, tools=TOOLS).parse().id
    response = task.send_feedback(
        completion_id=completion_id, output="It has shipped.", comment="private-comment"
    )
    assert response.json()["example"] == "unchanged"
    examples = task.list_items("examples")
    assert [row["shareable"] for row in examples] == [True, True]
    assert "private-" not in json.dumps(examples)


def test_erasing_a_step_erases_its_episode(server, task):
    """The agent sends each observation as a new user message, so no step repeats another's."""
    step_ids = [
        task.send_chat(text, metadata={"episode_id": episode_id}).parse().id
        for episode_id, text in (
            ("e", "Result: the pin is hushhush"),
            ("e", "Summary: hushhush was found"),
            ("other", "Summary: nothing was found"),
        )
    ]
    task.send_feedback(task=task.name, episode_id="e", score=1, comment="hushhush is right")
    task.api.delete(f"{task.path}/completions/{step_ids[0]}").raise_for_status()
    assert [row["id"] for row in task.list_items("completions")] == step_ids[2:]
    assert "hushhush" not in dump_tables(server)


def test_imported_requests_keep_the_ids_in_their_metadata(task):
    request = {"messages": make_messages("hi"), "metadata": {"episode_id": "e", "reference_id": 5}}
    rows = [request, {"request": request}, {"request": request, "episode_id": "outer"}]
    task.api.post(f"{task.path}/completions", json=rows).raise_for_status()
    imported = task.list_items("completions")
    assert sorted(row["episode_id"] for row in imported) == ["e", "e", "outer"]
    assert {row["reference_id"] for row in imported} == {"5"}


def test_comment_that_follows_a_correction_reaches_its_example(task):
    completion_id = task.send_chat(metadata={"episode_id": "e"}).parse().id
    task.send_feedback(completion_id=completion_id, output="billing")
    for feedback in (
        {"task": task.name, "episode_id": "e", "score": 0, "comment": "It failed."},
        {"completion_id": completion_id, "score": 0, "comment": "Name a team."},
        {"completion_id": completion_id, "output": "billing", "comment": ""},
    ):
        task.send_feedback(**feedback).raise_for_status()
        (example,) = task.list_items("examples")
        assert (example["output"], example["comment"]) == ("billing", feedback["comment"] or None)


def test_block_whose_reply_replaces_every_reply_is_not_promoted(backend, task):
    canned_reply = "Sorry, I am not able to assist with that."
    respond = make_responder(lambda body: True)

    def repeat_canned_reply(body):
        is_copying = (
            canned_reply in str(body["messages"]) and body["messages"][-1]["role"] == "tool"
        )
        return canned_reply if is_copying else respond(body)

    backend.respond = repeat_canned_reply
    upload_episodes(task, 50)
    version = task.create_version([{"input": "hello", "output": canned_reply}], activate=False)
    run = task.run_to_completion(version=version["number"])
    assert run["status"] == "rejected", run["reason"]
