"""An action that is based on outdated state changes nothing."""

import json
import subprocess
from contextlib import closing
from urllib.parse import urljoin

import pytest
from bs4 import BeautifulSoup

from core import ids
from store.database import Database
from store.run_state import RunState, RunTrigger
from store.tables import Run
from tests.support.server import COMMAND, build_environment, get_error_message


def load_form(task, caption, subpath=""):
    """Return a function that submits the form with the button `caption`, as a browser would."""
    path = f"/console/tasks/{task.name}{subpath}"
    page = BeautifulSoup(task.api.get(path).raise_for_status().text, "html.parser")
    form = page.find("button", string=caption).find_parent("form")
    fields = {field["name"]: field.get("value", "") for field in form.select("input[name]")}
    fields |= {field["name"]: field.text.removeprefix("\n") for field in form.select("textarea")}
    for field in form.select("select"):
        fields[field["name"]] = field.select_one("[selected]")["value"]
    return lambda **edits: task.api.post(urljoin(path, form["action"]), data=fields | edits)


def run_cli(server, *arguments):
    environment = build_environment(url=server.url)
    return subprocess.run([*COMMAND, *arguments], env=environment, capture_output=True, text=True)


@pytest.fixture
def save_run(server, task):
    """Return a function that creates or updates a run of `task`, which no worker executes."""
    run_id = ids.generate_id(ids.RUN_PREFIX)
    limits = {"seed": 0, "budget_tokens": 1, "time_limit_seconds": 1, "label_changes": 0}
    defaults = {"trigger": RunTrigger.REQUEST, "method": "auto", "params": {}, **limits}

    def merge_run(state, **fields):
        with closing(Database(server.database_url)) as database, database.write() as session:
            session.merge(Run(id=run_id, task_id=task.name, state=state, **defaults, **fields))
        return run_id

    return merge_run


def test_api_rejects_an_unexpected_active_version(task):
    for _ in range(3):
        task.create_version()
    params = {"expected_version": 3}
    assert task.api.post(f"{task.path}/rollback", params=params).json()["active_version"] == 2
    for method, path, body in (
        ("POST", "rollback", None),
        ("PUT", "active", {"version": 1}),
        ("POST", "versions", {"instruction": "Be brief.", "activate": True}),
    ):
        response = task.api.request(method, f"{task.path}/{path}", json=body, params=params)
        assert "now serves version 2" in get_error_message(response, 409)
    task.api.put(f"{task.path}/active", json={"version": None}).raise_for_status()
    response = task.api.put(f"{task.path}/active?expected_version=0", json={"version": 3})
    assert response.json()["active_version"] == 3


def test_cli_rejects_an_unexpected_active_version(task, server):
    task.create_version()
    task.create_version()
    assert "now serves version 1" in run_cli(server, "rollback", task.name).stdout
    for command in (["rollback", task.name], ["approve", task.name, "2"]):
        assert run_cli(server, *command, "--expected-version", "2").returncode == 1
    assert task.get_state()["active_version"] == 1


def test_outdated_page_cannot_roll_back_or_activate(task):
    for _ in range(3):
        task.create_version()
    roll_back = load_form(task, "Roll back")
    activate = load_form(task, "Serve this version", "/versions/1")
    assert [submit().status_code for submit in (roll_back, roll_back, activate)] == [303, 409, 409]
    assert task.get_state()["active_version"] == 2


def test_settings_form_saves_only_edited_fields(task):
    task.update_settings(instruction="\nFirst line.\r\nSecond line.", classes=[" a", "b"])
    save = load_form(task, "Save", "/settings")
    task.update_settings(paused=True, pinned=True, trial_share=0.5)
    assert save(promotion="manual", instruction="New.", classes="a, b\r\n\r\nc").status_code == 303
    assert save(trial_share="0.2").status_code == 409
    assert save(paused="true").status_code == 303
    expected = {"paused": True, "pinned": True, "trial_share": 0.5, "promotion": "manual"}
    expected |= {"instruction": "New.", "classes": ["a, b", "c"]}
    assert task.get_state().items() >= expected.items()


def test_outdated_page_cannot_replace_a_label(task):
    task.send_chat()
    task.wait_for_completions()
    save = load_form(task, "Save", "/label")
    statuses = [save(output=output).status_code for output in ("billing", "billing", "returns")]
    assert statuses == [303, 303, 409]
    assert task.list_items("examples")[0]["output"] == "billing"


def test_outdated_page_cannot_discard_or_approve_a_proposal(task, save_run):
    task.create_version(activate=False)
    start_run = load_form(task, "Start a run")
    run_id = save_run(RunState.AWAITING_AB_TEST, version=1)
    cancel_path = f"/console/tasks/{task.name}/runs/{run_id}/cancel"
    assert start_run().status_code == 409
    assert task.api.post(cancel_path, params={"keep_proposal": True}).status_code == 409
    approve = load_form(task, "Approve version 1")
    assert load_form(task, "Decline", f"/runs/{run_id}")().status_code == 303
    assert approve().status_code == 409
    assert task.get_state()["active_version"] is None


def test_rollback_run_is_shown_as_a_rollback(task, server, save_run):
    task.update_settings()
    run_id = save_run(RunState.ROLLED_BACK, rollback_of_version=1)
    run = task.list_items("runs")[0]
    assert (run["status"], run["rolled_back"]) == ("promoted", True)
    pages = [f"/console/tasks/{task.name}{subpath}" for subpath in ("", f"/runs/{run_id}")]
    texts = [task.api.get(page).text for page in pages]
    for text in (*texts, run_cli(server, "status", task.name).stdout):
        assert "rolled back" in text
        assert "promoted" not in text


@pytest.mark.parametrize(
    ("value", "expected"), [("a b, c", ["a b", "c"]), ('["a, b", 3]', ["a, b", "3"]), ("", None)]
)
def test_cli_sets_classes(task, server, value, expected):
    task.update_settings(classes=["old"])
    result = run_cli(server, "set", task.name, f"classes={value}", "--json")
    assert json.loads(result.stdout)["classes"] == expected
