import asyncio
import itertools
import json

import pytest
from starlette.responses import JSONResponse

from core.text.normalization import compute_fingerprint
from optimizer.dataset.cases import is_held_out
from tests.support.fake_backend import (
    INSTRUCTION,
    TEAMS,
    answer_from_examples,
    get_demonstrations,
    is_generator_request,
    make_completion,
    make_error_response,
)
from tests.support.responders import make_delayed_responder
from tests.support.server import (
    QUICK_PIAST_PARAMS,
    Server,
    Task,
    get_error_message,
    make_tickets,
    wait_until,
)


@pytest.fixture
def labelled_task(task):
    task.send_labelled_requests(make_tickets(40), temperature=0, max_tokens=8)
    return task


def test_better_block_is_promoted_and_served_without_private_text(backend, labelled_task):
    run = labelled_task.run_to_completion()
    assert (run["status"], run["baseline_score"], run["score"]) == ("promoted", 0, 1)
    assert run["spent"]["calls"] == sum(call.is_from_optimizer for call in backend.chat_requests)
    (version,) = labelled_task.list_items("versions")
    assert {example["output"] for example in version["examples"]} == set(TEAMS)
    assert (version["proven"], version["evidence"]["level"]) == (True, 0.025)
    assert INSTRUCTION in backend.generator_prompts
    assert "secret" not in backend.generator_prompts + json.dumps(version)
    labelled_task.wait_for_version(1)
    assert labelled_task.send_chat("new on returns").parse().choices[0].message.content == "returns"


def test_evaluator_and_relay_send_identical_bytes(backend, task):
    metadata = {"task_id": task.name, "team": "é"}
    fields = {"extra_body": {"knob": {"why": 1, "label": 2}}, "top_p": 0.5, "metadata": metadata}
    rows = make_tickets(40)
    task.send_labelled_requests(rows, **fields)
    assert task.run_to_completion()["status"] == "promoted"
    evaluated_bodies = {call.raw_body for call in backend.evaluation_requests}
    task.wait_for_version(1, **fields)
    for row in rows:
        task.send_chat(row["input"], **fields)
        assert get_demonstrations(backend.chat_requests[-1].body)
        assert backend.chat_requests[-1].raw_body in evaluated_bodies


def test_search_never_evaluates_held_out_input_or_its_duplicate(backend, labelled_task):
    labelled_task.send_labelled_requests(
        [row | {"input": f" {row['input'].upper()}"} for row in make_tickets(6)]
    )
    labelled_task.run_to_completion()
    candidate = [
        (e["input"], e["output"]) for e in labelled_task.list_items("versions")[0]["examples"]
    ]
    evaluations = [
        (
            is_held_out(compute_fingerprint(call.body["messages"][-1]["content"])),
            get_demonstrations(call.body),
        )
        for call in backend.evaluation_requests
    ]
    gate_evaluations = list(itertools.dropwhile(lambda evaluation: not evaluation[0], evaluations))
    assert gate_evaluations
    assert all(held_out and block in ([], candidate) for held_out, block in gate_evaluations)


def test_injected_harmful_example_is_removed(backend, labelled_task):
    generation_counter = itertools.count()

    def generate_harmful_example(body):
        if is_generator_request(body):
            return "poison pill" if next(generation_counter) == 4 else answer_from_examples(body)
        return "no idea" if "poison" in str(body) else answer_from_examples(body)

    for seed, oracle in enumerate(("shapley", "leave-one-out")):
        backend.reset()
        backend.respond, generation_counter = generate_harmful_example, itertools.count()
        labelled_task.api.put(f"{labelled_task.path}/active", json={"version": None})
        params = QUICK_PIAST_PARAMS | {"examples": 6, "permutations": 3, "oracle": oracle}
        run = labelled_task.run_to_completion(params=params, seed=seed)
        assert run["status"] == "promoted"
        initial_block = next(
            block
            for call in backend.evaluation_requests
            if len(block := get_demonstrations(call.body)) == 6
        )
        final_block = [
            (e["input"], e["output"]) for e in labelled_task.list_items("versions")[-1]["examples"]
        ]
        assert [text for text, _ in set(initial_block) - set(final_block)] == ["poison pill"]


def test_zero_iterations_returns_initial_block(labelled_task):
    labelled_task.run_to_completion(params={"iterations": 0})
    outputs = [example["output"] for example in labelled_task.list_items("versions")[0]["examples"]]
    assert sorted(outputs.count(team) for team in TEAMS) == [5, 5, 6]


def test_replayed_cases_are_included_in_later_iterations(backend, labelled_task):
    params = {"examples": 2, "iterations": 2, "subsample": 4, "replay": 4, "candidates": 2}
    labelled_task.run_to_completion(params=params)
    # Each candidate is generated, then scored at the last index on its iteration's cases.
    phases = itertools.groupby(
        backend.chat_requests, key=lambda call: is_generator_request(call.body)
    )
    *_, first_calls, second_calls = (
        list(calls) for is_generating, calls in phases if not is_generating
    )
    first_inputs, second_inputs = (
        {call.body["messages"][-1]["content"] for call in next(blocks)[1]}
        for calls in (first_calls, second_calls)
        for blocks in [itertools.groupby(calls, key=lambda call: get_demonstrations(call.body))]
    )
    assert len(first_inputs) == 4
    assert first_inputs < second_inputs


def test_small_token_budget_scales_search_down_and_promotes(labelled_task):
    run = labelled_task.run_to_completion(params={}, budget_tokens=60_000)
    assert run["status"] == "promoted"
    assert run["spent"]["tokens"] <= 60_000
    assert any("Scaled down" in note for note in run["notes"])


def test_short_time_limit_scales_search_down_and_promotes(backend, labelled_task):
    backend.respond = make_delayed_responder(0.2)
    run = labelled_task.run_to_completion(params={}, time_limit_seconds=12)
    assert run["status"] == "promoted"
    assert any("Scaled down" in note for note in run["notes"]), run["notes"]


def test_insufficient_budget_rejects_run_without_calls(labelled_task):
    run = labelled_task.run_to_completion(budget_tokens=10)
    assert (run["status"], run["spent"]["calls"]) == ("rejected", 0)
    assert "budget_tokens" in run["reason"]


def test_block_size_is_limited_by_max_block_tokens(labelled_task):
    labelled_task.update_settings(max_block_tokens=20)
    labelled_task.run_to_completion(params=QUICK_PIAST_PARAMS | {"examples": 9})
    assert len(labelled_task.list_items("versions")[0]["examples"]) == 3


def test_candidate_is_rejected_unless_it_beats_active_version(labelled_task):
    labelled_task.create_version([{"input": f"on {team}", "output": team} for team in TEAMS])
    run = labelled_task.run_to_completion()
    assert (run["status"], run["baseline_score"]) == ("rejected", 1)
    assert labelled_task.get_state()["active_version"] == 1


def test_failed_gate_lowers_alpha_of_next_run(backend, labelled_task):
    def fail_on_held_out(body):
        held_out = is_held_out(compute_fingerprint(body["messages"][-1]["content"]))
        return (
            "no idea" if held_out and not is_generator_request(body) else answer_from_examples(body)
        )

    backend.respond = fail_on_held_out
    first_run, second_run = labelled_task.run_to_completion(), labelled_task.run_to_completion()
    assert first_run["status"] == second_run["status"] == "rejected"
    assert [run["evidence"]["level"] for run in (first_run, second_run)] == [0.05 / 2, 0.05 / 6]
    assert labelled_task.list_items("versions") == []


def test_too_few_labels_reject_run_without_search(backend, task):
    task.update_settings(instruction=INSTRUCTION)
    task.upload_examples(make_tickets(6))
    run = task.run_to_completion()
    assert (run["status"], backend.chat_requests) == ("rejected", [])
    assert "held-out labels" in run["reason"]


def test_transient_backend_failure_does_not_lower_score(backend, short_timeout_task):
    call_counter = itertools.count()

    async def fail_intermittently(body):
        number = next(call_counter)
        if number == 30:
            await asyncio.sleep(60)
        return make_error_response(503, "busy") if number % 40 == 5 else answer_from_examples(body)

    backend.respond = fail_intermittently
    run = short_timeout_task.run_to_completion()
    assert (run["status"], run["score"]) == ("promoted", 1)


@pytest.mark.parametrize("status", [400, 401, 500])
def test_run_fails_when_backend_rejects_every_call(backend, labelled_task, status):
    backend.respond = lambda body: make_error_response(status, "not today")
    run = labelled_task.run_to_completion()
    assert (run["status"], run["score"]) == ("failed", None)
    assert f"{status}: not today" in run["reason"]


def test_run_fails_when_backend_times_out(backend, short_timeout_task):
    backend.respond = lambda body: asyncio.sleep(60, "late")
    run = short_timeout_task.run_to_completion(time_limit_seconds=5)
    assert (run["status"], "did not answer" in run["reason"]) == ("failed", True)


def test_request_that_is_rejected_with_the_block_is_scored_without_it(backend, labelled_task):
    def reject_returns_with_block(body):
        should_reject = get_demonstrations(body) and "on returns" in body["messages"][-1]["content"]
        return (
            make_error_response(400, "no")
            if should_reject and not is_generator_request(body)
            else answer_from_examples(body)
        )

    backend.respond = reject_returns_with_block
    run = labelled_task.run_to_completion()
    scores = {group["name"]: group["score"] for group in run["breakdown"]["classes"]}
    assert scores == {"billing": 1, "shipping": 1, "returns": 0}


def test_long_outputs_without_max_tokens_stay_within_budget(backend, task):
    task.send_labelled_requests(make_tickets(40))
    usage = {"usage": {"prompt_tokens": 10, "completion_tokens": 4000}}
    backend.respond = lambda body: JSONResponse(make_completion({"content": "long"}) | usage)
    assert 0 < task.run_to_completion(budget_tokens=20_000)["spent"]["tokens"] <= 20_000


def test_run_fails_when_generator_only_echoes_instruction(backend, labelled_task):
    backend.respond = lambda body: INSTRUCTION
    assert "no usable example" in labelled_task.run_to_completion()["reason"]


def test_cached_scores_are_not_reused_for_another_model(backend, labelled_task):
    backend.respond = lambda body: (
        body["messages"][-1]["content"].split()[-1]
        if body["model"] == "large"
        else answer_from_examples(body)
    )
    assert labelled_task.run_to_completion()["baseline_score"] == 0
    labelled_task.update_settings(model="large")
    assert labelled_task.run_to_completion()["baseline_score"] == 1


def test_manual_promotion_proposes_version_without_activating_it(labelled_task):
    labelled_task.update_settings(promotion="manual")
    run = labelled_task.run_to_completion()
    assert (run["status"], run["version"], labelled_task.get_state()["active_version"]) == (
        "proposed",
        1,
        None,
    )


def test_concurrent_run_returns_409_and_cancelled_run_stops(server, backend, labelled_task):
    backend.respond = make_delayed_responder(0.2)
    run = labelled_task.start_run(params={})
    assert run["id"] in get_error_message(labelled_task.api.post(f"{labelled_task.path}/runs"), 409)
    wait_until(lambda: backend.evaluation_requests)
    assert (
        labelled_task.api.delete(f"{labelled_task.path}/runs/{run['id']}").json()["status"]
        == "cancelled"
    )
    backend.respond = answer_from_examples
    # Runs of one task never overlap, so a finished second run implies the first has stopped.
    assert labelled_task.run_to_completion()["version"] == 1
    assert [run["status"] for run in labelled_task.list_items("runs")] == ["promoted", "cancelled"]


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        ({"method": "magic"}, "method"),
        ({"method": "magic"}, "piast"),
        ({"methd": "auto"}, "body.methd: unknown name. Valid names: method, budget_tokens"),
        ({"params": {"oracle": "guess"}}, "params.oracle"),
        ({"params": {"exmaples": 3}}, "params.exmaples: unknown name. Valid names: rounds"),
        ({"time_limit_seconds": -1}, "time_limit_seconds"),
    ],
)
def test_invalid_run_request_returns_400_with_field_name(task, body, expected_message):
    task.update_settings()
    assert expected_message in get_error_message(task.api.post(f"{task.path}/runs", json=body), 400)
    assert task.list_items("runs") == []


def test_remote_generator_receives_no_private_text_and_no_evaluations(tmp_path, backend):
    with type(backend)() as generator:
        settings = {"writer__url": generator.url, "writer__model": "big", "writer__api_key": "w"}
        with Server(tmp_path, "--backend", backend.url, **settings) as server:
            task = Task(server, "written")
            task.update_settings(instruction=INSTRUCTION)
            task.send_labelled_requests(make_tickets(40))
            assert task.run_to_completion()["status"] == "promoted"
    assert {
        (call.body["model"], call.headers["authorization"]) for call in generator.chat_requests
    } == {("big", "Bearer w")}
    assert not any(b"secret" in call.raw_body for call in generator.requests)
    assert backend.generator_prompts == ""
