"""Finds how many concurrent calls a backend takes before they only wait for each other."""

import math
from statistics import median

from core.settings import OptimizerSettings

INITIAL_CONCURRENCY, MAX_CONCURRENCY = 16, 256
_TOKENS_PER_CALL = 1000
# Twice the calls are worth it if each then takes less than this many times as long.
_MAX_LATENCY_GROWTH = 1.5
# A call is a sample of the limit only if this fraction of the limit was in flight with it.
_SATURATED_FRACTION = 0.75
_MAX_TIMEOUT_FRACTION = 1 / 8
# After a reduction, this many windows pass before the next attempt to double the limit.
_HOLD_WINDOWS = 30


class CapacityEstimator:
    """Doubles the limit while throughput follows, and halves it when the backend queues calls.

    `optimizer.concurrency` and `optimizer.concurrent_tokens` are upper bounds, if they are set.
    """

    def __init__(self, settings: OptimizerSettings) -> None:
        self._max_calls = settings.concurrency or MAX_CONCURRENCY
        self._max_tokens = settings.concurrent_tokens or math.inf
        self._max_latency = settings.call_timeout_seconds * _MAX_TIMEOUT_FRACTION
        self.call_limit = settings.concurrency or INITIAL_CONCURRENCY
        self.generation = 0
        """It increases whenever the limit changes. A call's result counts only for its own."""
        self._latencies: list[float] = []
        self._latency_before_doubling: float | None = None
        self._hold_count = self._halved_generation = 0
        self._token_fraction = 1.0

    @property
    def token_limit(self) -> float:
        default = _TOKENS_PER_CALL * max(self.call_limit, INITIAL_CONCURRENCY)
        return self._token_fraction * (
            default if self._max_tokens == math.inf else self._max_tokens
        )

    def restrict_calls(self, max_calls: int) -> None:
        self._max_calls = min(self._max_calls, max_calls)
        self.call_limit = min(self.call_limit, max_calls)

    def is_saturated(self, call_count: int, token_count: int) -> bool:
        return (
            max(call_count / self.call_limit, token_count / self.token_limit) >= _SATURATED_FRACTION
        )

    def record_latency(self, generation: int, seconds: float) -> None:
        """Add the duration of a call that started while the limit was saturated."""
        if generation != self.generation:
            return
        self._latencies.append(seconds)
        if len(self._latencies) < self.call_limit:
            return
        latency, previous = median(self._latencies), self._latency_before_doubling
        self._latencies, self._latency_before_doubling = [], None
        if previous and latency > _MAX_LATENCY_GROWTH * previous:
            self._halve_limit(self.call_limit)
        elif self._hold_count:
            self._hold_count -= 1
        elif latency < self._max_latency:
            self._token_fraction = min(2 * self._token_fraction, 1)
            if self.call_limit < self._max_calls:
                self.call_limit = min(2 * self.call_limit, self._max_calls)
                self._latency_before_doubling, self.generation = latency, self.generation + 1

    def record_queue(self, waiting_count: int) -> None:
        """Report how many of the runs' own calls wait in the backend's queue."""
        if self.call_limit > INITIAL_CONCURRENCY and waiting_count >= self.call_limit / 2:
            self._halve_limit(self.call_limit)

    def record_timeout(self, generation: int, call_count: int) -> None:
        """Report a timeout of a call, beside which `call_count` calls could be in flight."""
        # Calls that were in flight together halve the limit once.
        if generation >= self._halved_generation:
            self._token_fraction /= 2
            self._halve_limit(min(self.call_limit, call_count))

    def _halve_limit(self, call_count: int) -> None:
        self.call_limit, self.generation = math.ceil(call_count / 2), self.generation + 1
        self._latencies, self._latency_before_doubling = [], None
        self._hold_count, self._halved_generation = _HOLD_WINDOWS, self.generation
