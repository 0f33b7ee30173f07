"""Hosts that differ from the usual one: behind PgBouncer, offline, or an older Mac."""

import asyncio
import shutil
import socket
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement
from sqlalchemy import make_url

from core.retrieval import embedding
from optimizer.dataset.batch_encoding import EmbeddingUnavailableError, encode_in_batches
from tests.support.paths import REPOSITORY_ROOT
from tests.support.ports import allocate_port
from tests.support.server import Server, Task, make_tickets, wait_until

PGBOUNCER = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.skipif(not PGBOUNCER, reason="PgBouncer is not installed")
def test_run_is_promoted_through_pgbouncer_in_transaction_mode(postgres, backend, tmp_path):
    url, port = make_url(postgres.create_database()), allocate_port()
    (config_path := postgres.directory / "pgbouncer.ini").write_text(
        f"[databases]\n* = host={url.host} port={url.port} "
        f"user={url.username} password={url.password}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = any\npool_mode = transaction\nserver_round_robin = 1\n"
    )
    pooled_url = url.set(port=port).render_as_string(hide_password=False)
    with subprocess.Popen([PGBOUNCER, "-q", config_path], user=postgres.user) as pooler:
        try:
            wait_until(lambda: is_listening(port))
            with Server(tmp_path, "--backend", backend.url, database_url=pooled_url) as server:
                task = Task(server, "pooled")
                task.send_labelled_requests(make_tickets(40))
                assert task.run_to_completion()["status"] == "promoted"
        finally:
            pooler.kill()
    assert "prepared statement" not in server.log_path.read_text()


def test_missing_embedding_model_is_looked_for_once_until_it_is_brought(monkeypatch):
    attempts = []

    def encode_offline(text):
        attempts.append(text)
        raise ConnectionError

    for _ in range(2):
        with pytest.raises(EmbeddingUnavailableError):
            asyncio.run(encode_in_batches("offline/model", encode_offline, ["a"], 30))
    assert attempts == ["a"]
    monkeypatch.setattr(embedding, "is_model_local", lambda _: True)
    assert asyncio.run(encode_in_batches("offline/model", str.upper, ["a"], 30)) == ["A"]


def test_intel_mac_may_install_the_last_onnxruntime_that_has_its_wheel():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    (requirement,) = (
        Requirement(line) for line in project["dependencies"] if "onnxruntime" in line
    )
    intel_mac = {"sys_platform": "darwin", "platform_machine": "x86_64"}
    assert "1.23.2" in requirement.specifier
    assert requirement.marker.evaluate(intel_mac | {"python_version": "3.13"})
    assert not requirement.marker.evaluate(intel_mac | {"python_version": "3.14"})
