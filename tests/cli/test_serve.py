import asyncio
import json
import subprocess
import sys
import tomllib

import pytest

from core.settings import Settings, load_settings
from tests.support.fake_backend import INSTRUCTION
from tests.support.paths import REPOSITORY_ROOT
from tests.support.ports import allocate_port
from tests.support.server import (
    COMMAND,
    Server,
    build_environment,
    get_child_pids,
    have_exited,
    make_tickets,
    wait_until,
)

CONFIG_PATH = REPOSITORY_ROOT / "config.toml"


def run_failing_serve(directory, *flags, **settings):
    result = subprocess.run(
        [*COMMAND, "serve", "--port", str(allocate_port()), *flags],
        env=build_environment(**settings),
        cwd=directory,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr


def test_config_file_lists_every_setting_with_its_default():
    assert tomllib.loads(CONFIG_PATH.read_text()) == Settings.model_construct().model_dump()


def test_settings_precedence_is_flags_then_environment_then_file(tmp_path, monkeypatch):
    config_path = tmp_path / "own.toml"
    config_path.write_text("[server]\nhost = '::1'\nport = 1\nworkers = 1\n")
    monkeypatch.setenv("SHOTCALLER_SERVER__PORT", "2")
    monkeypatch.setenv("SHOTCALLER_SERVER__WORKERS", "2")
    server_settings = load_settings(config_path, {"server": {"workers": 3}}).server
    assert (server_settings.host, server_settings.port, server_settings.workers) == ("::1", 2, 3)


@pytest.mark.parametrize(
    ("flags", "settings", "expected_message"),
    [
        (["--host", "0.0.0.0"], {}, "needs keys"),
        (["--database", "sqlite:///no/such/folder.db"], {}, "Cannot open"),
        (["--backend", "gpu:8000"], {}, "backend.url"),
        (["--model", "a", "--backend", "http://localhost:1"], {}, "either"),
        ([], {"optimizer__concurrency": "many"}, "optimizer.concurrency"),
    ],
)
def test_invalid_configuration_fails_startup_with_cause(
    tmp_path, backend, flags, settings, expected_message
):
    assert expected_message in run_failing_serve(
        tmp_path, *flags, backend__url=backend.url, **settings
    )


def test_port_in_use_fails_startup_with_port_number(tmp_path, server, backend):
    flags = "--backend", backend.url, "--port", str(server.port)
    assert f"port {server.port}" in run_failing_serve(tmp_path, *flags)


def test_unsupported_model_fails_startup(tmp_path):
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    assert "Llama-architecture" in run_failing_serve(tmp_path, "--model", str(tmp_path))


def test_child_processes_exit_when_server_is_killed(tmp_path, backend):
    with Server(tmp_path, "--backend", backend.url, "--workers", "2") as server:
        wait_until(lambda: len(get_child_pids(server.process)) >= 3)
        child_pids = get_child_pids(server.process)
        server.process.kill()
        wait_until(lambda: have_exited(child_pids))


def test_killed_optimize_removes_temporary_server_and_directory(tmp_path, backend):
    backend.respond = lambda _: asyncio.sleep(60, "no idea")
    (tmp_path / "labels.json").write_text(json.dumps(make_tickets(60)))
    flags = "--file", "labels.json", "--instruction", INSTRUCTION, "--backend", backend.url
    environment = build_environment(optimizer__embedding_model="") | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([*COMMAND, "optimize", *flags], env=environment, cwd=tmp_path) as process:
        wait_until(lambda: backend.chat_requests)
        child_pids = get_child_pids(process)
        (directory,) = tmp_path.glob("shotcaller-*")
        process.kill()
    wait_until(lambda: have_exited(child_pids) and not directory.exists())


def test_relay_starts_without_numerical_libraries():
    """They would add to the start-up time and the memory of every relay process."""
    script = "import sys, proxy.app; print({'numpy', 'scipy', 'onnxruntime'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
