import time

import pytest
from msgspec import structs

from core import ids
from store import completions
from store.completions import CompletionRow
from store.database import Database
from store.tables import Completion
from tests.optimizer.scorers.test_rubric import RUBRIC, log_requests, respond_with_rubric
from tests.support.responders import make_rule_based_responder
from tests.support.server import Server, Task, make_tickets, wait_until

FAST_SCHEDULE_SETTINGS = {"optimizer__interval_seconds": 1, "optimizer__budget_tokens": 60_000}


def test_run_is_scheduled_only_after_enough_new_labels(tmp_path, backend):
    with Server(tmp_path, "--backend", backend.url, **FAST_SCHEDULE_SETTINGS) as server:
        ready_task, below_threshold_task, control_task = (
            Task(server, name) for name in ("busy", "short", "witness")
        )
        below_threshold_task.send_labelled_requests(make_tickets(49))
        ready_task.send_labelled_requests(make_tickets(50))
        run = ready_task.wait_for_run()
        assert (run["status"], run["trigger"], run["method"]) == ("promoted", "schedule", "auto")

        ready_task.send_labelled_requests(make_tickets(50))
        ready_task.send_labelled_requests(make_tickets(19, start=50))
        control_task.send_labelled_requests(make_tickets(50))
        control_task.wait_for_run()
        assert (len(ready_task.list_items("runs")), below_threshold_task.list_items("runs")) == (
            1,
            [],
        )
        assert "1 new label" in ready_task.get_state()["waiting_for"]

        ready_task.send_labelled_requests(make_tickets(1, start=69))
        wait_until(lambda: len(ready_task.list_items("runs")) == 2)


@pytest.mark.slow
def test_search_that_a_setting_makes_due_replaces_a_pending_proposal(tmp_path, backend):
    backend.respond = make_rule_based_responder(lambda n: n % 4, lambda n: True)
    settings = FAST_SCHEDULE_SETTINGS | {"optimizer__min_labels": 20}
    with Server(tmp_path, "--backend", backend.url, **settings) as server:
        task = Task(server, "corrected")
        task.update_settings(paused=True)
        traffic = task.send_traffic(make_tickets(270))
        corrections = [
            {"completion_id": completion_id, "output": row["output"]}
            for row, completion_id, output in traffic[:120]
            if output != row["output"]
        ]
        task.api.post("/v1/feedback", json=corrections).raise_for_status()
        task.update_settings(paused=False)
        assert task.wait_for_run()["requested_labels"]

        task.update_settings(max_block_tokens=900)
        wait_until(lambda: len(task.list_items("runs")) == 2)
        assert task.list_items("runs")[1]["requested_labels"] == []


@pytest.mark.slow
def test_old_completions_expire_unless_labelled(tmp_path, backend):
    with Server(tmp_path, "--backend", backend.url, **FAST_SCHEDULE_SETTINGS) as server:
        task = Task(server, "aged")
        task.send_chat()
        recent_id = task.wait_for_completions()[0]["id"]
        expired_id_prefix = ids.get_min_id_at(ids.COMPLETION_PREFIX, time.time() - 31 * 86400)
        rows = [
            CompletionRow(f"{expired_id_prefix}{n:018}", task.name, 0, "completed", [])
            for n in range(2500)
        ]
        database = Database(server.database_url)
        with database.write() as session:
            session.add(Completion(**structs.asdict(rows[0]), score=0))
        completions.insert_rows(database, rows[1:])
        expected_ids = [recent_id, rows[0].id]
        wait_until(lambda: [row["id"] for row in task.list_items("completions")] == expected_ids)


def test_rubric_schedules_a_run_whenever_logged_requests_have_doubled(tmp_path, backend):
    backend.respond = respond_with_rubric
    with Server(tmp_path, "--backend", backend.url, **FAST_SCHEDULE_SETTINGS) as server:
        task = Task(server, "judged")
        task.update_settings(rubric=RUBRIC)
        log_requests(task, 49)
        assert task.get_state()["waiting_for"].startswith("1 more request ")
        log_requests(task, 11, start=49)
        run = task.wait_for_run()
        assert (run["status"], run["trigger"]) == ("promoted", "schedule"), run["reason"]
        assert task.get_state()["waiting_for"].startswith("60 more requests")
        log_requests(task, 60, start=60)
        wait_until(lambda: len(task.list_items("runs")) == 2)
