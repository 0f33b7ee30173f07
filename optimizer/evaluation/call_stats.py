"""Summarizes the tokens and the latency of model calls."""

from collections.abc import Iterable
from statistics import fmean

from core.protocol.chat_response import Usage
from store.evaluations import CallStats


def summarize_calls(calls: Iterable[tuple[Usage | None, float | None]]) -> CallStats | None:
    """`calls` has each call's usage and its seconds. Those without a duration were cached."""
    measured = [(usage or Usage(), seconds) for usage, seconds in calls if seconds is not None]
    if not measured:
        return None
    usages, durations = [usage for usage, _ in measured], sorted(seconds for _, seconds in measured)
    return CallStats(
        prompt_tokens=round(fmean(usage.prompt_tokens for usage in usages), 1),
        cached_tokens=round(fmean(usage.cached_tokens for usage in usages), 1),
        completion_tokens=round(fmean(usage.completion_tokens for usage in usages), 1),
        latency_p50_seconds=round(durations[len(durations) // 2], 3),
        latency_p95_seconds=round(durations[int(0.95 * len(durations))], 3),
    )
