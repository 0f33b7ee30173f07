"""Components and methods from another package are searched, served, listed and erased."""

import os
from contextlib import contextmanager

import pytest

from tests.extensions.toy_package import ENTRY_POINTS
from tests.support.paths import REPOSITORY_ROOT
from tests.support.server import Server, Task, get_error_message, make_tickets
from tests.support.storage import dump_storage


def follow_hint(body):
    system, user = (body["messages"][index]["content"] for index in (0, -1))
    if "Echo the team." in system:
        return user.split()[-1]
    return system.rpartition("=> ")[2] if "Hint: " in system else "no idea"


@pytest.fixture
def start_server(tmp_path, tmp_path_factory, backend, monkeypatch):
    site_directory = tmp_path_factory.mktemp("site-packages")
    (metadata := site_directory / "toy-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    backend.respond = follow_hint

    @contextmanager
    def create_server(is_installed=True):
        paths = [REPOSITORY_ROOT, site_directory] if is_installed else [REPOSITORY_ROOT]
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)))
        with Server(tmp_path, "--backend", backend.url) as server:
            yield server

    return create_server


def promote_toy_block(server, name, **params):
    task = Task(server, name)
    task.send_labelled_requests(make_tickets(40))
    task.update_settings(share_examples=True, method="toy")
    run = task.run_to_completion(method=None, params=params)
    assert (run["status"], run["method"], run["score"]) == ("promoted", "toy", 1)
    task.wait_for_version(1)
    return task


def find_quoted_example(task, backend):
    """Return the example that the hint quotes for a new input."""
    assert task.send_chat("new on returns").parse().choices[0].message.content == "returns"
    system = backend.chat_requests[-1].body["messages"][0]["content"]
    (example,) = [row for row in task.list_items("examples") if f": {row['input']} =>" in system]
    return example


def test_installed_component_and_method_are_validated_served_and_erased(start_server, backend):
    with start_server() as server:
        task = promote_toy_block(server, "hinted")
        for request in backend.evaluation_requests:
            system, user = (request.body["messages"][index]["content"] for index in (0, -1))
            assert f"Hint: {user} " not in system
        (component,) = task.list_items("versions")[0]["components"]
        assert component["type"] == "overlap-hint"
        tried = task.api.post(f"{task.path}/try", json={"input": "new on billing"}).json()
        assert (tried["without"], tried["with"]) == ("no idea", "billing")
        page = task.api.get("/console/tasks/hinted/versions/1").text
        assert component["description"][0] in page

        example = find_quoted_example(task, backend)
        assert example["input"] in dump_storage(server)
        task.api.delete(f"{task.path}/examples/{example['id']}").raise_for_status()
        assert example["input"] not in dump_storage(server)
        assert task.send_chat("new on returns").headers["x-shotcaller-version"] == "none"


def test_instruction_is_revoked_when_its_source_example_is_unshared(start_server):
    with start_server() as server:
        task = promote_toy_block(server, "instructed", as_instruction=True)
        task.update_settings(share_examples=False)
        assert task.list_items("versions")[0]["withdrawn"]
        assert task.send_chat().headers["x-shotcaller-version"] == "none"


@pytest.mark.slow
def test_uninstalled_component_affects_only_its_version_and_stays_erasable(start_server, backend):
    with start_server() as server:
        example = find_quoted_example(promote_toy_block(server, "hinted"), backend)
        Task(server, "other").create_version()
    with start_server(is_installed=False) as server:
        task = Task(server, "hinted")
        assert Task(server, "other").send_chat().headers["x-shotcaller-version"] == "1"
        assert task.send_chat().headers["x-shotcaller-reason"] == "internal-error"
        assert "not installed" in str(task.list_items("versions")[0]["components"])
        assert "not installed" in get_error_message(task.api.post(f"{task.path}/runs"), 409)
        task.api.delete(f"{task.path}/examples/{example['id']}").raise_for_status()
        assert example["input"] not in dump_storage(server)
