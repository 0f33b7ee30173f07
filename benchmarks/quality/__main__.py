"""Evaluate methods on datasets, and write table.md and plot.png. Run it again to resume."""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path

from benchmarks.quality import report
from benchmarks.quality.baselines import BASELINES, NO_BLOCK, PREDICTOR_ALONE
from benchmarks.quality.measurement import Dataset, evaluate_method, parse_method
from benchmarks.quality.presets import PRESETS
from shotcaller import temporary_server

OVERRIDABLE_FIELDS = ("labels", "test_rows", "time_limit_seconds")


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("--backend", required=True, metavar="URL")
    parser.add_argument(
        "--sets",
        dest="datasets_directory",
        required=True,
        type=Path,
        metavar="DIRECTORY",
        help="directory of dataset directories",
    )
    parser.add_argument("--only", nargs="+", metavar="DATASET")
    parser.add_argument(
        "--methods",
        nargs="+",
        default=[NO_BLOCK, "piast", "adv-icl"],
        help="Shotcaller methods with optional parameters, such as piast:oracle=leave-one-out or "
        f"auto:shareable=false, or the baselines {', '.join([*BASELINES, PREDICTOR_ALONE])}",
    )
    parser.add_argument("--preset", choices=PRESETS, default="small")
    for name in OVERRIDABLE_FIELDS:
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, help="overrides the preset")
    parser.add_argument("--concurrency", default="32", help="maximum concurrent calls of a run")
    parser.add_argument(
        "--jobs", type=int, default=1, help="concurrent evaluations, which fill a backend's batches"
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument(
        "--out", dest="output_directory", type=Path, default=Path("results"), metavar="DIRECTORY"
    )
    return parser.parse_args()


def has_saved_result(result_path, conditions):
    """Return whether `result_path` holds a result to reuse. Exit if its `conditions` differ."""
    if not result_path.exists():
        return False
    result = json.loads(result_path.read_text())
    if result["conditions"] != conditions:
        raise SystemExit(
            f"{result_path} was measured with {result['conditions']}, not {conditions}. "
            "Pass a different --out."
        )
    return result.get("status") != "failed"


def save_result(result_path, result):
    """Write `result` atomically, so that an interrupted benchmark can resume."""
    temporary_path = result_path.with_suffix(".partial")
    temporary_path.write_text(json.dumps(result) + "\n")
    temporary_path.replace(result_path)


def main():
    options = parse_options()
    overrides = {name: value for name in OVERRIDABLE_FIELDS if (value := getattr(options, name))}
    preset = replace(PRESETS[options.preset], **overrides)
    dataset_names = options.only or sorted(
        path.parent.name for path in options.datasets_directory.glob("*/task.json")
    )
    output_directory = options.output_directory
    output_directory.mkdir(parents=True, exist_ok=True)
    settings = {
        # An unreachable label threshold disables automatically scheduled runs.
        "SHOTCALLER_OPTIMIZER__MIN_LABELS": str(10**9),
        "SHOTCALLER_OPTIMIZER__CONCURRENCY": options.concurrency,
        "SHOTCALLER_OPTIMIZER__CONCURRENT_RUNS": str(options.jobs),
        "SHOTCALLER_OPTIMIZER__CALL_TIMEOUT_SECONDS": "600",
        "SHOTCALLER_OPTIMIZER__DAILY_BUDGET_TOKENS": str(10**15),
    }
    with temporary_server.run_temporary_server(["--backend", options.backend], settings) as api:
        model = api.get("/v1/models").raise_for_status().json()["data"][0]["id"]

        def evaluate_combination(combination):
            seed, name, method = combination
            conditions = {"model": model, "seed": seed, **asdict(preset)}
            dataset = Dataset.from_directory(options.datasets_directory / name, preset, model, seed)
            result_path = output_directory / f"{name}.{method.replace(':', '+')}.{seed}.json"
            if not has_saved_result(result_path, conditions):
                result = evaluate_method(api, dataset, method, preset)
                save_result(result_path, result | {"conditions": conditions})
                print(name, method, result.get("reason", ""), flush=True)

        # A baseline's usage comes from the relay's counters, which other evaluations would add to.
        has_baseline = any(parse_method(method)[0] in BASELINES for method in options.methods)
        job_count = 1 if has_baseline else options.jobs
        with ThreadPoolExecutor(job_count) as executor:
            combinations = product(options.seeds, dataset_names, options.methods)
            list(executor.map(evaluate_combination, combinations))
    results = [json.loads(path.read_text()) for path in output_directory.glob("*.json")]
    (output_directory / "table.md").write_text(report.format_table(results))
    report.save_plot(results, output_directory / "plot.png")


if __name__ == "__main__":
    main()
