"""An erasure removes what depends on the erased text, and leaves the rest serving and running."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from store import completions, response_cache
from store.database import Database
from tests.support.fake_backend import (
    INSTRUCTION,
    answer_from_examples,
    get_demonstrations,
    is_generator_request,
    make_error_response,
)
from tests.support.responders import (
    copy_matching_demonstration,
    make_rule_based_responder,
    strip_hint,
)
from tests.support.server import (
    AUTO_METHOD,
    Server,
    Task,
    make_messages,
    make_product_rows,
    make_tickets,
    make_user_message,
    wait_until,
)
from tests.support.storage import dump_storage

QUOTED_EMAIL = "\n\nForwarded message:\nDear Zqbriar, the results of your biopsy are attached."


@pytest.fixture
def private_server(tmp_path, backend):
    """A server whose storage holds only this test's data."""
    with Server(tmp_path, "--backend", backend.url) as server:
        yield server


def erase_user(task, user):
    return task.api.delete(f"/v1/users/{user}").raise_for_status().json()["erased"]


def get_served_version(task, text="new on billing"):
    return task.send_chat(text).headers["x-shotcaller-version"]


def promote_with_quoted_email(task, user_count):
    for index, row in enumerate(make_tickets(60)):
        rows = [row | {"input": row["input"] + QUOTED_EMAIL}]
        task.send_labelled_requests(rows, user=f"{task.name}-{index % user_count}")
    assert task.run_to_completion()["status"] == "promoted"
    assert all("Zqbriar" in row["input"] for row in task.list_items("versions")[0]["examples"])


def test_learned_template_is_erased_with_its_last_user(private_server):
    task = Task(private_server, "forwarded")
    promote_with_quoted_email(task, user_count=4)
    for index in range(3):
        assert erase_user(task, f"forwarded-{index}")["versions"] == 0
    assert task.get_state()["active_version"] == 1
    assert erase_user(task, "forwarded-3")["versions"] == 1
    assert task.get_state()["active_version"] is None
    assert "Zqbriar" not in dump_storage(private_server)


def test_learned_template_is_erased_for_user_whose_requests_have_expired(private_server):
    task = Task(private_server, "expired")
    expiring_id = task.send_chat(f"unlabelled{QUOTED_EMAIL}", user="last").parse().id
    promote_with_quoted_email(task, user_count=4)
    for index in range(4):
        erase_user(task, f"expired-{index}")
    with closing(Database(private_server.database_url)) as database, database.write() as session:
        completions.delete_unlabelled(session, [expiring_id])
    assert "Zqbriar" in dump_storage(private_server)
    assert erase_user(task, "last")["versions"] == 1
    assert "Zqbriar" not in dump_storage(private_server)


def test_generated_examples_keep_their_source_in_later_versions(private_server):
    task = Task(private_server, "inherited")
    promote_with_quoted_email(task, user_count=4)
    task.send_labelled_requests(make_tickets(120, start=100))
    assert task.run_to_completion(**AUTO_METHOD)["status"] == "promoted"
    for index in range(4):
        erase_user(task, f"inherited-{index}")
    assert "Zqbriar" not in dump_storage(private_server)


def test_class_name_is_erased_with_its_last_label(private_server, backend):
    backend.respond = lambda body: (
        answer_from_examples(body)
        if is_generator_request(body) or not get_demonstrations(body)
        else body["messages"][-1]["content"].split()[-1].replace("other", "zqrare")
    )
    task = Task(private_server, "rare")
    task.send_labelled_requests(make_tickets(40))
    for index in range(20):
        task.send_labelled_requests(
            [{"input": f"note {index} on other", "output": "zqrare"}], user=f"rare-{index % 5}"
        )
    assert task.run_to_completion(params={"examples": 8, "iterations": 0})["status"] == "promoted"
    assert "zqrare" in str(task.list_items("versions"))
    for index in range(5):
        erase_user(task, f"rare-{index}")
    assert "zqrare" not in dump_storage(private_server)


@pytest.mark.parametrize("change", ["delete", "unshare", "correct"])
def test_one_retrieval_example_is_dropped_and_the_version_stays_served(backend, task, change):
    backend.respond = copy_matching_demonstration
    task.update_settings(instruction=INSTRUCTION)
    task.upload_examples(make_product_rows(160), shareable=True)
    assert task.run_to_completion(method="auto", params={"rounds": 0})["status"] == "promoted"
    example_id, *other_ids = task.list_items("versions")[0]["nearest"]["example_ids"]
    (text,) = [row["input"] for row in task.list_items("examples") if row["id"] == example_id]
    task.wait_for_version(1, text=text)
    assert text in dict(get_demonstrations(backend.chat_requests[-1].body))

    path = f"{task.path}/examples/{example_id}"
    patch = {"unshare": {"shareable": False}, "correct": {"output": "other"}}.get(change)
    (task.api.patch(path, json=patch) if patch else task.api.delete(path)).raise_for_status()
    assert get_served_version(task, text) == "1"
    demonstrations = dict(get_demonstrations(backend.chat_requests[-1].body))
    assert demonstrations
    assert text not in demonstrations
    assert task.list_items("versions")[0]["nearest"]["example_ids"] == other_ids


def test_version_is_revoked_once_it_has_lost_a_quarter_of_its_fixed_examples(backend, task):
    rows = make_tickets(12)
    task.upload_examples(rows)
    task.create_version(rows)
    served_versions = []
    for example in task.list_items("examples")[:3]:
        task.api.delete(f"{task.path}/examples/{example['id']}").raise_for_status()
        served_versions.append(get_served_version(task))
        assert example["input"] not in dict(get_demonstrations(backend.chat_requests[-1].body))
    assert served_versions == ["1", "1", "none"]


def test_example_corrected_during_a_run_is_not_in_its_version(backend, task):
    is_released = threading.Event()

    async def respond(body):
        if get_demonstrations(body):
            await asyncio.to_thread(is_released.wait, 60)
        return copy_matching_demonstration(body)

    backend.respond, rows = respond, make_product_rows(160)
    task.update_settings(instruction=INSTRUCTION, share_examples=True)
    task.upload_examples(rows)
    task.start_run(method="auto", params={"rounds": 0})
    wait_until(lambda: any(get_demonstrations(r.body) for r in backend.evaluation_requests))
    task.upload_examples([row | {"output": "corrected"} for row in rows[:10]])
    is_released.set()
    assert task.wait_for_run()["status"] == "promoted"
    corrected_ids = {row["id"] for row in task.list_items("examples")[:10]}
    assert corrected_ids.isdisjoint(task.list_items("versions")[0]["nearest"]["example_ids"])


def test_unrelated_erasures_stop_no_run_and_keep_the_response_cache(server, backend, task):
    task.send_labelled_requests(make_tickets(60))
    earlier_users = [f"{task.name}-earlier-{index}" for index in range(5)]
    for user in earlier_users:
        task.send_chat(f"a question from {user}", user=user)
    backend.waiting_count = 1
    task.start_run()
    wait_until(task.get_waited_seconds)
    later_user = f"{task.name}-later"
    task.send_chat("a later question", user=later_user)
    for user in (*earlier_users, later_user):
        assert erase_user(task, user)["versions"] == 0
    assert task.list_items("runs")[0]["status"] == "running"
    backend.waiting_count = 0
    task.wait_for_run()
    assert [run["status"] for run in task.list_items("runs")] == ["promoted"]
    task.send_chat("a last question", user=task.name)
    erase_user(task, task.name)
    assert get_served_version(task) == "1"
    with closing(Database(server.database_url)) as database, database.read() as session:
        assert response_cache.get_by_task(session, task.name)


def test_erased_unlabelled_request_is_not_replayed_by_a_run_that_loaded_it(backend, task):
    backend.respond = make_rule_based_responder(lambda n: n % 4, lambda n: True)
    task.send_labelled_requests(make_tickets(100))
    task.send_traffic(make_tickets(140, start=100))
    task.send_traffic(make_tickets(20, start=9000), user=task.name)
    backend.waiting_count = 1
    task.start_run()
    wait_until(task.get_waited_seconds)
    assert erase_user(task, task.name)["completions"] == 20
    backend.waiting_count = 0
    assert task.wait_for_run()["status"] == "promoted"
    replayed = {r.body["messages"][-1]["content"].split()[0] for r in backend.evaluation_requests}
    assert "secret200" in replayed
    assert not any(text.startswith("secret90") and len(text) == 10 for text in replayed)


def test_backend_error_in_a_run_note_is_erased(backend, task):
    def respond(body):
        text = strip_hint(body["messages"][-1]["content"])
        if body.get("logprobs"):
            return make_error_response(403, f"cannot score {text}")
        return (
            "no idea"
            if text.endswith("returns") and "secret" in text
            else answer_from_examples(body)
        )

    backend.respond = respond
    task.send_labelled_requests(make_tickets(80))
    assert "cannot score secret" in str(task.run_to_completion(**AUTO_METHOD)["notes"])
    task.api.delete(f"{task.path}/examples/{task.list_items('examples')[0]['id']}")
    assert "secret" not in str(task.list_items("runs"))


def test_later_turns_are_erased_with_the_turn_that_they_repeat(tmp_path, backend, database_url):
    def send_two_turns(text, **fields):
        first_id = task.send_chat(text, **fields).parse().id
        history = [*make_messages(text), {"role": "assistant", "content": "no idea"}]
        rows = [{"input": "", "output": "billing"}]
        task.send_labelled_requests(rows, messages=[*history, make_user_message("and?")], **fields)
        return first_id

    with Server(
        tmp_path, "--backend", backend.url, "--no-worker", database_url=database_url
    ) as server:
        task = Task(server, "turns")
        first_ids = [
            send_two_turns("Zqé, my card number is “4111 1111”"),
            send_two_turns("Zq short", user="ann"),
            send_two_turns("hello"),
        ]
        for completion_id in first_ids:
            task.api.delete(f"{task.path}/completions/{completion_id}").raise_for_status()
        assert "Zq" not in str([task.list_items("examples"), task.list_items("completions")])
        # Anybody's conversation can start with a greeting.
        assert [row["messages"][1]["content"] for row in task.list_items("examples")] == ["hello"]
        assert len(task.list_items("completions")) == 1


@pytest.mark.parametrize("scope", ["user", "task"])
def test_request_in_flight_during_an_erasure_is_not_logged(backend, task, scope):
    task.send_chat("earlier")
    task.wait_for_completions()
    is_released = threading.Event()

    async def respond(body):
        await asyncio.to_thread(is_released.wait, 60)
        return "no idea"

    backend.respond = respond
    with ThreadPoolExecutor() as pool:
        response = pool.submit(task.send_chat, "in flight", user=task.name)
        wait_until(lambda: len(backend.chat_requests) == 2)
        task.api.delete(
            f"/v1/users/{task.name}" if scope == "user" else task.path
        ).raise_for_status()
        is_released.set()
        assert response.result().status_code == 200
    task.send_chat("later", user=task.name)
    wait_until(lambda: "later" in str(task.list_items("completions")))
    assert "in flight" not in str(task.list_items("completions"))
