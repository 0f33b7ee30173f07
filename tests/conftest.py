import zlib
from collections import Counter

import pytest
from hypothesis import settings

from tests.support.fake_backend import FakeBackend
from tests.support.postgres import PG_CTL, Postgres
from tests.support.server import Server, Task, make_tickets

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow_on_postgresql") and "postgresql" in item.name:
            item.add_marker("slow")
    # The longest files start first, so that no xdist worker is left running alone at the end.
    test_counts = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.name != "test_invariants.py", -test_counts[item.path]))


@pytest.fixture(scope="session")
def shared_backend():
    with FakeBackend() as backend:
        yield backend


@pytest.fixture
def backend(shared_backend):
    shared_backend.reset()
    return shared_backend


@pytest.fixture(scope="session")
def server(shared_backend, tmp_path_factory):
    directory = tmp_path_factory.mktemp("server")
    with Server(directory, "--backend", shared_backend.url) as running_server:
        yield running_server
    assert "Traceback" not in running_server.log_path.read_text()


@pytest.fixture
def task_name(request):
    """Return a name that does not depend on test order, because A/B arms and routing hash it."""
    return f"task-{zlib.crc32(request.node.nodeid.encode())}"


@pytest.fixture
def task(server, backend, task_name):
    yield Task(server, task_name)
    server.stop_runs()


@pytest.fixture
def short_timeout_task(tmp_path, backend, task_name):
    """Return a task with 40 labelled requests, on a server whose calls time out after 3 seconds."""
    with Server(tmp_path, "--backend", backend.url, optimizer__call_timeout_seconds=3) as server:
        task = Task(server, task_name)
        task.send_labelled_requests(make_tickets(40))
        yield task
    assert "Traceback" not in server.log_path.read_text()


@pytest.fixture
def labelled_task(task):
    """Return a task with 40 labelled requests. Modules that need other traffic override it."""
    task.send_labelled_requests(make_tickets(40))
    return task


@pytest.fixture(scope="session")
def postgres():
    if not PG_CTL:
        pytest.skip("PostgreSQL is not installed")
    with Postgres() as running_postgres:
        yield running_postgres


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    """Return the URL of an empty database, once per supported dialect."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/own.db"
    return request.getfixturevalue("postgres").create_database()
