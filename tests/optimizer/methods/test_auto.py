import json
import math
from collections import Counter

import pytest
from starlette.responses import JSONResponse

from core.text.normalization import compute_fingerprint
from optimizer.dataset.cases import is_held_out
from optimizer.llm.staleness_check import SAMPLE_SIZE
from tests.support.fake_backend import (
    INSTRUCTION,
    TEAMS,
    answer_from_examples,
    get_demonstrations,
    is_generator_request,
    make_completion,
    make_error_response,
)
from tests.support.responders import copy_matching_demonstration, strip_hint
from tests.support.server import (
    AUTO_METHOD,
    make_messages,
    make_product_rows,
    make_tickets,
    make_user_message,
)


def test_private_labels_produce_generated_block_and_evidence(backend, task):
    task.send_labelled_requests(make_tickets(60))
    run = task.run_to_completion(**AUTO_METHOD)
    (version,) = task.list_items("versions")
    assert (run["status"], run["score"], version["nearest"]) == ("promoted", 1, None)
    assert "secret" not in json.dumps(version) + backend.generator_prompts
    evidence = run["evidence"]
    held_out_ids = [
        e["id"] for e in task.list_items("examples") if is_held_out(compute_fingerprint(e["input"]))
    ]
    assert (evidence["fixed"], evidence["broken"]) == (held_out_ids, [])
    assert 0.8 < evidence["gain_interval"][0] < evidence["gain"] == 1
    word_count = sum(len(f"{e['input']} {e['output']}".split()) for e in version["examples"])
    assert evidence["tokens_added"] == {"cached": word_count, "uncached": 0}
    assert run["spent"]["calls"] < 500


def test_retrieval_is_promoted_when_better_and_fitted_on_all_labels(backend, task):
    backend.respond, rows = copy_matching_demonstration, make_product_rows(240)
    task.send_labelled_requests(rows)
    task.update_settings(share_examples=True)
    run = task.run_to_completion(**AUTO_METHOD)
    assert (run["status"], run["score"] > 0.9) == ("promoted", True)
    assert run["evidence"]["tokens_added"]["uncached"] > 0
    for call in backend.evaluation_requests:
        text, inputs = call.body["messages"][-1]["content"], dict(get_demonstrations(call.body))
        assert text not in inputs
        is_search_call = not is_held_out(compute_fingerprint(strip_hint(text)))
        real_inputs = [strip_hint(text) for text in inputs if "secret" in text]
        assert not (is_search_call and any(map(is_held_out, map(compute_fingerprint, real_inputs))))
    assert len(task.list_items("versions")[0]["nearest"]["example_ids"]) > 0.9 * len(rows)
    task.wait_for_version(1)

    task.upload_examples([{"input": "later has violin violin", "output": "returns"}])
    task.send_chat("later has violin violin")
    assert "later" not in str(get_demonstrations(backend.chat_requests[-1].body))

    corpus_example_id = task.list_items("versions")[0]["nearest"]["example_ids"][0]
    task.upload_examples([row | {"output": "billing"} for row in rows[:6]])
    assert task.get_state()["active_version"] == 1
    task.api.delete(f"{task.path}/examples/{corpus_example_id}").raise_for_status()
    assert task.send_chat().headers["x-shotcaller-version"] == "1"
    assert corpus_example_id not in task.list_items("versions")[0]["nearest"]["example_ids"]
    task.update_settings(share_examples=False)
    assert task.send_chat().headers["x-shotcaller-version"] == "none"
    assert "next tick" in task.get_state()["waiting_for"]


def test_static_block_is_preferred_to_retrieval_with_equal_score(backend, task):
    backend.respond = lambda body: (
        body["messages"][-1]["content"].split()[-1] if get_demonstrations(body) else "no idea"
    )
    task.send_labelled_requests(make_tickets(80))
    task.update_settings(share_examples=True)
    assert task.run_to_completion(**AUTO_METHOD)["evidence"]["tokens_added"]["uncached"] == 0


def test_sharing_gain_is_recommended_without_serving_private_examples(backend, task):
    def default_to_billing(body):
        should_default = get_demonstrations(body) and copy_matching_demonstration(body) == "no idea"
        return "billing" if should_default else copy_matching_demonstration(body)

    backend.respond = default_to_billing
    task.send_labelled_requests(make_product_rows(240))
    run = task.run_to_completion(**AUTO_METHOD)
    recommendation = task.get_state()["advice"][0]
    assert (run["status"], recommendation["action"]) == ("promoted", "share-examples")
    assert 45 < recommendation["points"] < 85
    assert f"about {recommendation['points']} points more" in recommendation["message"]
    assert "secret" not in json.dumps(task.list_items("versions")) + backend.generator_prompts


def test_search_extends_active_version_with_examples_for_its_errors(backend, task):
    backend.respond = lambda body: (
        answer_from_examples(body)
        if is_generator_request(body) or "mine on" in str(body)
        else "no idea"
    )
    task.send_labelled_requests(make_tickets(60))
    task.create_version([{"input": f"mine on {team}", "output": team} for team in TEAMS[:2]])
    assert task.run_to_completion(**AUTO_METHOD)["score"] == 1
    examples = task.list_items("versions")[1]["examples"]
    assert {e["output"] for e in examples} == set(TEAMS)
    assert {e["output"] for e in examples if e["source"] == "writer"} == {TEAMS[2]}


def test_manual_block_is_not_evaluated_on_its_demonstrations(backend, task):
    task.send_labelled_requests(make_tickets(60))
    task.create_version([row for row in make_tickets(20) if row["output"] != "returns"])
    assert task.run_to_completion(**AUTO_METHOD)["status"] == "promoted"
    for call in backend.evaluation_requests:
        assert call.body["messages"][-1]["content"] not in dict(get_demonstrations(call.body))


@pytest.mark.parametrize(
    ("required_text", "expected"),
    [("Output: ", {"layout": "inline"}), ("the label alone", {"layout": "turns"})],
)
def test_search_tries_inline_layout_and_instruction(backend, task, required_text, expected):
    def respond_if_text_present(body):
        system, last_content = (body["messages"][index]["content"] for index in (0, -1))
        return (
            answer_from_examples(body)
            if is_generator_request(body)
            else last_content.split()[-1]
            if required_text in system
            else "no"
        )

    backend.respond = respond_if_text_present
    task.send_labelled_requests(make_tickets(60))
    assert task.run_to_completion(**AUTO_METHOD)["score"] == 1
    assert task.list_items("versions")[0].items() >= expected.items()


def test_repeated_run_calls_backend_only_for_gate_and_cache_sample(backend, task):
    task.send_labelled_requests(make_tickets(60))
    task.update_settings(promotion="manual")
    task.run_to_completion(**AUTO_METHOD)
    request_counts = Counter(
        call.raw_body for call in backend.chat_requests if call.is_from_optimizer
    )
    assert max(request_counts.values()) == 1
    backend.reset()
    run = task.run_to_completion(**AUTO_METHOD)
    assert run["spent"]["calls"] == 2 * run["evidence"]["held_out"] + 2 * SAMPLE_SIZE
    sampled_calls = [
        call
        for call in backend.chat_requests
        if not is_held_out(compute_fingerprint(strip_hint(call.body["messages"][-1]["content"])))
    ]
    assert all(call.raw_body in request_counts for call in sampled_calls)
    has_block_counts = Counter(bool(get_demonstrations(call.body)) for call in sampled_calls)
    assert has_block_counts == {False: SAMPLE_SIZE, True: SAMPLE_SIZE}


def test_long_inputs_with_varying_system_prompt_are_promoted(task):
    for n, row in enumerate(make_tickets(60)):
        filler = " ".join(f"w{n}x{word}" for word in range(1000))
        messages = make_messages(f"{filler} {row['input']}", f"{INSTRUCTION} The customer is c{n}.")
        task.send_labelled_requests([row], messages=messages, max_tokens=8)
    task.update_settings(share_examples=True)
    run = task.run_to_completion(**AUTO_METHOD)
    assert run["status"] == "promoted"
    assert any("miss the backend's prefix cache" in note for note in run["notes"])
    assert run["evidence"]["tokens_added"]["cached"] == 0
    assert 0 < run["evidence"]["tokens_added"]["uncached"] <= 2000


def respond_with_billing_bias(body):
    """Favor the correct team, but add a bias to billing and to each demonstrated label."""
    if is_generator_request(body):
        return answer_from_examples(body)
    label_counts, expected_team = (
        Counter(output for _, output in get_demonstrations(body)),
        body["messages"][-1]["content"].split()[-1],
    )
    logits = {
        team: label_counts[team] + 1.5 * (team == expected_team) + 7 * (team == "billing")
        for team in TEAMS
    }
    prediction = max(logits, key=logits.get)
    if not body.get("logprobs"):
        return prediction
    log_normalizer = math.log(sum(map(math.exp, logits.values())))
    top_logprobs = [
        {"token": team[:4], "logprob": logit - log_normalizer} for team, logit in logits.items()
    ]
    completion = make_completion(
        {"role": "assistant", "content": prediction[:4]}, finish_reason="length"
    )
    completion["choices"][0]["logprobs"] = {
        "content": [{"token": prediction[:4], "top_logprobs": top_logprobs}]
    }
    return JSONResponse(completion)


def test_calibration_corrects_label_bias_that_no_single_edit_changes(backend, task):
    backend.respond = respond_with_billing_bias
    task.send_labelled_requests(make_tickets(80))
    run = task.run_to_completion(**AUTO_METHOD)
    assert (run["status"], run["score"]) == ("promoted", 1)
    logprob_inputs = [
        call.body["messages"][-1]["content"]
        for call in backend.chat_requests
        if "logprobs" in call.body
    ]
    assert logprob_inputs
    assert not any(is_held_out(compute_fingerprint(text)) for text in logprob_inputs)


@pytest.mark.parametrize("status", [400, 403])
def test_block_is_promoted_when_backend_rejects_logprobs(backend, task, status):
    def reject_logprobs(body):
        if body.get("logprobs"):
            return make_error_response(status, "no logprobs here")
        return (
            "no idea"
            if "returns" in body["messages"][-1]["content"][-8:]
            else answer_from_examples(body)
        )

    backend.respond = reject_logprobs
    task.send_labelled_requests(make_tickets(80))
    assert task.run_to_completion(**AUTO_METHOD)["status"] == "promoted"


def test_block_that_leaks_entities_loses_to_lower_scoring_block(backend, task):
    def extract_fields(body):
        system, last_content = (body["messages"][index]["content"] for index in (0, -1))
        if is_generator_request(body):
            return f"a note from Ines Lund, number {body['seed']}"
        if "secret" not in last_content or "Output: " in system:
            return json.dumps({"a": "x", "b": "y", "c": "wrong", "d": "wrong"})
        return json.dumps(
            {"a": "x", "b": "y", "c": "z", "d": "Lund"} if get_demonstrations(body) else {}
        )

    backend.respond = extract_fields
    task.send_labelled_requests(
        [row | {"output": {"a": "x", "b": "y", "c": "z", "d": "w"}} for row in make_tickets(60)]
    )
    run = task.run_to_completion(**AUTO_METHOD)
    assert (run["status"], run["score"]) == ("promoted", 0.5)


def test_examples_are_used_when_requests_have_common_conversation_prefix(backend, task):
    conversation_prefix = [*make_messages("a sample"), {"role": "assistant", "content": "billing"}]
    backend.respond = lambda body: (
        body["messages"][-1]["content"].split()[-1]
        if "Input: secret" in body["messages"][0]["content"]
        else answer_from_examples(body)
    )
    for row in make_tickets(80):
        task.send_labelled_requests(
            [row], messages=[*conversation_prefix, make_user_message(row["input"])]
        )
    task.update_settings(share_examples=True)
    assert task.run_to_completion(**AUTO_METHOD)["score"] == 1


def test_search_tries_length_instruction_for_free_text(backend, task):
    def respond_verbosely(body):
        system, last_content = (body["messages"][index]["content"] for index in (0, -1))
        output = f"we have now looked at {last_content.split()[0]} for you"
        return (
            answer_from_examples(body)
            if is_generator_request(body)
            else output + " and more" * 9 * ("about 8" not in system)
        )

    backend.respond = respond_verbosely
    task.send_labelled_requests(
        [
            row | {"output": f"we have now looked at {row['input'].split()[0]} for you"}
            for row in make_tickets(60)
        ]
    )
    assert task.run_to_completion(**AUTO_METHOD)["score"] == 1
    assert task.list_items("versions")[0]["instruction"] == "Keep your answer to about 8 words."


def test_varying_system_prompt_is_detected_despite_uploads(task):
    for n, row in enumerate(make_tickets(25)):
        first_turn = make_messages(row["input"], f"{INSTRUCTION} The customer is c{n}.")
        task.send_chat(messages=first_turn)
        task.send_chat(
            messages=[
                *first_turn,
                {"role": "assistant", "content": "?"},
                make_user_message(f"and {n}?"),
            ]
        )
    task.wait_for_completions(50)
    task.upload_examples(make_tickets(60))
    task.update_settings(fair_labels=True)
    run = task.run_to_completion(**AUTO_METHOD)
    assert run["evidence"]["tokens_added"]["cached"] == 0
    assert any("prefix cache" in note for note in run["notes"])


def test_long_shareable_examples_are_used_when_they_fit(backend, task):
    backend.respond = lambda body: (
        answer_from_examples(body)
        if is_generator_request(body) or "made-up" not in str(body)
        else "no idea"
    )
    task.send_labelled_requests(
        [row | {"input": f"{'filler ' * 230}{row['input']}"} for row in make_tickets(60)]
    )
    task.update_settings(share_examples=True)
    assert task.run_to_completion(**AUTO_METHOD)["score"] == 1


def test_oversized_inputs_are_used_as_revocable_excerpts(backend, task):
    backend.respond = lambda body: (
        answer_from_examples(body)
        if is_generator_request(body) or "made-up" not in str(body)
        else "no idea"
    )
    task.send_labelled_requests(
        [row | {"input": f"{'filler ' * 900}{row['input']}"} for row in make_tickets(60)]
    )
    task.update_settings(share_examples=True)
    assert task.run_to_completion(**AUTO_METHOD)["score"] == 1
    examples = task.list_items("versions")[0]["examples"]
    assert {example["output"] for example in examples} == set(TEAMS)
    assert all(len(example["input"]) < 610 and "secret" in example["input"] for example in examples)
    task.update_settings(share_examples=False)
    assert task.list_items("versions")[0]["withdrawn"]


def test_few_long_rows_do_not_disable_retrieval(backend, task):
    backend.respond, rows = copy_matching_demonstration, make_product_rows(240)
    task.send_labelled_requests(
        [row | {"input": "a " * 550 + row["input"]} for row in rows[:24]] + rows[24:]
    )
    task.update_settings(share_examples=True)
    assert task.run_to_completion(**AUTO_METHOD)["score"] > 0.9


def test_corrected_example_is_dropped_from_next_search(backend, task):
    def fail_on_secret1_prefix(body):
        return (
            "no idea"
            if "secret1" in body["messages"][-1]["content"]
            else answer_from_examples(body)
        )

    backend.respond, zero_round_request = (
        fail_on_secret1_prefix,
        {"method": "auto", "params": {"rounds": 0}},
    )
    task.send_labelled_requests(make_tickets(60))
    task.update_settings(share_examples=True)
    task.run_to_completion(**zero_round_request)
    *unchanged_pairs, (text, label) = [
        (e["input"], e["output"]) for e in task.list_items("versions")[0]["examples"]
    ]
    task.send_labelled_requests([{"input": text, "output": TEAMS[TEAMS.index(label) - 1]}])
    backend.requests.clear()
    task.run_to_completion(**zero_round_request)
    assert unchanged_pairs in [
        get_demonstrations(call.body) for call in backend.evaluation_requests
    ]


def test_stronger_generator_is_not_recommended_when_real_examples_fill_block(backend, task):
    def require_private_demonstration(body):
        can_answer = is_generator_request(body) or any(
            "secret" in text for text, _ in get_demonstrations(body)
        )
        return answer_from_examples(body) if can_answer else "billing"

    backend.respond = require_private_demonstration
    task.update_settings(instruction=INSTRUCTION)
    task.upload_examples(make_tickets(200))
    shareable_rows = [
        row | {"input": row["input"].replace("secret", "open")} for row in make_tickets(50)
    ]
    task.upload_examples(shareable_rows, shareable=True)
    recommendations = task.run_to_completion(method="auto", params={"rounds": 0})["advice"]
    assert [recommendation["action"] for recommendation in recommendations] == ["share-examples"]
