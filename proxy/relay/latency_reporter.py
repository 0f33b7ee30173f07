"""Stores the latency of live requests, so that the optimizer can back off when it rises."""

import asyncio
import logging
import os
import time
from collections import deque

from proxy.relay.response_processor import CLIENT_CLOSED_STATUS
from store import latency_samples
from store.database import Database, describe_database_error

_MAX_TIMINGS = 200
_REPORT_INTERVAL_SECONDS = 0.5

logger = logging.getLogger(__name__)


class LatencyReporter:
    def __init__(self, database: Database) -> None:
        self._database, self._relay_id = database, os.urandom(8).hex()
        self._timings: deque[latency_samples.RequestTiming] = deque(maxlen=_MAX_TIMINGS)
        self._in_flight_count = 0
        self._has_new_timings = False

    def record_start(self) -> None:
        self._in_flight_count += 1

    def record_end(self, task: str, status: int, duration_seconds: float) -> None:
        self._in_flight_count -= 1
        # Error responses are fast under any load, so they are excluded. Client disconnects are
        # included, because the client may have timed out.
        if status in (200, CLIENT_CLOSED_STATUS):
            self._timings.append((time.time(), duration_seconds, task))
            self._has_new_timings = True

    async def report_forever(self) -> None:
        """Save the recent timings periodically, except while the relay is idle."""
        while True:
            await asyncio.sleep(_REPORT_INTERVAL_SECONDS)
            if self._has_new_timings or self._in_flight_count:
                self._has_new_timings = False
                await asyncio.to_thread(self._save_timings, list(self._timings))

    def _save_timings(self, timings: list[latency_samples.RequestTiming]) -> None:
        try:
            with self._database.write(task_ids=()) as session:
                latency_samples.save_timings(session, self._relay_id, timings)
        except Exception as error:
            logger.debug("Cannot save latency samples: %s", describe_database_error(error))
