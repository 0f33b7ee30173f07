"""A server in front of the three backends that docs/backends.md configures."""

from contextlib import ExitStack

import pytest

from tests.support.documentation import read_code_blocks
from tests.support.fake_backend import FakeBackend
from tests.support.server import Server, Task

_MODELS = ("small", "small", "large")


def _reset_backends(backends):
    for backend, model in zip(backends, _MODELS, strict=True):
        backend.reset()
        backend.model_names = [model]
    return backends


@pytest.fixture(scope="package")
def shared_backends():
    with ExitStack() as stack:
        yield _reset_backends([stack.enter_context(FakeBackend()) for _ in _MODELS])


@pytest.fixture
def backends(shared_backends):
    return _reset_backends(shared_backends)


@pytest.fixture
def replicas(backends):
    return backends[:2]


@pytest.fixture
def large_backend(backends):
    return backends[2]


@pytest.fixture(scope="package")
def routing_server(shared_backends, tmp_path_factory):
    directory = tmp_path_factory.mktemp("routing")
    (config,) = read_code_blocks("docs/backends.md", "toml")
    for number, backend in enumerate(shared_backends, start=1):
        config = config.replace(f"http://gpu-{number}:8000/v1", backend.url)
    (directory / "config.toml").write_text(config)
    with Server(directory, "--config", directory / "config.toml") as server:
        yield server
    assert "Traceback" not in server.log_path.read_text()


@pytest.fixture
def task(routing_server, backends, task_name):
    yield Task(routing_server, task_name)
    routing_server.stop_runs()
