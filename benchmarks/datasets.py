"""Dataset loading.

A dataset is a directory with train.jsonl, test.jsonl and task.json (`instruction`, `metric`).
Each row has `input`, `output` and, optionally, `references`.
"""

import json
from random import Random


def load_task_config(dataset_directory):
    return json.loads((dataset_directory / "task.json").read_bytes())


def load_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def sample_rows(path, row_count, seed=0):
    """Return `row_count` random rows. For one `seed`, a smaller sample is a prefix of a larger."""
    rows = load_rows(path)
    return Random(seed).sample(rows, len(rows))[:row_count]
