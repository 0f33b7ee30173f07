"""The commands that evaluate versions, and that import bundles and logs."""

from pathlib import Path
from typing import Annotated, Any

import typer

from shotcaller.client.options import (
    DEFAULT_URL,
    EXISTING_FILE,
    ColumnOption,
    EncodingOption,
    JsonOption,
    SheetOption,
    TaskArgument,
    UrlOption,
    connect_to_task,
    print_result,
)

EXIT_BELOW_MIN_SCORE = 5

app = typer.Typer()


@app.command("evaluate")
def evaluate_versions(
    task: TaskArgument,
    versions: Annotated[
        list[str] | None,
        typer.Option(
            "--version", metavar="N|active|none", help="A version to score. Default: active."
        ),
    ] = None,
    models: Annotated[
        list[str] | None,
        typer.Option(
            "--model", metavar="NAME", help="A model to score it on. Default: the task's."
        ),
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option(help="Score on this file, not on the task's labels.", **EXISTING_FILE),
    ] = None,
    min_score: Annotated[
        float | None, typer.Option(min=0, max=1, help="Exit with 5 if any score is below this.")
    ] = None,
    budget_tokens: Annotated[
        int | None, typer.Option(help="The token budget. Default: a run's, for each result.")
    ] = None,
    time_limit_seconds: Annotated[
        float | None,
        typer.Option(help="The time limit. Default: ten times a run's, for each result."),
    ] = None,
    input_column: ColumnOption = None,
    output_column: ColumnOption = None,
    sheet: SheetOption = None,
    encoding: EncodingOption = None,
    url: UrlOption = DEFAULT_URL,
    as_json: JsonOption = False,
) -> None:
    """Score versions on models, without the response cache. It changes nothing."""
    from shotcaller.client import formatting, operations

    api_client, path = connect_to_task(url, task)
    if any(not name.isdecimal() and name not in ("active", "none") for name in versions or ()):
        raise typer.BadParameter("Give a number, active or none.", param_hint="--version")
    limits = {"budget_tokens": budget_tokens, "time_limit_seconds": time_limit_seconds}
    if file:
        options = {"version": versions, "model": models, **limits}
        columns = {"input_column": input_column, "output_column": output_column}
        params = {
            name: value
            for name, value in (options | columns | {"sheet": sheet, "encoding": encoding}).items()
            if value
        }
        evaluation = api_client.request(
            "POST", f"{path}/evaluations/file", params=params, content=file.read_bytes()
        )
    else:
        body = {"versions": versions or ["active"], "models": models or [], **limits}
        evaluation = api_client.request("POST", f"{path}/evaluations", json=body)
    evaluation = operations.wait_for_job(api_client, f"{path}/evaluations/{evaluation['id']}")
    print_result(evaluation, as_json, formatting.print_evaluation)
    if evaluation["status"] != "completed":
        raise typer.Exit(1)
    if any(result["score"] < (min_score or 0) for result in evaluation["results"]):
        formatting.stderr_console.print(f"A score is below --min-score {min_score}.")
        raise typer.Exit(EXIT_BELOW_MIN_SCORE)


@app.command("import")
def import_bundle(
    task: TaskArgument,
    file: Annotated[Path, typer.Argument(help="A file from `export --bundle`.", **EXISTING_FILE)],
    activate: Annotated[bool, typer.Option("--activate", help="Serve it at once.")] = False,
    url: UrlOption = DEFAULT_URL,
    as_json: JsonOption = False,
) -> None:
    """Add a bundle as a version of a task."""
    api_client, path = connect_to_task(url, task)
    version = api_client.request(
        "POST", f"{path}/bundles", params={"activate": activate}, content=file.read_bytes()
    )
    print_result(version, as_json, _print_imported_version)


@app.command("import-logs")
def import_logs(
    task: TaskArgument,
    file: Annotated[
        Path, typer.Argument(help="Requests and responses, as JSONL.", **EXISTING_FILE)
    ],
    url: UrlOption = DEFAULT_URL,
    as_json: JsonOption = False,
) -> None:
    """Add requests that another system logged to a task's completions."""
    api_client, path = connect_to_task(url, task)
    result = api_client.request("POST", f"{path}/completions", content=file.read_bytes())
    print_result(result, as_json, lambda _: print(f"{result['added']:,} added"))


def _print_imported_version(version: Any) -> None:
    state = "is served" if version["active"] else "is not served yet"
    print(f"Imported as version {version['number']}, which {state}.")
