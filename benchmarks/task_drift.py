"""Run two classification tasks on a real model: correction-only feedback, and a class split.

Examples are shareable. All other settings have their default values.
"""

import argparse
import time
from pathlib import Path
from random import Random

from benchmarks.datasets import sample_rows
from benchmarks.end_to_end import measure_accuracy
from shotcaller import temporary_server
from shotcaller.demo.sample_app import SampleApp

MAX_TOKENS = 12
CORRECTION_PROBABILITY = 0.4
MIN_IDLE_POLLS = 4


def create_classifier_app(api, task_id, rows):
    """Return an application whose instruction lists the labels that occur in `rows`."""
    api.patch(f"/v1/tasks/{task_id}", json={"share_examples": True})
    labels = sorted({row["output"] for row in rows})
    instruction = f"Classify the message as {', '.join(labels)}. Reply with the label only."
    return SampleApp(api, task_id, instruction, MAX_TOKENS)


def wait_until_idle(api, task_id):
    """Wait until no run is in progress or due, print all runs, and return the latest."""
    idle_poll_count = 0
    # A proposal whose requested labels already exist is requeued after a short delay.
    while idle_poll_count < MIN_IDLE_POLLS:
        time.sleep(2)
        blocking_reason = api.get(f"/v1/tasks/{task_id}").json()["waiting_for"]
        runs = api.get(f"/v1/tasks/{task_id}/runs").json()["data"]
        is_idle = runs and "next tick" not in blocking_reason and "to end" not in blocking_reason
        idle_poll_count = idle_poll_count + 1 if is_idle else 0
    for run in reversed(runs):
        print(f"  {run['trigger']}, {run['status']}: {run['reason']}", flush=True)
    return runs[0]


def compute_accuracy(predictions):
    return sum(prediction.is_correct for prediction in predictions) / len(predictions)


def run_corrections_scenario(api, train_rows, test_rows):
    app, random = create_classifier_app(api, "corrected", train_rows), Random(0)
    predictions = [app.send_request(row) for row in train_rows[:200]]
    corrected_predictions = [
        prediction
        for prediction in predictions
        if not prediction.is_correct and random.random() < CORRECTION_PROBABILITY
    ]
    print(
        f"Correction-only feedback: {len(corrected_predictions)} of {len(predictions)} requests, "
        f"accuracy {compute_accuracy(predictions):.0%}."
    )
    app.send_feedback(corrected_predictions)
    label_requests = wait_until_idle(api, "corrected")["requested_labels"]
    if requested_ids := {request["completion_id"] for request in label_requests}:
        app.send_feedback(
            [prediction for prediction in predictions if prediction.id in requested_ids]
        )
        time.sleep(5)
        print(f"  {api.get('/v1/tasks/corrected/runs').json()['data'][-1]['reason']}")
    api.patch("/v1/tasks/corrected", json={"paused": True})
    print(f"  Test accuracy: {measure_accuracy(app, test_rows):.0%}.", flush=True)


def run_class_split_scenario(api, train_rows, test_rows, split_labels, merged_label):
    merged_rows = [
        row | {"output": merged_label} if row["output"] in split_labels else row
        for row in train_rows[:100]
    ]
    phases = {"Before the split": merged_rows, "After the split": train_rows[100:180]}
    for phase_name, rows in phases.items():
        app = create_classifier_app(api, "split", rows)
        predictions = [app.send_request(row) for row in rows]
        print(f"{phase_name}: accuracy {compute_accuracy(predictions):.0%}.")
        app.send_feedback(predictions)
        wait_until_idle(api, "split")
    excluded_examples = api.get("/v1/tasks/split/examples?misfits=true").json()["data"]
    excluded_labels = sorted({example["output"] for example in excluded_examples})
    obsolete_count = sum(row["output"] == merged_label for row in merged_rows)
    print(f"  Excluded: {len(excluded_examples)} of {obsolete_count}, labels {excluded_labels}.")
    print(f"  Test accuracy: {measure_accuracy(app, test_rows):.0%}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="dataset directory")
    parser.add_argument("--backend", required=True, metavar="URL")
    parser.add_argument(
        "--parts",
        dest="split_labels",
        nargs=2,
        required=True,
        metavar="LABEL",
        help="two dataset labels that form one class before the split",
    )
    parser.add_argument(
        "--whole", dest="merged_label", required=True, metavar="LABEL", help="name of that class"
    )
    options = parser.parse_args()
    train_rows = sample_rows(options.dataset / "train.jsonl", 200)
    test_rows = sample_rows(options.dataset / "test.jsonl", 100)
    with temporary_server.run_temporary_server(["--backend", options.backend], {}) as api:
        run_corrections_scenario(api, train_rows, test_rows)
        run_class_split_scenario(
            api, train_rows, test_rows, options.split_labels, options.merged_label
        )


if __name__ == "__main__":
    main()
