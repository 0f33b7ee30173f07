"""Tests the console's pages and forms over HTTP, without a browser."""

import asyncio
import random
from contextlib import closing

import pytest
from bs4 import BeautifulSoup
from starlette.responses import JSONResponse

from core.demonstration import Demonstration
from core.prompt.block import PromptBlock
from store import versions
from store.database import Database
from tests.proxy.test_concurrent_changes import load_form
from tests.support.fake_backend import make_completion, make_error_response
from tests.support.orders import ORDER_TOOLS, make_order_call_message
from tests.support.server import Server, make_messages, make_tickets, wait_until
from tests.support.storage import dump_tables


def extract_text(response, selector="main"):
    element = BeautifulSoup(response.text, "html.parser").select_one(selector)
    return " ".join(element.text.split())


def get_page_text(task, subpath="", selector="main"):
    response = task.api.get(f"/console/tasks/{task.name}{subpath}").raise_for_status()
    return extract_text(response, selector)


def post_form(task, subpath, files=None, **fields):
    return task.api.post(f"/console/tasks/{task.name}{subpath}", data=fields, files=files)


def serve_block(task, server, block, model=None):
    with closing(Database(server.database_url)) as database, database.write() as session:
        version = versions.add_version(session, task.name, block)
        version.model = model
    task.api.put(f"{task.path}/active", json={"version": version.number}).raise_for_status()


def test_session_cookie_is_valid_only_for_same_origin_console_requests(tmp_path, backend):
    with Server(
        tmp_path, "--backend", backend.url, "--no-worker", auth__admin_key="boss"
    ) as server:
        api, form = server.api, {"name": "made"}
        assert api.post("/console/tasks", data=form).status_code == 401
        response = api.post("/console/sign-in", data={"key": "boss", "target": "//example.test"})
        assert response.headers["location"] == "/"
        session_token = response.cookies["shotcaller"]
        assert f"{server.url}/tasks/tickets/v1" in api.get("/").text
        assert api.get("/v1/tasks").status_code == 401
        cross_origin_headers = {"origin": "http://127.0.0.1:1", "sec-fetch-site": "same-site"}
        assert (
            api.post("/console/tasks", data=form, headers=cross_origin_headers).status_code == 403
        )
        assert api.post("/console/tasks", data=form).status_code == 303
        api.cookies.clear()
        assert api.get("/", headers={"cookie": f"shotcaller=9{session_token}"}).status_code == 401


def test_overview_shows_requests_that_miss_the_block_and_an_old_active_version(labelled_task):
    task = labelled_task
    assert task.run_to_completion()["status"] == "promoted"
    task.wait_for_version(1)
    for _ in range(12):
        task.create_version(activate=False)
    assert "Yes, +" in get_page_text(task, selector="#effect")
    assert "Version 1 active" in get_page_text(task)
    task.send_traffic(make_tickets(9), system="Another instruction.")
    wait_until(lambda: "9 without: another" in get_page_text(task, selector="#coverage"))
    assert "Rarely" in get_page_text(task, selector="#effect")
    assert "10% 1 of the last 10" in get_page_text(task, selector="#coverage")


def test_declined_version_is_not_served_and_cannot_be_approved(labelled_task):
    task = labelled_task
    task.update_settings(promotion="manual")
    run = task.run_to_completion()
    assert "awaits approval" in extract_text(task.api.get("/", params={"q": task.name}))
    approve = load_form(task, "Approve version 1")
    assert load_form(task, "Decline")().status_code == 303
    assert approve().status_code == 409
    assert not task.list_items("runs")[0]["is_open"]
    assert "Version 1 was declined." in get_page_text(task, f"/runs/{run['id']}")


def test_version_of_another_model_is_listed_and_rolled_back_once(task, server):
    task.update_settings(model="small")
    for model in ("small", "large", "large"):
        serve_block(task, server, PromptBlock().with_instruction("Be brief."), model)
    served_text = get_page_text(task, "/versions", "#served")
    assert "Version 3 large Roll back Version 1 small" in served_text
    roll_back = load_form(task, "Roll back", "/versions")
    assert [roll_back().status_code for _ in range(2)] == [303, 409]
    assert task.get_state()["active_versions"] == {"small": 1, "large": 2}


def test_upload_preview_warns_of_a_withdrawal_and_edited_copy_stays_erasable(task, server):
    rows = make_tickets(6)
    task.upload_examples(rows, shareable=True)
    quoted_rows = [
        Demonstration(row["input"], row["output"], "example", row["id"])
        for row in task.list_items("examples")
    ]
    serve_block(task, server, PromptBlock.from_demonstrations(quoted_rows))
    demonstrations = task.list_items("versions")[0]["examples"]
    content = "input,output\n" + "".join(f"{row['input']},{row['output']}\n" for row in rows)
    response = post_form(task, "/examples", {"file": content}, shareable="false", dry_run="true")
    assert "Version 1, which is active, would be withdrawn" in extract_text(response)
    assert task.get_state()["active_version"] == 1

    save = load_form(task, "Save as a new version", "/editor?version=1")
    edits = {
        "input": [f"{row['input']} canary{row['example_id']}!" for row in demonstrations],
        "output": [row["output"] for row in demonstrations],
    }
    assert save(**edits).status_code == 303
    example_id = demonstrations[0]["example_id"]
    assert f"canary{example_id}!" in dump_tables(server)
    task.api.delete(f"{task.path}/examples/{example_id}").raise_for_status()
    assert f"canary{example_id}!" not in dump_tables(server)
    assert save(**edits).status_code == 409


@pytest.mark.parametrize(
    ("content", "expected_text"),
    [
        (b"", "The file is empty. Send one with"),
        (b"\x89PNG\r\n\x1a\n" + random.Random(0).randbytes(5000), "The file is not text"),
    ],
    ids=["empty", "png"],
)
def test_unreadable_upload_names_the_fix(task, content, expected_text):
    response = post_form(task, "/examples", {"file": content}, dry_run="true")
    assert expected_text in extract_text(response, "[role=alert]")


def test_try_reports_a_timeout(short_timeout_task, backend):
    backend.respond = lambda body: asyncio.sleep(60, "late")
    response = post_form(short_timeout_task, "/try", text="new")
    assert "no response within 3 s" in extract_text(response, "#result")


def respond_with_truncation(body):
    message = {"role": "assistant", "content": "It is"}
    return JSONResponse(make_completion(message, finish_reason="length"))


@pytest.mark.parametrize(
    ("respond", "expected_text"),
    [
        (respond_with_truncation, "cut off"),
        (lambda body: make_error_response(400, "top_k is invalid"), "top_k is invalid"),
    ],
    ids=["truncation", "rejection"],
)
def test_try_sends_the_system_prompt_and_reports_a_failure(task, backend, respond, expected_text):
    task.send_chat()
    task.wait_for_completions()
    backend.respond = respond
    assert expected_text in extract_text(post_form(task, "/try", text="new"), "#result")
    assert backend.chat_requests[-1].body["messages"] == make_messages("new")


def test_truncated_output_is_marked_and_needs_confirmation(task, backend):
    backend.respond = respond_with_truncation
    task.send_chat()
    task.wait_for_completions()
    assert "Logged output cut off" in get_page_text(task, "/label")
    save = load_form(task, "Save", "/label")
    assert [save().status_code, save(is_confirmed="true").status_code] == [400, 303]


def test_episode_shows_calls_and_comment_and_a_label_is_checked_against_the_tools(task, backend):
    completion = make_completion(make_order_call_message(3), finish_reason="tool_calls")
    backend.respond = lambda body: JSONResponse(completion)
    result = {"role": "tool", "tool_call_id": "call00001", "content": "out of stock"}
    messages = [*make_messages("two kettles"), make_order_call_message(2), result]
    for count in (2, 4):
        task.send_chat(messages=messages[:count], tools=ORDER_TOOLS, metadata={"episode_id": "e/1"})
    task.wait_for_completions(2)
    task.send_feedback(task=task.name, episode_id="e/1", score=0, comment="It ordered three.")
    episode_text = get_page_text(task, "/episode?id=e/1")
    for text in ("2 steps", "It ordered three.", "out of stock", 'add_order({"item"'):
        assert text in episode_text
    assert "two kettles" in get_page_text(task, "/completions?filter=commented&q=ordered+three")
    assert 'add_order({"item": "kettle", "count": 2})' in get_page_text(task, "/label")

    save = load_form(task, "Save", "/label")
    for output, expected_error in (
        ('[{"name": "add_oder", "arguments": {}}]', "Use one of: add_order."),
        ('[{"name": "add_order", "arguments": {}}]', '"required"'),
        ('[{"name": "add_order", "arguments": {', "not valid JSON"),
    ):
        assert expected_error in extract_text(save(output=output, is_confirmed="true"))
    assert save(output="Kettles are out of stock.").status_code == 303
