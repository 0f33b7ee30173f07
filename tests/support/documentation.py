"""Runs the code blocks of a documentation page."""

import re
import subprocess
import sys

from tests.support.paths import REPOSITORY_ROOT
from tests.support.server import build_environment

DEFAULT_URL = "http://127.0.0.1:8400"


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY_ROOT / page).read_text(), re.DOTALL)


def run_shell_block(code, task, directory, exit_code=0, **variables):
    """Run `code` with `task` as the task `tickets`, and return its standard output."""
    url = str(task.api.base_url)
    script = f'shotcaller() {{ "{sys.executable}" -m shotcaller "$@"; }}\n{code}'
    result = subprocess.run(
        ["sh", "-ec", script.replace(DEFAULT_URL, url).replace("tickets", task.name)],
        env=build_environment(url=url) | variables,
        cwd=directory,
        capture_output=True,
        text=True,
    )
    assert result.returncode == exit_code, result.stdout + result.stderr
    return result.stdout
