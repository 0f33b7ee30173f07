"""Measure the relay with predictors and retrieval, and the rate of single labels.

Requires two idle cores, wrk, nginx with its echo module, and a classification dataset.
"""

import argparse
import asyncio
import json
import os
import tempfile
import time
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import httpx
import uvloop
from msgspec import structs

from benchmarks.datasets import sample_rows
from benchmarks.process_stats import get_memory_megabytes
from benchmarks.quality.baselines import build_predictor_fit
from benchmarks.relay import gateways
from benchmarks.relay.__main__ import CONNECTION_COUNT, print_header, print_row, wait_until_idle
from benchmarks.relay.load import Workload, run_wrk
from benchmarks.relay.mock_backend import run_mock_backend
from benchmarks.relay.processes import LOAD_CORE
from core.demonstration import Demonstration
from core.http.client import JSON_CONTENT_TYPE, HttpClient
from core.prompt.block import EMPTY_BLOCK, PromptBlock
from core.prompt.components.predictor import Predictor
from core.prompt.components.retrieval import Retrieval
from core.settings import OptimizerSettings
from core.text.patterns import ANY_TEXT
from optimizer.evaluation.corpus_builder import CorpusBuilder
from optimizer.evaluation.run_progress import RunProgress
from store import tasks, versions
from store.database import Database

CORPUS_SIZE, TASK_COUNT = 488, 50
INPUT_TOKENS = (20, 128)
OVERLOAD_SECONDS = 10
FEEDBACK_CALLER_COUNT, FEEDBACK_COUNT = 32, 4000


def build_blocks(rows):
    """Return a block of each kind, by task id."""
    demonstrations = [Demonstration(row["input"], row["output"]) for row in rows]
    blocks = {}
    for features, model in (("words", ""), ("embeddings", OptimizerSettings().embedding_model)):
        fit = structs.replace(build_predictor_fit(rows, "class", model), embedding_model=model)
        fixed = PromptBlock.from_demonstrations(demonstrations[:8])
        blocks[f"predictor-{features}"] = fixed.with_component(Predictor("class", fit, 100))
        builder = CorpusBuilder(model, ANY_TEXT, True, 600, RunProgress())
        corpus = asyncio.run(builder.build_corpus(demonstrations))
        blocks[f"retrieval-{features}"] = EMPTY_BLOCK.with_component(Retrieval(corpus, 4, 2))
    return blocks


def install_blocks(relay, blocks):
    with closing(Database(relay.database_url)) as database, database.write() as session:
        for task_id, block in blocks.items():
            task = tasks.get_or_create_task(session, task_id)
            task.active_version = versions.add_version(session, task_id, block).number
    # Any change through the API makes the relay reload its versions.
    task_url = f"{relay.url}/tasks/{gateways.TASK_ID}"
    httpx.patch(task_url, json={}, trust_env=False, timeout=60).raise_for_status()


def make_input(rows, token_count):
    """Return real words, about three for every four tokens."""
    words = " ".join(row["input"] for row in rows).split()
    return " ".join(words[: token_count * 3 // 4])


def measure_rates(backend, relay, task_ids, text, rounds):
    """Return the median requests per second of each task, from interleaved measurements."""
    rates = {task_id: [] for task_id in task_ids}
    for task_id in task_ids * rounds:
        wait_until_idle({"relay": relay})
        result = run_wrk(backend, relay, Workload(task_id=task_id, text=text), CONNECTION_COUNT, 2)
        rates[task_id].append(result["requests"] / result["seconds"])
    return {task_id: median(values) for task_id, values in rates.items()}


async def send_chat(client, relay, task_id, text):
    headers = [JSON_CONTENT_TYPE, (b"x-task-id", task_id.encode())]
    body = Workload(text=text).build_body(relay).encode()
    return await client.send("POST", "/v1/chat/completions", headers, body)


async def measure_overload(relay, busy_id, quiet_id, text, rate):
    """Send `rate` requests a second to one task, and five to another, without waiting."""
    client, started_at = HttpClient(relay.url, ""), time.monotonic()
    schedule = [(index / rate, busy_id) for index in range(int(rate * OVERLOAD_SECONDS))]
    schedule += [(index / 5, quiet_id) for index in range(5 * OVERLOAD_SECONDS)]
    results = {busy_id: [], quiet_id: []}

    async def time_request(task_id):
        sent_at = time.monotonic()
        headers = dict((await send_chat(client, relay, task_id, text)).headers)
        results[task_id].append((b"x-shotcaller-reason" not in headers, time.monotonic() - sent_at))

    async with asyncio.TaskGroup() as group:
        for offset, task_id in sorted(schedule):
            await asyncio.sleep(started_at + offset - time.monotonic())
            group.create_task(time_request(task_id))
    for task_id, rows in results.items():
        has_block, seconds = zip(*rows, strict=True)
        print_row(task_id, len(rows), f"{sum(has_block) / len(rows):.1%}", f"{max(seconds):.2f}")


async def measure_feedback(relay, rows):
    """Return the labels per second that concurrent callers store, one in each request."""
    client, bodies = HttpClient(relay.url, ""), []
    for index, row in enumerate(islice(cycle(rows), FEEDBACK_COUNT)):
        response = await send_chat(client, relay, gateways.TASK_ID, f"{index} {row['input']}")
        label = {"completion_id": json.loads(response.body)["id"], "output": row["output"]}
        bodies.append(json.dumps(label).encode())

    async def send_labels():
        while bodies:
            response = await client.send("POST", "/v1/feedback", [JSON_CONTENT_TYPE], bodies.pop())
            assert b'"added"' in response.body, response.body

    started_at = time.monotonic()
    await asyncio.gather(*(send_labels() for _ in range(FEEDBACK_CALLER_COUNT)))
    return FEEDBACK_COUNT / (time.monotonic() - started_at)


async def use_tasks(relay, task_ids, text):
    client = HttpClient(relay.url, "")
    for task_id in task_ids:
        response = await send_chat(client, relay, task_id, text)
        assert b"x-shotcaller-reason" not in dict(response.headers)


def report_all(backend, relay, rows, rounds):
    blocks = build_blocks(rows)
    install_blocks(relay, blocks)
    texts = [make_input(rows, count) for count in INPUT_TOKENS]
    uvloop.run(use_tasks(relay, blocks, texts[0]))
    copies = {f"copy-{index}": blocks["retrieval-embeddings"] for index in range(TASK_COUNT)}
    install_blocks(relay, copies)
    uvloop.run(use_tasks(relay, copies, texts[0]))
    print(f"RSS with {TASK_COUNT} more retrieval tasks: {get_memory_megabytes(relay.process)} MB")

    task_ids = [gateways.TASK_ID, *blocks]
    columns = [measure_rates(backend, relay, task_ids, text, rounds) for text in texts]
    print_header("Requests per second", *(f"{count} tokens" for count in INPUT_TOKENS))
    for task_id in task_ids:
        cells = (f"{row[task_id]:,.0f} ({row[task_id] / row[task_ids[0]]:.2f})" for row in columns)
        print_row(task_id, *cells)

    print_header("At twice the capacity", "Requests", "With their block", "Worst seconds")
    rate = 2 * columns[0]["retrieval-embeddings"]
    uvloop.run(measure_overload(relay, "retrieval-embeddings", "copy-0", texts[0], rate))

    rate = uvloop.run(measure_feedback(relay, rows))
    print(f"\nSingle labels: {rate:,.0f} a second, {rate / columns[0][task_ids[0]]:.2f} of tagged")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, help="dataset directory")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rows = sample_rows(options.dataset / "train.jsonl", CORPUS_SIZE, 0)
    os.sched_setaffinity(0, {LOAD_CORE})
    with (
        tempfile.TemporaryDirectory() as directory,
        run_mock_backend(Path(directory)) as backend,
        gateways.get_launchers(None, None)[gateways.SHOTCALLER](backend) as relay,
    ):
        report_all(backend, relay, rows, options.rounds)


if __name__ == "__main__":
    main()
