import pytest

from tests.support.fake_backend import (
    INSTRUCTION,
    answer_from_examples,
    get_demonstrations,
    is_generator_request,
    make_error_response,
)
from tests.support.responders import copy_matching_demonstration
from tests.support.server import (
    QUICK_AUTO_METHOD,
    Server,
    Task,
    get_error_message,
    make_product_rows,
    make_tickets,
    wait_until,
)
from tests.support.storage import dump_storage

MARKER = "zqmarked"


@pytest.mark.slow_on_postgresql
def test_each_erasure_scope_removes_text_from_all_storage(tmp_path, backend, database_url):
    def echo_marked_input(body):
        last_content = body["messages"][-1]["content"]
        return (
            last_content
            if MARKER in last_content and not get_demonstrations(body)
            else copy_matching_demonstration(body)
        )

    with Server(tmp_path, "--backend", backend.url, database_url=database_url) as server:
        for scope in ("example", "completion", "user", "task"):
            task, backend.respond = Task(server, scope), echo_marked_input
            marked_rows = [
                row | {"input": f"{row['input']} {MARKER}"} for row in make_product_rows(6)
            ]
            task.send_labelled_requests(make_product_rows(120)[6:])
            task.send_labelled_requests(marked_rows, user="ann/7")
            task.send_chat(marked_rows[0]["input"], safety_identifier="ann/7")
            task.create_version(marked_rows[:1], activate=False)
            task.update_settings(share_examples=True)
            assert task.run_to_completion(**QUICK_AUTO_METHOD)["status"] == "promoted"
            task.wait_for_version(2)
            assert MARKER in dump_storage(server)

            marked_examples = task.list_items("examples")[-6:]
            paths = {
                "example": [f"{task.path}/examples/{example['id']}" for example in marked_examples],
                "completion": [
                    f"{task.path}/completions/{example['completion_id']}"
                    for example in marked_examples
                ],
                "user": ["/v1/users/ann%2F7"],
                "task": [task.path],
            }
            for path in paths[scope]:
                server.api.delete(path).raise_for_status()
            assert MARKER not in dump_storage(server)
            assert len(task.list_items("examples")) == (0 if scope == "task" else 114)
            backend.requests.clear()
            response = task.send_chat(make_product_rows(1)[0]["input"])
            assert response.headers["x-shotcaller-version"] == ("none" if scope == "task" else "2")
            if scope == "user":
                task.create_version()
                assert task.run_to_completion(**QUICK_AUTO_METHOD)["status"] == "promoted"
            assert MARKER not in str([call.raw_body for call in backend.requests])


def test_erasure_cancels_run_that_loaded_the_text(backend, task):
    task.send_labelled_requests(make_tickets(40), user=task.name)
    task.send_labelled_requests(make_tickets(40, start=40))
    task.update_settings(instruction="Route the ticket")
    backend.waiting_count = 1
    task.start_run()
    wait_until(lambda: task.list_items("runs")[0]["status"] == "running")
    erased = task.api.delete(f"/v1/users/{task.name}").json()["erased"]
    assert (erased["examples"], task.wait_for_run()["status"]) == (40, "cancelled")


def test_erasure_removes_backend_error_text_from_run_reason(backend, task):
    task.send_labelled_requests(make_tickets(40))
    backend.respond = lambda body: (
        answer_from_examples(body)
        if is_generator_request(body)
        else make_error_response(400, MARKER)
    )
    assert MARKER in task.run_to_completion()["reason"]
    task.api.delete(f"{task.path}/examples/{task.list_items('examples')[0]['id']}")
    assert MARKER not in task.wait_for_run()["reason"]


def test_erasure_keeps_identical_input_of_another_user(task):
    erased_id, _ = (task.send_chat("hello", user=name).parse().id for name in ("bob", "cy"))
    task.api.delete(f"{task.path}/completions/{erased_id}").raise_for_status()
    assert [row["id"] == erased_id for row in task.list_items("completions")] == [False]


@pytest.mark.parametrize("scope", ["task", "request"])
def test_block_is_served_when_logging_is_disabled(backend, task, scope):
    task.create_version()
    task.update_settings(log_share=0 if scope == "task" else 1)
    response = task.send_chat(
        MARKER, extra_headers={"X-Shotcaller-Log": "false"} if scope == "request" else {}
    )
    assert response.headers["x-shotcaller-version"] == "1"
    assert "x-shotcaller-log" not in backend.chat_requests[0].headers
    assert "logged" in get_error_message(
        task.send_feedback(completion_id=response.parse().id, score=1), 404
    )
    task.update_settings(log_share=None)
    task.send_chat("later")
    assert [row["input"] for row in task.wait_for_completions()] == ["later"]


def test_log_share_samples_completions(task):
    task.update_settings(log_share=0.5)
    completion_ids = [task.send_chat().parse().id for _ in range(40)]
    is_logged = [
        task.send_feedback(completion_id=id_, score=0).is_success for id_ in completion_ids
    ]
    assert 0 < sum(is_logged) == len(task.wait_for_completions()) < 40


def test_retention_days_expires_completions_per_task(tmp_path, backend):
    with Server(tmp_path, "--backend", backend.url, optimizer__interval_seconds=1) as server:
        short_retention_task, default_task = Task(server, "brief"), Task(server, "usual")
        short_retention_task.send_labelled_requests(make_tickets(1))
        default_task.send_chat()
        short_retention_task.send_chat()
        short_retention_task.wait_for_completions(2)
        short_retention_task.update_settings(retention_days=1e-6)
        wait_until(lambda: len(short_retention_task.list_items("completions")) == 1)
        assert (
            len(default_task.wait_for_completions()),
            len(short_retention_task.list_items("examples")),
        ) == (1, 1)


def test_user_erasure_keeps_confirmed_upload_and_deletes_attributed_upload(task):
    (confirmed_row, attributed_row), fields = make_tickets(2), {"system": None, "user": task.name}
    task.upload_examples([confirmed_row, attributed_row | {"user": task.name}])
    task.send_labelled_requests([confirmed_row], **fields)
    task.api.delete(f"/v1/users/{task.name}").raise_for_status()
    assert [example["input"] for example in task.list_items("examples")] == [confirmed_row["input"]]


def test_user_erasure_removes_request_template_unique_to_user(task):
    task.update_settings(instruction=INSTRUCTION)
    task.send_labelled_requests(
        make_tickets(40), system=f"{INSTRUCTION} You help {MARKER}.", user=task.name
    )
    assert task.run_to_completion()["status"] == "promoted"
    task.api.delete(f"/v1/users/{task.name}").raise_for_status()
    assert MARKER not in str(task.list_items("versions"))
