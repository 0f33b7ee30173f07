"""Tests of request template inference from traffic, and of its privacy constraints."""

import json

from core.text.normalization import compute_fingerprint
from optimizer.dataset.cases import is_held_out
from tests.support.fake_backend import INSTRUCTION, get_demonstrations
from tests.support.server import make_messages, make_tickets, make_user_message


def test_version_is_served_only_for_its_model_and_request_template(task):
    for number, row in enumerate(make_tickets(40)):
        task.send_labelled_requests(
            [row], system=f"Today is 3 May 2031. You help user{number}. {INSTRUCTION}"
        )
    task.run_to_completion()
    system = f"Today is 14 June 2032. You help Ann Lee. {INSTRUCTION}"
    task.wait_for_version(1, system=system)
    assert (
        task.send_chat(system=system, model="large").headers["x-shotcaller-reason"] == "other-model"
    )
    for overrides in ({"system": "Write a poem."}, {"response_format": {"type": "json_object"}}):
        response = task.send_chat(**{"system": system} | overrides)
        assert response.headers["x-shotcaller-reason"] == "other-frame"


def test_demonstrations_and_uploads_are_rendered_in_user_template(backend, task):
    template = INSTRUCTION + "\nTicket: {}\nTeam:"
    task.send_labelled_requests(
        [row | {"input": template.format(row["input"])} for row in make_tickets(24)], system=None
    )
    task.upload_examples(make_tickets(20, start=100))
    assert task.run_to_completion()["status"] == "promoted"
    inputs = [
        text for call in backend.evaluation_requests for text, _ in get_demonstrations(call.body)
    ]
    inputs += [call.body["messages"][-1]["content"] for call in backend.evaluation_requests]
    assert any("secret100" in text for text in inputs)
    assert all(text.startswith(INSTRUCTION) and text.endswith("\nTeam:") for text in inputs)


def test_task_without_traffic_is_evaluated_with_its_instruction(backend, task):
    task.upload_examples(make_tickets(60))
    assert "instruction" in task.get_state()["waiting_for"]
    assert "instruction" in task.run_to_completion()["reason"]
    task.update_settings(instruction=INSTRUCTION)
    assert task.run_to_completion()["status"] == "promoted"
    body = backend.evaluation_requests[0].body
    assert body["messages"] == make_messages(body["messages"][-1]["content"])
    assert (body["model"], body["temperature"], body["max_tokens"]) == ("small", 0, 12)
    task.wait_for_version(1)


def test_non_class_outputs_are_not_sent_to_backend(backend, task):
    task.send_labelled_requests(
        [row | {"output": f"private answer {n}"} for n, row in enumerate(make_tickets(40))]
    )
    assert task.run_to_completion()["status"] == "rejected"
    assert "made-up note" in backend.evaluation_requests[-1].raw_body.decode()
    assert not any(b"private" in call.raw_body for call in backend.chat_requests)


def test_request_template_is_not_inferred_from_single_user(task):
    task.send_labelled_requests(make_tickets(50), system="You help Ann Lee, born 1980.", user="ann")
    assert task.get_state()["instruction"] is None
    assert "end users" in task.get_state()["waiting_for"]


def test_single_user_id_traffic_is_optimized_when_instruction_is_set(backend, task):
    task.send_labelled_requests(make_tickets(50), system="You help Ann Lee.", user="service")
    task.update_settings(instruction=INSTRUCTION)
    assert task.run_to_completion()["status"] == "promoted"
    assert "Ann" not in backend.generator_prompts


def test_recurring_extracted_value_is_not_treated_as_class(backend, task):
    rows = [{"input": f"note {n}", "output": "none"} for n in range(40)]
    rows += [
        {"input": f"{n} from ann@corp.example", "output": "ann@corp.example"} for n in range(9)
    ]
    task.send_labelled_requests(rows, system="Extract the address, or reply none.")
    task.run_to_completion()
    assert backend.generator_prompts
    assert "ann@" not in backend.generator_prompts


def test_burst_from_one_sender_does_not_change_request_template(task):
    for row in make_tickets(120):
        task.send_chat(row["input"])
    task.send_labelled_requests(
        [{"input": f"{n}\nAnn Lee, 12 Elm Street: IBAN", "output": "a"} for n in range(100)]
    )
    assert task.get_state()["instruction"] == INSTRUCTION


def test_new_system_prompt_becomes_request_template_once_dominant(task):
    task.send_labelled_requests(make_tickets(50), system="Which desk should get this one?")
    task.send_labelled_requests(make_tickets(50, start=50))
    assert "share an instruction" in task.get_state()["waiting_for"]
    task.send_labelled_requests(make_tickets(50, start=100))
    assert task.get_state()["instruction"] == INSTRUCTION
    task.run_to_completion()
    task.wait_for_version(1)
    assert task.send_chat(system="Write a poem.").headers["x-shotcaller-reason"] == "other-frame"


def test_common_conversation_prefix_does_not_merge_conversations(backend, task):
    conversation_prefix = [
        *make_messages("I was charged twice."),
        {"role": "assistant", "content": "billing"},
    ]
    for row in make_tickets(30):
        task.send_labelled_requests(
            [row], messages=[*conversation_prefix, make_user_message(row["input"])]
        )
    task.upload_examples(make_tickets(30, start=100))
    task.run_to_completion()
    evaluated_conversations = [call.body["messages"] for call in backend.evaluation_requests]
    assert all(messages[1:3] == conversation_prefix[1:] for messages in evaluated_conversations)
    assert {
        len(messages[-1]["content"].split()[0]) > 8 for messages in evaluated_conversations
    } == {True, False}


def test_each_template_placeholder_is_generated(task):
    template = "Sent: 2031-05-03 10:{:02}\nManual: {}\nTicket: {}\nTeam:"
    for n, row in enumerate(make_tickets(40)):
        manual, ticket = " ".join(f"w{n}x{k}" for k in range(30)), f"a{n} b{n} {row['input']} c{n}"
        task.send_labelled_requests([row | {"input": template.format(n, manual, ticket)}])
    task.run_to_completion()
    for example in task.list_items("versions")[0]["examples"]:
        timestamp_line, manual, ticket, _ = example["input"].split("\n")
        assert timestamp_line == "Sent: …"
        assert manual.startswith("Manual: made-up")
        assert ticket.startswith("Ticket: made-up")


def test_inputs_differing_only_in_timestamp_count_as_duplicates(task):
    timestamped_rows = [
        row | {"input": f"Received: 2031-05-03 10:{minute:02}\nTicket: {row['input']}"}
        for minute in range(20)
        for row in make_tickets(3)
    ]
    task.send_labelled_requests(timestamped_rows)
    oldest_keys = [compute_fingerprint(row["input"]) for row in timestamped_rows[:3]]
    held_out_count = sum(map(is_held_out, oldest_keys))
    expected_counts = f"{20 * (3 - held_out_count)} training and {held_out_count} held-out labels"
    assert expected_counts in task.run_to_completion()["reason"]


def test_relabelling_updates_request_parameters(backend, task):
    task.send_labelled_requests(make_tickets(40), top_p=0.1)
    task.send_labelled_requests(make_tickets(40), top_p=0.9)
    task.run_to_completion()
    assert {call.body["top_p"] for call in backend.evaluation_requests} == {0.9}


def test_invalid_utf8_in_tools_does_not_break_template_inference(backend, task):
    backend.respond = lambda body: "fine"
    for row in make_tickets(25):
        body = json.dumps(
            {"messages": make_messages(row["input"]), "tools": ["caf\xe9"]}, ensure_ascii=False
        )
        task.api.post(f"/tasks/{task.name}/v1/chat/completions", content=body.encode("latin-1"))
    task.wait_for_completions(25)
    assert task.get_state()["instruction"] == INSTRUCTION
