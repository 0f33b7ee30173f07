import json
import subprocess

import pytest

from optimizer.dataset.personal_data import resembles_personal_data
from tests.support.fake_backend import TEAMS, get_demonstrations, is_generator_request
from tests.support.responders import strip_hint
from tests.support.server import AUTO_METHOD, COMMAND, build_environment

SYSTEM_PROMPT = "Route the ticket."
ADDRESSES = ("ann@corp.example", "bob@corp.example", "eve@corp.example")
TOPICS = ("kettle", "ladder", "violin")


@pytest.mark.parametrize(
    "text",
    [
        *("ann@corp.example", "@annlee", "https://corp.example/a", "annlee.com"),
        *("+49 170 1234567", "DE89 3704 0044 0532 0130 00", "4111-1111-1111-1111"),
        *("ORD-48213", "order 482", "#482", "X7K2QP", "12 Elm Street", "Hauptstraße 5", "SW1A 1AA"),
        *(
            "Ann Lee",
            "ann_lee",
            "AnnLee",
            "Alice",
            "bob",
            "Mark Smith",
            "José García",
            "Reply to Maria",
        ),
        *("Dr. Okafor", "J. Quenneville", "Иван Петров", "王小明", "田中太郎", "김민수"),
    ],
)
def test_personal_data_is_detected(text):
    assert resembles_personal_data(text)


@pytest.mark.parametrize(
    "text",
    [
        *("billing", "card_arrival", "Card Arrival", "PlayMusic", "LOC", "DESC", "very negative"),
        *("3", "-1", "404", "18-24", "E11.9", "Tier 2", "sci.med", "Bill Payment", "Mark As Read"),
        *("Rechnung", "Technischer Support", "facturación", "Жалоба", "退款", "高风险", "배송"),
        *("email", "iban", "first_name", "address_line_1", "lon"),
    ],
)
def test_plain_name_is_not_personal_data(text):
    assert not resembles_personal_data(text)


def send_routing_traffic(backend, task, labels, **fields):
    """Send tickets that the backend routes correctly only after a demonstration of their label."""

    def respond(body):
        if is_generator_request(body):
            return f"made-up note {body['seed']}"
        text = strip_hint(body["messages"][-1]["content"])
        expected = labels[TOPICS.index(text.split()[-1])] if text.startswith("secret") else None
        return expected if expected in dict(get_demonstrations(body)).values() else "no idea"

    backend.respond = respond
    rows = [{"input": f"secret{n} {TOPICS[n % 3]}", "output": labels[n % 3]} for n in range(45)]
    task.send_labelled_requests(rows, **{"system": SYSTEM_PROMPT} | fields)


def get_optimizer_prompts(backend):
    return " ".join(str(call.body) for call in backend.chat_requests if call.is_from_optimizer)


def test_plain_labels_are_classes_without_user_or_setting(backend, task):
    send_routing_traffic(backend, task, ("Card Arrival", "top_up_failed", "Rechnung"))
    run = task.run_to_completion(**AUTO_METHOD)
    assert (run["status"], run["score"]) == ("promoted", 1)
    assert task.get_state()["privacy_notices"] == []


def test_option_letters_in_inputs_are_classes(backend, task):
    rows = [{"input": f"(A) x{n} (B) y{n} (C) z{n}", "output": "ABC"[n % 3]} for n in range(60)]
    task.update_settings(instruction="Choose the option.")
    task.upload_examples(rows)
    assert task.get_state()["privacy_notices"] == []
    task.run_to_completion(params={"examples": 3, "iterations": 0})
    assert all(f"Answer: {letter}" in backend.generator_prompts for letter in "ABC")


@pytest.mark.parametrize(
    ("label_template", "private_texts"),
    [
        ("{}", ADDRESSES),
        ("{}", ("Ann Lee", "Priya Raman", "Tomasz Kowalski")),
        ("{}", [f"She was dismissed for {cause}." for cause in ("theft", "fraud", "lateness")]),
        ('{{"owner": "{}"}}', ADDRESSES),
        ('{{"urgent": true, "{}": 1}}', ADDRESSES),
    ],
)
def test_personal_labels_reach_no_prompt(backend, task, label_template, private_texts):
    send_routing_traffic(backend, task, list(map(label_template.format, private_texts)))
    run, notices = task.run_to_completion(), task.get_state()["privacy_notices"]
    assert backend.generator_prompts
    assert "`classes`" in notices[0]
    assert set(notices) <= set(run["notes"])
    published = f"{get_optimizer_prompts(backend)} {task.list_items('versions')} {run} {notices}"
    assert not any(text in published for text in private_texts)


def test_console_and_cli_show_withheld_labels_notice(server, backend, task):
    send_routing_traffic(backend, task, ADDRESSES)
    command = [*COMMAND, "status", task.name, "--url", server.url]
    status = subprocess.run(command, env=build_environment(), capture_output=True, text=True)
    assert "labels are withheld" in status.stdout
    assert "labels are withheld" in task.api.get(f"/console/tasks/{task.name}").text


@pytest.mark.parametrize("source", ["classes", "instruction", "schema"])
def test_declared_personal_labels_are_classes(backend, task, source):
    labels, fields = ADDRESSES, {}
    if source == "classes":
        task.update_settings(classes=ADDRESSES)
    elif source == "instruction":
        fields = {"system": f"Route the ticket to {', '.join(ADDRESSES)}."}
    else:
        labels = [json.dumps({"owner": address}) for address in ADDRESSES]
        schema = {"name": "route", "schema": {"properties": {"owner": {"enum": ADDRESSES}}}}
        fields = {"response_format": {"type": "json_schema", "json_schema": schema}}
    send_routing_traffic(backend, task, labels, **fields)
    assert task.run_to_completion()["score"] == 1
    assert task.get_state()["privacy_notices"] == []


def test_declared_class_without_examples_is_demonstrated(backend, task):
    send_routing_traffic(backend, task, TEAMS)
    task.update_settings(classes=["legal"])
    task.run_to_completion(params={"examples": 4, "iterations": 0})
    demonstrations = task.list_items("versions")[0]["examples"]
    assert {row["output"] for row in demonstrations} == {*TEAMS, "legal"}


def test_classes_make_task_classification(task):
    task.update_settings(instruction=SYSTEM_PROMPT)
    labels = [f"Please send this ticket to desk {n} at once today." for n in range(30)]
    task.upload_examples([{"input": f"text {n}", "output": text} for n, text in enumerate(labels)])
    assert "classes" not in task.get_state()["scorer_reason"]
    assert task.update_settings(classes=labels)["scorer_reason"] == "The labels are 30 classes."


def test_unsharing_revokes_demonstrations_generated_for_shared_label(backend, task):
    send_routing_traffic(backend, task, ADDRESSES)
    task.update_settings(share_examples=True)
    assert task.run_to_completion()["status"] == "promoted"
    assert task.update_settings(share_examples=False)["active_version"] is None


def test_search_drops_active_demonstrations_of_withheld_labels(backend, task):
    send_routing_traffic(backend, task, ADDRESSES)
    task.update_settings(classes=ADDRESSES)
    task.run_to_completion(params={"examples": 2, "iterations": 0})
    (version,) = task.list_items("versions")
    demonstrated = {row["output"] for row in version["examples"]}
    task.update_settings(classes=list(set(ADDRESSES) - demonstrated))
    task.run_to_completion(**AUTO_METHOD)
    for call in backend.evaluation_requests:
        outputs = {output for text, output in get_demonstrations(call.body) if "made-up" in text}
        assert not set(ADDRESSES) <= outputs
