"""The current server opens a database written by the release, and continues where it stopped."""

import json
from contextlib import contextmanager

import pytest

from tests.compatibility.interface import run_command, wait_for_run
from tests.compatibility.snapshot import (
    BACKEND_ERROR_MARKER,
    count_rows,
    load_snapshot,
    restore_database,
    send_recorded_request,
)
from tests.support.fake_backend import FakeBackend
from tests.support.server import Server, Task, make_tickets, wait_until

# All but `pulse`, `worker` and DBOS's tables, which describe running processes.
DATA_TABLES = (
    *("task", "completion", "example", "version", "run"),
    *("question", "difference", "auditentry", "reply"),
)
# Text that is computed on each read, and so may be reworded.
COMPUTED_TEXT_KEYS = ("waiting_for", "scorer_reason", "warnings")
UNDECIDED_STATUSES = ("proposed", "queued", "running")


@pytest.fixture(scope="module")
def snapshot():
    return load_snapshot()


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def dialect(request):
    return request.param


def create_database(request, dialect, directory):
    if dialect == "sqlite":
        return f"sqlite:///{directory}/released.db"
    return request.getfixturevalue("postgres").create_database()


@contextmanager
def serve_snapshot(request, dialect, backend, *flags):
    directory = request.getfixturevalue("tmp_path_factory").mktemp("released")
    database_url = create_database(request, dialect, directory)
    restore_database(request.getfixturevalue("snapshot"), database_url)
    with Server(directory, "--backend", backend.url, *flags, database_url=database_url) as server:
        yield server
    assert "Traceback" not in server.log_path.read_text()


@pytest.fixture(scope="module")
def read_only_server(request, dialect, shared_backend):
    """Return a server without a worker. Tests must not change its database."""
    with serve_snapshot(request, dialect, shared_backend, "--no-worker") as server:
        yield server


@pytest.fixture(scope="module")
def writable_server(request, dialect):
    """Return a server with a worker. Each test changes a different task.

    It has its own backend, since the worker resumes the stored runs as soon as it starts.
    """
    with FakeBackend() as backend, serve_snapshot(request, dialect, backend) as server:
        yield server


def find_differences(expected, actual, path):
    """Yield a description of each difference. `actual` may have additional keys."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            if key not in actual:
                yield f"{path}.{key} is missing"
            elif key not in COMPUTED_TEXT_KEYS or not (value and actual[key]):
                yield from find_differences(value, actual[key], f"{path}.{key}")
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, (expected_item, actual_item) in enumerate(zip(expected, actual, strict=True)):
            yield from find_differences(expected_item, actual_item, f"{path}[{index}]")
    elif expected != actual or isinstance(expected, bool) != isinstance(actual, bool):
        yield f"{path} is {actual!r:.200}, expected {expected!r:.200}"


def assert_responses_match(server, snapshot):
    differences = [
        difference
        for path, expected in snapshot["responses"].items()
        for difference in find_differences(expected, server.api.get(path).json(), f"GET {path} ")
    ]
    assert not differences, "\n".join([f"{len(differences)} differences:", *differences[:30]])


def assert_row_counts_match(database_url, snapshot):
    expected = {name: len(snapshot["tables"][name]["rows"]) for name in DATA_TABLES}
    assert count_rows(database_url, DATA_TABLES) == expected


def send_until_retrieval_is_available(server, request):
    """Send a recorded request, and repeat it while a retrieval index is still being built."""

    def get_headers():
        headers = send_recorded_request(server.api, request)
        return headers["reason"] != "nearest-unavailable" and headers

    return wait_until(get_headers)


def send_requested_labels(task):
    """Label the latest run's remaining label requests correctly, and return the decided run."""
    run = task.list_items("runs")[0]
    labels = [
        {"completion_id": request["completion_id"], "output": request["input"].split()[-1]}
        for request in run["requested_labels"]
        if request["label"] is None
    ]
    assert (run["status"], bool(labels)) == ("proposed", True)
    task.api.post("/v1/feedback", json=labels).raise_for_status()
    decided_run = wait_for_run(task.api, task.name, UNDECIDED_STATUSES)
    assert decided_run["id"] == run["id"]
    return decided_run


def test_no_table_loses_rows(read_only_server, snapshot):
    assert_row_counts_match(read_only_server.database_url, snapshot)


def test_management_responses_keep_every_released_value(read_only_server, snapshot):
    assert_responses_match(read_only_server, snapshot)


def test_backend_receives_the_same_bytes_for_every_version(read_only_server, backend, snapshot):
    """This includes the arm that each user gets in an A/B test or a holdout."""
    for request in snapshot["relayed_requests"]:
        headers = send_until_retrieval_is_available(read_only_server, request)
        is_chat = request["route"] == "chat/completions"
        received = (backend.chat_requests if is_chat else backend.responses_requests)[-1]
        assert headers == request["headers"], request
        assert received.raw_body.decode() == request["backend_body"], request["task"]


def test_console_renders_every_task_version_and_run(read_only_server, snapshot):
    paths = ["/"]
    for task in snapshot["responses"]["/v1/tasks"]["data"]:
        paths += [f"/console/tasks/{task['id']}", f"/console/tasks/{task['id']}/label"]
        for resource, key in (("versions", "number"), ("runs", "id")):
            items = snapshot["responses"][f"/v1/tasks/{task['id']}/{resource}"]["data"]
            paths += [f"/console/tasks/{task['id']}/{resource}/{item[key]}" for item in items]
    assert [path for path in paths if read_only_server.api.get(path).status_code != 200] == []


def test_copy_to_the_other_dialect_keeps_everything(
    request, dialect, read_only_server, backend, snapshot, tmp_path
):
    target_dialect = "postgresql" if dialect == "sqlite" else "sqlite"
    target_url = create_database(request, target_dialect, tmp_path)
    result = run_command("copy", read_only_server.database_url, target_url)
    assert result.returncode == 0, result.stderr
    assert_row_counts_match(target_url, snapshot)
    flags = "--backend", backend.url, "--no-worker"
    with Server(tmp_path, *flags, database_url=target_url) as server:
        assert_responses_match(server, snapshot)


def test_proposed_version_can_be_approved(writable_server):
    task = Task(writable_server, "manual-promotion")
    assert task.list_items("runs")[0]["is_open"]
    task.api.put(f"{task.path}/active", json={"version": 1}).raise_for_status()
    assert task.send_chat().headers["x-shotcaller-version"] == "1"
    assert not task.list_items("runs")[0]["is_open"]


def test_rollback_follows_the_stored_predecessor(writable_server):
    response = writable_server.api.post("/v1/tasks/hand-written/rollback")
    assert response.json()["active_version"] == 2


@pytest.mark.parametrize(
    ("task_id", "quoted_text"), [("failed", BACKEND_ERROR_MARKER), ("rejected", "billing")]
)
def test_erasure_removes_quoted_text_from_a_runs_reason(writable_server, task_id, quoted_text):
    task = Task(writable_server, task_id)
    assert quoted_text in task.list_items("runs")[0]["reason"]
    example_id = task.list_items("examples")[0]["id"]
    task.api.delete(f"{task.path}/examples/{example_id}").raise_for_status()
    run = task.list_items("runs")[0]
    assert run["reason"]
    assert quoted_text not in json.dumps(run)


def test_erasing_a_corpus_example_removes_it_from_its_version(writable_server):
    task = Task(writable_server, "retrieval-classes")
    erased_id, *other_ids = task.list_items("versions")[0]["nearest"]["example_ids"]
    task.api.delete(f"{task.path}/examples/{erased_id}").raise_for_status()
    version = task.list_items("versions")[0]
    assert (version["nearest"]["example_ids"], version["withdrawn"]) == (other_ids, False)
    assert task.send_chat().headers["x-shotcaller-version"] == str(version["number"])


def test_stored_digests_and_ids_still_find_their_rows(writable_server):
    task = Task(writable_server, "completions")
    completion_ids = {row["input"]: row["id"] for row in task.list_items("completions")}
    for feedback in (
        {"task": task.name, "reference_id": "order-4711"},
        {"completion_id": completion_ids["via Responses"]},
    ):
        assert task.send_feedback(**feedback, output="billing").json()["example"] == "added"

    row = {"input": "a private upload", "output": "billing", "references": ["invoices"]}
    assert task.upload_examples([row]).json()["unchanged"] == 1

    erased = [task.api.delete(f"/v1/users/{user}").json()["erased"] for user in ("alice", "bob")]
    assert [(counts["completions"], counts["examples"]) for counts in erased] == [(1, 1), (1, 0)]

    example_ids = {row["input"]: row["id"] for row in task.list_items("examples")}
    response = task.api.delete(f"{task.path}/examples/{example_ids['labelled']}")
    assert response.json()["erased"]["completions"] == 1


@pytest.mark.parametrize("task_id", ["queued", "interrupted"])
def test_worker_executes_an_unfinished_run(writable_server, snapshot, task_id):
    (stored_run,) = snapshot["responses"][f"/v1/tasks/{task_id}/runs"]["data"]
    run = wait_for_run(writable_server.api, task_id)
    assert (run["id"], run["status"]) == (stored_run["id"], "promoted"), run["reason"]


def test_run_awaiting_labels_is_promoted_once_they_arrive(writable_server):
    task = Task(writable_server, "awaiting-labels")
    run = send_requested_labels(task)
    assert (run["status"], task.get_state()["active_version"]) == ("promoted", 1), run["reason"]


def test_open_challenge_is_refuted_once_labels_arrive(writable_server):
    task = Task(writable_server, "open-challenge")
    run = send_requested_labels(task)
    assert (run["status"], task.get_state()["active_version"]) == ("rejected", 1), run["reason"]


def test_ab_test_keeps_splitting_traffic_until_scores_decide_it(writable_server):
    task = Task(writable_server, "live-trial")
    responses = [task.send_chat(row["input"]) for row in make_tickets(70, start=1000)]
    arms = {response.parse().id: response.headers["x-shotcaller-version"] for response in responses}
    assert set(arms.values()) == {"1", "none"}
    scores = [{"completion_id": key, "score": arm == "1"} for key, arm in arms.items()]
    task.api.post("/v1/feedback", json=scores).raise_for_status()

    run = wait_for_run(task.api, task.name, UNDECIDED_STATUSES)
    assert (run["status"], task.get_state()["active_version"]) == ("promoted", 1), run["reason"]
    stored_score_count = 20
    score_count = run["evidence"]["rated"] + run["evidence"]["baseline_rated"]
    assert score_count == stored_score_count + len(scores)
