"""Relays one inference request from the client to the backend, and its response back."""

import asyncio
import logging
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from random import random
from urllib.parse import quote

from starlette.types import Receive, Scope, Send

from core import ids
from core.backend_info import is_request_rejection
from core.errors import BadGatewayError
from core.http.client import CONNECTION_ERRORS, HttpResponse
from core.http.connection import Header
from core.offload import MAX_INLINE_BYTES, run_parser, yield_gil
from core.prompt.skip_reason import SkipReason
from core.protocol.chat_request import ChatRequest
from core.protocol.json_codec import (
    BYTE_ORDER_MARK,
    DECODE_ERRORS,
    decode_field,
    encode_fields,
    encode_raw,
)
from core.protocol.json_limits import validate_json_structure
from core.protocol.responses_request import ResponsesRequest
from proxy import asgi
from proxy.metrics.request_metrics import UNTAGGED_TASK, Metrics
from proxy.relay.completion_log import CompletionLog
from proxy.relay.latency_reporter import LatencyReporter
from proxy.relay.request_limits import MAX_VALUES, decode_body, validate_large_body
from proxy.relay.response_processor import (
    ResponseProcessor,
    ResponsesApiProcessor,
    TaggedResponseProcessor,
)
from proxy.relay.router import BackendRouter, find_requested_model, send_with_failover
from proxy.relay.sse import encode_error_event, relay_event_stream
from proxy.relay.tags import extract_tags
from proxy.relay.version_cache import VersionCache
from proxy.relay.version_selector import VersionSelector

_CHAT_PATH = "/v1/chat/completions"
_RESPONSES_PATH = "/v1/responses"
# The memory of one decoded JSON value, in the unit of the `BodyBudget`, which counts one copy.
_BYTES_PER_VALUE = 100
# An allowlist, because backends also serve administrative routes under /v1.
_RELAYED_ROUTES = re.compile(
    r"POST /v1/(chat/completions|responses|completions|embeddings|rerank|score"
    r"|audio/(transcriptions|translations)|responses/resp_[\w-]+/cancel)"
    r"|GET /v1/(models(/(?!(.*/)?\.\.(/|$)).+)?|responses/resp_[\w-]+(/input_items)?)"
    r"|DELETE /v1/responses/resp_[\w-]+"
)

logger = logging.getLogger(__name__)


def is_relayed(method: str, path: str) -> bool:
    """Return whether requests for this route are forwarded to the backend."""
    return _RELAYED_ROUTES.fullmatch(f"{method} {path}") is not None


class Relay:
    """The request handler for all routes that are forwarded to the backend."""

    def __init__(
        self,
        router: BackendRouter,
        version_cache: VersionCache,
        completion_log: CompletionLog,
        metrics: Metrics,
        latency_reporter: LatencyReporter,
    ) -> None:
        self._router = router
        self._version_cache = version_cache
        self._completion_log = completion_log
        self._metrics = metrics
        self._latency_reporter = latency_reporter
        self._version_selector = VersionSelector(version_cache, metrics)
        # `TracedRelay` replaces it, so that a relay without tracing checks nothing per request.
        self._send_to_backends: Callable[..., Awaitable[HttpResponse]] = send_with_failover

    async def __call__(
        self, scope: Scope, receive: Receive, send: Send, context: asgi.RequestContext, body: bytes
    ) -> None:
        started_at = time.perf_counter()
        is_inference = scope["method"] == "POST"
        if scope["path"] not in (_CHAT_PATH, _RESPONSES_PATH):
            processor = ResponseProcessor()
        elif len(body) > MAX_INLINE_BYTES:
            processor, body = await self._prepare_large_request(scope["path"], context, body)
        else:
            validate_json_structure(body, MAX_VALUES)
            processor, body = self._prepare_request(scope["path"], context, body)
        if is_inference:
            self._latency_reporter.record_start()
        try:
            with asgi.CancelOnDisconnect(receive):
                await self._relay_response(processor, scope, body, send)
        except asyncio.CancelledError:
            # The client is still connected, so this is the end of the server's drain timeout.
            await _send_shutdown_error(processor, send)
        finally:
            processor.finish()
            if processor.stream_status and not processor.has_stream_ended:
                processor.status = processor.stream_status
            self._metrics.record_request(processor, started_at)
            if is_inference:
                self._latency_reporter.record_end(
                    processor.task, processor.status, time.perf_counter() - started_at
                )

    async def _prepare_large_request(
        self, path: str, context: asgi.RequestContext, body: bytes
    ) -> tuple[ResponseProcessor, bytes]:
        """Check `body`, reserve memory for its decoded values, and prepare it on a thread."""
        try:
            value_count = await run_parser(len(body), validate_large_body, body)
            await context.reservation.grow_to(len(body) + value_count * _BYTES_PER_VALUE)
            return await run_parser(len(body), self._prepare_request, path, context, body)
        except asyncio.CancelledError:
            raise asgi.SHUTDOWN_ERROR from None

    def _prepare_request(
        self, path: str, context: asgi.RequestContext, body: bytes
    ) -> tuple[ResponseProcessor, bytes]:
        """Return the request's response processor, and the body to send if no block is injected."""
        original_fields, is_decodable = decode_body(body)
        fields = dict(original_fields)
        tags = extract_tags(context, fields)
        if path == _RESPONSES_PATH and (
            previous_id := decode_field(fields, "previous_response_id", str)
        ):
            fields["previous_response_id"] = encode_raw(ids.restore_backend_id(previous_id))
        if fields != original_fields:
            yield_gil()
            body = encode_fields(fields)
        yield_gil()
        if tags is None:
            return ResponseProcessor(), body
        if self._version_cache.exceeds_task_limit(tags.task):
            return ResponseProcessor(tags.task, SkipReason.TOO_MANY_TASKS), body
        is_logged = (
            tags.allows_logging
            and random() < self._version_cache.get_serving_config(tags.task).log_sample_rate
        )
        completion_log = self._completion_log if is_logged else None
        try:
            if is_decodable and path == _CHAT_PATH:
                chat_request = ChatRequest.from_fields(fields)
                chat_body = body.removeprefix(BYTE_ORDER_MARK)
                return TaggedResponseProcessor(tags, chat_request, completion_log, chat_body), body
            if is_decodable:
                request = ResponsesRequest.from_responses_fields(fields)
                return ResponsesApiProcessor(tags, request, completion_log, original_fields), body
        except DECODE_ERRORS:
            pass
        return ResponseProcessor(tags.task, SkipReason.MALFORMED_REQUEST), body

    async def _relay_response(
        self, processor: ResponseProcessor, scope: Scope, body: bytes, send: Send
    ) -> None:
        """Forward the request, and send the response or a 502 error to the client."""
        try:
            response = await self._forward_request(processor, scope, body)
        except BadGatewayError as error:
            processor.status = error.status
            processor.finish()
            await asgi.send_error(send, error, processor.build_headers([]))
            return
        processor.status = response.status
        if response.connection:
            relay_body = relay_event_stream if response.is_event_stream else _relay_large_body
            try:
                await relay_body(
                    response.connection.iter_chunks(), response.headers, processor, send
                )
            finally:
                response.connection.release()
        else:
            body = response.body
            if response.status == 200:
                body = await run_parser(len(body), processor.process_body, body)
            processor.finish()
            processor.has_sent_headers = True
            await asgi.send_response(
                send, response.status, processor.build_headers(response.headers), body
            )

    async def _forward_request(
        self, processor: ResponseProcessor, scope: Scope, body: bytes
    ) -> HttpResponse:
        """Send the request with its prompt block, if one applies, and return the response.

        If the backend rejects that prompt, retry with `body`, which has no block.
        """
        router, route, model = self._router, _build_upstream_route(scope), None
        if router.has_several_backends:
            if scope["path"] == "/v1/models":
                return await router.send_to_all(route, scope["headers"])
            if isinstance(processor, TaggedResponseProcessor):
                model = processor.request.model
            else:
                model = await find_requested_model(scope["path"], body)
        task_id = "" if processor.task == UNTAGGED_TASK else processor.task
        backends = await router.select_backends(model, task_id)
        forward = partial(
            self._send_to_backends, backends, scope["method"], route, scope["headers"]
        )
        injected_body = None
        if isinstance(processor, TaggedResponseProcessor):
            if self._completion_log.has_backlog:
                await self._completion_log.apply_backpressure(len(body))
            try:
                injected_body = await self._version_selector.build_body(processor, backends[0])
            except Exception as error:
                error_type = type(error).__name__
                logger.error(
                    "Cannot inject the prompt block of task %s: %s", processor.task, error_type
                )
                processor.skip_reason = SkipReason.INTERNAL_ERROR
        processor.sent_at = time.perf_counter()
        if injected_body:
            response = await forward(injected_body)
            if response.connection or not is_request_rejection(response.status, response.body):
                return response
            processor.version, processor.skip_reason = None, SkipReason.REJECTED_BY_BACKEND
        return await forward(body)


async def _relay_large_body(
    chunks: AsyncIterator[bytes],
    headers: list[Header],
    processor: ResponseProcessor,
    send: Send,
) -> None:
    """Send a response that is too large to buffer, without processing it."""
    processor.has_sent_headers = True
    headers = processor.build_headers(headers)
    await send({"type": "http.response.start", "status": processor.status, "headers": headers})
    # If the backend fails, the server closes the connection because the response is unfinished.
    with suppress(*CONNECTION_ERRORS):
        async for chunk in chunks:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})


async def _send_shutdown_error(processor: ResponseProcessor, send: Send) -> None:
    """End the response with `SHUTDOWN_ERROR`, as an event if its stream has started."""
    if not processor.has_sent_headers:
        processor.status = asgi.SHUTDOWN_ERROR.status
        await asgi.send_error(send, asgi.SHUTDOWN_ERROR, processor.build_headers([]))
    elif processor.stream_status:
        processor.stream_status = asgi.SHUTDOWN_ERROR.status
        event = b"" if processor.has_stream_ended else encode_error_event(asgi.SHUTDOWN_ERROR)
        await send({"type": "http.response.body", "body": event})


def _build_upstream_route(scope: Scope) -> str:
    """Return the path and query relative to the backend's base URL, with backend ids restored."""
    path, query = scope["path"].removeprefix("/v1"), scope["query_string"].decode("latin-1")
    if scope["path"] not in (_CHAT_PATH, _RESPONSES_PATH):
        backend_path = ids.restore_backend_id(path)
        # The id is client input, so decoding it must not allow path traversal to another route.
        is_same_route = backend_path.count("/") == path.count("/") and ".." not in backend_path
        path = quote(backend_path if is_same_route else path, safe="/:")
    return f"{path}?{query}" if query else path
