"""Sends one call to a model server, and classifies its response."""

import asyncio
import time
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import msgspec

from core.backend_info import is_request_rejection
from core.errors import BackendError, CallTimeoutError
from core.http.client import (
    CONNECTION_ERRORS,
    JSON_CONTENT_TYPE,
    HttpClient,
    HttpResponse,
    describe_connection_error,
)
from core.protocol.chat_response import ChatResponse
from core.protocol.json_codec import DECODE_ERRORS
from core.redactable_text import RedactableText, UntrustedText
from core.settings import EndpointSettings

# The priority is a header, so that the body stays identical to the relay's.
_HEADERS = (JSON_CONTENT_TYPE, (b"x-vllm-priority", b"100"))
_MAX_ERROR_CHARACTERS = 200
# Anthropic-compatible gateways answer 529 when they are overloaded.
_OVERLOAD_STATUSES = (429, 503, 529)


@dataclass(frozen=True)
class RequestRejection:
    """The server rejected this request, though it may accept others."""

    status: int
    message: RedactableText


class TransientBackendError(BackendError):
    pass


class OverloadError(TransientBackendError):
    """The server is at a rate limit, or its queue is full."""

    def __init__(self, message: RedactableText, retry_after_seconds: float | None) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds


class _ErrorDetails(msgspec.Struct):
    message: object = ""
    code: object = None


class _ErrorBody(_ErrorDetails):
    error: _ErrorDetails | str = ""
    detail: object = ""


class ChatTransport:
    def __init__(
        self, name: str, server: EndpointSettings, timeout_seconds: float, *, is_backend: bool
    ) -> None:
        """Like the relay, it reaches the backend directly. Other servers obey `HTTPS_PROXY`."""
        self.description = f"The {name} at {server.url}"
        self.http = HttpClient(
            server.url, server.api_key, None if is_backend else _find_proxy_url(server.url)
        )
        self._name, self._api_key, self._timeout_seconds = name, server.api_key, timeout_seconds

    async def post_completion(self, body: bytes) -> bytes | RequestRejection:
        """Return the body of a 200 response. Raise `BackendError` unless only `body` is wrong."""
        target = f"{self.http.base_path}/chat/completions"
        try:
            async with asyncio.timeout(self._timeout_seconds):
                response = await self.http.send("POST", target, _HEADERS, body)
        except CONNECTION_ERRORS as error:
            is_timeout = isinstance(error, TimeoutError)
            raise (CallTimeoutError if is_timeout else TransientBackendError)(
                f"{self.description} did not answer ({describe_connection_error(error)})."
            ) from None
        if response.connection:
            response.connection.release()
        return response.body if response.status == 200 else self._handle_error(response)

    def parse_response(self, content: bytes) -> ChatResponse:
        response = ChatResponse()
        try:
            response.add_chunk(content)
        except DECODE_ERRORS:
            response.has_error = True
        if not response.is_complete:
            raise TransientBackendError(
                f"The {self._name} returned HTTP 200, but with no chat completion."
            )
        return response

    def _handle_error(self, response: HttpResponse) -> RequestRejection:
        status, details = response.status, _parse_error_details(response.body)
        text = str(details.message or "no reason given")
        if self._api_key:
            text = text.replace(self._api_key, "[key]")
        message = RedactableText(
            f"The {self._name} returned HTTP {status}: ",
            UntrustedText(text[:_MAX_ERROR_CHARACTERS]),
        )
        if is_request_rejection(status, response.body):
            return RequestRejection(status, message)
        if details.code == "insufficient_quota":
            raise BackendError(message)
        if status in _OVERLOAD_STATUSES:
            raise OverloadError(message, _parse_retry_after(dict(response.headers)))
        raise (TransientBackendError if status >= 500 or status == 408 else BackendError)(message)


def _find_proxy_url(url: str) -> str | None:
    url_parts = urlsplit(url)
    if url_parts.scheme != "https" or proxy_bypass(url_parts.netloc):
        return None
    return getproxies().get("https")


def _parse_error_details(content: bytes) -> _ErrorDetails:
    try:
        body = msgspec.json.decode(content, type=_ErrorBody)
    except DECODE_ERRORS:
        return _ErrorDetails()
    if isinstance(body.error, _ErrorDetails):
        return body.error
    return _ErrorDetails(body.error or body.message or body.detail, body.code)


def _parse_retry_after(headers: dict[bytes, bytes]) -> float | None:
    """Return the delay in seconds, from a number or an HTTP date."""
    milliseconds = headers.get(b"retry-after-ms", b"")
    value = (milliseconds or headers.get(b"retry-after", b"")).decode("latin-1").strip()
    if value.replace(".", "", 1).isdecimal():
        return float(value) / (1000 if milliseconds else 1)
    try:
        return max(parsedate_to_datetime(value).timestamp() - time.time(), 0)
    except ValueError:
        return None
