"""The options and helpers that the client commands share."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from shotcaller.client.api_client import ApiClient

DEFAULT_URL = "http://127.0.0.1:8400"
EXISTING_FILE: dict[str, Any] = {"exists": True, "dir_okay": False, "metavar": "FILE"}

TaskArgument = Annotated[str, typer.Argument(help="The task's id.")]
UrlOption = Annotated[
    str,
    typer.Option(
        envvar="SHOTCALLER_URL",
        help=f"The server's URL. Default: {DEFAULT_URL}.",
        show_default=False,
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
ShareableOption = Annotated[
    bool | None,
    typer.Option(
        "--shareable/--private",
        help="Whether the rows may be quoted in prompts. --private overrides share_examples. "
        "If omitted, a terminal prompts for it.",
    ),
]
ColumnOption = Annotated[
    str | None, typer.Option(help="The column's name, or its number from 1 if there is no header.")
]
SheetOption = Annotated[str | None, typer.Option(help="The name of the workbook sheet to read.")]
EncodingOption = Annotated[
    str | None, typer.Option(help="The file's text encoding. Default: detected.")
]
ReasonOption = Annotated[str, typer.Option(help="The reason to record in the audit log.")]
ExpectedVersionOption = Annotated[
    int | None,
    typer.Option(
        min=0,
        help="Fail unless this version is active, or no block for 0. "
        "Default: the version that is active when the command starts.",
    ),
]


def print_result(result: Any, as_json: bool, print_text: Callable[[Any], None]) -> None:
    """Print `result` as JSON if `as_json` is set, and otherwise with `print_text`."""
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        print_text(result)


def connect_to_task(url: str, task: str) -> tuple["ApiClient", str]:
    """Return a client for the server at `url`, and the API path of `task`."""
    from shotcaller.client.api_client import ApiClient, build_task_path

    return ApiClient.from_url(url), build_task_path(task)
