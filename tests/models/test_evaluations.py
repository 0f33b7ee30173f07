import asyncio
import json

import pytest

from tests.support.documentation import read_code_blocks, run_shell_block
from tests.support.evaluations import run_evaluation, start_evaluation
from tests.support.fake_backend import INSTRUCTION, TEAMS, get_demonstrations, make_error_response
from tests.support.server import get_error_message, make_messages, make_tickets, wait_until
from tests.support.storage import dump_tables

COMPARE, CHECK, VALIDATE = read_code_blocks("docs/evaluations.md", "sh")
ALL_TEAMS = [{"input": f"a note on {team}", "output": team} for team in TEAMS]


@pytest.fixture
def labelled_task(task):
    task.update_settings(instruction=INSTRUCTION, model="small")
    task.upload_examples(make_tickets(60))
    return task


def test_versions_and_models_are_compared_and_nothing_changes(labelled_task, backends, tmp_path):
    task = labelled_task
    task.create_version(ALL_TEAMS[:2])
    backends[2].respond = lambda body: body["messages"][-1]["content"].split()[-1]
    state = task.get_state()
    assert "66.7%" in run_shell_block(COMPARE, task, tmp_path)

    (evaluation,) = task.list_items("evaluations")
    results = {(row["model"], row["version"]): row for row in evaluation["results"]}
    assert {key: round(row["score"], 2) for key, row in results.items()} == {
        ("small", 1): 0.67,
        ("small", None): 0,
        ("large", 1): 1,
        ("large", None): 1,
    }
    result = results["small", 1]
    assert 0.5 < result["score_interval"][0] < result["score"] < result["score_interval"][1] < 0.8
    assert result["difference"]["gain"] == pytest.approx(2 / 3)
    assert results["large", None]["difference"]["model"] == "small"
    scores_by_class = {row["name"]: row["score"] for row in result["breakdown"]["classes"]}
    assert scores_by_class == {"billing": 1, "shipping": 1, "returns": 0}
    assert result["calls"]["prompt_tokens"] > results["small", None]["calls"]["prompt_tokens"]
    assert all(call.is_from_optimizer for backend in backends for call in backend.chat_requests)
    assert (task.get_state(), task.list_items("runs")) == (state, [])


def test_new_weights_under_an_old_name_fail_the_check(
    labelled_task, routing_server, replicas, tmp_path
):
    task = labelled_task
    task.create_version(ALL_TEAMS)
    rows = "".join(f"canary{n} on {TEAMS[n % 3]};{TEAMS[n % 3]}\n" for n in range(30))
    (tmp_path / "regression.csv").write_text(f"Text;Label\n{rows}")
    run_shell_block(CHECK, task, tmp_path)
    for replica in replicas:
        replica.respond = lambda body: "billing"
    output = run_shell_block(f"{CHECK.strip()} --json", task, tmp_path, exit_code=5)
    assert json.loads(output)["results"][0]["score"] == pytest.approx(1 / 3)
    assert len(task.list_items("examples")) == 60
    assert "canary" not in dump_tables(routing_server)


def test_version_is_not_scored_on_an_example_that_it_quotes(labelled_task, replicas):
    labelled_task.create_version(make_tickets(3))
    (result,) = run_evaluation(labelled_task)["results"]
    assert (result["count"], result["skipped"]) == (57, 3)
    for call in [call for replica in replicas for call in replica.chat_requests]:
        assert call.body["messages"][-1]["content"] not in dict(get_demonstrations(call.body))


def test_hand_written_block_becomes_proven_through_the_gate(labelled_task, tmp_path):
    task = labelled_task
    task.create_version()
    run_shell_block(VALIDATE, task, tmp_path)
    _, written, proven = task.list_items("versions")
    assert (written["proven"], proven["proven"], proven["active"]) == (False, True, True)
    assert (proven["examples"], proven["evidence"]["against"]) == (written["examples"], 1)

    task.create_version(ALL_TEAMS[:1], activate=False)
    assert task.run_to_completion(version=4)["status"] == "rejected"
    assert task.get_state()["active_version"] == 3


def test_evaluation_names_the_cause_of_a_failure(labelled_task):
    path = f"{labelled_task.path}/evaluations"
    response = labelled_task.api.post(path, json={"versions": [7]})
    assert "no version 7" in get_error_message(response, 404)
    response = labelled_task.api.post(path, json={"versions": ["latest"]})
    assert "a version number, 'active' or 'none'" in get_error_message(response, 400)
    evaluation = run_evaluation(labelled_task, budget_tokens=100)
    assert (evaluation["status"], evaluation["results"]) == ("failed", [])
    assert "budget_tokens" in evaluation["reason"]
    evaluation = run_evaluation(labelled_task, time_limit_seconds=1e-9)
    assert evaluation["status"] == "failed"
    assert "time_limit_seconds" in evaluation["reason"]


def test_active_is_each_models_own_version(labelled_task):
    task = labelled_task
    task.create_version(ALL_TEAMS[:1])
    assert task.run_to_completion(model="large")["version"] == 2
    results = run_evaluation(task, versions=["active", "1"], models=["small", "large"])["results"]
    subjects = [(row["model"], row["version"]) for row in results]
    assert subjects == [("small", 1), ("large", 2), ("large", 1)]


def test_rejected_request_scores_zero(labelled_task, replicas):
    def respond(body):
        team = body["messages"][-1]["content"].split()[-1]
        return make_error_response(400, "Too long.") if team == "billing" else team

    for replica in replicas:
        replica.respond = respond
    evaluation = run_evaluation(labelled_task)
    assert evaluation["results"][0]["score"] == pytest.approx(2 / 3)
    assert "20 requests were rejected" in evaluation["notes"][0]


def test_quotes_in_an_instruction_or_without_the_template_are_not_scored(task):
    tickets = make_tickets(30)
    rows = [row | {"input": f"Please route this ticket:\n{row['input']}"} for row in tickets]
    task.send_labelled_requests(rows)
    task.create_version(tickets[:2], instruction=f"Note that {tickets[12]['input']} is billing.")
    (result,) = run_evaluation(task)["results"]
    assert (result["count"], result["skipped"]) == (27, 3)


def test_output_limit_fits_every_label_of_a_file(task, replicas):
    task.update_settings(instruction=INSTRUCTION, model="small", scorer="exact")
    for row in make_tickets(3):
        run_evaluation(task, [row | {"output": "word " * 100}])
    limits = [call.body["max_tokens"] for replica in replicas for call in replica.chat_requests]
    assert min(limits) > 100


def test_judge_of_an_evaluation_does_not_use_the_response_cache(task, routing_server, replicas):
    task.update_settings(instruction=INSTRUCTION, model="small", scorer="judge")
    for replica in replicas:
        replica.respond = lambda body: "yes, canary"
    assert run_evaluation(task, make_tickets(3))["status"] == "completed"
    assert "canary" not in dump_tables(routing_server)


def test_erasure_cancels_an_evaluation_whose_file_has_the_user(task, routing_server, replicas):
    async def never_respond(_body):
        await asyncio.sleep(30)

    task.update_settings(instruction=INSTRUCTION, model="small", scorer="exact")
    for replica in replicas:
        replica.respond = never_respond
    row = {"messages": make_messages("canary on billing"), "user": "bea", "output": "billing"}
    start_evaluation(task, [row])
    wait_until(lambda: any(replica.chat_requests for replica in replicas))
    task.api.delete("/v1/users/bea").raise_for_status()
    assert task.list_items("evaluations")[0]["status"] == "cancelled"
    assert "canary" not in dump_tables(routing_server)


def test_error_for_an_unknown_model_names_the_listed_ones(labelled_task, backends):
    for backend in backends:
        backend.respond = lambda body: make_error_response(404, "No such model.")
    reason = run_evaluation(labelled_task, versions=["none"], models=["smal"])["reason"]
    assert reason.endswith(("lists these models: small.", "lists these models: large."))
