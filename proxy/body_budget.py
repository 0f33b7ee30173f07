"""Limits the total size of the request bodies that one relay process holds in memory.

A request is charged for the bytes that have arrived, not for its Content-Length, so a slow client
cannot reserve memory that it does not use. Large and regular bodies have separate budgets, so
uploads and media cannot starve text prompts.
"""

import asyncio

from core.errors import UnavailableError
from core.offload import MAX_REGULAR_BYTES

# The HTTP server buffers this much for any connection, so a smaller body is never charged.
MAX_EXEMPT_BYTES = 64 * 1024
_WAIT_TIMEOUT_SECONDS = 10


class _SizeClassBudget:
    """A byte limit that one request at a time may exceed.

    Without that exception, partly read bodies could fill the budget and wait for each other.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._used_bytes = max_bytes, 0
        self._exceeding_request: object = None
        self._released = asyncio.Event()

    async def acquire(self, request: object, byte_count: int) -> None:
        while self._used_bytes + byte_count > self._max_bytes:
            if self._exceeding_request in (None, request):
                self._exceeding_request = request
                break
            await self._released.wait()
        self._used_bytes += byte_count

    def release(self, request: object, byte_count: int) -> None:
        self._used_bytes -= byte_count
        if self._exceeding_request is request:
            self._exceeding_request = None
        self._released.set()
        self._released.clear()


class BodyBudget:
    def __init__(self, max_mib: int) -> None:
        self.max_mib = max_mib
        self._regular, self._large = (_SizeClassBudget(max_mib << 20) for _ in range(2))

    def get_size_class(self, byte_count: int) -> _SizeClassBudget:
        return self._large if byte_count > MAX_REGULAR_BYTES else self._regular


class BodyReservation:
    """One request's part of a `BodyBudget`. Call `release` when its response has ended."""

    __slots__ = ("_budget", "_byte_count", "_size_class")

    def __init__(self, budget: BodyBudget) -> None:
        self._budget, self._byte_count = budget, 0
        self._size_class: _SizeClassBudget | None = None

    async def grow_to(self, byte_count: int, expected_bytes: int = 0) -> None:
        """Wait until `byte_count` bytes are reserved, or raise `UnavailableError` on a timeout.

        `expected_bytes` is the final size, if it is known, and only selects the size class.
        """
        size_class = self._budget.get_size_class(max(byte_count, expected_bytes))
        held_bytes = self._byte_count if size_class is self._size_class else 0
        try:
            async with asyncio.timeout(_WAIT_TIMEOUT_SECONDS):
                await size_class.acquire(self, byte_count - held_bytes)
        except TimeoutError:
            raise UnavailableError(
                f"The request bodies in flight are at the limit of {self._budget.max_mib} MiB "
                "(server.max_in_flight_mib). Try again."
            ) from None
        if size_class is not self._size_class:
            self.release()
        self._size_class, self._byte_count = size_class, byte_count

    def release(self) -> None:
        if self._size_class:
            self._size_class.release(self, self._byte_count)
            self._size_class = None
