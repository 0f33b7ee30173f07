"""Low-level ASGI helpers for the relay, which bypasses FastAPI."""

import asyncio
import io
import time
from collections.abc import Iterable
from dataclasses import dataclass
from types import TracebackType

from starlette.types import Message, Receive, Send

from core.errors import ApiError, RequestTimeoutError, TooLargeError, UnavailableError
from core.http.client import JSON_CONTENT_TYPE, MAX_BODY_BYTES
from core.http.connection import Header
from core.offload import run_parser
from core.protocol.json_codec import encode_json
from proxy.auth import Caller
from proxy.body_budget import MAX_EXEMPT_BYTES, BodyReservation

_DISCONNECT_WATCH_DELAY_SECONDS = 0.05
# A body that holds part of the `BodyBudget` may fall this far behind the minimum rate.
_READ_TIMEOUT_SECONDS = 30
_MIN_READ_BYTES_PER_SECOND = 8 * 1024
# Growing a buffer can copy it, so a larger body is collected in segments. `bytes.join` releases
# the GIL from this size on.
_SEGMENT_BYTES = 1024 * 1024
# Form parsers run on the event loop, and can take a microsecond per byte.
_REPLAY_CHUNK_BYTES = 8 * 1024

SHUTDOWN_ERROR = UnavailableError(
    "The server is shutting down, and the response did not finish within its drain timeout. "
    "Try again."
)


class ClientDisconnectedError(Exception):
    """The client disconnected before it had sent the whole request body."""


@dataclass(slots=True)
class RequestContext:
    """The request data that is available before the body is parsed."""

    headers: dict[bytes, bytes]
    url_task: str | None
    caller: Caller
    reservation: BodyReservation


async def read_body(
    receive: Receive,
    headers: dict[bytes, bytes],
    reservation: BodyReservation,
    max_bytes: int = MAX_BODY_BYTES,
) -> bytes:
    """Return the request body, charged to `reservation`. Raise if it exceeds `max_bytes`."""
    declared_bytes = int(headers.get(b"content-length", 0))
    segments: list[bytes] = []
    buffer, received_bytes, timeout_seconds = io.BytesIO(), 0, float(_READ_TIMEOUT_SECONDS)
    while declared_bytes <= max_bytes:
        if received_bytes > MAX_EXEMPT_BYTES:
            message, timeout_seconds = await _receive_with_timeout(receive, timeout_seconds)
        else:
            message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnectedError
        chunk: bytes = message.get("body", b"")
        received_bytes += len(chunk)
        if received_bytes > max_bytes:
            break
        if received_bytes > MAX_EXEMPT_BYTES:
            await reservation.grow_to(received_bytes, declared_bytes)
        is_complete = not message.get("more_body")
        if is_complete and len(chunk) == received_bytes:
            return chunk
        buffer.write(chunk)
        if is_complete and not segments:
            return buffer.getvalue()
        if is_complete:
            return await run_parser(received_bytes, b"".join, [*segments, buffer.getvalue()])
        if buffer.tell() >= _SEGMENT_BYTES:
            segments.append(buffer.getvalue())
            buffer = io.BytesIO()
    limit = f"{max_bytes >> 20} MiB" if max_bytes >> 20 else f"{max_bytes >> 10} KiB"
    raise TooLargeError(f"The body is over {limit}. Send it in parts.")


async def _receive_with_timeout(receive: Receive, timeout_seconds: float) -> tuple[Message, float]:
    """Return the next message and the next timeout, which each received byte extends."""
    deadline = time.monotonic() + timeout_seconds
    try:
        async with asyncio.timeout(timeout_seconds):
            message = await receive()
    except TimeoutError:
        raise RequestTimeoutError(
            f"The body stalled for {_READ_TIMEOUT_SECONDS} seconds, or arrived at under "
            f"{_MIN_READ_BYTES_PER_SECOND >> 10} KiB per second."
        ) from None
    deadline += len(message.get("body", b"")) / _MIN_READ_BYTES_PER_SECOND
    return message, min(deadline - time.monotonic(), _READ_TIMEOUT_SECONDS)


def replay_body(body: bytes, receive: Receive) -> Receive:
    """Return a `receive` callable that delivers the already consumed `body` to a framework.

    The event loop runs other tasks between the chunks.
    """
    offsets = iter(range(0, len(body) or 1, _REPLAY_CHUNK_BYTES))

    async def receive_replayed() -> Message:
        if (start := next(offsets, None)) is None:
            return await receive()
        if start:
            await asyncio.sleep(0)
        end = start + _REPLAY_CHUNK_BYTES
        return {"type": "http.request", "body": body[start:end], "more_body": end < len(body)}

    return receive_replayed


async def send_response(send: Send, status: int, headers: Iterable[Header], body: bytes) -> None:
    length_header = (b"content-length", b"%d" % len(body))
    await send(
        {"type": "http.response.start", "status": status, "headers": [*headers, length_header]}
    )
    await send({"type": "http.response.body", "body": body})


async def send_error(send: Send, error: ApiError, headers: Iterable[Header] = ()) -> None:
    error_headers = [(name.encode(), value.encode()) for name, value in error.headers.items()]
    await send_response(
        send,
        error.status,
        [JSON_CONTENT_TYPE, *error_headers, *headers],
        encode_json(error.to_json()),
    )


class CancelOnDisconnect:
    """Cancels the `with` body if the client disconnects, so that the backend stops generating."""

    def __init__(self, receive: Receive) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._receive, self._task, self._has_disconnected = receive, task, False

    def __enter__(self) -> None:
        # A timer is much cheaper than a task, and a fast response needs no disconnect watcher.
        timer = self._task.get_loop().call_later(
            _DISCONNECT_WATCH_DELAY_SECONDS, self._start_watcher
        )
        self._watcher: asyncio.TimerHandle | asyncio.Task[None] = timer

    def __exit__(
        self, error_type: object, error: BaseException | None, _: TracebackType | None
    ) -> bool:
        self._watcher.cancel()
        is_only_cancellation = self._has_disconnected and not self._task.uncancel()
        # Suppress the `CancelledError` only if nothing else has also cancelled the task.
        return is_only_cancellation and isinstance(error, asyncio.CancelledError)

    def _start_watcher(self) -> None:
        self._watcher = asyncio.create_task(self._cancel_on_disconnect())

    async def _cancel_on_disconnect(self) -> None:
        await self._receive()
        self._has_disconnected = True
        self._task.cancel()
