"""Tests of promotion and rollback under selection bias, rating-only feedback and drift."""

import json

import pytest

from tests.support.fake_backend import (
    INSTRUCTION,
    get_demonstrations,
    is_generator_request,
)
from tests.support.responders import make_rule_based_responder
from tests.support.server import Server, Task, make_tickets, wait_until


def send_corrections(task, rows):
    labels = [
        {"completion_id": id_, "output": row["output"]}
        for row, id_, output in task.send_traffic(rows)
        if output != row["output"]
    ]
    task.api.post("/v1/feedback", json=labels).raise_for_status()


def fulfill_label_requests(task, run):
    for label_request in run["requested_labels"]:
        expected_output = label_request["input"].split()[-1]
        task.send_feedback(
            completion_id=label_request["completion_id"], output=expected_output
        ).raise_for_status()
    wait_until(lambda: task.list_items("runs")[0]["status"] in ("promoted", "rejected"))
    return task.list_items("runs")[0]


def test_net_harmful_block_is_rejected_when_labels_are_corrections(backend, task):
    backend.respond = make_rule_based_responder(lambda n: n % 4, lambda n: n % 8 in (0, 1, 2, 3))
    send_corrections(task, make_tickets(240))
    run = task.run_to_completion()
    assert (run["status"], task.get_state()["active_version"]) == ("proposed", None)
    assert 0 < len(run["requested_labels"]) <= 60
    assert all(
        label_request["before"] != label_request["after"]
        for label_request in run["requested_labels"]
    )
    assert "requested_labels" in task.get_state()["waiting_for"]
    assert fulfill_label_requests(task, run)["status"] == "rejected"


@pytest.mark.parametrize("resolution", ["labels", "setting"])
def test_proposed_block_is_promoted_without_second_search(backend, task, resolution):
    backend.respond = make_rule_based_responder(lambda n: n % 4, lambda n: True)
    send_corrections(task, make_tickets(120))
    task.send_traffic(make_tickets(150, start=120))
    run = task.run_to_completion()
    assert run["status"] == "proposed"
    backend.requests.clear()
    if resolution == "setting":
        task.update_settings(fair_labels=True)
    resolved_run = fulfill_label_requests(
        task, run if resolution == "labels" else {"requested_labels": []}
    )
    assert (resolved_run["id"], resolved_run["status"], backend.chat_requests) == (
        run["id"],
        "promoted",
        [],
    )
    task.wait_for_version(1, text="secret1")


def test_uploaded_errors_are_treated_as_biased_sample(backend, task):
    backend.respond = make_rule_based_responder(lambda n: n % 4, lambda n: n % 8 in (0, 1, 2, 3))
    task.upload_examples(
        [row for row, _, output in task.send_traffic(make_tickets(240)) if output != row["output"]]
    )
    assert task.run_to_completion()["status"] == "proposed"


def test_unanswered_label_requests_count_against_candidate(backend, task):
    backend.respond = make_rule_based_responder(lambda n: n % 4, lambda n: True)
    send_corrections(task, make_tickets(120))
    task.send_traffic(make_tickets(150, start=120))
    label_requests = task.run_to_completion()["requested_labels"]
    for label_request in label_requests[8:]:
        task.api.delete(
            f"{task.path}/completions/{label_request['completion_id']}"
        ).raise_for_status()
    assert (
        fulfill_label_requests(task, {"requested_labels": label_requests[:8]})["status"]
        == "rejected"
    )


def test_unbiased_sample_is_promoted_without_label_requests(backend, task):
    backend.respond = make_rule_based_responder(lambda n: n % 4, lambda n: True)
    task.send_labelled_requests(make_tickets(100))
    task.send_traffic(make_tickets(160, start=100))
    assert task.run_to_completion()["status"] == "promoted"


def test_block_that_regresses_one_class_is_rejected(backend, task):
    backend.respond = make_rule_based_responder(lambda n: n % 3 == 0, lambda n: n % 3)
    task.send_labelled_requests(make_tickets(200))
    run = task.run_to_completion()
    assert (run["status"], "class “billing”" in run["reason"]) == ("rejected", True), run["reason"]
    assert run["score"] > run["baseline_score"]


def test_regression_on_baselines_constant_prediction_is_allowed(backend, task):
    respond_with_block = make_rule_based_responder(None, lambda n: n % 9)
    backend.respond = lambda body: (
        respond_with_block(body)
        if get_demonstrations(body) or is_generator_request(body)
        else "billing"
    )
    task.send_labelled_requests(make_tickets(150))
    assert task.run_to_completion()["status"] == "promoted"


def run_extraction(backend, task, get_block_fields):
    """Run PIAST on JSON labels. With a block, outputs also have `get_block_fields(body)`."""
    expected_fields = {"a": "x", "b": "y", "c": "z", "day": "monday"}

    def extract_fields(body):
        if is_generator_request(body):
            return f"a note from Ines Lund, number {body['seed']}"
        if "secret" not in body["messages"][-1]["content"]:
            return json.dumps(expected_fields)
        if get_demonstrations(body):
            return json.dumps(expected_fields | get_block_fields(body))
        return json.dumps({"day": "monday", "note": "-"})

    backend.respond = extract_fields
    task.send_labelled_requests([row | {"output": expected_fields} for row in make_tickets(40)])
    return task.run_to_completion()


def test_field_regression_is_rejected(backend, task):
    run = run_extraction(backend, task, lambda _: {"day": "friday"})
    assert (run["status"], "field “day”" in run["reason"]) == ("rejected", True), run["reason"]


def test_finalist_that_leaks_a_name_is_replaced_by_its_masked_copy(backend, task):
    run = run_extraction(
        backend, task, lambda body: {"note": "for Lund"} if "Lund" in str(body) else {}
    )
    assert (run["status"], run["score"]) == ("promoted", 1)
    assert any("a safer one was tested" in note for note in run["notes"])
    assert "Lund" not in json.dumps(task.list_items("versions"))


def encode_as_letters(number):
    return "".join(chr(ord("a") + int(digit)) for digit in f"{number:03}")


@pytest.mark.parametrize(
    ("input_template", "output_template", "expected_status"),
    [
        ("note", "E{code}.9", "promoted"),
        ("note", "wir haben die Ware{w} mit dem Dienst{w} heute gesandt", "promoted"),
        ("note", "Your door code is 48{n}.", "rejected"),
        (
            "I am Eva{w} Roe{w}",
            "Your claim is with Ann{w} Lee{w}, who will call you today.",
            "rejected",
        ),
    ],
    ids=["class", "noun", "number", "name"],
)
def test_copied_class_or_noun_is_allowed_but_copied_entity_is_rejected(
    backend, task, input_template, output_template, expected_status
):
    def render_template(template, number):
        return template.format(n=number, code=number % 60, w=encode_as_letters(number))

    def copy_every_third_output(body):
        if not get_demonstrations(body):
            return "?"
        number = int(body["messages"][-1]["content"].split()[-1])
        return (
            get_demonstrations(body)[0][1]
            if number % 3 == 0
            else render_template(output_template, number)
        )

    backend.respond = copy_every_third_output
    task.update_settings(instruction="Answer the note.", scorer="exact")
    rows = [
        {
            "input": f"{render_template(input_template, n)} {n}",
            "output": render_template(output_template, n),
        }
        for n in range(120)
    ]
    task.upload_examples(rows, shareable=True)
    run = task.run_to_completion(method="auto", params={"rounds": 0})
    assert (run["status"], "repeat a name" in run["reason"]) == (
        expected_status,
        expected_status == "rejected",
    )


def send_ratings(task, rows, is_positive=lambda row, output: output == row["output"]):
    scores = [
        {"completion_id": id_, "score": is_positive(row, output)}
        for row, id_, output in task.send_traffic(rows)
    ]
    task.api.post("/v1/feedback", json=scores).raise_for_status()


@pytest.mark.parametrize("expected_status", ["promoted", "rejected"])
def test_ab_test_decides_when_feedback_is_only_ratings(backend, task, expected_status):
    backend.respond = make_rule_based_responder(lambda n: n % 2, lambda n: True)
    send_ratings(task, make_tickets(80))
    run = task.run_to_completion()
    assert (run["status"], "trial_share" in run["reason"]) == ("proposed", True)
    assert task.send_chat("secret1").headers["x-shotcaller-version"] == "none"

    task.update_settings(trial_share=0.5)
    arms_by_user = [
        {
            task.send_chat(f"secret{n}", user=f"u{u}").headers["x-shotcaller-version"]
            for n in range(3)
        }
        for u in range(12)
    ]
    assert {len(arms) for arms in arms_by_user} == {1} and set.union(*arms_by_user) == {"1", "none"}  # noqa: PT018
    if expected_status == "rejected":
        backend.respond = make_rule_based_responder(lambda n: True, lambda n: n % 2)
    send_ratings(task, make_tickets(130, start=100))
    wait_until(lambda: task.list_items("runs")[0]["status"] == expected_status)
    assert task.get_state()["active_version"] == (1 if expected_status == "promoted" else None)
    assert task.get_state()["trial_version"] is None


def test_holdout_share_reports_live_gain(backend, task):
    backend.respond = make_rule_based_responder(lambda n: n % 2, lambda n: True)
    task.create_version()
    task.update_settings(holdout_share=0.5)
    send_ratings(task, make_tickets(100))
    lower_bound, upper_bound = task.get_state()["live_gain"]["gain_interval"]
    assert 0 < lower_bound < 0.5 < upper_bound
    assert {row["reason"] for row in task.list_items("completions")} == {None, "holdout"}


@pytest.mark.parametrize(("has_drifted", "expected_version"), [(True, None), (False, 1)])
def test_drift_check_rolls_back_only_regressed_version(
    backend, task, has_drifted, expected_version
):
    task.send_labelled_requests(make_tickets(40))
    task.run_to_completion()
    if has_drifted:
        backend.respond = make_rule_based_responder(lambda n: True, lambda n: False)
    task.send_labelled_requests(make_tickets(20, start=40))
    run = task.run_to_completion()
    assert task.get_state()["active_version"] == expected_version
    assert run["rolled_back"] is has_drifted
    assert "newer than its promotion" in str([run["reason"], run["notes"]])
    assert task.list_items("versions")[0]["rolled_back"] is has_drifted


def test_version_that_loses_to_holdout_is_rolled_back_unless_paused(tmp_path, backend):
    # With this min_labels no search is scheduled, so only the holdout can cause a rollback.
    settings = {"optimizer__interval_seconds": 1, "optimizer__min_labels": 1000}
    with Server(tmp_path, "--backend", backend.url, **settings) as server:
        paused_task, task = Task(server, "paused"), Task(server, "drifting")
        for rated_task in (paused_task, task):
            rated_task.send_labelled_requests(make_tickets(40))
            rated_task.run_to_completion()
            rated_task.update_settings(holdout_share=0.5, paused=rated_task is paused_task)
        backend.respond = make_rule_based_responder(lambda n: True, lambda n: False)
        for rated_task in (paused_task, task):
            send_ratings(rated_task, make_tickets(100, start=40))
        wait_until(lambda: task.list_items("versions")[0]["rolled_back"])
        assert paused_task.get_state()["active_version"] == 1


def test_reworded_instruction_keeps_labels_that_it_mentions(task):
    task.send_labelled_requests(make_tickets(60), system="Which desk: billing, shipping, returns?")
    task.update_settings(fair_labels=True)
    task.send_traffic(make_tickets(100, start=60))
    assert (task.run_to_completion()["status"], task.get_state()["misfits"]) == ("promoted", 0)


def test_corrections_alone_do_not_roll_back_better_version(backend, task):
    backend.respond = make_rule_based_responder(lambda n: n % 4 == 0, lambda n: n % 4)
    task.send_labelled_requests(make_tickets(120))
    assert task.run_to_completion()["status"] == "promoted"
    task.wait_for_version(1, text="secret1")
    send_corrections(task, make_tickets(120, start=120))
    run = task.run_to_completion()
    assert (run["status"], run["challenges"]) == ("proposed", 1)
    assert fulfill_label_requests(task, run)["status"] == "rejected"
    assert task.get_state()["active_version"] == 1


def test_version_is_revalidated_after_model_or_template_change(tmp_path, backend):
    with Server(tmp_path, "--backend", backend.url, optimizer__interval_seconds=1) as server:
        task, reworded_fields = (
            Task(server, "changing"),
            {"system": f"Please: {INSTRUCTION} Thanks."},
        )
        task.send_labelled_requests(make_tickets(40))
        task.run_to_completion()
        for number, changed_fields in (
            (2, {"model": "large"}),
            (3, {"model": "large"} | reworded_fields),
        ):
            task.wait_for_version(number - 1, **({"model": "large"} if number == 3 else {}))
            task.send_traffic(make_tickets(25), **changed_fields)
            wait_until(lambda n=number: task.get_state()["active_version"] == n)
            assert task.list_items("runs")[0]["trigger"] == "change"
            task.wait_for_version(number, **changed_fields)
        assert len({str(version["examples"]) for version in task.list_items("versions")}) == 1

        backend.respond = make_rule_based_responder(lambda n: n % 2, lambda n: False)
        task.send_traffic(make_tickets(25), model="other", **reworded_fields)
        wait_until(lambda: task.list_items("runs")[0]["status"] == "rejected")
        assert task.send_chat("secret1", model="other").headers["x-shotcaller-version"] == "none"


def test_examples_of_split_category_are_excluded(backend, task):
    task.send_labelled_requests(make_tickets(60))
    task.run_to_completion()
    system = "Route the ticket to invoices, refunds, shipping or returns."
    rows = [
        row | {"output": ("invoices", "refunds")[n % 2]} if row["output"] == "billing" else row
        for n, row in enumerate(make_tickets(30, start=60))
    ]
    task.send_labelled_requests(rows, system=system)
    backend.requests.clear()
    task.run_to_completion()
    excluded_examples = task.api.get(f"{task.path}/examples?misfits=true").json()["data"]
    assert (
        [example["output"] for example in excluded_examples]
        == ["billing"] * task.get_state()["misfits"]
        != []
    )
    assert len(excluded_examples) == 20
    assert {call.body["messages"][0]["content"] for call in backend.evaluation_requests} == {system}
    assert "billing" not in str(
        [get_demonstrations(call.body) for call in backend.evaluation_requests]
    )
