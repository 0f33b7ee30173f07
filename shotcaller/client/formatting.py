"""Prints API results as text. User text is never parsed as markup or printed unsanitized."""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

from rich.console import Console
from rich.markup import escape
from rich.table import Table
from rich.text import Text

from shotcaller.client.api_client import Json

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

stderr_console = Console(stderr=True)


def _sanitize_text(value: object) -> Text:
    """Return `value` as literal text, with terminal control characters replaced."""
    return Text(_CONTROL_CHARACTERS.sub("\ufffd", "" if value is None else str(value)))


_MAX_PRINTED_GROUPS = 20
_CALL_COLUMNS = ("Tokens in + out", "Median latency")


def print_table(column_names: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False, show_header=any(column_names))
    for name in column_names:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*map(_sanitize_text, row))
    Console().print(table)


def _print_fields(fields: Mapping[str, object]) -> None:
    """Print a name and a value per line, omitting empty values."""
    print_table(
        ["", ""], [(name, value) for name, value in fields.items() if value not in (None, "")]
    )


def _format_gain(gain: float | None) -> str | None:
    return None if gain is None else f"{gain * 100:+.0f} points"


def _format_run_status(run: Json) -> str:
    return "rolled back" if run.get("rolled_back") else str(run["status"])


def print_tasks(tasks: Sequence[Json]) -> None:
    rows = (
        (
            task["id"],
            task["active_version"] or "none",
            _format_gain(task["gain"]),
            task["examples"],
            task["waiting_for"],
        )
        for task in tasks
    )
    print_table(["Task", "Version", "Gain", "Labels", "Waiting for"], rows)


def print_task_status(task: Json) -> None:
    latest_run = task["latest_run"]
    _print_fields(
        {
            "Task": task["id"],
            "Version": task["active_version"] or "none",
            "Proven gain": _format_gain(task["gain"]),
            "Live gain": _format_gain((task["live_gain"] or {}).get("gain")),
            "Model": task["model"],
            "Labels": f"{task['examples']:,}, scored by {task['scorer']}",
            "Misfits": task["misfits"] or None,
            "Latest run": latest_run
            and f"{_format_run_status(latest_run)}: "
            f"{latest_run['reason'] or latest_run['progress'] or ''}",
            "Waiting for": task["waiting_for"],
            "Privacy": "\n".join(task["privacy_notices"]),
            "Advice": "\n".join(advice["message"] for advice in task["advice"]),
        }
    )


def print_versions(versions: Sequence[Json]) -> None:
    def format_row(version: Json) -> Sequence[object]:
        states = [name for name in ("active", "withdrawn", "rolled_back") if version[name]]
        retrieval_suffix = (
            f" and {version['nearest']['count']} nearest" if version["nearest"] else ""
        )
        evidence = version["evidence"] or {}
        gain = _format_gain(evidence.get("gain")) or "unproven"
        predictor = version["predictor"] and version["predictor"]["output_type"]
        if (predictor_score := evidence.get("predictor_score")) is not None:
            predictor = f"{predictor_score:.0%} alone, {evidence['score']:.0%} with the model"
        created_at = f"{datetime.fromtimestamp(version['created_at']):%Y-%m-%d %H:%M}"
        return (
            version["number"],
            ", ".join(states),
            f"{len(version['examples'])}{retrieval_suffix}",
            predictor or "",
            gain,
            version["method"] or "",
            created_at,
        )

    headers = ["Version", "State", "Examples", "Predictor", "Gain", "Method", "Created"]
    print_table(headers, map(format_row, versions))


def print_upload_result(result: Json) -> None:
    if result.get("dry_run"):
        names = [
            _sanitize_text(f"{role} (from {name})").plain
            for role, name in result["columns"].items()
        ]
        print_table(
            list(map(escape, names)), ((row["input"], row["output"]) for row in result["rows"])
        )
        print("Nothing was stored. Without --dry-run: ", end="")
    print(
        ", ".join(f"{result[outcome]:,} {outcome}" for outcome in ("added", "updated", "unchanged"))
    )
    print_warnings(result)


def print_warnings(result: Json) -> None:
    for warning in result.get("warnings", ()):
        stderr_console.print(_sanitize_text(f"Warning: {warning}"))


def print_breakdown(breakdown: Json) -> None:
    for title, key in (("Step", "steps"), ("Class", "classes"), ("Field", "fields")):
        if groups := breakdown[key]:
            print()
            rows = (
                (
                    row["name"],
                    row["count"],
                    *(_format_score(row[key]) for key in ("baseline_score", "score")),
                )
                for row in groups[:_MAX_PRINTED_GROUPS]
            )
            print_table([title, "Examples", "Before", "With the block"], rows)
    if confusions := breakdown["confusions"]:
        print()
        confusion_rows = (
            (row["expected"], row["actual"] or "(other)", row["count"]) for row in confusions
        )
        print_table(["Label", "Output", "Times"], confusion_rows)


def print_evaluation(evaluation: Json) -> None:
    def format_result(result: Json) -> list[object]:
        (low, high), difference = result["score_interval"], result["difference"]
        gain = ""
        if difference:
            gain_low, gain_high = (100 * bound for bound in difference["gain_interval"])
            other = f"{difference['version'] or 'none'} on {difference['model']}"
            interval = f"{gain_low:+.1f} to {gain_high:+.1f}"
            gain = f"{100 * difference['gain']:+.1f} ({interval}) over {other}"
        score = f"{result['score']:.1%} ({low:.1%} to {high:.1%})"
        identity = [result["version"] or "none", result["model"], result["count"]]
        return [*identity, score, gain, *_format_calls(result["calls"])]

    if results := evaluation["results"]:
        columns = ["Version", "Model", "Examples", "Score", "Points gained", *_CALL_COLUMNS]
        print_table(columns, map(format_result, results))
    if len(results) == 1:
        print_breakdown(results[0]["breakdown"])
    problem = None if results else f"{evaluation['status']}: {evaluation['reason']}"
    print_warnings({"warnings": list(filter(None, [*evaluation["notes"], problem]))})


def _print_teacher_report(report: Json) -> None:
    titles = {"teacher": "Teacher", "without_block": "No block", "with_block": "With the block"}
    rows = (
        [
            title,
            row["model"],
            _format_score(row["agreement"]),
            _format_score(row["accuracy"]),
            *_format_calls(row["calls"]),
        ]
        for title, row in ((title, report[key]) for key, title in titles.items())
    )
    print()
    print_table(["", "Model", "Agreement", "Accuracy", *_CALL_COLUMNS], rows)


def _format_calls(calls: Json | None) -> list[str]:
    if not calls:
        return ["", ""]
    tokens = f"{calls['prompt_tokens']:,.0f} + {calls['completion_tokens']:,.0f}"
    return [tokens, f"{calls['latency_p50_seconds']:.2f} s"]


def _format_score(score: float | None) -> str:
    return "" if score is None else f"{score:.0%}"


def print_run(run: Json) -> None:
    usage = run["spent"]
    _print_fields(
        {
            "Run": f"{run['id']}, {_format_run_status(run)}",
            "Reason": run["reason"],
            "Version": run["version"],
            "Spent": f"{usage['tokens']:,} tokens in {usage['seconds']:,.0f} s" if usage else None,
            "Notes": "\n".join([*run["notes"], *(entry["message"] for entry in run["advice"])]),
        }
    )
    if breakdown := run.get("breakdown"):
        print_breakdown(breakdown)
    if report := run.get("teacher_report"):
        _print_teacher_report(report)
    if messages := run.get("messages"):
        print()
        print_table(["Role", "Content"], ((entry["role"], entry["content"]) for entry in messages))
    print_warnings(run)
