"""Measure how far a block brings a small model to its teacher, on a task without labels."""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

import httpx

from benchmarks.datasets import load_task_config, sample_rows
from optimizer.scorers.exact_match import canonicalize_output
from shotcaller import temporary_server
from shotcaller.demo.sample_app import SampleApp

TASK_ID = "student"
MAX_TOKENS, CONCURRENCY = 12, 32


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="a classification dataset's directory")
    parser.add_argument("--student", required=True, metavar="URL")
    parser.add_argument("--teacher", required=True, metavar="URL")
    parser.add_argument("--requests", type=int, default=300, help="unlabelled requests")
    parser.add_argument("--test-rows", type=int, default=200)
    parser.add_argument("--params", type=json.loads, default={}, help="of `auto`, as JSON")
    parser.add_argument("--time-limit-seconds", type=int)
    return parser.parse_args()


def fetch_model_name(backend_url):
    return httpx.get(f"{backend_url}/models", trust_env=False).json()["data"][0]["id"]


def build_request(model, instruction, row):
    turns = ("system", instruction), ("user", row["input"])
    messages = [{"role": role, "content": content} for role, content in turns]
    return {"model": model, "messages": messages, "temperature": 0, "max_tokens": MAX_TOKENS}


def generate_outputs(api, requests, headers):
    def generate_output(request):
        path = f"/tasks/{TASK_ID}/v1/chat/completions"
        response = api.post(path, json=request, headers=headers, timeout=None).raise_for_status()
        return canonicalize_output(response.json()["choices"][0]["message"]["content"])

    first_output = generate_output(requests[0])
    with ThreadPoolExecutor(CONCURRENCY) as executor:
        return [first_output, *executor.map(generate_output, requests[1:])]


def compute_match_rate(outputs, references):
    return fmean(output == other for output, other in zip(outputs, references, strict=True))


def main():
    options = parse_options()
    instruction = load_task_config(options.dataset)["instruction"]
    student, teacher = map(fetch_model_name, (options.student, options.teacher))
    train_rows = sample_rows(options.dataset / "train.jsonl", options.requests, 0)
    test_rows = sample_rows(options.dataset / "test.jsonl", options.test_rows, 0)
    flags = ["--backend", options.student, "--backend", options.teacher]
    settings = {
        "SHOTCALLER_OPTIMIZER__INTERVAL_SECONDS": str(10**9),
        "SHOTCALLER_OPTIMIZER__CALL_TIMEOUT_SECONDS": "600",
    }
    with temporary_server.run_temporary_server(flags, settings) as api:
        task_path = f"/v1/tasks/{TASK_ID}"
        api.patch(task_path, json={"teacher": teacher, "model": student}).raise_for_status()
        logs = [build_request(student, instruction, row) for row in train_rows]
        api.post(f"{task_path}/completions", json=logs).raise_for_status()
        limits = {"seed": 0, "time_limit_seconds": options.time_limit_seconds}
        api.post(f"{task_path}/runs", json={"params": options.params} | limits).raise_for_status()
        *_, run = SampleApp(api, TASK_ID, instruction, MAX_TOKENS).poll_run()
        summary_keys = "status", "reason", "notes", "spent", "teacher_report"
        print(json.dumps({key: run[key] for key in summary_keys}), flush=True)
        labels = [canonicalize_output(row["output"]) for row in test_rows]
        teacher_outputs = None
        print("| Model | Accuracy | Disagreement with the teacher |\n| --- | --- | --- |")
        for title, model, headers in (
            ("Teacher", teacher, {}),
            ("Student", student, {"x-shotcaller-version": "none"}),
            ("Student with the block", student, {}),
        ):
            requests = [build_request(model, instruction, row) for row in test_rows]
            outputs = generate_outputs(api, requests, headers)
            teacher_outputs = teacher_outputs or outputs
            accuracy = compute_match_rate(outputs, labels)
            disagreement = 1 - compute_match_rate(outputs, teacher_outputs)
            print(f"| {title} | {accuracy:.1%} | {disagreement:.1%} |", flush=True)


if __name__ == "__main__":
    main()
