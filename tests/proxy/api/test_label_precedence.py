"""Explicit sharing decisions and given outputs take precedence over defaults and scores."""

import itertools
import json
import os
import pty
import subprocess
from contextlib import closing

import pytest
from sqlmodel import select

from core.text.normalization import compute_fingerprint
from store import examples, tasks
from store.database import Database
from store.run_state import RunState, RunTrigger
from store.tables import Example, LabelRequest, Run
from tests.support.fake_backend import INSTRUCTION
from tests.support.server import (
    COMMAND,
    QUICK_AUTO_METHOD,
    Task,
    build_environment,
    make_messages,
    make_tickets,
    wait_until,
)

ROW = {"input": "late parcel", "output": "shipping"}


def list_values(task, field):
    return [example[field] for example in task.list_items("examples")]


def patch_example(task, index=0, **fields):
    example_id = task.list_items("examples")[index]["id"]
    task.api.patch(f"{task.path}/examples/{example_id}", json=fields).raise_for_status()


def send_request(task, text=ROW["input"], system=None):
    return task.send_chat(text, system=system).parse().id


def mark_private(channel, task, server, directory):
    file = directory / "rows.json"
    file.write_text(json.dumps([ROW]))
    command = [*COMMAND, "upload", task.name, file, "--url", server.url]
    form = {"files": {"file": file.read_bytes()}, "data": {"shareable": "false"}}
    match channel:
        case "query":
            task.upload_examples([ROW], shareable=False)
        case "row":
            task.upload_examples([ROW | {"shareable": False}])
        case "form":
            task.api.post(f"{task.path}/examples", **form)
        case "console":
            task.api.post(f"/console/tasks/{task.name}/examples", **form)
        case "patch":
            task.upload_examples([ROW])
            patch_example(task, shareable=False)
        case "flag":
            subprocess.run([*command, "--private"], env=build_environment(), check=True)
        case "prompt":
            controller, terminal = pty.openpty()
            os.write(controller, b"n\n")
            environment = build_environment()
            subprocess.run(command, env=environment, stdin=terminal, stderr=terminal, check=True)
            os.close(controller)
            os.close(terminal)


@pytest.mark.parametrize("channel", ["query", "row", "form", "console", "patch", "flag", "prompt"])
def test_private_mark_overrides_share_examples_until_cleared(task, server, tmp_path, channel):
    task.update_settings(share_examples=True)
    mark_private(channel, task, server, tmp_path)
    task.send_feedback(completion_id=send_request(task), output="billing").raise_for_status()
    task.upload_examples([ROW | {"output": "returns", "shareable": True}])
    patch_example(task, output="other")
    assert list_values(task, "sharing") == ["denied"]
    with closing(Database(server.database_url)) as database, database.read() as session:
        assert not examples.get_shareable_ids(session, tasks.get_task(session, task.name))
    patch_example(task, shareable=True)
    assert list_values(task, "shareable") == [True]


def test_private_mark_covers_same_input_under_another_system_prompt(task):
    task.update_settings(share_examples=True)
    task.send_labelled_requests([ROW], system="first")
    task.upload_examples([ROW], shareable=False)
    task.send_labelled_requests([ROW, ROW | {"input": "other"}], system="second")
    assert list_values(task, "shareable") == [False, False, False, True]


def test_row_restriction_overrides_upload_parameter(task):
    result = task.upload_examples([ROW | {"shareable": False}, ROW], shareable=True).json()
    assert "marked as private" in result["warnings"][0]
    assert list_values(task, "shareable") == [False]


def test_uploading_listed_examples_preserves_their_sharing(task, server):
    for row, params in zip(
        make_tickets(3), ({}, {"shareable": False}, {"shareable": True}), strict=True
    ):
        task.upload_examples([row], **params)
    listed_rows = task.list_items("examples")
    assert task.upload_examples(listed_rows).json()["unchanged"] == 3
    assert list_values(task, "sharing") == ["unset", "denied", "allowed"]

    target = Task(server, f"{task.name}-copy")
    target.update_settings(share_examples=True)
    target.upload_examples(listed_rows)
    assert list_values(target, "shareable") == [False, False, True]

    task.upload_examples(listed_rows, shareable=True)
    assert list_values(task, "shareable") == [True, False, True]
    command = [*COMMAND, "export", task.name, "--labels", "jsonl", "--url", server.url]
    lines = subprocess.check_output(command, env=build_environment()).splitlines()
    assert [json.loads(line).get("shareable") for line in lines] == [None, False, None]


def give_output(channel, task, completion_id, text, output):
    match channel:
        case "feedback":
            task.send_feedback(completion_id=completion_id, output=output).raise_for_status()
        case "console":
            wait_until(lambda: completion_id in str(task.list_items("completions")))
            form = {"completion_id": completion_id, "output": output, "is_confirmed": "true"}
            assert task.api.post(f"/console/tasks/{task.name}/label", data=form).status_code == 303
        case "upload":
            task.upload_examples([{"input": text, "output": output}]).raise_for_status()
        case "patch":
            patch_example(task, list_values(task, "input").index(text), output=output)


@pytest.mark.parametrize("channel", ["feedback", "console", "upload", "patch"])
@pytest.mark.parametrize("output", ["shipping", "no idea"], ids=["correction", "confirmation"])
def test_scores_never_change_an_explicit_output(task, channel, output):
    first_id, second_id = send_request(task), send_request(task)
    task.send_feedback(completion_id=first_id, score=1)
    give_output(channel, task, first_id, ROW["input"], output)
    for completion_id, score in itertools.product((first_id, second_id), (0, 1, 0)):
        task.send_feedback(completion_id=completion_id, score=score).raise_for_status()
        assert list_values(task, "output") == [output]
    if channel in ("feedback", "console"):
        assert task.list_items("completions")[-1]["label"] == output


def test_scores_in_the_same_batch_keep_an_explicit_output(task):
    first_id, second_id = send_request(task), send_request(task)
    batch = [
        {"completion_id": first_id, "output": "shipping"},
        {"completion_id": second_id, "score": 1},
        {"completion_id": second_id, "score": 0},
    ]
    task.api.post("/v1/feedback", json=batch).raise_for_status()
    assert list_values(task, "output") == ["shipping"]


def test_score_adds_no_example_that_contradicts_an_uploaded_input(task):
    task.upload_examples([ROW])
    task.send_feedback(completion_id=send_request(task, system=INSTRUCTION), score=1)
    assert list_values(task, "output") == ["shipping"]


@pytest.mark.parametrize(
    ("source", "channel"),
    [
        *(("feedback", name) for name in ("feedback", "upload", "messages", "patch", "private")),
        ("upload", "console"),
    ],
)
def test_corrected_or_private_example_is_no_longer_served(task, backend, source, channel):
    task.update_settings(share_examples=True, instruction=INSTRUCTION)
    (task.upload_examples if source == "upload" else task.send_labelled_requests)(make_tickets(52))
    assert task.run_to_completion(**QUICK_AUTO_METHOD)["status"] == "promoted"
    task.wait_for_version(1)
    quoted = task.list_items("versions")[0]["examples"][0]
    text, messages = quoted["input"], make_messages(quoted["input"])

    def is_served():
        task.send_chat("a question on billing")
        sent_texts = [message["content"] for message in backend.chat_requests[-1].body["messages"]]
        return any(text in sent_text for sent_text in sent_texts)

    assert is_served()
    if channel == "messages":
        task.upload_examples([{"messages": messages, "output": "other"}])
    elif channel == "private":
        task.upload_examples([{"input": text, "output": quoted["output"]}], shareable=False)
    else:
        give_output(channel, task, send_request(task, text, INSTRUCTION), text, "other")
    assert not is_served()


def test_upload_keeps_outputs_that_depend_on_the_system_prompt(task):
    task.send_labelled_requests([ROW], system="first")
    task.send_labelled_requests([ROW | {"output": "billing"}], system="second")
    task.upload_examples([ROW | {"output": "other"}])
    assert list_values(task, "output") == ["shipping", "billing", "other"]


def test_label_for_a_pending_request_is_flagged(task, server):
    texts = ["feedback", "console", "upload", "unrequested"]
    completion_ids = [send_request(task, text, INSTRUCTION) for text in texts]
    history = [*make_messages("first"), {"role": "assistant", "content": "ok"}]
    history += make_messages("history", system=None)
    history_id = task.send_chat(messages=history).parse().id
    task.wait_for_completions(5)
    task.update_settings(paused=True)
    fingerprints = dict(zip(completion_ids[:3], map(compute_fingerprint, texts), strict=False))
    limits = {"seed": 0, "budget_tokens": 1, "time_limit_seconds": 1, "label_changes": 0}
    with closing(Database(server.database_url)) as database:
        with database.write() as session:
            run = Run(id=f"run-{task.name}", task_id=task.name, method="auto", params={}, **limits)
            run.trigger, run.state = RunTrigger.REQUEST, RunState.AWAITING_LABELS
            session.add(run)
            session.flush()
            for completion_id, fingerprint in (fingerprints | {history_id: None}).items():
                keys = {"completion_id": completion_id, "input_fingerprint": fingerprint}
                session.add(LabelRequest(run_id=run.id, before="a", after="b", **keys))
        for text, completion_id in zip(texts, completion_ids, strict=True):
            channel = "feedback" if text == "unrequested" else text
            give_output(channel, task, completion_id, text, "billing")
        task.upload_examples([{"messages": history, "output": "billing"}])
        with database.read() as session:
            query = select(Example.was_requested).filter_by(task_id=task.name).order_by(Example.id)
            assert session.exec(query).all() == [True, True, True, False, True]
