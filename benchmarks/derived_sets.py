"""Derive a multi-label dataset and a rationale-then-verdict dataset from a dataset of classes.

The rationales come from a template. They make no claim to be a person's reasoning.
"""

import argparse
import json
from pathlib import Path
from random import Random

from benchmarks.datasets import load_rows, load_task_config

QUOTED_WORD_COUNT = 3


def join_requests(rows, index, random):
    """Return one to three requests as one input, with their distinct classes in random order."""
    parts = [rows[index], *random.sample(rows, random.randrange(3))]
    classes = list(dict.fromkeys(row["output"] for row in parts))
    random.shuffle(classes)
    return {"input": " And ".join(row["input"] for row in parts), "output": ", ".join(classes)}


def add_rationale(rows, index, _random):
    row = rows[index]
    quote = " ".join(row["input"].split()[:QUOTED_WORD_COUNT])
    return {"input": row["input"], "output": f"It begins with {quote}.\nAnswer: {row['output']}"}


DERIVATIONS = {
    "set": (join_requests, "List every class that the message asks for, separated by commas"),
    "verdict": (add_rationale, "Give a short reason, then a line 'Answer: ' with one class"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="dataset directory")
    parser.add_argument("output_directory", type=Path)
    options = parser.parse_args()
    splits = {name: load_rows(options.dataset / name) for name in ("train.jsonl", "test.jsonl")}
    classes = ", ".join(sorted({row["output"] for row in splits["train.jsonl"]}))
    for metric, (derive_row, instruction) in DERIVATIONS.items():
        directory = options.output_directory / f"{options.dataset.name}_{metric}"
        directory.mkdir(parents=True, exist_ok=True)
        changes = {"metric": metric, "instruction": f"{instruction}. The classes: {classes}."}
        (directory / "task.json").write_text(
            json.dumps(load_task_config(options.dataset) | changes)
        )
        for name, rows in splits.items():
            random = Random(0)
            lines = (
                json.dumps(derive_row(rows, index, random)) + "\n" for index in range(len(rows))
            )
            (directory / name).write_text("".join(lines))


if __name__ == "__main__":
    main()
