"""Tests that execute the client code snippets in the documentation."""

import shutil
import subprocess
import sys

import pytest

from tests.support.documentation import DEFAULT_URL, read_code_blocks
from tests.support.paths import REPOSITORY_ROOT

INTERPRETER_COMMANDS = {
    "python": [sys.executable, "-c"],
    "js": ["node", "--input-type=module", "-e"],
    "sh": ["sh", "-ec"],
}


@pytest.mark.parametrize(
    ("page", "language", "expected_label_count"),
    [
        ("README.md", "python", 1),
        ("docs/clients.md", "python", 8),
        ("docs/clients.md", "js", 2),
        ("docs/clients.md", "sh", 1),
    ],
)
def test_documented_snippets_get_block_and_store_labels(
    server, backend, task, page, language, expected_label_count
):
    if not shutil.which(INTERPRETER_COMMANDS[language][0]):
        pytest.skip(f"{INTERPRETER_COMMANDS[language][0]} is not installed")
    if language == "js" and not (REPOSITORY_ROOT / ".tools/node_modules/openai").exists():
        pytest.skip("Node's openai package is not installed")
    task.create_version()
    backend.respond = lambda body: '{"team": "billing"}' if "response_format" in body else "billing"
    code = "\n".join(read_code_blocks(page, language))
    code = code.replace(DEFAULT_URL, server.url).replace("tickets", task.name)
    working_directory = REPOSITORY_ROOT / ".tools" if language == "js" else REPOSITORY_ROOT
    subprocess.run([*INTERPRETER_COMMANDS[language], code], check=True, cwd=working_directory)
    assert [row["version"] for row in task.list_items("completions")] == [1] * expected_label_count
    assert len(task.list_items("examples")) == expected_label_count
