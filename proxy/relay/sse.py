"""Relays server-sent events as they arrive, without splitting an event."""

from collections.abc import AsyncIterator

from starlette.types import Send

from core.errors import ApiError, BadGatewayError
from core.http.client import CONNECTION_ERRORS, MAX_BODY_BYTES
from core.http.connection import Header
from core.protocol.json_codec import encode_json
from proxy.relay.response_processor import CLIENT_CLOSED_STATUS, ResponseProcessor

_INCOMPLETE_STREAM_ERROR = BadGatewayError(
    "The backend's stream broke off before the response was complete. Try again."
)
_EVENT_DELIMITERS = (b"\n\n", b"\n\r\n", b"\r\r")


async def relay_event_stream(
    chunks: AsyncIterator[bytes], headers: list[Header], processor: ResponseProcessor, send: Send
) -> None:
    """Send `chunks` to the client, ending with an error event if the stream is incomplete."""
    buffer = bytearray()
    processor.stream_status = CLIENT_CLOSED_STATUS

    async def send_chunk(body: bytes, *, more_body: bool) -> None:
        if not processor.has_sent_headers:
            processor.has_sent_headers = True
            response_headers = processor.build_headers(headers)
            await send({"type": "http.response.start", "status": 200, "headers": response_headers})
        # `send` blocks on a slow client, which applies backpressure to the backend.
        await send({"type": "http.response.body", "body": body, "more_body": more_body})

    try:
        if processor.can_send_headers_early:
            await send_chunk(b"", more_body=True)
        async for chunk in chunks:
            buffer += chunk
            if end_index := _find_last_event_end(buffer, search_start=len(buffer) - len(chunk)):
                complete_events = bytes(buffer[:end_index])
                del buffer[:end_index]
                await send_chunk(processor.process_events(complete_events), more_body=True)
            elif len(buffer) > MAX_BODY_BYTES:
                raise ConnectionAbortedError
        # The last event may have no delimiter.
        final_chunk = processor.process_events(bytes(buffer), may_be_truncated=True)
        is_incomplete = processor.is_stream_incomplete
    except CONNECTION_ERRORS:
        final_chunk, is_incomplete = b"", not processor.has_stream_ended
    processor.stream_status = _INCOMPLETE_STREAM_ERROR.status if is_incomplete else 200
    processor.finish()
    if is_incomplete:
        final_chunk = encode_error_event(_INCOMPLETE_STREAM_ERROR)
    await send_chunk(final_chunk, more_body=False)


def encode_error_event(error: ApiError) -> bytes:
    """Return `error` as an event. The OpenAI SDK treats a stream that just stops as complete."""
    return b"data: %b\n\n" % encode_json(error.to_json())


def _find_last_event_end(buffer: bytearray, search_start: int) -> int:
    """Return the index after the last event delimiter in `buffer`, or 0 if there is none.

    The search begins 2 bytes before `search_start`, because a delimiter can span two chunks.
    """
    end_index = 0
    for delimiter in _EVENT_DELIMITERS:
        if (index := buffer.rfind(delimiter, max(search_start, end_index, 2) - 2)) >= 0:
            end_index = index + len(delimiter)
    return end_index
