"""Writes completions to the database in batches, in a background task."""

import asyncio
import logging
from contextlib import suppress

from proxy.metrics.request_metrics import Metrics
from store import completions
from store.completions import CompletionRow
from store.database import Database, describe_database_error

MAX_QUEUED_BYTES = 64 * 1024 * 1024
_BACKPRESSURE_THRESHOLD_BYTES = MAX_QUEUED_BYTES // 16
_BACKPRESSURE_TIMEOUT_SECONDS = 0.5
# A request counts as at least this large, which allows for its output.
_MIN_BACKPRESSURE_ROW_BYTES = 4096
# A write has a fixed cost, and delays the requests in flight. A waiting caller ends this delay.
_BATCH_DELAY_SECONDS = 0.15
_RETRY_DELAY_SECONDS = 1
_FLUSH_TIMEOUT_SECONDS = 5
_ROW_OVERHEAD_BYTES = 600

logger = logging.getLogger(__name__)


class CompletionLog:
    """A bounded in-memory queue of completion rows, and the loop that writes them.

    `is_stalled` is true from a failed or slow write until the next successful one.
    """

    def __init__(self, database: Database, metrics: Metrics) -> None:
        self._database, self._metrics = database, metrics
        self._queued_rows: list[CompletionRow] = []
        self._queued_bytes = self._written_row_count = 0
        self._flush_requested, self._batch_written = asyncio.Event(), asyncio.Event()
        self._has_waiter = asyncio.Event()
        self._is_closing = self.is_stalled = False

    def add(self, row: CompletionRow) -> None:
        """Queue `row`, or drop it if the queue holds more than `MAX_QUEUED_BYTES`."""
        if self._queued_bytes > MAX_QUEUED_BYTES:
            self._metrics.dropped_rows.inc()
            return
        self._queued_rows.append(row)
        self._queued_bytes += (
            _ROW_OVERHEAD_BYTES + len(row.request or b"") + sum(map(len, row.outputs))
        )
        self._flush_requested.set()

    @property
    def has_backlog(self) -> bool:
        """Whether the database accepts rows, but more slowly than they arrive."""
        return self._queued_bytes > _BACKPRESSURE_THRESHOLD_BYTES and not self.is_stalled

    async def apply_backpressure(self, request_bytes: int) -> None:
        """Wait for the next batch, if the queued rows would be a backlog at `request_bytes` each.

        A few large rows therefore delay only other large requests. On a timeout, set `is_stalled`,
        so that later requests do not wait.
        """
        row_bytes = max(request_bytes, _MIN_BACKPRESSURE_ROW_BYTES)
        if len(self._queued_rows) * row_bytes <= _BACKPRESSURE_THRESHOLD_BYTES:
            return
        if not await self._wait_until_written(
            self._written_row_count + 1, _BACKPRESSURE_TIMEOUT_SECONDS
        ):
            self.is_stalled = True

    async def wait_until_flushed(self) -> bool:
        """Wait until the rows queued so far are written. Return False on a timeout."""
        return await self._wait_until_written(
            self._written_row_count + len(self._queued_rows), _FLUSH_TIMEOUT_SECONDS
        )

    async def _wait_until_written(self, row_count: int, timeout_seconds: float) -> bool:
        """Wait until `row_count` rows in total are written. Return False on a timeout."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                while self._written_row_count < row_count:
                    self._has_waiter.set()
                    self._batch_written.clear()
                    await self._batch_written.wait()
        return self._written_row_count >= row_count

    async def write_until_closed(self) -> None:
        """Write batches until `close` is called, then flush the remaining rows."""
        while not self._is_closing:
            await self._flush_requested.wait()
            with suppress(TimeoutError):
                async with asyncio.timeout(0 if self.has_backlog else _BATCH_DELAY_SECONDS):
                    await self._has_waiter.wait()
            self._has_waiter.clear()
            self._flush_requested.clear()
            if not await self._flush_batch():
                await asyncio.sleep(_RETRY_DELAY_SECONDS)
                self._flush_requested.set()
        await self._flush_batch()

    def close(self) -> None:
        self._is_closing = True
        self._has_waiter.set()
        self._flush_requested.set()

    async def _flush_batch(self) -> bool:
        """Write the queued rows. On a database error, keep them queued and return False."""
        batch, batch_bytes = self._queued_rows[:], self._queued_bytes
        try:
            if batch and (
                rejected_count := await asyncio.to_thread(
                    completions.insert_rows, self._database, batch
                )
            ):
                self._metrics.dropped_rows.inc(rejected_count)
        except Exception as error:
            logger.warning(
                "Cannot log %d completions, will retry: %s",
                len(batch),
                describe_database_error(error),
            )
            self.is_stalled = True
            return False
        del self._queued_rows[: len(batch)]
        self._queued_bytes -= batch_bytes
        self._written_row_count += len(batch)
        self.is_stalled = False
        self._batch_written.set()
        return True
