import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.fake_backend import INSTRUCTION, get_demonstrations
from tests.support.server import Server, Task, get_error_message, make_tickets


def test_patch_creates_task_and_null_restores_default(task):
    assert task.update_settings(max_block_tokens=50, promotion="manual")["max_block_tokens"] == 50
    state = task.update_settings(max_block_tokens=None)
    assert (state["max_block_tokens"], state["promotion"]) == (2000, "manual")
    assert (state["active_version"], state["waiting_for"]) == (None, "50 more labels. It has 0.")


@pytest.mark.parametrize(
    "settings", [{"scorer": "vibes"}, {"method": "magic"}, {"budget_tokens": 0}, {"colour": "red"}]
)
def test_invalid_setting_is_named_in_error(task, settings):
    assert next(iter(settings)) in get_error_message(task.api.patch(task.path, json=settings), 400)
    assert task.name in get_error_message(task.api.get(task.path), 404)


def test_model_and_instruction_are_inferred_from_traffic(task):
    task.send_labelled_requests(make_tickets(20))
    assert (task.get_state()["model"], task.get_state()["instruction"]) == ("small", INSTRUCTION)


def test_lists_are_paginated(task):
    task.upload_examples(make_tickets(5))
    items, cursor = [], {}
    for expected_has_more in (True, True, False):
        page = task.api.get(f"{task.path}/examples", params={"limit": 2} | cursor).json()
        assert (page["object"], page["has_more"]) == ("list", expected_has_more)
        items += page["data"]
        cursor = {"after": items[-1]["id"]}
    assert items == task.list_items("examples")
    assert "limit" in get_error_message(task.api.get(f"{task.path}/examples?limit=0"), 400)


def test_page_of_large_rows_ends_early(task):
    rows = [{"input": f"{number} {'x' * 1_900_000}", "output": "billing"} for number in range(11)]
    task.upload_examples(rows).raise_for_status()
    first_page = task.api.get(f"{task.path}/examples").json()
    cursor = {"after": first_page["data"][-1]["id"]}
    last_page = task.api.get(f"{task.path}/examples", params=cursor).json()
    assert [(len(page["data"]), page["has_more"]) for page in (first_page, last_page)] == [
        (9, True),
        (2, False),
    ]


def test_active_version_can_be_changed_and_cleared(backend, task):
    assert task.create_version([{"input": "first", "output": "1"}])["proven"] is False
    task.create_version([{"input": "second", "output": "2"}])
    for version, expected in ((1, [("first", "1")]), (None, [])):
        task.api.put(f"{task.path}/active", json={"version": version}).raise_for_status()
        task.send_chat(system="Any frame.", model="any")
        assert get_demonstrations(backend.chat_requests[-1].body) == expected
    assert "version 3" in get_error_message(
        task.api.put(f"{task.path}/active", json={"version": 3}), 404
    )


def test_deleting_task_deletes_all_its_data(task):
    task.create_version()
    task.send_labelled_requests(make_tickets(2))
    task.api.delete(task.path).raise_for_status()
    assert task.send_chat().headers["x-shotcaller-version"] == "none"
    assert len(task.wait_for_completions()) == 1
    assert task.list_items("examples") == task.list_items("versions") == []


def test_example_is_not_accessible_through_another_task(server, task):
    task.upload_examples(make_tickets(1))
    other_task = Task(server, f"{task.name}-other")
    other_task.update_settings()
    path = f"{other_task.path}/examples/{task.list_items('examples')[0]['id']}"
    assert "no example" in get_error_message(server.api.delete(path), 404)


def get_metric_samples(server):
    text = server.api.get("/metrics", headers={"connection": "close"}).text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def get_metric_families(server):
    return {
        family.name for family in text_string_to_metric_families(server.api.get("/metrics").text)
    }


def sum_metric(server, name, **labels):
    return sum(
        sample.value
        for sample in get_metric_samples(server)
        if sample.name == f"shotcaller_{name}" and labels.items() <= sample.labels.items()
    )


def test_metrics_count_requests_labels_and_runs(tmp_path, backend):
    with Server(tmp_path, "--backend", backend.url) as server:
        initial_families = get_metric_families(server)
        task = Task(server, "counted")
        task.send_labelled_requests(make_tickets(30))
        run = task.run_to_completion()
        assert sum_metric(server, "requests_total", task="counted", status="200") == 30
        assert sum_metric(server, "request_duration_seconds_count", task="counted") == 30
        assert sum_metric(server, "labels_total", task="counted", source="feedback") == 30
        assert sum_metric(server, "runs", status="promoted") == 1
        assert sum_metric(server, "run_tokens_total") == run["spent"]["tokens"] > 0
        assert get_metric_families(server) == initial_families
        assert all(name.startswith("shotcaller_") for name in initial_families)


def test_task_metric_label_is_limited_to_100_values(tmp_path, backend):
    with Server(tmp_path, "--backend", backend.url, "--no-worker") as server:
        for number in range(105):
            server.api.post(
                f"/tasks/t{number}/v1/chat/completions",
                json={"messages": [{"role": "user", "content": "a"}]},
            )
        assert sum_metric(server, "requests_total", task="other") == 5


def test_multiple_workers_share_metrics_and_completion_log(tmp_path, backend):
    with Server(tmp_path, "--backend", backend.url, "--workers", "2", "--no-worker") as server:
        task, close_headers = Task(server, "spread"), {"connection": "close"}
        for number in range(20):
            label = {
                "completion_id": task.send_chat(str(number), extra_headers=close_headers).parse().id
            }
            server.api.post("/v1/feedback", json=label | {"score": 1}, headers=close_headers)
        assert len(task.list_items("examples")) == 20
        assert [sum_metric(server, "requests_total", task="spread") for _ in range(5)] == [20] * 5
