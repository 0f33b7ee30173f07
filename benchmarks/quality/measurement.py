"""Evaluation of one method on one dataset: upload the labels, optimize, and score the test rows."""

import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.datasets import load_task_config, sample_rows
from benchmarks.quality.baselines import BASELINES, PREDICTOR_ALONE, fit_predictor, fit_zero_shot
from optimizer.scorers import SCORE_FUNCTIONS
from optimizer.scorers.base import ScorerInput, apply_label_format
from optimizer.scorers.selection import infer_label_format
from shotcaller.demo.sample_app import SampleApp

SCORERS_BY_METRIC = {
    "accuracy": "exact",
    "json_field_f1": "json-fields",
    "final_number_accuracy": "final-number",
    "rouge_l": "rouge",
    "sari": "sari",
}
CONCURRENCY = 32


@dataclass(frozen=True)
class Dataset:
    name: str
    instruction: str
    scorer: str
    train_rows: list
    test_rows: list
    model: str
    seed: int

    @classmethod
    def from_directory(cls, directory: Path, preset, model, seed):
        task_config = load_task_config(directory)
        return cls(
            directory.name,
            task_config["instruction"],
            SCORERS_BY_METRIC.get(task_config["metric"], task_config["metric"]),
            sample_rows(directory / "train.jsonl", preset.labels, seed),
            sample_rows(directory / "test.jsonl", preset.test_rows, seed),
            model,
            seed,
        )

    @property
    def max_tokens(self):
        return max(len(row["output"].encode()) for row in self.train_rows) // 2 + 8

    def score_output(self, row, output):
        references = tuple(dict.fromkeys([row["output"], *row.get("references", [])]))
        return self._score_function(ScorerInput(row["input"], output.strip(), references))

    @cached_property
    def _score_function(self):
        labels = [row["output"] for row in self.train_rows]
        label_format = infer_label_format(labels, self.instruction)
        return apply_label_format(SCORE_FUNCTIONS[self.scorer], label_format)


def parse_method(method):
    """Return the name and the parameters of `name:key=value:key=value`."""
    name, *assignments = method.split(":")
    return name, dict(assignment.split("=") for assignment in assignments)


def evaluate_method(api, dataset, method, preset):
    """Return the backend usage and the test scores of `method` on `dataset`.

    `method` is a key of `BASELINES` or a Shotcaller method, with optional parameters, such as
    `adv-icl:rewrites=3`.
    """
    task_id = f"{dataset.name}-{os.urandom(4).hex()}"
    result = {"set": dataset.name, "scorer": dataset.scorer, "method": method}
    if method == PREDICTOR_ALONE:
        return result | {"spent": {}, "scores": _score_predictor_alone(dataset)}
    method_name, overrides = parse_method(method)
    if method_name in BASELINES:
        usage_before, start_time = _get_relay_usage(api), time.monotonic()
        base_url = str(api.base_url.join(f"/tasks/{task_id}/v1"))
        build_prompt = BASELINES[method_name](dataset, base_url, **overrides)
        usage = _get_relay_usage(api) - usage_before
        result["spent"] = {**usage, "seconds": time.monotonic() - start_time}
    else:
        run = run_optimizer(api, task_id, dataset, method, preset)
        # The relay injects the prompt block, so the client sends a zero-shot prompt.
        build_prompt = fit_zero_shot(dataset, None)
        keys = "status", "reason", "notes", "advice", "spent", "inferred_scorer"
        result |= {key: run[key] for key in keys}
        if run["status"] == "promoted":
            result["block"] = _describe_version(api, task_id)
    return result | {"scores": score_test_rows(api, task_id, dataset, build_prompt)}


def _describe_version(api, task_id):
    (version,) = api.get(f"/v1/tasks/{task_id}/versions").json()["data"]
    retrieval, predictor = version["nearest"], version["predictor"]
    return {
        "method": version["method"],
        "examples": Counter(example["source"] for example in version["examples"]),
        "adds_instruction": bool(version["instruction"]),
        "layout": version["layout"],
        "nearest": retrieval and [retrieval["count"], retrieval["guidance"]],
        "predictor": predictor and [predictor["output_type"], predictor["min_confidence"]],
        "predictor_score": version["evidence"]["predictor_score"],
        "tokens_added": version["evidence"]["tokens_added"],
    }


def _score_predictor_alone(dataset):
    predict = fit_predictor(dataset)
    return [round(dataset.score_output(row, predict(row["input"])), 3) for row in dataset.test_rows]


def run_optimizer(api, task_id, dataset, method, preset):
    method_name, overrides = parse_method(method)
    params = preset.params.get(method_name, {}) | overrides
    task_path, shareable = f"/v1/tasks/{task_id}", params.pop("shareable", "true")
    api.patch(task_path, json={"instruction": dataset.instruction, "model": dataset.model})
    upload_path = f"{task_path}/examples?shareable={shareable}"
    api.post(upload_path, json=dataset.train_rows).raise_for_status()
    inferred_scorer = api.get(task_path).json()["scorer"]
    api.patch(task_path, json={"scorer": dataset.scorer}).raise_for_status()
    request = {"method": method_name, "params": params, "seed": dataset.seed}
    request |= {limit: getattr(preset, limit) for limit in ("budget_tokens", "time_limit_seconds")}
    api.post(f"{task_path}/runs", json=request).raise_for_status()
    *_, run = SampleApp(api, task_id, dataset.instruction, dataset.max_tokens).poll_run()
    return run | {"inferred_scorer": inferred_scorer}


def _get_relay_usage(api):
    """Return the relay's cumulative call and token counts, which measure a baseline's usage."""
    usage = Counter()
    for family in text_string_to_metric_families(api.get("/metrics").text):
        for series in family.samples:
            if series.name == "shotcaller_requests_total":
                usage["calls"] += series.value
            elif series.name == "shotcaller_tokens_total":
                usage[f"{series.labels['kind']}_tokens"] += series.value
    return usage


def score_test_rows(api, task_id, dataset, build_prompt):
    def score_row(row):
        instruction, demonstrations = build_prompt(row["input"])
        turns = [("system", instruction)]
        for demonstration in demonstrations:
            turns += [("user", demonstration["input"]), ("assistant", demonstration["output"])]
        turns.append(("user", row["input"]))
        body = {
            "model": dataset.model,
            "temperature": 0,
            "max_tokens": dataset.max_tokens,
            "messages": [{"role": role, "content": content} for role, content in turns],
        }
        response = api.post(f"/tasks/{task_id}/v1/chat/completions", json=body).raise_for_status()
        return dataset.score_output(row, response.json()["choices"][0]["message"]["content"])

    # The first request is sent alone, to warm the backend's prefix cache with the prompt block.
    first_score = score_row(dataset.test_rows[0])
    with ThreadPoolExecutor(CONCURRENCY) as executor:
        scores = [first_score, *executor.map(score_row, dataset.test_rows[1:])]
    return [round(score, 3) for score in scores]
