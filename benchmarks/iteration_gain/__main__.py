"""Compare each run's finalist with its initial block on test rows. Run it again to resume."""

import argparse
import json
import os
import sys
import tempfile
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from statistics import fmean

from benchmarks.iteration_gain.recorded_methods import ENTRY_POINTS, METHOD_PREFIX, NOTE_PREFIX
from benchmarks.quality.__main__ import has_saved_result, save_result
from benchmarks.quality.baselines import fit_zero_shot
from benchmarks.quality.measurement import Dataset, run_optimizer, score_test_rows
from benchmarks.quality.presets import PRESETS
from benchmarks.quality.report import compute_mean_and_interval
from shotcaller.temporary_server import run_temporary_server

OVERRIDABLE_FIELDS = ("labels", "test_rows", "time_limit_seconds", "budget_tokens")


def parse_options():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.iteration_gain", description=__doc__
    )
    parser.add_argument("--backend", required=True, metavar="URL")
    parser.add_argument("--writer", metavar="URL", help="endpoint of the writer and discriminator")
    parser.add_argument("--writer-model", metavar="NAME", default="")
    parser.add_argument("--sets", dest="datasets_directory", required=True, type=Path)
    parser.add_argument("--only", nargs="+", required=True, metavar="DATASET")
    parser.add_argument(
        "--method",
        default="piast",
        help="piast or adv-icl, with optional parameters, such as adv-icl:shareable=false",
    )
    for name in OVERRIDABLE_FIELDS:
        option = f"--{name.replace('_', '-')}"
        parser.add_argument(option, type=int, default=getattr(PRESETS["comparison"], name))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--out", dest="output_directory", type=Path, required=True)
    return parser.parse_args()


@contextmanager
def run_server(options):
    """Yield a client of a temporary server that has the recorded methods installed."""
    with tempfile.TemporaryDirectory() as site_directory:
        (metadata := Path(site_directory) / "recorded_methods-1.dist-info").mkdir()
        (metadata / "METADATA").write_text("Name: recorded-methods\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
        sys.path.append(site_directory)
        settings = {
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), site_directory]),
            # An unreachable label threshold disables automatically scheduled runs.
            "SHOTCALLER_OPTIMIZER__MIN_LABELS": str(10**9),
            "SHOTCALLER_OPTIMIZER__CONCURRENCY": "32",
            "SHOTCALLER_OPTIMIZER__DAILY_BUDGET_TOKENS": str(10**15),
        }
        for role in ("WRITER", "DISCRIMINATOR") if options.writer else ():
            settings[f"SHOTCALLER_{role}__URL"] = options.writer
            settings[f"SHOTCALLER_{role}__MODEL"] = options.writer_model
            settings[f"SHOTCALLER_{role}__MAY_SEE_PRIVATE"] = "true"
        with run_temporary_server(["--backend", options.backend], settings) as api:
            yield api


def search_blocks(api, dataset, method, preset):
    """Return the initial and the final block of one run, with its notes and usage."""
    task_id = f"{dataset.name}-{os.urandom(4).hex()}"
    run = run_optimizer(api, task_id, dataset, METHOD_PREFIX + method, preset)
    notes = [note for note in run["notes"] if not note.startswith(NOTE_PREFIX)]
    if not (recorded := set(run["notes"]) - set(notes)):
        raise SystemExit(f"The run on {dataset.name} produced no block: {run['reason']}")
    blocks = json.loads(recorded.pop().removeprefix(NOTE_PREFIX))
    return {"blocks": blocks, "notes": notes, "spent": run["spent"], "scores": {}}


def score_block(api, dataset, block):
    task_id = f"{dataset.name}-{os.urandom(4).hex()}"
    task_path = f"/v1/tasks/{task_id}"
    api.patch(task_path, json={"instruction": dataset.instruction}).raise_for_status()
    api.post(f"{task_path}/versions", json=block | {"activate": True}).raise_for_status()
    return score_test_rows(api, task_id, dataset, fit_zero_shot(dataset, None))


def measure_gain(api, dataset, method, preset, output_directory):
    """Return the result for `dataset`, and save it after each step."""
    conditions = {"model": dataset.model, "seed": dataset.seed, **asdict(preset)}
    path = output_directory / f"{dataset.name}.{method.replace(':', '+')}.{dataset.seed}.json"
    if not has_saved_result(path, conditions):
        save_result(path, search_blocks(api, dataset, method, preset) | {"conditions": conditions})
    result = json.loads(path.read_text())
    blocks, scores = result["blocks"], result["scores"]
    for stage in ("initial", "final"):
        if stage not in scores:
            is_unchanged = stage == "final" and blocks["final"] == blocks["initial"]
            scores[stage] = (
                scores["initial"] if is_unchanged else score_block(api, dataset, blocks[stage])
            )
            save_result(path, result)
    return result


def format_row(name, initial_scores, final_scores):
    gains = [final - initial for initial, final in zip(initial_scores, final_scores, strict=True)]
    gain, low, high = compute_mean_and_interval(gains)
    return (
        f"| {name} | {100 * fmean(initial_scores):.1f} | {100 * fmean(final_scores):.1f} "
        f"| {gain:+.1f} ({low:.1f} to {high:.1f}) |"
    )


def main():
    options = parse_options()
    overrides = {name: getattr(options, name) for name in OVERRIDABLE_FIELDS}
    preset = replace(PRESETS["comparison"], **overrides)
    options.output_directory.mkdir(parents=True, exist_ok=True)
    all_scores = defaultdict(list)
    with run_server(options) as api:
        model = api.get("/v1/models").raise_for_status().json()["data"][0]["id"]
        print("| Run | Initial block | Finalist | Gain |\n| --- | --- | --- | --- |")
        for seed, name in product(options.seeds, options.only):
            dataset = Dataset.from_directory(options.datasets_directory / name, preset, model, seed)
            result = measure_gain(api, dataset, options.method, preset, options.output_directory)
            for stage, scores in result["scores"].items():
                all_scores[stage] += scores
            print(format_row(f"`{name}`, seed {seed}", *result["scores"].values()), flush=True)
    print(format_row("All", all_scores["initial"], all_scores["final"]))


if __name__ == "__main__":
    main()
