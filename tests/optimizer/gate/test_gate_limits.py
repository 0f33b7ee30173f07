"""Tests that no limit cuts the gate short, and that an unfinished test decides nothing."""

import asyncio
import itertools

import pytest
from starlette.responses import JSONResponse

from core.text.normalization import compute_fingerprint
from optimizer.dataset.cases import is_held_out
from tests.optimizer.gate.test_biased_feedback import send_corrections
from tests.support.fake_backend import (
    INSTRUCTION,
    answer_from_examples,
    get_demonstrations,
    is_generator_request,
    make_completion,
)
from tests.support.responders import make_rule_based_responder
from tests.support.server import AUTO_METHOD, make_tickets

TIME_LIMIT_SECONDS = 8
INITIAL_BLOCK_PARAMS = {"examples": 3, "iterations": 0}


def is_held_out_text(text):
    return is_held_out(compute_fingerprint(text))


def is_held_out_request(body):
    return not is_generator_request(body) and is_held_out_text(body["messages"][-1]["content"])


def count_held_out(rows):
    return sum(is_held_out_text(row["input"]) for row in rows)


def slow_down_after(backend, is_trigger, delay_seconds=2):
    """Delay every response, starting at the first request that satisfies `is_trigger`."""
    respond, is_slow = backend.respond, False

    async def respond_slowly(body):
        nonlocal is_slow
        if is_slow := is_slow or is_trigger(body):
            await asyncio.sleep(delay_seconds)
        return respond(body)

    backend.respond = respond_slowly


def fill_response_cache(task):
    """Complete a search, so that the next one reaches the gate within any time limit."""
    task.update_settings(promotion="manual")
    task.run_to_completion(params=INITIAL_BLOCK_PARAMS)


def has_block(body):
    return not is_generator_request(body) and bool(get_demonstrations(body))


@pytest.mark.parametrize("is_trigger", [is_held_out_request, has_block], ids=["gate", "search"])
def test_gate_finishes_when_backend_slows_down(backend, task, is_trigger):
    rows = make_tickets(60)
    task.send_labelled_requests(rows)
    slow_down_after(backend, is_trigger)
    run = task.run_to_completion(**AUTO_METHOD, time_limit_seconds=TIME_LIMIT_SECONDS)
    assert run["status"] == "promoted", run["reason"]
    assert run["evidence"]["held_out"] == count_held_out(rows)


def test_selection_bias_check_finishes_after_time_limit(backend, task):
    backend.respond = make_rule_based_responder(lambda n: n % 3, lambda n: True)
    send_corrections(task, make_tickets(90))
    fill_response_cache(task)
    slow_down_after(backend, is_held_out_request, delay_seconds=0.3)
    run = task.run_to_completion(params=INITIAL_BLOCK_PARAMS, time_limit_seconds=1)
    assert run["evidence"]["doubt"]["unlabelled"]["replayed"] == 60


def test_drift_check_finishes_after_time_limit(backend, labelled_task):
    labelled_task.run_to_completion()
    backend.respond = make_rule_based_responder(lambda n: True, lambda n: False)
    labelled_task.send_labelled_requests(make_tickets(20, start=40))
    slow_down_after(backend, lambda body: True, delay_seconds=0.5)
    run = labelled_task.run_to_completion(time_limit_seconds=1)
    assert (run["challenges"], run["evidence"]["held_out"]) == (1, 20)


@pytest.mark.parametrize("expected_reason", ["did not answer", "too busy"])
def test_run_fails_when_backend_becomes_unavailable_during_gate(
    backend, short_timeout_task, expected_reason
):
    async def respond(body):
        if is_held_out_request(body) and expected_reason == "too busy":
            backend.waiting_count = 100
            await asyncio.sleep(1.1)
        elif is_held_out_request(body):
            await asyncio.sleep(60)
        return answer_from_examples(body)

    fill_response_cache(short_timeout_task)
    backend.respond = respond
    short_timeout_task.start_run(params=INITIAL_BLOCK_PARAMS, time_limit_seconds=1)
    run = short_timeout_task.wait_for_run(timeout_seconds=120)
    assert (run["status"], run["evidence"]) == ("failed", None)
    assert expected_reason in run["reason"]


def respond_with_usage(body, prompt_tokens):
    return JSONResponse(make_completion({"content": answer_from_examples(body)}, prompt_tokens))


def test_sample_size_is_fixed_from_remaining_tokens(backend, task):
    task.update_settings(instruction=INSTRUCTION)
    task.upload_examples(make_tickets(600))
    backend.respond = lambda body: respond_with_usage(body, 100)
    run = task.run_to_completion(budget_tokens=30_000)
    assert run["status"] == "promoted", run["reason"]
    held_out_calls = [
        call for call in backend.evaluation_requests if is_held_out_request(call.body)
    ]
    assert len(held_out_calls) == 2 * run["evidence"]["held_out"] < 300
    assert run["spent"]["tokens"] <= 30_000


def test_gate_does_not_start_if_tokens_cannot_show_training_gain(backend, task):
    task.update_settings(instruction=INSTRUCTION)
    task.upload_examples(make_tickets(600))
    respond = make_rule_based_responder(lambda n: n % 5, lambda n: True)
    backend.respond = lambda body: JSONResponse(make_completion({"content": respond(body)}, 100))
    run = task.run_to_completion(params=INITIAL_BLOCK_PARAMS, budget_tokens=8000)
    assert "could show the finalist's gain" in run["reason"]
    assert (run["status"], run["evidence"]) == ("rejected", None)
    assert not any(is_held_out_request(call.body) for call in backend.evaluation_requests)


def test_unfinished_test_spends_no_alpha_and_is_retried_twice(backend, task):
    task.send_labelled_requests(make_tickets(60))
    call_counter = itertools.count()

    def use_budget_during_gate(body):
        is_expensive = is_held_out_request(body) and next(call_counter) % 100 == 0
        return respond_with_usage(body, 10**5 if is_expensive else 10)

    backend.respond = use_budget_during_gate
    for is_retry_due in (True, True, False):
        call_counter = itertools.count()
        run = task.run_to_completion(budget_tokens=10**5)
        assert (run["status"], run["evidence"]) == ("rejected", None)
        assert "decided nothing" in run["reason"]
        assert ("next tick" in task.get_state()["waiting_for"]) is is_retry_due
    backend.respond = answer_from_examples
    run = task.run_to_completion()
    assert (run["status"], run["evidence"]["level"]) == ("promoted", 0.025)
