"""Sets a run's concurrency limit from the latency of live requests."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from store.latency_samples import RequestTiming

_MAX_SLOWDOWN = 1.15
_JITTER_SECONDS = 0.01
# One slow request halves the limit and this many others double it, so under 3% are slowed.
_REQUESTS_TO_DOUBLE = 35
# From this many requests in one update, their latencies are correlated, and a quantile is used.
_MIN_QUANTILE_SAMPLES = 20
# Slow requests come in bursts, so the p95 of all requests is near a lower quantile of each update.
_UPDATE_QUANTILE = 0.9
_MIN_LIMIT = 0.05
_MIN_BASELINE_SAMPLES = 8
# A request that overlaps the run's calls by less than this is a sample of the baseline latency.
_MAX_BASELINE_OVERLAP_FRACTION = 0.1
# With Poisson arrivals, an idle period of ten mean intervals has a probability of 1 in 20,000.
_IDLE_SECONDS, _IDLE_INTERVALS = 2, 10


class _LatencyThreshold(NamedTuple):
    seconds: float
    exceeded_fraction: float
    """The fraction of requests above `seconds` while the run makes no calls."""


# Until the baseline is known, every request that overlaps a call counts as slow.
_UNKNOWN_THRESHOLD = _LatencyThreshold(1e-9, 0)


def _compute_log2_change(samples: Sequence[tuple[float, float]]) -> float:
    """Each sample is a latency divided by its threshold, and that one's `exceeded_fraction`."""
    if len(samples) < _MIN_QUANTILE_SAMPLES:
        return sum(
            fraction + (-1 if ratio > 1 else 1 / _REQUESTS_TO_DOUBLE) for ratio, fraction in samples
        )
    ratio, _ = sorted(samples)[int(_UPDATE_QUANTILE * len(samples))]
    return -math.log2(ratio)


class ConcurrencyController:
    """The limit is a number of concurrent calls or, below 1, the duty cycle of a single call."""

    def __init__(self, max_concurrency: int) -> None:
        self.max_concurrency, self._limit = max_concurrency, 1.0
        self._busy_periods: deque[list[float]] = deque(maxlen=1000)
        # By task id, and under None for all tasks.
        self._baseline_latencies: dict[str | None, deque[float]] = defaultdict(
            lambda: deque(maxlen=500)
        )
        self._active_at = 0.0
        self._end_times: deque[float] = deque(maxlen=20)

    def record_busy_start(self, now: float) -> None:
        self._busy_periods.append([now, math.inf])

    def record_busy_end(self, now: float) -> None:
        self._busy_periods[-1][1] = now

    def observe_latencies(self, timings: Sequence[RequestTiming], active_at: float) -> None:
        """Update the limit from `timings`, sorted by end time. Repeated ones are ignored."""
        self._active_at = max(self._active_at, active_at)
        get_threshold = cache(self._compute_threshold)
        baseline_count, overlapping = 0, []
        for end_time, seconds, task_id in timings:
            if self._end_times and end_time <= self._end_times[-1]:
                continue
            self._end_times.append(end_time)
            overlap = self._compute_overlap(end_time - seconds, end_time)
            if overlap < _MAX_BASELINE_OVERLAP_FRACTION * seconds:
                self._baseline_latencies[task_id].append(seconds)
                self._baseline_latencies[None].append(seconds)
                baseline_count += bool(self._busy_periods)
            else:
                threshold = get_threshold(task_id) or get_threshold(None) or _UNKNOWN_THRESHOLD
                overlapping.append((seconds / threshold.seconds, threshold.exceeded_fraction))
        log2_change = baseline_count / _REQUESTS_TO_DOUBLE + _compute_log2_change(overlapping)
        limit = self._limit * 2 ** min(max(log2_change, -2), 0.5)
        self._limit = min(max(limit, _MIN_LIMIT), self.max_concurrency)

    def get_limit(self, now: float) -> float:
        """Return the limit, which is the maximum while there is no live traffic."""
        end_times = self._end_times
        mean_interval = (end_times[-1] - end_times[0]) / len(end_times) if end_times else 0
        is_idle = now - self._active_at > max(_IDLE_SECONDS, _IDLE_INTERVALS * mean_interval)
        return self.max_concurrency if is_idle else min(self._limit, self.max_concurrency)

    def _compute_threshold(self, task_id: str | None) -> _LatencyThreshold | None:
        latencies = sorted(self._baseline_latencies[task_id])
        if len(latencies) < _MIN_BASELINE_SAMPLES:
            return None
        p95 = latencies[int(0.95 * (len(latencies) - 1))]
        threshold = p95 * _MAX_SLOWDOWN + _JITTER_SECONDS
        exceeded_fraction = sum(seconds > threshold for seconds in latencies) / len(latencies)
        return _LatencyThreshold(threshold, min(exceeded_fraction, 0.05))

    def _compute_overlap(self, start_time: float, end_time: float) -> float:
        """Return for how many seconds of the interval the run had a call in flight."""
        overlap = 0.0
        for busy_start, busy_end in reversed(self._busy_periods):
            if busy_end <= start_time:
                break
            overlap += max(min(end_time, busy_end) - max(start_time, busy_start), 0)
        return overlap
