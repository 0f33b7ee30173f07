"""Sends requests to one model server."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import quote, urlsplit

import zttp

from core.http.connection import Connection, Header
from core.http.connection_pool import ConnectionPool

CONNECTION_ERRORS = (OSError, zttp.ProtocolError)
JSON_CONTENT_TYPE: Header = (b"content-type", b"application/json")
MAX_BODY_BYTES = 64 * 1024 * 1024
# It is short, because a client's request may be waiting for the result.
_FETCH_TIMEOUT_SECONDS = 5


class ConnectError(ConnectionError):
    """No connection was opened, so the server has not received the request."""


@dataclass(slots=True)
class HttpResponse:
    status: int
    headers: list[Header]
    """With names in lower case."""
    body: bytes = b""
    connection: Connection | None = None
    """The open connection of an event stream or of a body over `MAX_BODY_BYTES`, instead of `body`.

    The reader must release it.
    """
    is_event_stream: bool = False


class HttpClient:
    def __init__(self, url: str, api_key: str, proxy_url: str | None = None) -> None:
        url_parts = urlsplit(url)
        self.base_path = quote(url_parts.path, safe="/%:")
        self._connection_pool = ConnectionPool(url, proxy_url)
        self._connecting_count = 0
        self._default_headers = [
            (b"host", url_parts.netloc.encode()),
            (b"accept-encoding", b"identity"),
        ]
        if api_key:
            self._default_headers.append((b"authorization", b"Bearer " + api_key.encode()))

    @property
    def in_flight_count(self) -> int:
        """The requests that are waiting for a connection or a response, or are still streaming."""
        return self._connecting_count + len(self._connection_pool.in_use)

    async def send(
        self, method: str, target: str, headers: Iterable[Header], body: bytes
    ) -> HttpResponse:
        """Return the response, or raise one of `CONNECTION_ERRORS`. Cancelling aborts the call."""
        headers = [*self._default_headers, *headers, (b"content-length", b"%d" % len(body))]
        self._connecting_count += 1
        try:
            connection = await self._connection_pool.acquire()
        except OSError as error:
            raise ConnectError from error
        finally:
            self._connecting_count -= 1
        is_streaming = False
        try:
            await connection.send_request(method.encode(), target.encode("latin-1"), headers, body)
            is_event_stream = connection.status == 200 and connection.is_event_stream
            content = None if is_event_stream else await connection.read_body(MAX_BODY_BYTES)
            if content is not None:
                return HttpResponse(connection.status, connection.headers, content)
            is_streaming = True
            return HttpResponse(
                connection.status, connection.headers, b"", connection, is_event_stream
            )
        finally:
            if not is_streaming:
                connection.release()

    async def fetch(self, url: str, body: bytes | None) -> bytes | None:
        """Send a GET, or a POST of `body`. Return the body of a 200 response, or else None."""
        method, target = "POST" if body else "GET", quote(urlsplit(url).path, safe="/%:")
        try:
            async with asyncio.timeout(_FETCH_TIMEOUT_SECONDS):
                response = await self.send(method, target, [JSON_CONTENT_TYPE], body or b"")
        except CONNECTION_ERRORS:
            return None
        if response.connection:
            response.connection.release()
        return response.body if response.status == 200 else None

    def close(self) -> None:
        self._connection_pool.close()


def describe_connection_error(error: BaseException) -> str:
    """Return the type of the underlying error. Its message could quote a response."""
    return type(error.__cause__ if isinstance(error, ConnectError) else error).__name__
