"""Maps a coroutine function over items with a limited number of tasks."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


async def map_with_limit(
    function: Callable[[Item], Awaitable[Result]],
    items: Sequence[Item],
    task_count: int,
    head_start_seconds: float | None = 0,
    on_head_start_end: Callable[[], None] = lambda: None,
) -> list[Result]:
    """Return the results in the order of `items`. The first error cancels the other calls.

    The first item runs alone until it ends, or for `head_start_seconds` if that is not None.
    """
    if not items:
        return []
    pending, first_finished = iter(enumerate(items)), asyncio.Event()
    results: dict[int, Result] = {}

    async def process_pending() -> None:
        for index, item in pending:
            results[index] = await function(item)
            first_finished.set()

    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(process_pending())
            if head_start_seconds != 0:
                with suppress(TimeoutError):
                    async with asyncio.timeout(head_start_seconds):
                        await first_finished.wait()
                on_head_start_end()
            for _ in range(min(task_count, len(items)) - 1):
                group.create_task(process_pending())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [results[index] for index in range(len(items))]
