"""Lets a run continue without the unlabelled completions that are erased while it executes."""

import asyncio
from collections.abc import AsyncIterator, Set
from contextlib import asynccontextmanager


class ErasedCompletions:
    def __init__(self) -> None:
        self.ids: set[str] = set()
        self._replays: dict[asyncio.Timeout, str | None] = {}

    def add(self, completion_ids: Set[str]) -> None:
        """Record `completion_ids`, and cancel their replays that are waiting or in flight."""
        self.ids |= completion_ids
        for scope, completion_id in self._replays.items():
            if completion_id in completion_ids and not scope.expired():
                scope.reschedule(0)

    @asynccontextmanager
    async def cancel_if_erased(self, completion_id: str | None) -> AsyncIterator[None]:
        """End the block early, without an error, if `completion_id` is erased meanwhile."""
        try:
            async with asyncio.timeout(None) as scope:
                self._replays[scope] = completion_id
                try:
                    yield
                finally:
                    del self._replays[scope]
        except TimeoutError:
            if not scope.expired():
                raise
