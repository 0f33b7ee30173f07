"""Run the optimizer with default limits on inputs of about 1,000 tokens.

Each input concatenates dataset rows that have the same label, to imitate a long review. The system
prompt differs between requests.
"""

import argparse
import json
from pathlib import Path
from random import Random

from benchmarks.datasets import load_task_config, sample_rows
from shotcaller import temporary_server
from shotcaller.demo.sample_app import SampleApp

MAX_INPUT_CHARACTERS = 4300


def build_conversation(index, label, instruction, rows):
    matching_inputs = [row["input"] for row in rows if row["output"] == label]
    text = " ".join(Random(index).sample(matching_inputs, len(matching_inputs)))
    return [
        {"role": "system", "content": f"The customer's number is {index}. {instruction}"},
        {"role": "user", "content": text[:MAX_INPUT_CHARACTERS].rpartition(" ")[0]},
        {"role": "assistant", "content": label},
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="dataset directory")
    parser.add_argument("--backend", required=True, metavar="URL")
    options = parser.parse_args()
    instruction = load_task_config(options.dataset)["instruction"]
    rows = sample_rows(options.dataset / "train.jsonl", 1000)
    examples = [
        {"messages": build_conversation(index, row["output"], instruction, rows)}
        for index, row in enumerate(rows[:300])
    ]
    with temporary_server.run_temporary_server(["--backend", options.backend], {}) as api:
        api.post("/v1/tasks/long/examples?shareable=true", json=examples).raise_for_status()
        api.post("/v1/tasks/long/runs")
        *_, run = SampleApp(api, "long", instruction, 8).poll_run()
    print(json.dumps(run))


if __name__ == "__main__":
    main()
