import json

import pytest

from tests.support.documentation import read_code_blocks, run_shell_block
from tests.support.fake_backend import INSTRUCTION, make_completion, make_error_response
from tests.support.server import (
    QUICK_AUTO_METHOD,
    get_error_message,
    make_messages,
    make_tickets,
)
from tests.support.storage import dump_tables


@pytest.fixture(autouse=True)
def make_teacher_correct(large_backend):
    large_backend.respond = lambda body: body["messages"][-1]["content"].split()[-1]


def make_log_row(text, model, response=None, **fields):
    request = {"model": model, "messages": make_messages(text), **fields}
    return {"request": request, "response": response}


def import_logs(task, rows):
    return task.api.post(f"{task.path}/completions", json=rows)


def get_examples_by_input(task):
    return {example["input"]: example for example in task.list_items("examples")}


def test_logged_outputs_of_the_teacher_are_labels_at_no_cost(task, large_backend, tmp_path):
    rows = [make_log_row(row["input"], "large", row["output"]) for row in make_tickets(60)]
    (tmp_path / "requests.jsonl").write_text("\n".join(map(json.dumps, rows)))
    output = run_shell_block(read_code_blocks("docs/teacher.md", "sh")[0], task, tmp_path)
    assert "Agreement" in output
    assert not large_backend.chat_requests
    examples = task.list_items("examples")
    assert [(row["teacher"], row["shareable"]) for row in examples] == [("large", False)] * 60
    report = task.list_items("runs")[0]["teacher_report"]
    assert (report["without_block"]["agreement"], report["with_block"]["agreement"]) == (0, 1)
    assert 'data-name="Agreement">100%' in task.api.get(f"/console/tasks/{task.name}").text
    task.wait_for_version(1)


def test_teacher_labels_requests_and_never_overrides_a_person(
    task, routing_server, replicas, large_backend
):
    task.update_settings(teacher="large", instruction=INSTRUCTION)
    tickets = make_tickets(90)
    assert "50 more requests" in task.get_state()["waiting_for"]
    import_logs(task, [make_log_row(row["input"], "small", "no idea") for row in tickets[1:]])
    erased_row = make_log_row("canary on billing", "small", user="ann")
    import_logs(task, [erased_row]).raise_for_status()
    task.upload_examples([*tickets[2:30], {"input": tickets[1]["input"], "output": "returns"}])
    run = task.run_to_completion(**QUICK_AUTO_METHOD)
    assert run["status"] == "promoted", run["reason"]

    examples = get_examples_by_input(task)
    assert sum(row["teacher"] == "large" for row in examples.values()) == 61
    assert examples[tickets[1]["input"]]["output"] == "returns"
    assert all(call.is_from_optimizer for call in large_backend.chat_requests)
    report = run["teacher_report"]
    assert report["with_block"]["agreement"] == 1
    assert min(report[name]["accuracy"] for name in ("teacher", "with_block")) > 0.8
    assert report["without_block"]["accuracy"] == 0
    assert (
        report["teacher"]["calls"]["prompt_tokens"] < report["with_block"]["calls"]["prompt_tokens"]
    )
    for call in [call for replica in replicas for call in replica.chat_requests]:
        assert "secret" not in json.dumps(call.body["messages"][:-1])

    text = tickets[30]["input"]
    task.send_feedback(completion_id=examples[text]["completion_id"], output="returns")
    corrected = get_examples_by_input(task)[text]
    assert (corrected["teacher"], corrected["output"]) == (None, "returns")
    task.api.delete("/v1/users/ann").raise_for_status()
    assert "canary on" not in dump_tables(routing_server)


def test_teacher_that_is_the_model_fails_with_the_remedy(task):
    task.update_settings(teacher="large", model="large", instruction=INSTRUCTION)
    import_logs(task, [make_log_row(row["input"], "large", "x") for row in make_tickets(30)])
    assert "Set `model`" in task.run_to_completion()["reason"]
    assert "Set `model`" in task.get_state()["waiting_for"]


def test_student_is_the_only_other_model_and_repeated_inputs_start_no_search(task):
    task.update_settings(teacher="large")
    rows = [make_log_row(row["input"], "large", row["output"]) for row in make_tickets(60)]
    import_logs(task, rows[:10] * 6)
    assert "40 more requests" in task.get_state()["waiting_for"]
    import_logs(task, rows)
    assert task.run_to_completion()["status"] == "promoted"
    assert task.get_state()["active_versions"] == {"small": 1}
    import_logs(task, rows * 2)
    assert "new labels" in task.get_state()["waiting_for"]
    import_logs(task, [make_log_row(row["input"], "large") for row in make_tickets(60, start=60)])
    assert "next tick" in task.get_state()["waiting_for"]


def test_student_that_needs_no_block_gets_a_report_without_a_served_teacher(task, backends):
    def respond(body):
        if body["model"] == "retired":
            return make_error_response(404, "No such model.")
        return body["messages"][-1]["content"].split()[-1]

    for backend in backends:
        backend.respond = respond
    task.update_settings(teacher="retired", model="small")
    rows = [make_log_row(row["input"], "retired", row["output"]) for row in make_tickets(60)]
    task.send_chat("not logged by the teacher, on billing")
    task.wait_for_completions()
    import_logs(task, rows)
    run = task.run_to_completion()
    assert run["status"] == "rejected", run["reason"]
    assert "60 of 61 labels" in run["notes"][0]
    assert run["teacher_report"]["without_block"]["agreement"] == 1


def test_peoples_scores_and_labels_prevail_over_duplicates_and_other_forms(task):
    tickets = make_tickets(60)
    texts = [f"Please route this ticket:\n{row['input']}" for row in tickets]
    rows = [
        make_log_row(text, "large", f"<think>Hm.</think>{row['output']}")
        for text, row in zip(texts, tickets, strict=True)
    ]
    task.update_settings(teacher="large", model="small")
    scored_rows = [rows[index] | {"reference_id": f"row-{index}"} for index in (0, 1)]
    import_logs(task, [*rows, *[rows[0]] * 20, *scored_rows])
    task.send_feedback(task=task.name, reference_id="row-0", score=0).raise_for_status()
    task.upload_examples([tickets[2] | {"output": "billing"}])
    task.run_to_completion()
    task.send_feedback(task=task.name, reference_id="row-1", score=0).raise_for_status()
    examples = get_examples_by_input(task)
    assert [text in examples for text in texts[:4]] == [False, False, True, True]
    assert "a person has labelled" in json.dumps(examples[texts[2]])


MESSAGE = {"role": "assistant", "content": "billing"}
REQUEST = {"model": "large", "messages": make_messages("hello")}


@pytest.mark.parametrize(
    ("row", "expected_output"),
    [
        (json.loads(read_code_blocks("docs/teacher.md", "json")[0]), "shipping"),
        ({"request": REQUEST, "response": make_completion(MESSAGE)}, "billing"),
        ({"request": REQUEST, "response": MESSAGE}, "billing"),
        (
            {"body": REQUEST, "response": {"status_code": 200, "body": make_completion(MESSAGE)}},
            "billing",
        ),
        (REQUEST | {"output": "billing", "latency": 3}, "billing"),
        (REQUEST | {"messages": [*REQUEST["messages"], MESSAGE]}, "billing"),
        ({"request": REQUEST, "response": {"team": "billing"}}, '{"team": "billing"}'),
        ({"request": REQUEST, "response": {"error": {"message": "Overloaded"}}}, ""),
        (REQUEST, ""),
        ({"request": REQUEST, "response": {"object": "cat"}}, '{"object": "cat"}'),
        ({"request": REQUEST, "response": {"choices": ["a"]}}, '{"choices": ["a"]}'),
        (
            {"request": json.dumps(REQUEST), "response": json.dumps(make_completion(MESSAGE))},
            "billing",
        ),
    ],
)
def test_log_formats_give_the_same_completion(task, row, expected_output):
    assert import_logs(task, [row]).json() == {"added": 1}
    (completion,) = task.list_items("completions")
    assert completion["input"] in ("hello", "Where is my parcel?")
    assert completion["output"] == expected_output


def test_bad_log_row_is_named_and_nothing_is_stored(task):
    content = f'{json.dumps(REQUEST)}\n\n{{"prompt": "hello"}}\n'
    response = task.api.post(f"{task.path}/completions", content=content)
    assert "line 3" in get_error_message(response, 400)
    assert task.list_items("completions") == []
