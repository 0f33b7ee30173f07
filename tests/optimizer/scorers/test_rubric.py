"""Tasks that a judge scores with a rubric, on logged requests that have no label."""

import asyncio
import json
import re
import threading

import pytest

from tests.models.test_evaluations import run_evaluation
from tests.models.test_teacher import import_logs, make_log_row
from tests.optimizer.methods.test_gepa import (
    GEPA_METHOD,
    RULE,
    get_reflection_prompts,
    is_reflection_request,
    make_rows,
)
from tests.support.documentation import read_code_blocks, run_shell_block
from tests.support.fake_backend import INSTRUCTION, answer_from_examples, is_generator_request
from tests.support.server import AUTO_METHOD, QUICK_AUTO_METHOD, get_error_message, wait_until
from tests.support.storage import dump_tables

RUBRIC = "The reply apologizes, and names a next step."
EXPLANATION = "It has no apology."


def is_judge_request(body):
    return "The rubric:" in body["messages"][0]["content"]


def respond_with_rubric(body):
    """Apologize if the system prompt has `RUBRIC` or `RULE`, and judge by that apology."""
    system_prompt, text = (body["messages"][index]["content"] for index in (0, -1))
    if is_judge_request(body):
        is_met = "<assistant>Sorry" in text
        return EXPLANATION if len(body["messages"]) > 2 else "Yes" if is_met else "No"
    if is_reflection_request(body):
        return RULE
    if is_generator_request(body):
        return answer_from_examples(body)
    apology = "Sorry. " if RUBRIC in system_prompt or RULE in system_prompt else ""
    return f"{apology}You wrote: {text}"


def log_requests(task, count, start=0):
    rows = [
        make_log_row(f"secret{n} is broken", "small", "unverified", user=f"{task.name}-{n}")
        for n in range(start, start + count)
    ]
    import_logs(task, rows).raise_for_status()


@pytest.fixture
def rubric_task(task, backend):
    backend.respond = respond_with_rubric
    task.update_settings(rubric=RUBRIC, instruction=INSTRUCTION, share_examples=True)
    return task


def test_logged_requests_prove_a_block_and_never_enter_it(task, backend, server, tmp_path):
    backend.respond = respond_with_rubric
    task.update_settings(share_examples=True)
    log_requests(task, 60)
    run_shell_block(read_code_blocks("docs/scorers.md", "sh")[0], task, tmp_path)
    (run,) = task.list_items("runs")
    assert (run["status"], run["baseline_score"], run["score"]) == ("promoted", 0, 1)
    assert run["evidence"]["fixed"] == []
    assert (task.get_state()["scorer"], task.list_items("examples")) == ("judge", [])
    for call in backend.chat_requests:
        assert b"unverified" not in call.raw_body
        assert "secret" not in json.dumps(call.body["messages"][:-1])
    assert "You wrote: secret" not in dump_tables(server)

    evaluation = run_evaluation(task, versions=["active", "none"])
    assert evaluation["source"] == "requests"
    assert [(row["score"], row["count"]) for row in evaluation["results"]] == [(1, 60), (0, 60)]


def test_gate_scores_only_requests_that_the_search_did_not(rubric_task, backend):
    log_requests(rubric_task, 60)
    run = rubric_task.run_to_completion(**QUICK_AUTO_METHOD)
    texts = [
        call.body["messages"][-1]["content"]
        for call in backend.evaluation_requests
        if RUBRIC in call.body["messages"][0]["content"] and not is_judge_request(call.body)
    ]
    assert len(texts) == len(set(texts)) > run["evidence"]["held_out"] > 20


def test_gate_scores_traffic_instead_of_uploaded_failures(rubric_task, backend):
    log_requests(rubric_task, 130)
    rubric_task.upload_examples(make_rows(100))
    rubric_task.create_version([], instruction=RUBRIC, activate=False)
    backend.respond = lambda body: (
        "No"
        if is_judge_request(body) and "secret" in body["messages"][-1]["content"]
        else respond_with_rubric(body)
    )
    run = rubric_task.run_to_completion(version=1)
    assert (run["status"], run["evidence"]["gain"]) == ("rejected", 0)


def test_writer_reads_the_explanation_but_no_logged_request(rubric_task, backend):
    log_requests(rubric_task, 50)
    assert "nothing to read" in rubric_task.run_to_completion(**GEPA_METHOD)["reason"]
    rubric_task.upload_examples(make_rows(10))
    assert rubric_task.run_to_completion(**GEPA_METHOD)["status"] == "promoted"
    (prompt,) = get_reflection_prompts(backend)
    assert f"<rubric>{RUBRIC}" in prompt
    assert f"<problem>{EXPLANATION}" in prompt
    assert "secret" not in prompt


@pytest.mark.parametrize("label_count", [0, 30])
def test_every_stage_of_auto_accepts_cases_without_a_label(rubric_task, backend, label_count):
    backend.respond = lambda body: "No" if is_judge_request(body) else respond_with_rubric(body)
    log_requests(rubric_task, 24)
    if label_count:
        rubric_task.upload_examples(make_rows(label_count))
    run = rubric_task.run_to_completion(method="auto", params={"rounds": 1})
    assert run["reason"].startswith("No block led")


def test_erased_request_is_not_sent_again_and_the_run_continues(rubric_task, backend, server):
    task, erasure_finished = rubric_task, threading.Event()

    async def respond(body):
        if is_judge_request(body):
            await asyncio.to_thread(erasure_finished.wait, 60)
        return respond_with_rubric(body)

    backend.respond = respond
    log_requests(task, 60, start=1000)
    task.start_run(**AUTO_METHOD)
    judge_call = wait_until(
        lambda: next((call for call in backend.chat_requests if is_judge_request(call.body)), None)
    )
    number = re.search(r"secret(\d+)", judge_call.raw_body.decode())[1]
    task.api.delete(f"/v1/users/{task.name}-{number}").raise_for_status()
    backend.requests.clear()
    erasure_finished.set()
    assert task.wait_for_run()["status"] == "promoted"
    assert not any(f"secret{number}".encode() in call.raw_body for call in backend.chat_requests)
    assert f"secret{number} is" not in dump_tables(server)


def test_rubric_excludes_other_scorers(rubric_task):
    response = rubric_task.api.patch(rubric_task.path, json={"scorer": "rouge"})
    assert "With a rubric" in get_error_message(response, 400)
    assert rubric_task.update_settings(scorer="rouge", rubric=None)["scorer"] == "rouge"
