"""A keep-alive HTTP/1.1 connection to a server.

zttp implements the protocol, and asyncio handles DNS and TLS. A general-purpose HTTP client costs
more CPU time per request than the rest of the relay combined.
"""

import asyncio
import time
import zlib
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import cast

import zttp

Header = tuple[bytes, bytes]

_COMPRESSED_ENCODINGS = (b"gzip", b"x-gzip", b"deflate")
_AUTODETECT_HEADER_WBITS = zlib.MAX_WBITS | 32
# Above this size, reading pauses, so that a slow consumer applies backpressure to the server.
_MAX_BUFFERED_BYTES = 64 * 1024
# A larger request body is written in chunks of this size, because zttp copies what it sends.
_WRITE_CHUNK_BYTES = 256 * 1024


class Connection(asyncio.Protocol):
    """A connection that carries one request at a time. Call `release` after each request."""

    def __init__(self, idle_since: dict["Connection", float], in_use: set["Connection"]) -> None:
        self._in_use = in_use
        self._idle_since, self._http = idle_since, zttp.Connection(zttp.CLIENT)
        self._body_chunks: list[bytes] = []
        self._buffered_bytes = 0
        self._is_response_complete = True
        self._data_waiter: asyncio.Future[None] | None = None
        self._protocol_error: zttp.ProtocolError | None = None
        self._sent_large_body = self._is_writing_paused = False
        self._decompressor: zlib._Decompress | None = None
        self.status = 0
        self.headers: list[Header] = []
        self.is_event_stream = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if set_read_buffer_limits := getattr(transport, "set_read_buffer_limits", None):
            # When the server closes, the TLS layer discards the data that it has buffered for a
            # paused reader, so keep that buffer empty.
            set_read_buffer_limits(high=1, low=0)

    def data_received(self, data: bytes) -> None:
        try:
            if self._is_response_complete:
                raise zttp.RemoteProtocolError("Received data with no request pending.")
            self._handle_events(self._http.receive_event(data))
        except zlib.error:
            self._protocol_error = zttp.RemoteProtocolError("invalid compressed body")
            self.transport.abort()
        except zttp.ProtocolError as error:
            self._protocol_error = error if data else None
            self.transport.abort()
        self._buffered_bytes += len(data)
        if self._buffered_bytes > _MAX_BUFFERED_BYTES and not self._is_response_complete:
            self.transport.pause_reading()
        self._wake_reader()

    def eof_received(self) -> None:
        self.data_received(b"")

    def pause_writing(self) -> None:
        self._is_writing_paused = True

    def resume_writing(self) -> None:
        self._is_writing_paused = False
        self._wake_reader()

    def connection_lost(self, _error: Exception | None) -> None:
        self._idle_since.pop(self, None)
        self._wake_reader()

    async def send_request(
        self, method: bytes, target: bytes, headers: list[Header], body: bytes
    ) -> None:
        """Send a request, and return when the response's `status` and `headers` are set."""
        self.status, self._is_response_complete, self._buffered_bytes = 0, False, 0
        self._in_use.add(self)
        self._http.send_request(method, target, b"1.1", headers)
        self._sent_large_body = len(body) > _WRITE_CHUNK_BYTES
        if self._sent_large_body:
            await self._send_large_body(body)
        else:
            if body:
                self._http.send_data(body)
            self._http.end_message()
            self.transport.write(self._http.data_to_send())
        while not self.status:
            await self._wait_for_data()

    async def _send_large_body(self, body: bytes) -> None:
        """Write `body` as fast as the server reads it, and stop if the server has responded."""
        for start in range(0, len(body), _WRITE_CHUNK_BYTES):
            # Writing never pauses if the server reads fast enough.
            await asyncio.sleep(0)
            while (
                self._is_writing_paused or self.transport.is_closing()
            ) and not self._is_response_complete:
                await self._wait_for_data()
            if self._is_response_complete:
                self.transport.abort()
                return
            self._http.send_data(body[start : start + _WRITE_CHUNK_BYTES])
            self.transport.write(self._http.data_to_send())
        self._http.end_message()

    async def read_body(self, max_bytes: int) -> bytes | None:
        """Return the body, or None if it exceeds `max_bytes` and must be read by `iter_chunks`."""
        byte_count = chunk_count = 0
        while not self._is_response_complete:
            byte_count += sum(map(len, self._body_chunks[chunk_count:]))
            chunk_count = len(self._body_chunks)
            if byte_count > max_bytes:
                return None
            await self._wait_for_data()
        return self._drain_body_chunks()

    async def iter_chunks(self) -> AsyncIterator[bytes]:
        """Yield the response body. Each chunk is all the data received since the previous one."""
        while self._body_chunks or not self._is_response_complete:
            if self._body_chunks:
                yield self._drain_body_chunks()
            else:
                await self._wait_for_data()

    def release(self) -> None:
        """Return the connection to the pool if it is reusable, and otherwise abort it."""
        self._in_use.discard(self)
        transport = self.transport
        is_unusable = (
            transport.is_closing() or transport.get_write_buffer_size() or self._body_chunks
        )
        if self._is_response_complete and not is_unusable and not self._http.should_close():
            self._http.start_next_cycle()
            # An unsolicited response must not be delivered to the next request.
            with suppress(zttp.ProtocolError):
                if self._http.next_event() is zttp.NEED_DATA:
                    if self._sent_large_body:
                        # Replace the parser, whose buffer would stay as large as a chunk.
                        self._http = zttp.Connection(zttp.CLIENT)
                    self._idle_since[self] = time.monotonic()
                    return
        # Aborting also stops the backend from generating for a disconnected client.
        transport.abort()

    def _handle_events(self, event: zttp.Event) -> None:
        """Process `event` and all further events that the parser has ready."""
        while True:
            if type(event) is zttp.Data:
                decompressor = self._decompressor
                if data := decompressor.decompress(event.data) if decompressor else event.data:
                    self._body_chunks.append(data)
            elif type(event) is zttp.Response:
                if event.status_code >= 200:
                    self._start_response(event)
            else:
                self._is_response_complete = type(event) is zttp.EndOfMessage
                return
            event = self._http.next_event()

    def _start_response(self, response: zttp.Response) -> None:
        self.status = response.status_code
        self.headers = [(name.lower(), value) for name, value in response.headers]
        values, self._decompressor = dict(self.headers), None
        self.is_event_stream = b"text/event-stream" in values.get(b"content-type", b"").lower()
        # Some gateways compress although the request accepts only `identity`.
        if values.get(b"content-encoding", b"").lower() in _COMPRESSED_ENCODINGS:
            self._decompressor = zlib.decompressobj(_AUTODETECT_HEADER_WBITS)
            self.headers = [header for header in self.headers if header[0] != b"content-encoding"]

    def _drain_body_chunks(self) -> bytes:
        chunks, self._body_chunks = self._body_chunks, []
        return b"".join(chunks)

    def _wait_for_data(self) -> asyncio.Future[None]:
        """Resume reading, and return a future that resolves on new data or a disconnect."""
        if self.transport.is_closing():
            raise self._protocol_error or ConnectionResetError
        self._buffered_bytes = 0
        self.transport.resume_reading()
        self._data_waiter = asyncio.get_running_loop().create_future()
        return self._data_waiter

    def _wake_reader(self) -> None:
        if self._data_waiter and not self._data_waiter.done():
            self._data_waiter.set_result(None)
