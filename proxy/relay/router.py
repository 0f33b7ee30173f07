"""Routes a request to a backend that serves its model, and fails over if it has not begun."""

import asyncio
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

import msgspec

from core.affinity import rank_by_affinity
from core.errors import BadGatewayError
from core.http.client import JSON_CONTENT_TYPE, HttpResponse
from core.http.connection import Header
from core.offload import run_parser
from core.protocol.json_codec import (
    BYTE_ORDER_MARK,
    DECODE_ERRORS,
    JsonFields,
    decode_field,
    decode_fields,
    encode_json,
)
from core.settings import Settings
from proxy.relay.upstream import BackendDownError, Upstream

# With these a backend refuses a request before it starts: it is full, or it lacks the model or
# the stored response.
_FAILOVER_STATUSES = (404, 429, 503)
_MODEL_LIST_TIMEOUT_SECONDS = 5
_FORM_MODEL = re.compile(rb'name="model"\r\n(?:[^\r]{1,200}\r\n)?\r\n([^\r]{1,500})\r\n')


class BackendRouter:
    def __init__(self, settings: Settings) -> None:
        self.has_several_backends = len(settings.backend_servers) > 1
        # A client's Authorization header is meant for the backend only if the proxy has no keys.
        # With several backends, it would also reach those that did not issue it.
        may_forward_client_key = not settings.auth.enabled and not self.has_several_backends
        self._backends = {
            name: Upstream(server, may_forward_client_key=may_forward_client_key)
            for name, server in settings.backend_servers.items()
        }
        self._all_backends = list(self._backends.values())

    async def select_backends(self, model: str | None, task_id: str) -> Sequence[Upstream]:
        """Return the backends to try, in order. A request without a task goes to the least busy."""
        if not self.has_several_backends:
            return self._all_backends
        if expired := [backend for backend in self._all_backends if backend.needs_refresh]:
            await asyncio.gather(*(backend.get_backend_info(can_wait=False) for backend in expired))
        if task_id:
            ranked = [self._backends[name] for name in rank_by_affinity(task_id, self._backends)]
        else:
            ranked = sorted(self._all_backends, key=lambda backend: backend.in_flight_count)
        if model and not (serving := [backend for backend in ranked if backend.lists_model(model)]):
            # The model may have just been loaded, or its backend may never have been reachable.
            for backend in ranked:
                backend.expire_info_soon()
            serving = [backend for backend in ranked if not backend.has_models] or ranked
        candidates = serving if model else ranked
        if candidates[0].is_available:
            return candidates
        return sorted(candidates, key=lambda backend: not backend.is_available)

    async def list_models(self) -> list[str]:
        infos = await asyncio.gather(
            *(backend.get_backend_info() for backend in self._all_backends)
        )
        return list(dict.fromkeys(name for info in infos for name in info.context_windows))

    async def send_to_all(self, route: str, headers: Iterable[Header]) -> HttpResponse:
        """Return the union of the backends' model lists, or the first one's error."""
        results = await asyncio.gather(
            *(_fetch_model_list(backend, route, headers) for backend in self._all_backends),
            return_exceptions=True,
        )
        models: dict[str | None, JsonFields] = {}
        for result in results:
            if isinstance(result, HttpResponse) and result.connection:
                result.connection.release()
            elif isinstance(result, HttpResponse) and result.status == 200:
                with suppress(*DECODE_ERRORS):
                    for entry in (
                        decode_field(decode_fields(result.body), "data", list[JsonFields]) or ()
                    ):
                        models.setdefault(decode_field(entry, "id", str), entry)
        if models:
            body = encode_json({"object": "list", "data": list(models.values())})
            return HttpResponse(200, [JSON_CONTENT_TYPE], body)
        if isinstance(results[0], BaseException):
            raise results[0]
        return HttpResponse(results[0].status, results[0].headers, results[0].body)

    async def is_reachable(self) -> bool:
        return await self._all_backends[0].is_reachable()

    def close(self) -> None:
        for backend in self._all_backends:
            backend.close()


async def _fetch_model_list(
    backend: Upstream, route: str, headers: Iterable[Header]
) -> HttpResponse:
    """Apply a timeout, so that one unresponsive backend does not hide the others' models."""
    try:
        async with asyncio.timeout(_MODEL_LIST_TIMEOUT_SECONDS):
            return await backend.send("GET", route, headers, b"")
    except TimeoutError:
        raise BadGatewayError(
            f"The backend did not list its models within {_MODEL_LIST_TIMEOUT_SECONDS} seconds."
        ) from None


async def send_with_failover(
    backends: Sequence[Upstream], method: str, route: str, headers: Iterable[Header], body: bytes
) -> HttpResponse:
    """Return the first response that is not a refusal. A request that may have begun is final."""
    refusal: HttpResponse | None = None
    for index, backend in enumerate(backends):
        try:
            response = await backend.send(method, route, headers, body)
        except BackendDownError:
            if index == len(backends) - 1 and refusal is None:
                raise
            continue
        if not _is_refusal(response):
            return response
        refusal = refusal if refusal and response.status == 404 else response
    if refusal is None:
        raise BadGatewayError("No backend is configured.")
    return refusal


def _is_refusal(response: HttpResponse) -> bool:
    # A model server's errors are JSON. A sidecar's 503 may follow a request that had begun.
    is_from_model_server = response.status != 503 or response.body.lstrip().startswith(b"{")
    return (
        response.status in _FAILOVER_STATUSES and is_from_model_server and not response.connection
    )


async def find_requested_model(path: str, body: bytes) -> str | None:
    """Return the model that a JSON body, a multipart form or a model's own route names."""
    if path.startswith("/v1/models/"):
        return path.removeprefix("/v1/models/")
    return await run_parser(len(body), _parse_model, body)


def _parse_model(body: bytes) -> str | None:
    try:
        return msgspec.json.decode(body.removeprefix(BYTE_ORDER_MARK), type=_ModelField).model
    except DECODE_ERRORS:
        return match[1].decode(errors="replace") if (match := _FORM_MODEL.search(body)) else None


class _ModelField(msgspec.Struct):
    model: str | None = None
