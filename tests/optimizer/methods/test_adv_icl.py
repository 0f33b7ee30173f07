import json
import math
import re

import pytest
from starlette.responses import JSONResponse

from core.protocol.chat_response import TokenLogprobs, TopLogprob
from core.text.normalization import compute_fingerprint
from optimizer.dataset.cases import is_held_out
from optimizer.methods.adv_icl.algorithm import compute_loss
from optimizer.methods.adv_icl.discriminator import MIN_PROBABILITY, compute_real_probability
from tests.support.fake_backend import (
    INSTRUCTION,
    TEAMS,
    FakeBackend,
    answer_from_examples,
    get_demonstrations,
    make_completion,
    make_error_response,
)
from tests.support.server import Server, Task, get_error_message, make_tickets

SINGLE_ITERATION_PARAMS = {"iterations": 1, "samples": 6, "rewrites": 2, "examples": 3}


def make_logprobs(**probabilities):
    top_logprobs = [
        TopLogprob(token.replace("_", " "), math.log(p)) for token, p in probabilities.items()
    ]
    return [TokenLogprobs(top_logprobs[0].token, top_logprobs)]


def test_loss_matches_hand_computed_value():
    # 0.6 / (0.6 + 0.2) = 0.75, and (0.3 + 0.1) / (0.4 + 0.4) = 0.5.
    real_probabilities = [
        compute_real_probability(make_logprobs(A=0.6, B=0.2, The=0.1)),
        compute_real_probability(make_logprobs(B=0.4, A=0.3, _A=0.1)),
    ]
    # 0.1 / (0.1 + 0.4) = 0.2, and an unlisted A is at most 0.1, so 0.1 / (0.1 + 0.9) = 0.1.
    generated_probabilities = [
        compute_real_probability(make_logprobs(B=0.4, A=0.1)),
        compute_real_probability(make_logprobs(B=0.9, The=0.1)),
    ]
    assert real_probabilities + generated_probabilities == pytest.approx([0.75, 0.5, 0.2, 0.1])
    # (ln 0.75 + ln 0.5) / 2 + (ln 0.8 + ln 0.9) / 2 = -0.490415 - 0.164252
    assert compute_loss(real_probabilities, generated_probabilities) == pytest.approx(
        -0.654667, abs=1e-6
    )


def test_extreme_discriminator_probability_is_clamped():
    assert compute_real_probability(make_logprobs(A=1, B=1e-30)) == 1 - MIN_PROBABILITY
    assert compute_real_probability(make_logprobs(B=1, A=1e-30)) == MIN_PROBABILITY


def classify_request(body):
    last_content = str(body["messages"][-1]["content"])
    if body.get("logprobs"):
        return "verdict"
    if last_content.endswith("Say it in other words."):
        return "rewording"
    return "variation" if last_content.endswith("Write a similar example.") else "other"


def respond_to_adv_icl(body):
    """Route correctly only after a rewrite: of the instruction for billing, else of examples."""
    system, prompt = body["messages"][0]["content"], body["messages"][-1]["content"]
    match classify_request(body):
        case "verdict":
            confidence = 0.9 if "Reworded" in system else 0.6
            real_probability = 1 - confidence if "no idea" in prompt else confidence
            top_logprobs = [
                {"token": t, "logprob": math.log(p)}
                for t, p in (("A", real_probability), ("B", 1 - real_probability))
            ]
            completion = make_completion({"role": "assistant", "content": "A"})
            completion["choices"][0]["logprobs"] = {
                "content": [{"token": "A", "top_logprobs": top_logprobs}]
            }
            return JSONResponse(completion)
        case "rewording":
            return f"Reworded in way number {body['seed']}"
        case "variation":
            return f"Input: clearer {body['seed']}\nOutput: {re.search('Output: (.*)', prompt)[1]}"
    if system.startswith("You invent"):
        return answer_from_examples(body)
    learned_teams = [
        output
        for text, output in get_demonstrations(body)
        if "clearer" in text and output != "billing"
    ]
    learned_teams += ["billing"] * ("Reworded" in system)
    return next((team for team in learned_teams if f"on {team}" in prompt), "no idea")


@pytest.fixture
def labelled_task(backend, task):
    backend.respond = respond_to_adv_icl
    task.send_labelled_requests(make_tickets(90))
    return task


def run_adv_icl(task, **params):
    return task.run_to_completion(
        method="adv-icl", params=SINGLE_ITERATION_PARAMS | {"samples": 20} | params
    )


@pytest.mark.parametrize(
    ("optimize", "expected_teams"),
    [("both", TEAMS), ("instruction", TEAMS[:1]), ("examples", TEAMS[1:])],
)
def test_rewrites_that_lower_loss_are_promoted_and_served(
    backend, labelled_task, optimize, expected_teams
):
    assert run_adv_icl(labelled_task, optimize=optimize)["status"] == "promoted"
    labelled_task.wait_for_version(1)
    outputs = [
        labelled_task.send_chat(f"new on {team}").parse().choices[0].message.content
        for team in TEAMS
    ]
    assert tuple(output for output in outputs if output in TEAMS) == expected_teams
    system, *other_messages = backend.chat_requests[-1].body["messages"]
    assert system["content"].startswith(INSTRUCTION)
    assert "system" not in [message["role"] for message in other_messages]


def test_rewrite_that_only_fools_discriminator_is_not_kept(backend, labelled_task):
    def respond(body):
        if classify_request(body) != "other":
            return respond_to_adv_icl(body)
        # The discriminator takes any output but "no idea" for real.
        if "Reworded" in body["messages"][0]["content"]:
            return "unclear"
        return (
            "no idea"
            if "on billing" in body["messages"][-1]["content"]
            else respond_to_adv_icl(body)
        )

    backend.respond = respond
    assert run_adv_icl(labelled_task)["status"] == "promoted"
    version = labelled_task.list_items("versions")[0]
    assert not version["instruction"]
    assert "rewritten" in [example["source"] for example in version["examples"]]


def test_rewrite_that_raises_score_is_kept_with_uninformative_discriminator(backend, labelled_task):
    def respond(body):
        if classify_request(body) == "verdict":
            body["messages"][-1]["content"] = ""
        return respond_to_adv_icl(body)

    backend.respond = respond
    run = run_adv_icl(labelled_task)
    assert (run["status"], run["score"]) == ("promoted", 1)


def test_iteration_rewrites_discriminator_before_generator(backend, labelled_task):
    run_adv_icl(labelled_task)
    bodies = [call.body for call in backend.chat_requests]
    rewrites = [
        request_type
        for request_type in map(classify_request, bodies)
        if request_type in ("rewording", "variation")
    ]
    assert rewrites == (["rewording"] * 2 + ["variation"] * 6) * 2
    prompts = [
        body["messages"][-1]["content"] for body in bodies if classify_request(body) == "rewording"
    ]
    assert [INSTRUCTION in text for text in prompts] == [False, False, True, True]
    last_body = [body for body in bodies if classify_request(body) == "verdict"][-1]
    assert "Reworded" in last_body["messages"][0]["content"]
    assert {verdict for _, verdict in get_demonstrations(last_body)} == {"A", "B"}


def test_private_examples_are_excluded_from_rewriter_and_block(backend, labelled_task):
    run_adv_icl(labelled_task)
    rewrite_bodies = [
        call.raw_body
        for call in backend.chat_requests
        if classify_request(call.body) in ("rewording", "variation")
    ]
    assert "secret" not in f"{rewrite_bodies} {labelled_task.list_items('versions')}"


def test_initial_demonstrations_are_shareable_training_examples(backend, task):
    task.update_settings(instruction=INSTRUCTION)
    task.upload_examples(make_tickets(60), shareable=True)
    backend.respond = lambda body: (
        respond_to_adv_icl(body)
        if classify_request(body) != "other"
        else answer_from_examples(body)
    )
    run_adv_icl(task)
    demonstrations = task.list_items("versions")[0]["examples"]
    inputs = {example["id"]: example["input"] for example in task.list_items("examples")}
    assert sorted(demonstration["output"] for demonstration in demonstrations) == sorted(TEAMS)
    assert all(
        inputs[demonstration["example_id"]] == demonstration["input"]
        for demonstration in demonstrations
    )
    assert not any(
        is_held_out(compute_fingerprint(demonstration["input"])) for demonstration in demonstrations
    )


@pytest.mark.parametrize("unshare_method", ["task", "delete"])
def test_unsharing_example_revokes_version_rewritten_from_it(labelled_task, unshare_method):
    labelled_task.update_settings(share_examples=True)
    run_adv_icl(labelled_task)
    examples = labelled_task.list_items("versions")[0]["examples"]
    rewritten = next(
        demonstration for demonstration in examples if demonstration["source"] == "rewritten"
    )
    labelled_task.wait_for_version(1)
    if unshare_method == "task":
        labelled_task.update_settings(share_examples=False)
    else:
        labelled_task.api.delete(f"{labelled_task.path}/examples/{rewritten['example_id']}")
    for headers in ({}, {"X-Shotcaller-Version": "1"}):
        assert (
            labelled_task.send_chat(extra_headers=headers).headers["x-shotcaller-version"] == "none"
        )
    assert "withdrawn" in get_error_message(
        labelled_task.api.put(f"{labelled_task.path}/active", json={"version": 1}), 409
    )


@pytest.mark.parametrize("returns_error", [False, True])
def test_backend_without_logprobs_fails_run_before_search(backend, labelled_task, returns_error):
    backend.respond = lambda body: (
        make_error_response(400, "unknown field")
        if returns_error and "logprobs" in body
        else answer_from_examples(body)
    )
    run = run_adv_icl(labelled_task)
    assert run["status"] == "failed"
    assert len({str(call.body["messages"]) for call in backend.evaluation_requests}) <= 2
    assert "logprobs" in run["reason"]


@pytest.mark.slow
def test_remote_discriminator_receives_only_shareable_examples(tmp_path, backend):
    with FakeBackend() as discriminator:
        backend.respond = discriminator.respond = respond_to_adv_icl
        with Server(
            tmp_path, "--backend", backend.url, discriminator__url=discriminator.url
        ) as server:
            task = Task(server, "remote")
            task.send_labelled_requests(make_tickets(60))
            task.update_settings(instruction=INSTRUCTION)
            assert "stood in" in json.dumps(run_adv_icl(task)["notes"])
            assert discriminator.chat_requests == []
            task.api.put(f"{task.path}/active", json={"version": None})
            rows = [
                row | {"input": row["input"].replace("secret", "open")} for row in make_tickets(30)
            ]
            task.upload_examples(rows, shareable=True)
            run_adv_icl(task)
    assert any(b"open" in call.raw_body for call in discriminator.chat_requests)
    assert not any(b"secret" in call.raw_body for call in discriminator.chat_requests)
