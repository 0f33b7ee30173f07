"""The relay's HTTP client for one backend."""

import asyncio
import math
import time
from collections.abc import Iterable

import zttp

from core.backend_info import BackendInfo, fetch_backend_info
from core.errors import BadGatewayError
from core.http.client import (
    CONNECTION_ERRORS,
    ConnectError,
    HttpClient,
    HttpResponse,
    describe_connection_error,
)
from core.http.connection import Header
from core.settings import NamedBackendSettings
from proxy.relay.tags import TAG_HEADERS

_BACKEND_INFO_TTL_SECONDS = 60
_BACKEND_INFO_RETRY_SECONDS = 5
_HOP_BY_HOP_HEADERS = {
    *(b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"),
    *(b"proxy-authenticate", b"proxy-authorization", b"content-length", b"http2-settings"),
}
_EXCLUDED_REQUEST_HEADERS = {
    b"host",
    b"expect",
    b"accept-encoding",
    b"cookie",
    *TAG_HEADERS,
    *_HOP_BY_HOP_HEADERS,
}
_EXCLUDED_RESPONSE_HEADERS = {b"date", b"server", *_HOP_BY_HOP_HEADERS}


class BackendDownError(BadGatewayError):
    """No connection was opened, so another backend may get the request."""


class Upstream:
    def __init__(self, server: NamedBackendSettings, *, may_forward_client_key: bool) -> None:
        self._url, api_key = server.url, server.api_key
        self._max_requests = server.max_requests or math.inf
        self._refreshed_at = 0.0
        self._is_starting, self._is_down = True, False
        self._http = HttpClient(self._url, api_key)
        self._excluded_headers = (
            _EXCLUDED_REQUEST_HEADERS
            if may_forward_client_key and not api_key
            else _EXCLUDED_REQUEST_HEADERS | {b"authorization"}
        )
        self._backend_info = BackendInfo(self._url, {})
        self._backend_info_expires_at = 0.0
        self._refresh_task: asyncio.Task[None] | None = None

    @property
    def in_flight_count(self) -> int:
        return self._http.in_flight_count

    @property
    def is_available(self) -> bool:
        """Whether it is below `max_requests`, and has responded since a connection last failed.

        The background refresh detects its recovery, so no request waits for a connect timeout.
        """
        return not self._is_down and self._http.in_flight_count < self._max_requests

    @property
    def has_models(self) -> bool:
        return bool(self._backend_info.context_windows)

    @property
    def needs_refresh(self) -> bool:
        return self._is_starting or time.monotonic() > self._backend_info_expires_at

    def lists_model(self, model: str) -> bool:
        return self._backend_info.lists_model(model)

    def expire_info_soon(self) -> None:
        earliest = self._refreshed_at + _BACKEND_INFO_RETRY_SECONDS
        self._backend_info_expires_at = min(self._backend_info_expires_at, earliest)

    async def send(
        self, method: str, route: str, headers: Iterable[Header], body: bytes
    ) -> HttpResponse:
        """Forward a client's request. Raise `BadGatewayError` on a network or protocol error."""
        forwarded_headers = [
            header for header in headers if header[0] not in self._excluded_headers
        ]
        try:
            response = await self._http.send(
                method, self._http.base_path + route, forwarded_headers, body
            )
        except zttp.RemoteProtocolError as error:
            raise BadGatewayError(f"The backend's response is not valid HTTP: {error}.") from None
        except CONNECTION_ERRORS as error:
            if is_down := isinstance(error, ConnectError):
                self._is_down = True
                self.expire_info_soon()
            raise (BackendDownError if is_down else BadGatewayError)(
                f"The backend did not answer ({describe_connection_error(error)}). "
                "Check that it is running."
            ) from None
        self._is_down = False
        response.headers = _filter_response_headers(response.headers)
        return response

    async def fetch(self, url: str, body: bytes | None) -> bytes | None:
        return await self._http.fetch(url, body)

    async def is_reachable(self) -> bool:
        return await fetch_backend_info(self._url, self.fetch) is not None

    async def get_backend_info(self, *, can_wait: bool = True) -> BackendInfo:
        """Return the cached backend info, and refresh it in the background if it has expired.

        Callers wait for the refresh only while no model's context window is known. Without
        `can_wait` they wait only for the first, so that a dead backend does not delay the others.
        """
        if time.monotonic() > self._backend_info_expires_at:
            self._refreshed_at = time.monotonic()
            self._backend_info_expires_at = self._refreshed_at + _BACKEND_INFO_TTL_SECONDS
            self._refresh_task = asyncio.create_task(self._refresh_backend_info())
        if self._refresh_task and not self.has_models and (can_wait or self._is_starting):
            await asyncio.shield(self._refresh_task)
        return self._backend_info

    async def _refresh_backend_info(self) -> None:
        if backend_info := await fetch_backend_info(self._url, self.fetch):
            self._backend_info = backend_info
        else:
            self._backend_info_expires_at = time.monotonic() + _BACKEND_INFO_RETRY_SECONDS
        # A backend that never lists its models can show its recovery only on a client's request.
        self._is_down = self.has_models and not backend_info
        self._is_starting = False

    def close(self) -> None:
        self._http.close()


def _filter_response_headers(headers: Iterable[Header]) -> list[Header]:
    # Drop the backend's CORS headers: its cross-origin policy does not apply to the proxy.
    return [
        header
        for header in headers
        if header[0] not in _EXCLUDED_RESPONSE_HEADERS
        and not header[0].startswith(b"access-control-")
    ]
