"""The client commands. Each imports lazily, so that --help is fast."""

import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shotcaller.client.options import (
    DEFAULT_URL,
    EXISTING_FILE,
    ColumnOption,
    EncodingOption,
    ExpectedVersionOption,
    JsonOption,
    ReasonOption,
    ShareableOption,
    SheetOption,
    TaskArgument,
    UrlOption,
    connect_to_task,
    print_result,
)

if TYPE_CHECKING:
    from shotcaller.client.api_client import ApiClient

EXIT_CANDIDATE_REJECTED = 3
_EXIT_CODES_BY_RUN_STATUS = {"rejected": EXIT_CANDIDATE_REJECTED, "failed": 1, "cancelled": 1}

app = typer.Typer()


class LabelFormat(StrEnum):
    JSONL = "jsonl"
    CSV = "csv"


@app.command("tasks")
def list_tasks(url: UrlOption = DEFAULT_URL, as_json: JsonOption = False) -> None:
    """List the tasks, each with its gain and what it is waiting for."""
    from shotcaller.client import formatting
    from shotcaller.client.api_client import ApiClient

    tasks = list(ApiClient.from_url(url).iter_items("/v1/tasks"))
    print_result(tasks, as_json, formatting.print_tasks)


@app.command("status")
def show_status(
    task: TaskArgument, url: UrlOption = DEFAULT_URL, as_json: JsonOption = False
) -> None:
    """Show one task, with its latest run."""
    from shotcaller.client import formatting

    api_client, path = connect_to_task(url, task)
    runs = api_client.request("GET", f"{path}/runs", params={"limit": 1})["data"]
    status = api_client.request("GET", path) | {"latest_run": runs[0] if runs else None}
    print_result(status, as_json, formatting.print_task_status)


@app.command("set")
def set_task_settings(
    task: TaskArgument,
    settings: Annotated[list[str], typer.Argument(help="NAME=VALUE, or NAME= for the default.")],
    reason: ReasonOption = "",
    url: UrlOption = DEFAULT_URL,
    as_json: JsonOption = False,
) -> None:
    """Change a task's settings, such as share_examples=true. Creates the task if necessary.

    Give classes as a comma-separated list or as a JSON list.
    """
    if malformed := [setting for setting in settings if "=" not in setting]:
        raise typer.BadParameter(f"Give {malformed[0]!r} as NAME=VALUE.")
    changes = {
        name: _parse_setting(name, value)
        for name, value in (setting.split("=", 1) for setting in settings)
    }
    api_client, path = connect_to_task(url, task)
    result = api_client.request("PATCH", path, json=changes, params={"reason": reason})
    lines = (f"{name} = {json.dumps(result[name], ensure_ascii=False)}" for name in changes)
    print_result(result, as_json, lambda _: print(*lines, sep="\n"))


def _parse_setting(name: str, value: str) -> object:
    if name != "classes":
        return value or None
    if not value.lstrip().startswith("["):
        return [item.strip() for item in value.split(",") if item.strip()]
    try:
        # A label such as 3 is stored as text, so a class must be text too.
        return json.loads(value, parse_int=str, parse_float=str)
    except ValueError as error:
        raise typer.BadParameter(f"classes is not a valid JSON list: {error}.") from None


@app.command("upload")
def upload_labels(
    task: TaskArgument,
    file: Annotated[
        Path, typer.Argument(help="A CSV, TSV, Excel, JSON or JSONL file.", **EXISTING_FILE)
    ],
    shareable: ShareableOption = None,
    input_column: ColumnOption = None,
    output_column: ColumnOption = None,
    sheet: SheetOption = None,
    encoding: EncodingOption = None,
    turns: Annotated[
        str | None,
        typer.Option(
            metavar="all|last",
            help="Which assistant messages are labels. Default: all of an episode, else the last.",
        ),
    ] = None,
    is_dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the columns and first rows. Store nothing.")
    ] = False,
    url: UrlOption = DEFAULT_URL,
    as_json: JsonOption = False,
) -> None:
    """Upload a file of labels to a task."""
    from shotcaller.client import formatting, operations
    from shotcaller.client.api_client import ApiClient

    upload_options = {
        "input_column": input_column,
        "output_column": output_column,
        "sheet": sheet,
        "encoding": encoding,
        "shareable": shareable,
        "turns": turns,
        "dry_run": is_dry_run or None,
    }
    result = operations.upload_labels(ApiClient.from_url(url), task, file, upload_options)
    print_result(result, as_json, formatting.print_upload_result)


@app.command("optimize")
def optimize_task(
    task: Annotated[
        str | None, typer.Argument(help="The task's id. Not needed with --backend.")
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option(help="A file of labels to upload before the run.", **EXISTING_FILE),
    ] = None,
    instruction: Annotated[str | None, typer.Option(help="The task's system prompt.")] = None,
    backend: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="Run against this model server, with a temporary database."
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="The model to use, if the backend serves several.")
    ] = None,
    for_model: Annotated[
        str | None, typer.Option(help="Search for another model's version, and keep the task's.")
    ] = None,
    version: Annotated[
        int | None, typer.Option(help="Send this version through the gate, without a search.")
    ] = None,
    method: Annotated[
        str | None, typer.Option(help="The method: auto, piast, adv-icl or gepa.")
    ] = None,
    budget_tokens: Annotated[
        int | None, typer.Option(help="The run's token budget. Default: the task's.")
    ] = None,
    time_limit_seconds: Annotated[
        float | None, typer.Option(help="The search's time limit. Default: the server's.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="The random seed of the search.")] = None,
    shareable: ShareableOption = None,
    input_column: ColumnOption = None,
    output_column: ColumnOption = None,
    sheet: SheetOption = None,
    encoding: EncodingOption = None,
    wait: Annotated[bool, typer.Option(help="Wait until the run finishes.")] = True,
    url: UrlOption = DEFAULT_URL,
    as_json: JsonOption = False,
) -> None:
    """Search for a better prompt block. With --file and --backend, no server is needed."""
    from contextlib import nullcontext

    from shotcaller.client import formatting, operations
    from shotcaller.client.api_client import ApiClient, build_task_path

    if not (file if backend else task):
        raise typer.BadParameter("Give a task, or --file, --instruction and --backend.")
    task = task or "file"
    path = build_task_path(task)
    settings = {"instruction": instruction, "model": model}
    upload_options = {
        "input_column": input_column,
        "output_column": output_column,
        "sheet": sheet,
        "encoding": encoding,
        "shareable": shareable,
    }
    limits = {"budget_tokens": budget_tokens, "time_limit_seconds": time_limit_seconds}
    connection = (
        operations.connect_to_temporary_server(backend)
        if backend
        else nullcontext(ApiClient.from_url(url))
    )
    with connection as api_client:
        if file:
            upload_result = operations.upload_labels(api_client, task, file, upload_options)
            formatting.print_warnings(upload_result)
        if changes := {name: value for name, value in settings.items() if value}:
            api_client.request("PATCH", path, json=changes)
        if backend and not api_client.request("GET", path)["instruction"]:
            raise typer.BadParameter("The file has no system prompt. Give --instruction.")
        body = {"method": method, "seed": seed, "model": for_model, "version": version}
        run = api_client.request("POST", f"{path}/runs", json=body | limits)
        if wait or backend:
            run = operations.wait_for_job(api_client, f"{path}/runs/{run['id']}")
        if backend and run["version"]:
            run |= api_client.request("GET", f"{path}/versions/{run['version']}/messages")
    print_result(run, as_json, formatting.print_run)
    raise typer.Exit(_EXIT_CODES_BY_RUN_STATUS.get(run["status"], 0))


@app.command("versions")
def list_versions(
    task: TaskArgument, url: UrlOption = DEFAULT_URL, as_json: JsonOption = False
) -> None:
    """List a task's versions."""
    from shotcaller.client import formatting

    api_client, path = connect_to_task(url, task)
    versions = list(api_client.iter_items(f"{path}/versions", cursor_field="number"))
    print_result(versions, as_json, formatting.print_versions)


@app.command("approve")
def approve_version(
    task: TaskArgument,
    version: int,
    reason: ReasonOption = "",
    expected_version: ExpectedVersionOption = None,
    url: UrlOption = DEFAULT_URL,
    as_json: JsonOption = False,
) -> None:
    """Make a version the task's active version."""
    api_client, path = connect_to_task(url, task)
    params = _build_activation_params(api_client, path, reason, expected_version)
    result = api_client.request("PUT", f"{path}/active", json={"version": version}, params=params)
    print_result(result, as_json, _print_active_version)


@app.command("rollback")
def roll_back_version(
    task: TaskArgument,
    reason: ReasonOption = "",
    expected_version: ExpectedVersionOption = None,
    model: Annotated[
        str | None, typer.Option(help="Roll back this model's version. Default: the task's model.")
    ] = None,
    url: UrlOption = DEFAULT_URL,
    as_json: JsonOption = False,
) -> None:
    """Restore the previously active version. No run promotes the rolled-back block again."""
    api_client, path = connect_to_task(url, task)
    params = _build_activation_params(api_client, path, reason, expected_version)
    result = api_client.request("POST", f"{path}/rollback", params=params | {"model": model or ""})
    print_result(result, as_json, _print_active_version)


def _build_activation_params(
    api_client: "ApiClient", path: str, reason: str, expected_version: int | None
) -> dict[str, object]:
    if expected_version is None:
        expected_version = api_client.request("GET", path)["active_version"] or 0
    return {"reason": reason, "expected_version": expected_version}


def _print_active_version(task: Any) -> None:
    version_number = task["active_version"]
    served = f"version {version_number}" if version_number else "no block"
    print(f"{task['id']} now serves {served}.")


@app.command("export")
def export_task(
    task: TaskArgument,
    version: Annotated[
        int | None, typer.Option(help="The version to print. Default: the active one.")
    ] = None,
    labels: Annotated[
        LabelFormat | None, typer.Option(help="Print the task's labels instead, as jsonl or csv.")
    ] = None,
    as_bundle: Annotated[
        bool, typer.Option("--bundle", help="Print the version as a bundle, for `import`.")
    ] = False,
    url: UrlOption = DEFAULT_URL,
    as_json: JsonOption = False,
) -> None:
    """Print a version as OpenAI messages or as a bundle, or the task's labels."""
    from core.errors import CommandRejectedError
    from shotcaller.client import formatting, operations

    api_client, path = connect_to_task(url, task)
    if labels and not as_json:
        format_labels = (
            operations.format_csv if labels is LabelFormat.CSV else operations.format_jsonl
        )
        sys.stdout.buffer.write(format_labels(api_client.iter_items(f"{path}/examples")).encode())
    elif labels:
        print(json.dumps(list(api_client.iter_items(f"{path}/examples")), indent=2))
    elif version_number := version or api_client.request("GET", path)["active_version"]:
        resource = "bundle" if as_bundle else "messages"
        result = api_client.request("GET", f"{path}/versions/{version_number}/{resource}")
        if as_bundle:
            sys.stdout.buffer.write(
                f"{json.dumps(result, indent=2, ensure_ascii=False)}\n".encode()
            )
        else:
            print(json.dumps(result["messages"], indent=2))
            formatting.print_warnings(result)
    else:
        raise CommandRejectedError(f"{task} serves no version. Give --version, or --labels.")
