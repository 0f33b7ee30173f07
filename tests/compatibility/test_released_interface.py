"""Every name in the released interface still works. Additions are allowed."""

import json

import pytest

from tests.compatibility import interface
from tests.compatibility.snapshot import INTERFACE_SNAPSHOT_FILE
from tests.support.fake_backend import FakeBackend, answer_from_examples
from tests.support.server import Server

RELEASED = json.loads(INTERFACE_SNAPSHOT_FILE.read_text())
SERVER_PROBES = [name for name in RELEASED["facts"] if name != "flags"]
# config.toml leaves these two tables empty, and shows an entry for each in a comment.
TABLE_ENTRIES = {
    "scorers.valid_sql": "checks.sql:score",
    "auth.keys.billing.key": "billing-key",
    "auth.keys.billing.role": "app",
    "auth.keys.billing.prefix": "billing-",
}


@pytest.fixture(scope="module")
def current_facts(tmp_path_factory):
    directory = tmp_path_factory.mktemp("interface")
    with FakeBackend() as backend:
        backend.respond = interface.build_backend_handler(answer_from_examples)
        flags = "--backend", backend.url
        with Server(directory, *flags, auth__admin_key=interface.ADMIN_KEY) as server:
            task_setting_names = RELEASED["task_setting_names"]
            return interface.probe_server(
                server.api, backend.url, server.database_url, directory, task_setting_names
            )


def assert_no_fact_is_missing(released, current):
    missing = [
        f"{name}: {fact}"
        for name, facts in released.items()
        for fact in facts
        if fact not in current.get(name, ())
    ]
    assert not missing, "\n".join(["Released, but now missing:", *missing])


def flatten_settings(table, prefix=""):
    """Return the values of a TOML table by dotted name."""
    settings = {}
    for name, value in table.items():
        is_table = isinstance(value, dict)
        settings |= (
            flatten_settings(value, f"{prefix}{name}.") if is_table else {prefix + name: value}
        )
    return settings


def run_doctor(source, settings, directory):
    """Run `doctor --json` with `settings` in a TOML file or in environment variables."""
    if source == "toml":
        config_file = directory / "config.toml"
        config_file.write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items()))
        return interface.run_command("doctor", "--json", "--config", config_file)
    variables = {f"SHOTCALLER_{k.replace('.', '__').upper()}": str(v) for k, v in settings.items()}
    return interface.run_command("doctor", "--json", **variables)


@pytest.mark.parametrize("probe", SERVER_PROBES)
def test_server_keeps_its_released_interface(current_facts, probe):
    assert_no_fact_is_missing(RELEASED["facts"][probe], current_facts[probe])


def test_commands_keep_their_released_flags():
    released = RELEASED["facts"]["flags"]
    assert_no_fact_is_missing(released, interface.probe_flags(released))


@pytest.mark.parametrize("source", ["toml", "environment"])
def test_every_released_setting_is_accepted(backend, tmp_path, source):
    overrides = {"database": f"sqlite:///{tmp_path}/configured.db", "backend.url": backend.url}
    settings = flatten_settings(RELEASED["settings"]) | TABLE_ENTRIES | overrides
    result = run_doctor(source, settings, tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "configured.db" in result.stdout
    assert backend.chat_requests


@pytest.mark.parametrize(
    ("source", "section"),
    [
        ("toml", "optimizer"),
        *(("environment", name) for name in RELEASED["settings"] if name != "database"),
    ],
)
def test_unknown_setting_is_rejected(tmp_path, source, section):
    """Otherwise the test above would pass for a renamed setting that is silently ignored."""
    database = {"database": f"sqlite:///{tmp_path}/configured.db"}
    result = run_doctor(source, database | {f"{section}.unknown_name": "?"}, tmp_path)
    assert (result.returncode, f"{section}.unknown_name" in result.stderr) == (1, True), result
