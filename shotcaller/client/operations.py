"""Client operations that take more than one API call or need local processing."""

import csv
import io
import json
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.prompt import Confirm

from core.errors import ServerUnreachableError
from core.text.csv_escaping import escape_formula
from shotcaller import processes, temporary_server
from shotcaller.client import formatting
from shotcaller.client.api_client import UNFINISHED_STATUSES, ApiClient, Json, build_task_path

_POLL_INTERVAL_SECONDS = 0.25
_UPLOAD_CHUNK_BYTES = 64 * 1024
# These settings describe the user's permanent server, so a temporary one must not inherit them.
_EXCLUDED_VARIABLE_PREFIXES = (
    "SHOTCALLER_AUTH__",
    "SHOTCALLER_SERVER__",
    "SHOTCALLER_DATABASE",
    "SHOTCALLER_WEBHOOK__",
    "SHOTCALLER_LOGGING__",
)


def _create_progress_bar() -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    is_hidden = not formatting.stderr_console.is_terminal
    return Progress(*columns, console=formatting.stderr_console, transient=True, disable=is_hidden)


def upload_labels(api_client: ApiClient, task: str, file: Path, options: Mapping[str, Any]) -> Json:
    """Upload `file` to `task`. In a terminal, prompt for `shareable` if it is not set."""
    params = {name: value for name, value in options.items() if value is not None}
    is_decided = "shareable" in params or "dry_run" in params
    if not is_decided and sys.stdin.isatty() and formatting.stderr_console.is_terminal:
        question = (
            "May these rows be quoted in prompts, where any user might see them? "
            "If not, they stay private even if share_examples is set."
        )
        params["shareable"] = Confirm.ask(
            question, default=False, console=formatting.stderr_console
        )
    data = file.read_bytes()
    with _create_progress_bar() as progress:
        bar_id = progress.add_task(f"Sending {file.name}", total=len(data))

        def iter_chunks() -> Iterator[bytes]:
            for start in range(0, len(data), _UPLOAD_CHUNK_BYTES):
                yield data[start : start + _UPLOAD_CHUNK_BYTES]
                progress.advance(bar_id, _UPLOAD_CHUNK_BYTES)
            progress.remove_task(bar_id)
            progress.add_task("Reading and storing its rows", total=None)

        return api_client.request(
            "POST", f"{build_task_path(task)}/examples", params=params, content=iter_chunks()
        )


def wait_for_job(api_client: ApiClient, path: str) -> Json:
    """Poll a run or an evaluation until it finishes, and return it. Ctrl-C cancels it."""
    with _create_progress_bar() as progress:
        bar_id = progress.add_task("", total=1)
        try:
            while (run := api_client.request("GET", path))["status"] in UNFINISHED_STATUSES:
                used_fraction = max(
                    run["spent"].get("tokens", 0) / run["budget_tokens"],
                    run["spent"].get("seconds", 0) / run.get("time_limit_seconds", math.inf),
                )
                progress.update(
                    bar_id,
                    description=run["progress"] or "Waiting for a worker",
                    completed=used_fraction,
                )
                time.sleep(_POLL_INTERVAL_SECONDS)
        except KeyboardInterrupt:
            # A temporary server receives the same SIGINT, and may already have stopped.
            with suppress(ServerUnreachableError):
                api_client.request("DELETE", path)
            raise
    return run


@contextmanager
def connect_to_temporary_server(backend_url: str) -> Iterator[ApiClient]:
    """Start a temporary server for `backend_url`, and yield a client for it.

    The server inherits the user's settings for the backend, the writer and the optimizer.
    """
    settings = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith(_EXCLUDED_VARIABLE_PREFIXES)
    }
    # Effectively disable the scheduler, so that only the requested run starts.
    settings["SHOTCALLER_OPTIMIZER__INTERVAL_SECONDS"] = str(10**9)
    processes.exit_on_sigterm()
    with temporary_server.run_temporary_server(["--backend", backend_url], settings) as http:
        yield ApiClient(http)


def format_jsonl(examples: Iterable[Json]) -> str:
    def select_fields(example: Json) -> Json:
        exported_fields = (
            "input",
            "messages",
            "tools",
            "user",
            "safety_identifier",
            "output",
            "references",
            "completion_id",
            "episode_id",
            "comment",
        )
        row = {name: example[name] for name in exported_fields if example.get(name)}
        return row | {"shareable": False} if example.get("sharing") == "denied" else row

    return "".join(
        json.dumps(select_fields(example), ensure_ascii=False) + "\n" for example in examples
    )


def format_csv(examples: Iterable[Json]) -> str:
    """Return `examples` as CSV, with the byte order mark that Excel needs to detect UTF-8."""
    buffer = io.StringIO()
    rows = (
        [escape_formula(example["input"]), escape_formula(example["output"])]
        for example in examples
    )
    csv.writer(buffer, quoting=csv.QUOTE_ALL).writerows([["input", "output"], *rows])
    return f"\ufeff{buffer.getvalue()}"
