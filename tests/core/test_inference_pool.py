"""Fairness, cancellation and the memory limit of per-request components."""

import asyncio
import threading
from types import SimpleNamespace

from core import inference_pool
from core.fair_executor import FairExecutor
from core.inference_pool import InferencePool


def test_queues_take_turns_and_cancelled_jobs_are_skipped():
    executor, is_started, order = FairExecutor(1, "test"), threading.Event(), []
    executor.submit("blocker", is_started.wait)
    futures = [
        executor.submit(name[0], lambda name=name: order.append(name))
        for name in ("a1", "a2", "a3", "b1")
    ]
    futures[1].cancel()
    is_started.set()
    futures[2].result()
    assert order == ["a1", "b1", "a3"]


class CountingModel:
    embedding_model, load_count = "", 0

    def load_model(self):
        self.load_count += 1
        return SimpleNamespace(byte_count=40)


def test_models_load_on_first_use_and_the_least_recent_is_evicted(monkeypatch):
    monkeypatch.setattr(inference_pool, "_MAX_LOADED_BYTES", 100)
    pool, models = InferencePool(), [CountingModel() for _ in range(4)]
    for index in (0, 1, 0, 2, 0, 1):
        asyncio.run(pool.apply_model(models[index], lambda _, text: text, "", is_live=True))
    assert [model.load_count for model in models] == [1, 2, 1, 0]
