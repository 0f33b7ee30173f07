"""The effects of settings, sharing and deletion on scheduling, usage and the active version."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from optimizer.lifecycle.scheduler import WAITING_FOR_TICK
from tests.support.fake_backend import INSTRUCTION
from tests.support.responders import make_delayed_responder
from tests.support.server import make_tickets, wait_until

SEARCH_SETTINGS = {
    "share_examples": True,
    "max_block_tokens": 4000,
    "budget_tokens": 50_000,
    "method": "piast",
    "scorer": "exact",
    "instruction": f"{INSTRUCTION} Be brief.",
    "model": "small",
    "classes": ["billing"],
    "fair_labels": True,
}


@pytest.fixture
def uploaded_task(task):
    task.update_settings(instruction=INSTRUCTION)
    task.upload_examples(make_tickets(60))
    return task


def is_run_due(task):
    return task.get_state()["waiting_for"] == WAITING_FOR_TICK


def consume_due_run(task):
    run = task.start_run()
    task.api.delete(f"{task.path}/runs/{run['id']}").raise_for_status()
    assert not is_run_due(task)


def test_only_a_changed_search_setting_makes_a_run_due(uploaded_task):
    task = uploaded_task
    consume_due_run(task)
    task.update_settings(retention_days=7, promotion="manual", classes=[])
    assert not is_run_due(task)
    for name, value in SEARCH_SETTINGS.items():
        task.update_settings(**{name: value})
        assert is_run_due(task), name
        consume_due_run(task)
        task.update_settings(**{name: value})
        assert not is_run_due(task), name


@pytest.mark.parametrize("start", [0, 60], ids=["existing", "new"])
def test_making_examples_shareable_makes_a_run_due(uploaded_task, start):
    task = uploaded_task
    consume_due_run(task)
    task.upload_examples(make_tickets(3, start), shareable=True)
    assert is_run_due(task)
    consume_due_run(task)
    task.upload_examples(make_tickets(3, start) + make_tickets(1, 99), shareable=True)
    assert not is_run_due(task)


def start_slow_run(task, backend):
    backend.respond = make_delayed_responder(0.2)
    task.start_run()
    wait_until(lambda: task.list_items("runs")[0]["spent"].get("tokens"))


def test_setting_changed_during_a_run_makes_another_due(uploaded_task, backend):
    start_slow_run(uploaded_task, backend)
    uploaded_task.update_settings(max_block_tokens=4000)
    backend.respond = make_delayed_responder(0)
    uploaded_task.wait_for_run()
    assert is_run_due(uploaded_task)


def read_metrics(server):
    """Return the counters by name and labels, and the remaining daily budget."""
    families = list(text_string_to_metric_families(server.api.get("/metrics").text))
    counters = {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        if family.type == "counter"
        for sample in family.samples
    }
    budget = next(family for family in families if family.name.endswith("budget_left_tokens"))
    return counters, budget.samples[0].value


def test_deleting_a_task_lowers_no_counter_and_refunds_no_budget(uploaded_task, server, backend):
    uploaded_task.create_version()
    start_slow_run(uploaded_task, backend)
    previous_counters, previous_budget = read_metrics(server)
    server.api.delete(uploaded_task.path).raise_for_status()
    counters, budget = read_metrics(server)
    assert budget <= previous_budget
    assert not [key for key, value in previous_counters.items() if counters.get(key, 0) < value]
