"""Uvicorn's HTTP protocol, with one write for a small response, and errors in OpenAI's format."""

import asyncio
import sys
from http import HTTPStatus
from typing import Any, cast

from uvicorn.protocols.http.zttp_impl import ZttpProtocol

from core.errors import HeadersTooLargeError, InvalidRequestError
from core.protocol.json_codec import encode_json

# zttp has one message for all of its limits, which are not configurable.
_SIZE_ERROR_TEXT = "size limit"
_SIZE_ERROR = HeadersTooLargeError(
    "The request is over a limit on its head: 100 headers, 16 kB for the URL or one header, "
    "and 64 kB in total."
)
_RESPONSE_TEMPLATE = (
    b"HTTP/1.1 %d %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n"
    b"connection: close\r\n\r\n%b"
)


class _CoalescingTransport:
    """Sends a response's head together with its body, which saves a system call and a packet."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head = transport, b""
        self._call_soon = asyncio.get_running_loop().call_soon
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if head := self._head:
            self._head = b""
            self._transport.writelines((head, data))
        elif data.startswith(b"HTTP/1.1 200"):
            self._head = data
            self._call_soon(self._flush_head)
        elif data:
            self._transport.write(data)

    def close(self) -> None:
        self._flush_head()
        self._transport.close()

    def _flush_head(self) -> None:
        if self._head and not self.is_closing():
            self.write(b"")


class HttpProtocol(ZttpProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.transport = cast(asyncio.Transport, _CoalescingTransport(transport))

    def send_400_response(self, msg: str) -> None:
        # Uvicorn calls this while it handles the parser's exception, except for a non-ASCII URL.
        cause = str(sys.exception() or "the URL is not ASCII")
        error = (
            _SIZE_ERROR
            if _SIZE_ERROR_TEXT in cause
            else InvalidRequestError(f"The request is not valid HTTP: {cause}.")
        )
        if not (self.cycle and self.cycle.response_started and not self.cycle.response_complete):
            body, phrase = encode_json(error.to_json()), HTTPStatus(error.status).phrase.encode()
            self.transport.write(_RESPONSE_TEMPLATE % (error.status, phrase, len(body), body))
        self.transport.close()
