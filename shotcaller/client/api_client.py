"""An HTTP client for the management API."""

import os
import ssl
from collections.abc import Iterator
from typing import Any, Self

import httpx

from core.errors import CommandRejectedError, ServerUnreachableError
from core.ids import validate_task_id

Json = Any
UNFINISHED_STATUSES = ("queued", "running")
_PAGE_SIZE = 1000


class ApiClient:
    def __init__(self, http: httpx.Client) -> None:
        self._http = http

    @classmethod
    def from_url(cls, url: str) -> Self:
        """Return a client for `url`, with the admin key from the environment if it is set."""
        admin_key = os.environ.get("SHOTCALLER_AUTH__ADMIN_KEY")
        headers = {"authorization": f"Bearer {admin_key}"} if admin_key else {}
        base_url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        return cls(
            httpx.Client(
                base_url=base_url,
                headers=headers,
                timeout=600,
                trust_env=False,
                # The system's trust store, which the relay and the worker use too.
                verify=ssl.create_default_context() if base_url.startswith("https:") else False,
            )
        )

    def request(self, method: str, path: str, **request_options: Any) -> Json:
        """Send a request and return its JSON body.

        Raises `ServerUnreachableError` if no Shotcaller server responds, and `CommandRejectedError`
        if it responds with an error.
        """
        try:
            response = self._http.request(method, path, **request_options)
        except httpx.TransportError as error:
            raise ServerUnreachableError(
                f"No server responded at {self._http.base_url} ({type(error).__name__}). "
                "Start one with `shotcaller serve`, or set --url."
            ) from None
        try:
            body = response.json()
            error_message = None if response.is_success else body["error"]["message"]
        except (ValueError, LookupError, TypeError):
            raise ServerUnreachableError(
                f"The server at {self._http.base_url} is not Shotcaller ({response.status_code})."
            ) from None
        if response.status_code == 401:
            raise CommandRejectedError(
                "The server requires its admin key. Set SHOTCALLER_AUTH__ADMIN_KEY."
            )
        if error_message:
            raise CommandRejectedError(error_message)
        return body

    def iter_items(self, path: str, cursor_field: str = "id") -> Iterator[Json]:
        """Yield every item of the paginated list at `path`."""
        cursor: dict[str, Any] = {}
        while True:
            page = self.request("GET", path, params={"limit": _PAGE_SIZE, **cursor})
            yield from page["data"]
            if not page["has_more"]:
                return
            cursor = {"after": page["data"][-1][cursor_field]}


def build_task_path(task: str) -> str:
    return f"/v1/tasks/{validate_task_id(task)}"
