"""Tests that requested labels are no fair sample, and that the gain shown is that on traffic."""

import pytest

from tests.optimizer.gate.test_biased_feedback import send_corrections
from tests.optimizer.gate.test_current_baseline import label_requested_completions
from tests.optimizer.gate.test_gate_limits import count_held_out
from tests.support.responders import make_rule_based_responder
from tests.support.server import make_tickets, wait_until


def resolve_proposal(task, run):
    label_requested_completions(task, run)
    wait_until(lambda: task.list_items("runs")[0]["awaits"] is None)
    return task.list_items("runs")[0]


def test_gain_of_block_promoted_without_label_requests_is_gain_on_traffic(backend, task):
    backend.respond = make_rule_based_responder(lambda n: n % 20 >= 13, lambda n: True)
    send_corrections(task, make_tickets(200))
    run = task.run_to_completion()
    assert (run["status"], run["score"] - run["baseline_score"]) == ("promoted", 1)
    evidence = task.list_items("versions")[0]["evidence"]
    lower_bound, upper_bound = evidence["gain_interval"]
    assert 0.55 < lower_bound < 0.65 < upper_bound < 0.75
    gains = [run["evidence"]["gain"], evidence["gain"], task.get_state()["gain"]]
    assert gains == pytest.approx([0.65] * 3)


def test_gain_of_rejected_block_is_gain_on_traffic(backend, task):
    backend.respond = make_rule_based_responder(lambda n: n % 2, lambda n: n % 2 or n % 4 == 0)
    send_corrections(task, make_tickets(120))
    respond = backend.respond

    def is_tested(body):
        return count_held_out([{"input": body["messages"][-1]["content"]}])

    almost_baseline = make_rule_based_responder(lambda n: n % 2, lambda n: n % 2 or n < 10)
    backend.respond = lambda body: (almost_baseline if is_tested(body) else respond)(body)
    run = task.run_to_completion()
    assert (run["status"], run["score"] > 0) == ("rejected", True)
    assert run["evidence"]["gain"] == pytest.approx(run["score"] / 2)


def test_requested_labels_neither_start_search_nor_inflate_later_gate(backend, task):
    backend.respond = make_rule_based_responder(lambda n: n % 4, lambda n: True)
    task.update_settings(promotion="manual")
    rows = make_tickets(400)
    send_corrections(task, rows[:200])
    task.send_traffic(rows[200:])
    proposal = task.run_to_completion()
    assert len(proposal["requested_labels"]) >= 20
    assert proposal["evidence"]["gain_interval"][1] < 0.4
    run = resolve_proposal(task, proposal)
    assert (run["is_open"], run["evidence"]["gain"]) == (True, pytest.approx(0.25, abs=0.05))
    assert task.get_state()["waiting_for"].startswith("A decision on the proposed version 1")

    task.start_run()
    wait_until(lambda: task.list_items("runs")[0]["status"] == "proposed")
    wait_until(lambda: task.list_items("runs")[0]["awaits"] is None)
    evidence = task.list_items("runs")[0]["evidence"]
    assert evidence["held_out"] == count_held_out(rows[:200:4])
    assert evidence["gain"] == pytest.approx(0.25, abs=0.07)


def test_requested_labels_do_not_hide_regressions_from_later_run(backend, task):
    backend.respond = make_rule_based_responder(lambda n: n % 4, lambda n: n % 4 != 1)
    send_corrections(task, make_tickets(200))
    assert resolve_proposal(task, task.run_to_completion())["status"] == "rejected"
    task.start_run()
    wait_until(lambda: task.list_items("runs")[0]["status"] in ("promoted", "rejected"))
    assert task.get_state()["active_version"] is None


def test_requested_labels_are_not_evidence_of_drift(backend, task):
    backend.respond = make_rule_based_responder(lambda n: n % 4 == 0, lambda n: n % 4)
    task.send_labelled_requests(make_tickets(120))
    assert task.run_to_completion()["status"] == "promoted"
    task.wait_for_version(1, text="secret1")
    send_corrections(task, make_tickets(120, start=120))
    proposal = task.run_to_completion()
    label_requested_completions(
        task, proposal | {"requested_labels": proposal["requested_labels"][:5]}
    )
    run = task.run_to_completion()
    assert (run["challenges"], run["evidence"]["held_out"]) == (1, 30)
