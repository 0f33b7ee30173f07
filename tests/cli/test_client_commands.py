import json
import subprocess

import pytest

from tests.support.fake_backend import INSTRUCTION
from tests.support.ports import allocate_port
from tests.support.server import COMMAND, build_environment, make_tickets


@pytest.fixture
def run_cli(server, tmp_path):
    rows = "".join(f"{row['input']};{row['output']}\n" for row in make_tickets(60))
    (tmp_path / "labels.csv").write_text(f"Text;Label\n{rows}")

    def run_command(*arguments, exit_code=0):
        environment = build_environment(url=server.url, optimizer__embedding_model="")
        result = subprocess.run(
            [*COMMAND, *arguments], env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        assert result.returncode == exit_code, result.stderr
        return json.loads(result.stdout) if "--json" in arguments else result.stdout + result.stderr

    return run_command


def test_upload_optimize_export_rollback_and_approve_workflow(run_cli, task):
    assert "60 added" in run_cli("upload", task.name, "labels.csv")
    assert not any(example["shareable"] for example in task.list_items("examples"))
    assert "promoted" in run_cli("optimize", task.name, "--instruction", INSTRUCTION)
    assert "+100 points" in run_cli("status", task.name)
    assert task.name in [item["id"] for item in run_cli("tasks", "--json")]
    assert "active" in run_cli("versions", task.name)
    exported = run_cli("export", task.name, "--json")
    assert (exported[0]["content"], exported[-1]["content"]) == (INSTRUCTION, "{input}")
    assert len(run_cli("export", task.name, "--labels", "jsonl").splitlines()) == 60
    assert "every training label" in run_cli("optimize", task.name, exit_code=3)
    assert "no block" in run_cli("rollback", task.name)
    assert run_cli("approve", task.name, "1", "--json")["active_version"] == 1


def test_set_updates_resets_and_validates_settings(run_cli, task):
    output = run_cli("set", task.name, "paused=true", "trial_share=0.2", "instruction=Is x=7?")
    assert output == 'paused = true\ntrial_share = 0.2\ninstruction = "Is x=7?"\n'
    assert run_cli("set", task.name, "paused=", "--json")["paused"] is False
    assert "pasued" in run_cli("set", task.name, "pasued=true", exit_code=1)
    assert "NAME=VALUE" in run_cli("set", task.name, "paused", exit_code=2)


def test_optimize_with_file_and_backend_runs_without_server(run_cli, backend):
    flags = "--file", "labels.csv", "--instruction", INSTRUCTION, "--backend", backend.url
    run = run_cli("optimize", *flags, "--url", f"127.0.0.1:{allocate_port()}", "--json")
    assert (run["status"], len(run["messages"]) > 2) == ("promoted", True)


def test_failures_report_exit_code_and_cause(run_cli):
    assert "no task" in run_cli("status", "absent", exit_code=1)
    assert "--url" in run_cli("tasks", "--url", f"127.0.0.1:{allocate_port()}", exit_code=4)
    assert "Give a task" in run_cli("optimize", exit_code=2)


def test_doctor_reports_fix_for_each_failed_check(run_cli, server, backend):
    findings = run_cli(
        "doctor", "--backend", backend.url, "--database", server.database_url, "--json"
    )
    assert {
        finding["check"]: (finding["status"], bool(finding["fix"])) for finding in findings
    } == {
        **dict.fromkeys(("database", "backend", "context size"), ("ok", False)),
        **dict.fromkeys(("prefix cache", "logprobs", "structured output"), ("warning", True)),
    }
    unused_address = f"127.0.0.1:{allocate_port()}"
    flags = (
        "--backend",
        f"http://{unused_address}",
        "--database",
        f"postgresql://a:canary77@{unused_address}/b",
    )
    output = run_cli("doctor", *flags, exit_code=1)
    assert (output.count("problem"), "canary" in output) == (2, False)
