"""Measures the entity leakage detector's false alarms and detections, without a model.

    python -m benchmarks.entity_leakage DATASET_DIRECTORY...

Each figure is a percentage of outputs, on training rows. The baseline's output is empty, which is
the worst case for false alarms. An honest output is the row's last reference, checked against its
first. If the row has only one, it is checked against an empty label, which gives an upper bound.
A copying output is the label with a capitalized name of a demonstration's output appended.
"""

import json
import re
import sys
import zlib
from pathlib import Path
from random import Random

from benchmarks.datasets import load_task_config, sample_rows
from core.demonstration import Demonstration
from core.protocol.chat_request import ChatRequest
from core.retrieval.corpus import RetrievalCorpus
from core.retrieval.index import RetrievalIndex
from core.text.patterns import ANY_TEXT
from optimizer.dataset.cases import EvaluationCase
from optimizer.dataset.task_type import is_classification
from optimizer.evaluation.entity_leakage import EntityLeakageDetector

ROW_COUNT = 400
DEMONSTRATION_COUNT = 8
NAME_PATTERN = re.compile(r"(?<=[\w,:] )\"?([A-Z][a-z]{2,}(?: [A-Z][a-z]{2,})*)")


def convert_to_han(text):
    """Simulate a script without case or spaces: each word becomes two Han characters."""

    def convert_word(match):
        word_hash = zlib.crc32(match[1].lower().encode())
        return chr(0x4E00 + word_hash % 2000) + chr(0x4E00 + word_hash // 2000 % 2000)

    return re.sub(r"([^\W\d]+) ?", convert_word, text)


def build_case(instruction, text, label):
    messages = [{"role": "system", "content": instruction}, {"role": "user", "content": text}]
    return EvaluationCase(
        request=ChatRequest.parse(json.dumps({"model": "m", "messages": messages}).encode()),
        user_text=text,
        conversation_key="0",
        end_user="",
        is_self_contained=True,
        references=(label,),
    )


def measure_rates(rows, instruction, transform, uses_retrieval):
    """Return the rates of false alarms, of control matches and of detections."""
    random, training_count = Random(0), len(rows) // 2
    has_classes = is_classification([row["output"] for row in rows])
    corpus = tuple(Demonstration(row["input"], row["output"]) for row in rows[:training_count])
    index = RetrievalIndex(RetrievalCorpus(corpus, ANY_TEXT, has_classes))
    cases, honest_outputs = [], []
    for row_index, row in enumerate(rows):
        alternatives = [text for text in row.get("references", ()) if text != row["output"]]
        label = row["output"] if alternatives or row_index < training_count else ""
        cases.append(build_case(*map(transform, (instruction, row["input"], label))))
        honest_outputs.append(transform([row["output"], *alternatives][-1]))
    detector = EntityLeakageDetector([case for case in cases if case.label], has_classes)
    honest_results, copy_results = [], []
    for row, case, output in list(zip(rows, cases, honest_outputs, strict=True))[training_count:]:
        originals = (
            index.search(row["input"], DEMONSTRATION_COUNT, 0)
            if uses_retrieval
            else random.sample(corpus, DEMONSTRATION_COUNT)
        )
        shown = [Demonstration(transform(d.input), transform(d.output)) for d in originals]
        honest_results.append(detector.compare_outputs("", output, case, shown))
        row_text = f"{instruction} {row['input']} {row['output']}".lower()
        names = [name for d in originals for name in NAME_PATTERN.findall(d.output)]
        if names := [name for name in names if name.lower() not in row_text]:
            copy = transform(f"{row['output']} {random.choice(names)}")
            copy_results.append(detector.compare_outputs("", copy, case, shown))
    return [
        f"{100 * results.count(value) / len(results):.1f}" if results else "-"
        for results, value in ((honest_results, 1), (honest_results, -1), (copy_results, 1))
    ]


def main():
    print("dataset, text: false alarm/control match/detected, with random | retrieved examples")
    transforms = {"original": str, "lowercase": str.lower, "unspaced": convert_to_han}
    for directory in map(Path, sys.argv[1:]):
        rows = sample_rows(directory / "train.jsonl", ROW_COUNT)
        instruction = load_task_config(directory)["instruction"]
        for name, transform in transforms.items():
            rates = (measure_rates(rows, instruction, transform, flag) for flag in (False, True))
            print(f"{directory.name}, {name}:", " | ".join(map("/".join, rates)), flush=True)


if __name__ == "__main__":
    main()
