"""Lets pages from the origins in `server.cors_origins` call the relay and the API."""

from collections.abc import Sequence

from starlette.types import Message, Scope, Send

from core.errors import ForbiddenError
from proxy import asgi

_PREFLIGHT_MAX_AGE_SECONDS = 600
_EXPOSED_HEADERS = (
    b"x-request-id, x-shotcaller-version, x-shotcaller-reason, retry-after, x-should-retry"
)
_CROSS_ORIGIN_REQUEST_HEADERS = (b"origin", b"sec-fetch-site")


def is_preflight(scope: Scope) -> bool:
    is_options_request: bool = scope["method"] == "OPTIONS"
    return is_options_request and b"access-control-request-method" in dict(scope["headers"])


class CorsPolicy:
    """Never allows credentials, so a page must send a key and cannot use a console session."""

    def __init__(self, origins: Sequence[str]) -> None:
        self._origins = {origin.encode() for origin in origins}

    async def respond_to_preflight(self, scope: Scope, send: Send) -> None:
        """Allow the request, or raise `ForbiddenError`. A preflight has no key."""
        headers = dict(scope["headers"])
        origin = headers.get(b"origin", b"")
        if not self._is_allowed(origin):
            raise ForbiddenError(
                f"The origin {origin.decode('latin-1')!r} may not call this server. Add it to the "
                "setting server.cors_origins (SHOTCALLER_SERVER__CORS_ORIGINS)."
            )
        response_headers = [
            (b"access-control-allow-origin", origin),
            (b"access-control-allow-methods", b"GET, POST, PUT, PATCH, DELETE"),
            # OpenAI's SDKs send headers that differ between their releases.
            (b"access-control-allow-headers", headers.get(b"access-control-request-headers", b"")),
            (b"access-control-max-age", b"%d" % _PREFLIGHT_MAX_AGE_SECONDS),
            (b"vary", b"Origin, Access-Control-Request-Headers"),
        ]
        await asgi.send_response(send, 200, response_headers, b"")

    def admit_request(self, scope: Scope, send: Send) -> Send:
        """Return `send` with the response headers for the request's origin.

        An allowed origin is removed from `scope`, so that neither the same-origin check of a server
        without keys nor the backend's own policy rejects the request.
        """
        origin = dict(scope["headers"]).get(b"origin", b"")
        added_headers = [(b"vary", b"Origin")]
        if self._is_allowed(origin):
            added_headers += [
                (b"access-control-allow-origin", origin),
                (b"access-control-expose-headers", _EXPOSED_HEADERS),
            ]
            scope["headers"] = [
                header
                for header in scope["headers"]
                if header[0] not in _CROSS_ORIGIN_REQUEST_HEADERS
            ]

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *added_headers]
            await send(message)

        return send_with_headers

    def _is_allowed(self, origin: bytes) -> bool:
        return bool(origin) and (origin in self._origins or b"*" in self._origins)
