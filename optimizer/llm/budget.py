"""A run's tokens and time: a meter of what is used, and budgets that limit each stage."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Self

from core.errors import OutOfBudgetError
from core.protocol.chat_response import Usage

# Waiting for live traffic counts towards the time limit at this rate, so that every run ends.
_WAIT_TIME_WEIGHT = 0.1
# Longer than a failed attempt to connect, which comes between two reports.
_WAIT_REPORT_SECONDS = 8


@dataclass(frozen=True)
class Cost:
    tokens: float = 0
    seconds: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.tokens + other.tokens, self.seconds + other.seconds)

    def __sub__(self, other: "Cost") -> "Cost":
        return self + other * -1

    def __mul__(self, factor: float) -> "Cost":
        return Cost(self.tokens * factor, self.seconds * factor)

    def at_most(self, limit: "Cost") -> "Cost":
        return Cost(min(self.tokens, limit.tokens), min(self.seconds, limit.seconds))

    def at_least(self, limit: "Cost") -> "Cost":
        return Cost(max(self.tokens, limit.tokens), max(self.seconds, limit.seconds))

    def is_within(self, limit: "Cost") -> bool:
        return self.at_most(limit) == self


class UsageMeter:
    def __init__(self, previous_usage: Mapping[str, int]) -> None:
        """`previous_usage` is the `to_json` of an interrupted attempt, or empty."""
        self._started_at = time.monotonic() - previous_usage.get("seconds", 0)
        self._prompt_tokens = previous_usage.get("prompt_tokens", 0)
        self._cached_tokens = previous_usage.get("cached_tokens", 0)
        self._completion_tokens = previous_usage.get("completion_tokens", 0)
        self._discounted_throttle_seconds = 0.0
        self.call_count = previous_usage.get("calls", 0)
        self.waited_seconds: float = previous_usage.get("waited_seconds", 0)
        self.last_response_at = time.monotonic()
        self.in_flight_tokens = 0
        self.call_finished = asyncio.Event()
        self._wait_reason, self._wait_reported_at = "", -math.inf

    @property
    def used(self) -> Cost:
        """What counts towards the run's limits."""
        tokens = self._prompt_tokens + self._completion_tokens
        return Cost(tokens, time.monotonic() - self._started_at)

    @property
    def used_with_throttling(self) -> Cost:
        """Counts throttled time in full. Cost estimates use it, as the discount may not recur."""
        return self.used + Cost(seconds=self._discounted_throttle_seconds)

    @property
    def wait_reason(self) -> str | None:
        """What the run is waiting for, if it has recently reported a wait and had no response."""
        cutoff = max(self.last_response_at, time.monotonic() - _WAIT_REPORT_SECONDS)
        return self._wait_reason if self._wait_reported_at > cutoff else None

    def report_wait(self, reason: str) -> None:
        self._wait_reason, self._wait_reported_at = reason, time.monotonic()

    def record_wait(self, seconds: float) -> None:
        """Discount `seconds` in which the run waited for live traffic or for the backend."""
        self.waited_seconds += seconds
        self._started_at += seconds * (1 - _WAIT_TIME_WEIGHT)

    def record_throttling(self, seconds: float) -> None:
        """Discount `seconds` that the run lost to a reduced concurrency limit."""
        self.record_wait(seconds)
        self._discounted_throttle_seconds += seconds * (1 - _WAIT_TIME_WEIGHT)

    def record_tokens(self, usage: Usage) -> None:
        self._prompt_tokens += usage.prompt_tokens
        self._cached_tokens += usage.cached_tokens
        self._completion_tokens += usage.completion_tokens

    def to_json(self) -> dict[str, float]:
        """Return the usage as it is stored, and shown in the API's `spent`."""
        return {
            "calls": self.call_count,
            "tokens": self.used.tokens,
            "prompt_tokens": self._prompt_tokens,
            "cached_tokens": self._cached_tokens,
            "completion_tokens": self._completion_tokens,
            "seconds": round(self.used.seconds, 1),
            "waited_seconds": round(self.waited_seconds, 1),
        }


@dataclass(frozen=True)
class Budget:
    """A limit on a run's meter. A child budget ends before its parent, and leaves it the rest."""

    meter: UsageMeter
    get_remaining: Callable[[], Cost]
    stall_timeout_seconds: float
    """The longest wait for a response. It bounds the stages that have no time limit."""

    @classmethod
    def from_limit(cls, limit: Cost, meter: UsageMeter) -> Self:
        return cls(meter, lambda: limit - meter.used, limit.seconds / _WAIT_TIME_WEIGHT)

    @property
    def remaining(self) -> Cost:
        return self.get_remaining()

    @property
    def is_stalled(self) -> bool:
        """Whether no call has completed for `stall_timeout_seconds`."""
        return time.monotonic() - self.meter.last_response_at > self.stall_timeout_seconds

    def without_time_limit(self) -> "Budget":
        """Return a child that only tokens can end. It cannot be divided with `allocate`."""
        return replace(self, get_remaining=lambda: Cost(self.remaining.tokens, math.inf))

    def reserve(self, estimate_reserve: Callable[[], Cost]) -> "Budget":
        """Return a child that ends when only `estimate_reserve()` remains of this budget."""
        return replace(self, get_remaining=lambda: self.remaining - estimate_reserve())

    def allocate(self, fraction: float | Cost) -> "Budget":
        """Return a child with `fraction` of what remains. A `Cost` gives one for each unit."""
        fractions = fraction if isinstance(fraction, Cost) else Cost(fraction, fraction)
        remaining = self.remaining.at_least(Cost())
        reserved = Cost(
            remaining.tokens * (1 - fractions.tokens), remaining.seconds * (1 - fractions.seconds)
        )
        return self.reserve(lambda: reserved)

    @asynccontextmanager
    async def admit_call(self, max_tokens: int) -> AsyncIterator[None]:
        """Hold `max_tokens` for one call, so that concurrent calls cannot overspend.

        Raise `OutOfBudgetError` if the tokens do not remain, or if the time ends during the call.
        """
        meter = self.meter
        while (
            meter.in_flight_tokens and meter.in_flight_tokens + max_tokens > self.remaining.tokens
        ):
            meter.call_finished.clear()
            await meter.call_finished.wait()
        if not Cost(max_tokens).is_within(self.remaining):
            raise OutOfBudgetError
        meter.in_flight_tokens += max_tokens
        meter.call_count += 1
        try:
            async with asyncio.timeout(self.remaining.seconds):
                yield
            meter.last_response_at = time.monotonic()
        except TimeoutError:
            raise OutOfBudgetError from None
        finally:
            meter.in_flight_tokens -= max_tokens
            meter.call_finished.set()
