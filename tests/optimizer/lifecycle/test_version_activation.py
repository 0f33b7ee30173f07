from tests.support.fake_backend import INSTRUCTION
from tests.support.server import get_error_message


def list_audit_entries(task):
    return task.api.get("/v1/audit", params={"task": task.name}).json()["data"][::-1]


def test_rollback_activates_previously_served_version(task):
    for number in range(3):
        task.create_version([{"input": "a", "output": str(number)}], activate=number != 1)
    active_versions = [
        task.api.post(f"{task.path}/rollback").json()["active_version"] for _ in range(2)
    ]
    assert active_versions == [1, None]
    assert "none to roll back" in get_error_message(task.api.post(f"{task.path}/rollback"), 409)


def test_rolled_back_block_is_rejected_until_manually_activated(labelled_task):
    run_request = {"params": {"examples": 3, "iterations": 0}}
    assert labelled_task.run_to_completion(**run_request)["status"] == "promoted"
    labelled_task.api.put(f"{labelled_task.path}/active", json={"version": None})
    run = labelled_task.run_to_completion(**run_request)
    assert (run["status"], "rolled back" in run["reason"]) == ("rejected", True)
    labelled_task.api.put(f"{labelled_task.path}/active", json={"version": 1})
    assert labelled_task.list_items("versions")[0]["rolled_back"] is False


def test_pinned_task_keeps_active_version(labelled_task):
    labelled_task.create_version()
    labelled_task.update_settings(pinned=True)
    assert (
        labelled_task.run_to_completion()["status"],
        labelled_task.get_state()["active_version"],
    ) == ("proposed", 1)


def test_pause_cancels_runs_and_keeps_serving_block(backend, labelled_task):
    labelled_task.create_version()
    backend.waiting_count = 1
    labelled_task.start_run()
    assert "paused" in labelled_task.update_settings(paused=True)["waiting_for"]
    assert labelled_task.wait_for_run()["status"] == "cancelled"
    assert "paused" in get_error_message(labelled_task.api.post(f"{labelled_task.path}/runs"), 409)
    assert labelled_task.send_chat().headers["x-shotcaller-version"] == "1"


def test_audit_log_records_each_action_and_survives_task_deletion(labelled_task):
    labelled_task.update_settings(max_block_tokens=900, instruction=INSTRUCTION)
    run = labelled_task.run_to_completion()
    labelled_task.api.post(f"{labelled_task.path}/rollback", params={"reason": "Complaints"})
    labelled_task.api.delete(labelled_task.path)
    entries = list_audit_entries(labelled_task)
    assert [(e["action"], e["by"], e["reason"], e["details"]) for e in entries] == [
        ("settings-changed", "localhost", None, {"instruction": "…", "max_block_tokens": 900}),
        ("run-requested", "localhost", None, {"run": run["id"]}),
        ("promoted", "optimizer", f"Run {run['id']}", {"before": None, "after": 1}),
        ("rolled-back", "localhost", "Complaints", {"before": 1, "after": None}),
        ("deleted", "localhost", None, {}),
    ]
    assert entries[1]["created_at"] < run["finished_at"] < entries[3]["created_at"]
