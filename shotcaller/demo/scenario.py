"""The demo's steps. Every number that it prints is measured during the run."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track
from rich.table import Table

from core.errors import RunError
from shotcaller import processes, temporary_server
from shotcaller.demo.sample_app import LabelledRow, Prediction, SampleApp

_SETTINGS = {
    "SHOTCALLER_OPTIMIZER__INTERVAL_SECONDS": "2",
    # Limit tokens rather than time: under a short time limit, a slow machine would not find a good
    # prompt block.
    "SHOTCALLER_OPTIMIZER__BUDGET_TOKENS": "250000",
}
_MAX_OUTPUT_TOKENS = 3
# The local llama.cpp server has this many slots.
_CONCURRENCY = 2

# Model output is printed literally, even if it contains brackets that look like Rich markup.
console = Console(markup=False, highlight=False, emoji=False)


def run_demo(model: str) -> None:
    processes.exit_on_sigterm()
    tickets = json.loads(Path(__file__).with_name("tickets.json").read_bytes())
    _print_step(f"1. Starting Shotcaller and {model}")
    with temporary_server.run_temporary_server(["--model", model], _SETTINGS) as api:
        application = SampleApp(api, "tickets", tickets["instruction"], _MAX_OUTPUT_TOKENS)
        _print_step("2. Routing fresh tickets, which no run sees, with this instruction alone")
        console.print(tickets["instruction"])
        predictions_before = _predict_rows(application, tickets["fresh"], is_logged=False)
        _print_step("3. Routing other tickets, and sending the correct team as feedback")
        application.send_feedback(_predict_rows(application, tickets["labelled"], is_logged=True))
        _print_step("4. Waiting for the scheduler to start a run")
        run = _wait_for_run(application)
        if run["status"] != "promoted":
            raise RunError(f"The run ended {run['status']}. {run['reason']}")
        _print_step(f"5. Promoted. {run['reason']}")
        _print_version(application.get_version(run["version"]))
        _print_step("6. Routing the fresh tickets again, with the same requests")
        predictions_after = _predict_rows(application, tickets["fresh"], is_logged=False)
    sample_rows = zip(tickets["fresh"][:8], predictions_before, predictions_after, strict=False)
    _print_table(
        ["Fresh ticket", "Expected", "Before", "After"],
        [
            (row["input"], row["output"], before.text, after.text)
            for row, before, after in sample_rows
        ],
    )
    _print_step(
        f"Accuracy on {len(predictions_after)} fresh tickets: "
        f"{_compute_accuracy(predictions_before):.0%} before, "
        f"{_compute_accuracy(predictions_after):.0%} after."
    )


def _predict_rows(
    application: SampleApp, rows: Sequence[LabelledRow], *, is_logged: bool
) -> list[Prediction]:
    with ThreadPoolExecutor(_CONCURRENCY) as executor:
        results = executor.map(partial(application.send_request, is_logged=is_logged), rows)
        predictions = list(track(results, "", total=len(rows), console=console, transient=True))
    correct_count = sum(prediction.is_correct for prediction in predictions)
    console.print(f"{correct_count} of {len(predictions)} correct")
    return predictions


def _wait_for_run(application: SampleApp) -> dict[str, Any]:
    """Print the run's progress until it finishes, and return its final state."""
    printed_lines: set[str] = set()
    for run in application.poll_run():
        usage = run["spent"]
        for line in (*run["notes"], run["progress"]):
            if line and line not in printed_lines:
                printed_lines.add(line)
                console.print(f"{usage['seconds']:4.0f} s {usage['calls']:5} calls  {line}")
    return run


def _print_version(version: dict[str, Any]) -> None:
    rows = [(row["input"], row["output"]) for row in version["examples"]]
    _print_table(["Generated example", "Team"], rows)
    for component in version["components"]:
        if not component["static"]:
            console.print("\n".join(component["description"]))
    console.print("The labelled tickets are private, so no prompt quotes one.")


def _compute_accuracy(predictions: Sequence[Prediction]) -> float:
    return sum(prediction.is_correct for prediction in predictions) / len(predictions)


def _print_step(title: str) -> None:
    console.print(f"\n{title}", style="bold")


def _print_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(*headers)
    for row in rows:
        table.add_row(*row)
    console.print(table)
