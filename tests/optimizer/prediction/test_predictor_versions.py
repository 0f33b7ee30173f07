import json
import re
import subprocess
from random import Random

import pytest

from core.text.normalization import compute_fingerprint
from optimizer.dataset.cases import is_held_out
from tests.support.fake_backend import (
    INSTRUCTION,
    TEAMS,
    answer_from_examples,
    get_demonstrations,
    is_generator_request,
)
from tests.support.responders import follow_hint, get_hint
from tests.support.server import (
    COMMAND,
    QUICK_AUTO_METHOD,
    make_messages,
    make_product_rows,
    wait_until,
)
from tests.support.storage import dump_storage


@pytest.fixture
def predictor_task(backend, task):
    """Return a task that serves a predictor, fitted on 96 private labels."""
    backend.respond = follow_hint
    task.update_settings(instruction=INSTRUCTION)
    task.upload_examples(make_product_rows(96))
    assert task.run_to_completion(**QUICK_AUTO_METHOD)["status"] == "promoted"
    task.wait_for_version(1)
    return task


def get_output(task, text):
    response = task.send_chat(text, extra_headers={"x-shotcaller-log": "false"})
    return response.parse().choices[0].message.content


def get_predictor(task):
    return task.list_items("versions")[-1]["predictor"]


def wait_for_audit_action(task, action):
    wait_until(lambda: action in task.api.get("/v1/audit", params={"task": task.name}).text)


def run_on_rows(task, rows, instruction=INSTRUCTION):
    task.update_settings(instruction=instruction)
    task.upload_examples(rows).raise_for_status()
    return task.run_to_completion(**QUICK_AUTO_METHOD)


def test_private_labels_serve_a_hint_that_version_and_export_show(backend, server, predictor_task):
    task = predictor_task
    (version,), (run,) = task.list_items("versions"), task.list_items("runs")
    assert (version["method"], version["predictor"]["label_count"]) == ("auto", 96)
    assert sorted(version["predictor"]["names"]) == sorted(TEAMS)
    assert version["evidence"]["predictor_score"] == version["evidence"]["score"] > 0.9
    assert version["evidence"]["tokens_added"]["uncached"] == 3
    assert run["spent"]["calls"] < 2 * version["evidence"]["held_out"] + 100
    for call in backend.chat_requests:
        assert "secret" not in json.dumps(call.body["messages"][:-1])

    assert get_output(task, "mine has kettles kettles") == "shipping"
    served = backend.chat_requests[-1].body
    assert served["messages"][-1]["content"].endswith("kettles\n\n(Suggested answer: shipping)")
    assert all(text.endswith(f": {team})") for text, team in get_demonstrations(served))
    command = [*COMMAND, "export", task.name, "--url", server.url]
    *shown_turns, shown_input = json.loads(subprocess.check_output(command))
    assert shown_turns == served["messages"][:-1]
    assert shown_input["content"] == "{input}\n\n(Suggested answer: {class})"
    page = task.api.get(f"/console/tasks/{task.name}/versions/1").text
    assert all(text in page for text in ("Predictor alone", "Suggested answer", "fitted on 96"))

    response = task.sdk.responses.create(
        model="small", instructions=INSTRUCTION, input="mine has kettles kettles"
    )
    assert response.output_text == "shipping"
    history = [*make_messages("hello"), {"role": "assistant", "content": "hi"}]
    parts = [{"type": "text", "text": "mine has kettles kettles"}]
    task.send_chat(messages=[*history, {"role": "user", "content": parts}])
    *_, greeting, _, question = backend.chat_requests[-1].body["messages"]
    assert (greeting["content"], get_hint({"messages": [question]})) == ("hello", "shipping")


def test_case_is_never_scored_with_a_fit_on_its_own_label(backend, task):
    """Half of the labels are noise that only a fit on that same example could predict."""
    backend.respond, random = follow_hint, Random(0)
    noise_rows = [
        {
            "input": " ".join(f"{random.getrandbits(40):x}" for _ in range(3)),
            "output": random.choice(TEAMS),
        }
        for _ in range(96)
    ]
    run = run_on_rows(task, make_product_rows(96) + noise_rows)
    assert 0.5 < run["evidence"]["predictor_score"] < 0.8
    task.wait_for_version(1)
    held_out = [row for row in noise_rows if is_held_out(compute_fingerprint(row["input"]))][:20]
    assert sum(get_output(task, row["input"]) == row["output"] for row in held_out) >= 18


def test_new_labels_refit_without_backend_calls_unless_they_harm(backend, predictor_task):
    task, text = predictor_task, "mine has trumpet trumpet"
    team = next(team for team in TEAMS if team != get_output(task, text))
    backend.requests.clear()
    task.upload_examples(
        [{"input": f"n{n} has trumpet trumpet", "output": team} for n in range(12)]
    )
    wait_until(lambda: get_output(task, text) == team)
    assert not backend.evaluation_requests
    assert (task.get_state()["active_version"], get_predictor(task)["label_count"]) == (1, 108)

    rows = make_product_rows(288)
    wrong_rows = [
        {"input": f"x{row['input']}", "output": TEAMS[TEAMS.index(row["output"]) - 1]}
        for row in rows
    ]
    task.upload_examples(wrong_rows)
    wait_for_audit_action(task, "refit-rejected")
    assert get_output(task, "mine has kettles kettles") == "shipping"


def test_erasure_refits_pinned_version_without_its_new_labels(backend, predictor_task):
    task, text = predictor_task, "mine has kettles kettles"
    task.update_settings(pinned=True)
    examples = [row for row in task.list_items("examples") if " kettles kettles" in row["input"]]
    task.upload_examples([{"input": f"n{n} has harp", "output": "returns"} for n in range(12)])
    task.api.patch(f"{task.path}/examples/{examples[0]['id']}", json={"shareable": False})
    assert get_predictor(task)["label_count"] == 96
    for example in examples:
        task.api.delete(f"{task.path}/examples/{example['id']}").raise_for_status()
        assert task.send_chat(text).headers["x-shotcaller-version"] == "1"
    wait_until(lambda: get_output(task, text) != "shipping")
    assert get_predictor(task)["label_count"] == 96 - len(examples)


def test_class_is_erased_with_its_last_label_and_private_class_is_never_stored(
    backend, server, task
):
    backend.respond = follow_hint
    rare_rows = [{"input": f"n{n} has harp", "output": "zanzibar"} for n in range(8)]
    private_rows = [{"input": f"n{n} has tuba", "output": "ines@example.org"} for n in range(8)]
    run_on_rows(task, make_product_rows(96) + rare_rows + private_rows)
    task.wait_for_version(1)
    assert sorted(get_predictor(task)["names"]) == sorted([*TEAMS, "zanzibar"])
    assert (get_output(task, "my harp"), get_output(task, "mine has tuba")) == (
        "zanzibar",
        "no idea",
    )
    assert task.send_chat("mine has tuba").headers["x-shotcaller-reason"] == "no-prediction"
    assert backend.chat_requests[-1].body["messages"] == make_messages("mine has tuba")
    for example in task.list_items("examples"):
        if example["output"] == "zanzibar":
            task.api.delete(f"{task.path}/examples/{example['id']}").raise_for_status()
    assert "zanzibar" not in json.dumps(task.list_items("versions"))
    assert "zanzibar" not in dump_storage(server)


def test_class_that_only_the_instruction_lists_is_predicted_from_its_name(backend, task):
    backend.respond = follow_hint
    names = ["lost_card", "new_pin", "closeAccount", "exchange_rate", "late_refund", "open_deposit"]
    rows = [
        {"input": f"n{n} about {re.sub('_', ' ', name)}", "output": name}
        for n, name in enumerate([name for name in names if name != "closeAccount"] * 12)
    ]
    run_on_rows(task, rows, f"Give the intent. Intents: {', '.join(names)}. Reply with one.")
    assert sorted(get_predictor(task)["names"]) == sorted(names)


@pytest.mark.parametrize("format_tags", [", ".join, json.dumps])
def test_set_of_classes_is_predicted_for_an_unseen_combination(backend, task, format_tags):
    backend.respond, random = follow_hint, Random(1)
    words = {"audio": "звук", "battery": "батарея", "price": "цена", "screen": "экран"}
    tag_sets = [sorted(random.sample(sorted(words), random.choice([1, 2]))) for _ in range(90)]
    rows = [
        {"input": f"{n} {' и '.join(map(words.get, tags))}", "output": format_tags(tags)}
        for n, tags in enumerate(tag_sets)
        if tags != ["audio", "screen"]
    ]
    instruction = "List the topics: audio, battery, price, screen."
    run_on_rows(task, rows, instruction)
    task.wait_for_version(1, system=instruction)
    completion = task.send_chat("7 звук и экран", instruction).parse()
    assert completion.choices[0].message.content == format_tags(["audio", "screen"])


def make_order_rows(count):
    random = Random(2)

    def make_row():
        name = "".join(random.choices("bdgklmnprstaeiou", k=7)).title()
        number = random.randrange(10_000, 99_999)
        text = random.choice(["I am {0} and my order is {1}", "Order {1} is late, says {0} today"])
        return {
            "input": text.format(name, number),
            "output": json.dumps({"name": name, "order": number}),
        }

    return [make_row() for _ in range(count)]


def test_draft_of_extraction_has_only_words_of_its_own_request(backend, task):
    backend.respond, rows = follow_hint, make_order_rows(80)
    instruction = "Extract name and order as JSON."
    assert run_on_rows(task, rows, instruction)["score"] > 0.9
    task.wait_for_version(1, system=instruction)
    completion = task.send_chat("I am Quimby and my order is 40404", instruction).parse()
    assert completion.choices[0].message.content == '{"name": "Quimby", "order": 40404}'
    served = json.dumps([backend.chat_requests[-1].body, task.list_items("versions")])
    assert not any(json.loads(row["output"])["name"] in served for row in rows)


def test_model_that_ignores_hints_gets_examples_of_the_predicted_class(backend, task):
    def copy_last_demonstration(body):
        if is_generator_request(body):
            return answer_from_examples(body)
        return [("", "no idea"), *get_demonstrations(body)][-1][1]

    backend.respond = copy_last_demonstration
    assert run_on_rows(task, make_product_rows(96))["score"] > 0.9
    assert get_predictor(task)["hint"] is None
    task.wait_for_version(1)
    task.send_chat("mine has kettles kettles")
    assert {team for _, team in get_demonstrations(backend.chat_requests[-1].body)} == {"shipping"}


def test_model_answers_where_the_predictor_is_not_confident(backend, task):
    random = Random(3)
    teams_by_text = {f"{random.getrandbits(60):x}": random.choice(TEAMS) for _ in range(120)}

    def know_rare_inputs(body):
        text = body["messages"][-1]["content"]
        is_known = text in teams_by_text and get_demonstrations(body)
        return teams_by_text[text] if is_known else follow_hint(body)

    backend.respond = know_rare_inputs
    rare_rows = [{"input": text, "output": team} for text, team in teams_by_text.items()]
    evidence = run_on_rows(task, make_product_rows(168) + rare_rows)["evidence"]
    assert get_predictor(task)["min_confidence"] > 0
    assert evidence["score"] > evidence["predictor_score"] + 0.1
