"""Measure the latency that kNN retrieval of demonstrations adds to a request.

The corpus is sampled from the training rows of all datasets, and the queries from their test rows.
"""

import argparse
import asyncio
import time
from pathlib import Path
from random import Random

import numpy as np

from benchmarks.datasets import load_rows
from core.demonstration import Demonstration
from core.prompt.components.base import RenderOptions
from core.prompt.components.retrieval import Retrieval
from core.protocol.chat_request import ChatRequest
from core.retrieval import embedding
from core.retrieval.corpus import RetrievalCorpus
from core.settings import OptimizerSettings
from core.text.patterns import ANY_TEXT


def sample_across_datasets(datasets_directory, file_name, row_count):
    paths = sorted(datasets_directory.glob(f"*/{file_name}"))
    return Random(0).sample([row for path in paths for row in load_rows(path)], row_count)


async def retrieve(retrieval, text):
    request = ChatRequest.from_messages([{"role": "user", "content": text}])
    return (await retrieval.render(request, RenderOptions(is_live=True))).demonstrations


async def measure_latency(retrieval, query_rows):
    start_time = time.perf_counter()
    assert await retrieve(retrieval, "first")
    print(f"Index built in {time.perf_counter() - start_time:.1f} s")
    latencies_ms = []
    for row in query_rows:
        start_time = time.perf_counter()
        assert await retrieve(retrieval, row["input"])
        latencies_ms.append((time.perf_counter() - start_time) * 1000)
    print("p50 {:.1f} ms, p99 {:.1f} ms".format(*np.percentile(latencies_ms, [50, 99])))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", type=Path, help="directory of dataset directories")
    parser.add_argument("--examples", type=int, default=10_000, help="corpus size")
    options = parser.parse_args()
    model = OptimizerSettings().embedding_model
    rows = sample_across_datasets(options.datasets, "train.jsonl", options.examples)
    embeddings = b"".join(embedding.load_encoder(model)(row["input"]).tobytes() for row in rows)
    demonstrations = tuple(Demonstration(row["input"], row["output"]) for row in rows)
    retrieval = Retrieval(RetrievalCorpus(demonstrations, ANY_TEXT, False, model, embeddings), 4, 2)
    query_rows = sample_across_datasets(options.datasets, "test.jsonl", 500)
    asyncio.run(measure_latency(retrieval, query_rows))


if __name__ == "__main__":
    main()
