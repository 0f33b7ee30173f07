"""Prometheus metrics that are updated while requests are handled."""

import os
import time
from collections.abc import Iterable
from functools import cache
from itertools import islice
from typing import Protocol

from prometheus_client import CollectorRegistry, Counter, Histogram, Summary, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from core.protocol.chat_response import ChatResponse

MAX_TASK_LABELS = 100
_MAX_VERSION_LABELS = 1000
UNTAGGED_TASK = ""
_LATENCY_BUCKETS_SECONDS = (
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    30,
    60,
    120,
    300,
)
_OVERHEAD_BUCKETS_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.5)
_TOKEN_TYPES = ("prompt", "cached", "completion")


class RelayedRequest(Protocol):
    """The fields of a finished request that `Metrics.record_request` reads."""

    task: str
    status: int
    version: int | None
    sent_at: float
    first_event_at: float
    response: ChatResponse | None


class Metrics:
    def __init__(self, database_collector: Collector) -> None:
        registry = CollectorRegistry()
        self._task_labels = {UNTAGGED_TASK}
        self._requests = Counter(
            "shotcaller_requests",
            "Requests by task, status and block. A client disconnect is 499, a broken stream 502.",
            ["task", "status", "block"],
            registry=registry,
        )
        self._latency = Histogram(
            "shotcaller_request_duration_seconds",
            "Time from a request's arrival to the last byte of its response, by task.",
            ["task"],
            buckets=_LATENCY_BUCKETS_SECONDS,
            registry=registry,
        )
        self._first_event_latency = Histogram(
            "shotcaller_first_token_seconds",
            "Time from a streamed request's arrival to its first event, by task.",
            ["task"],
            buckets=_LATENCY_BUCKETS_SECONDS,
            registry=registry,
        )
        self._overhead = Histogram(
            "shotcaller_overhead_seconds",
            "Time from a relayed request's arrival until it is sent to the backend.",
            buckets=_OVERHEAD_BUCKETS_SECONDS,
            registry=registry,
        )
        self._tokens = Counter(
            "shotcaller_tokens",
            "Tokens of tagged requests, by task and kind (prompt, cached or completion).",
            ["task", "kind"],
            registry=registry,
        )
        self._received_labels = Counter(
            "shotcaller_labels",
            "Labels received, by task and source (feedback or upload).",
            ["task", "source"],
            registry=registry,
        )
        self._scores = Summary(
            "shotcaller_live_score",
            "Feedback by task and version: its score, or whether its output matches the response.",
            ["task", "version"],
            registry=registry,
        )
        self._score_series_keys: set[tuple[str, str]] = set()
        self.dropped_rows = Counter(
            "shotcaller_log_dropped_rows",
            "Completions that were served but not logged, because the database fell behind.",
            registry=registry,
        )
        self.retrieval_misses = Counter(
            "shotcaller_nearest_missed",
            "Requests served without their version's retrieved examples.",
            registry=registry,
        )
        self.predictor_misses = Counter(
            "shotcaller_predictor_missed",
            "Requests served without their version's prediction.",
            registry=registry,
        )
        # Create one series per metric, so that every name is exported from startup, also in
        # multiprocess mode.
        self._requests.labels(UNTAGGED_TASK, "200", "false")
        self._latency.labels(UNTAGGED_TASK)
        self._first_event_latency.labels(UNTAGGED_TASK)
        self._tokens.labels(UNTAGGED_TASK, "prompt")
        self._received_labels.labels(UNTAGGED_TASK, "feedback")
        self._scores.labels(UNTAGGED_TASK, "none")

        # Looking up a series by its labels costs more than incrementing it.
        self._get_cached_series = cache(self._look_up_series)
        self._scrape_registry = registry
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            self._scrape_registry = CollectorRegistry()
            MultiProcessCollector(self._scrape_registry)  # type: ignore[no-untyped-call]
        self._scrape_registry.register(database_collector)

    def record_request(self, request: RelayedRequest, started_at: float) -> None:
        task = self._assign_task_label(request.task)
        request_counter, latency_histogram, token_counters = self._get_cached_series(
            task, request.status, request.version is not None
        )
        request_counter.inc()
        latency_histogram.observe(time.perf_counter() - started_at)
        if request.sent_at:
            self._overhead.observe(request.sent_at - started_at)
        if request.first_event_at:
            self._first_event_latency.labels(task).observe(request.first_event_at - started_at)
        if usage := request.response and request.response.usage:
            token_counts = usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
            for counter, count in zip(token_counters, token_counts, strict=True):
                if count > 0:
                    counter.inc(count)

    def _look_up_series(
        self, task: str, status: int, has_block: bool
    ) -> tuple[Counter, Histogram, list[Counter]]:
        request_counter = self._requests.labels(task, status, "true" if has_block else "false")
        token_counters = [self._tokens.labels(task, token_type) for token_type in _TOKEN_TYPES]
        return request_counter, self._latency.labels(task), token_counters

    def register_tasks(self, tasks_oldest_first: Iterable[str]) -> None:
        """Assign metric labels to the oldest tasks, so that all processes label the same ones."""
        for task in islice(tasks_oldest_first, MAX_TASK_LABELS):
            self._assign_task_label(task)

    def record_labels(self, task: str, source: str, count: int) -> None:
        self._received_labels.labels(self._assign_task_label(task), source).inc(count)

    def record_score(self, task: str, version: int | None, score: float) -> None:
        task_label, version_label = self._assign_task_label(task), str(version or "none")
        series_key = task_label, version_label
        if len(self._score_series_keys) < _MAX_VERSION_LABELS:
            self._score_series_keys.add(series_key)
        if series_key not in self._score_series_keys:
            version_label = "other"
        self._scores.labels(task_label, version_label).observe(score)

    def render(self) -> bytes:
        return generate_latest(self._scrape_registry)

    def _assign_task_label(self, task: str) -> str:
        """Return the metric label for `task`: its id, or "other" beyond `MAX_TASK_LABELS`."""
        if task not in self._task_labels:
            if len(self._task_labels) > MAX_TASK_LABELS:
                return "other"
            self._task_labels.add(task)
        return task
