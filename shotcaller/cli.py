"""The `shotcaller` command. Subcommands import lazily, so that --help is fast."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from core.release import get_package_version
from shotcaller.client import commands, transfer_commands
from shotcaller.client.options import JsonOption, print_result

if TYPE_CHECKING:
    from core.settings import Settings

EXIT_SERVER_UNREACHABLE = 4
DEMO_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

# Typer's pretty tracebacks would print local variables, including API keys. Its Rich help output
# would double the time that --help takes.
app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(commands.app)
app.add_typer(transfer_commands.app)

BackendOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="URL",
        help="The URL of a running model server, such as http://gpu:8000/v1. It can be repeated.",
    ),
]
DatabaseOption = Annotated[
    str | None,
    typer.Option(metavar="URL", help="The database URL. Default: sqlite:///shotcaller.db"),
]
ConfigOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", exists=True, dir_okay=False, help="A TOML file with settings."),
]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"shotcaller {get_package_version()}")
        raise typer.Exit


@app.callback()
def describe_app(
    _version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the release and exit."
        ),
    ] = False,
) -> None:
    """An OpenAI-compatible proxy that improves an application's prompts from its own feedback."""


@app.command("serve")
def run_server(
    backend: BackendOption = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="A model to start: a Hugging Face repository, a directory or a GGUF file.",
        ),
    ] = None,
    database: DatabaseOption = None,
    config: ConfigOption = None,
    host: Annotated[
        str | None, typer.Option(help="The address to listen on. Default: 127.0.0.1")
    ] = None,
    port: Annotated[int | None, typer.Option(help="The port to listen on. Default: 8400")] = None,
    workers: Annotated[
        int | None, typer.Option(help="The number of relay processes. Default: 1")
    ] = None,
    worker: Annotated[bool, typer.Option(help="Also run the optimizer's worker.")] = True,
) -> None:
    """Start the server, which relays requests, accepts feedback and optimizes prompts."""
    from shotcaller import supervisor

    server_flags = {"host": host, "port": port, "workers": workers}
    supervisor.run_server(
        _load_settings(config, database, backend, model, server_flags), with_worker=worker
    )


@app.command("worker")
def run_worker(
    backend: BackendOption = None,
    database: DatabaseOption = None,
    config: ConfigOption = None,
    heartbeat_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            dir_okay=False,
            help="A file that the worker touches every second, for a liveness probe.",
        ),
    ] = None,
) -> None:
    """Run only the optimizer, alongside `serve --no-worker`."""
    from shotcaller import supervisor

    settings = _load_settings(config, database, backend, None, {})
    supervisor.run_standalone_worker(settings, heartbeat_file)


@app.command("doctor")
def run_doctor(
    backend: BackendOption = None,
    database: DatabaseOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check the database and the backend, and suggest a fix for each problem."""
    settings = _load_settings(config, database, backend, None, {})
    import asyncio

    from shotcaller.client import formatting
    from shotcaller.doctor import run_checks

    findings = asyncio.run(run_checks(settings))
    rows = [
        (finding.check, finding.status, f"{finding.message} {finding.fix}") for finding in findings
    ]
    result = [finding.to_json() for finding in findings]
    print_result(result, as_json, lambda _: formatting.print_table(["", "", ""], rows))
    raise typer.Exit(int(any(finding.status == "problem" for finding in findings)))


@app.command("copy")
def copy_database(
    source: Annotated[
        str, typer.Argument(help="The URL of the database to copy. It may be in use.")
    ],
    target: Annotated[str, typer.Argument(help="The URL of a new or empty database.")],
) -> None:
    """Copy a database, to migrate to PostgreSQL, make a backup or restore one."""
    from store import backup

    row_counts = backup.copy_database(source, target)
    typer.echo(", ".join(f"{table}: {count:,}" for table, count in row_counts.items()))


@app.command("demo")
def run_demo(
    model: Annotated[str, typer.Option(metavar="NAME", help="The model to start.")] = DEMO_MODEL,
) -> None:
    """Run a demo that improves a small model's accuracy at routing support tickets."""
    from shotcaller.local_backend.launcher import check_can_start

    check_can_start(model)
    from shotcaller.demo import scenario

    scenario.run_demo(model)


def _load_settings(
    config: Path | None,
    database: str | None,
    backend_urls: list[str] | None,
    model: str | None,
    server_flags: dict[str, Any],
) -> "Settings":
    """Load the settings, with the command-line flags that were given as overrides."""
    from core.settings import load_settings

    flags: dict[str, Any] = {
        "server": {name: value for name, value in server_flags.items() if value is not None}
    }
    if database is not None:
        flags["database"] = database
    first_url, *other_urls = backend_urls or [""]
    if first_url or model:
        # Either flag overrides both settings, because they are mutually exclusive.
        flags["backend"] = {"url": first_url, "model": model or ""}
    if other_urls:
        # Every server that the flag names gets `backend.api_key`.
        api_key = load_settings(config, flags).backend.api_key
        flags["backends"] = {
            f"backend-{number}": {"url": url, "api_key": api_key}
            for number, url in enumerate(other_urls, start=2)
        }
    return load_settings(config, flags)


def main() -> None:
    try:
        app()
    except Exception as error:
        from core.errors import ServerUnreachableError, ShotcallerError

        if not isinstance(error, ShotcallerError):
            raise
        typer.echo(f"Error: {error}", err=True)
        raise SystemExit(
            EXIT_SERVER_UNREACHABLE if isinstance(error, ServerUnreachableError) else 1
        ) from None
