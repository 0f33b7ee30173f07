"""Records a span for each request to the relay or the API, and one for each call to a backend.

Bodies, URLs and exception messages can contain a user's text, so a span has none of them. It has
the route's template, and the type of an exception.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from http import HTTPMethod
from typing import Any

from opentelemetry import propagate, trace
from opentelemetry.context import Context, attach, detach
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from core.http.client import HttpResponse
from core.http.connection import Header
from proxy.api.health import METRICS_PATH, PROBE_PATHS
from proxy.console.app import is_console_path
from proxy.relay.handler import Relay, is_relayed
from proxy.relay.response_processor import ResponseProcessor, TaggedResponseProcessor
from proxy.relay.router import send_with_failover
from proxy.relay.upstream import Upstream

_MAX_MODEL_NAME_CHARACTERS = 200
_RESPONSE_ID_SEGMENT = re.compile(r"(?<=^/v1/responses/)[^/]+")
_MODEL_SEGMENT = re.compile(r"(?<=^/v1/models/).+")

# A backend's span outlives the call that starts it, because a stream is read afterwards.
_backend_span_stack: ContextVar[ExitStack] = ContextVar("backend_span_stack")


def trace_requests(app: ASGIApp, tracer: Tracer) -> ASGIApp:
    """Return `app` with a server span around each request, in the caller's trace."""

    async def call_with_span(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in (*PROBE_PATHS, METRICS_PATH) or is_console_path(scope["path"]):
            await app(scope, receive, send)
            return

        async def send_and_record(message: Message) -> None:
            if message["type"] == "http.response.start":
                _record_status(span, message["status"], min_error_status=500)
            await send(message)

        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "_OTHER"
        carrier = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]
        }
        context_token = attach(propagate.extract(carrier, Context()))
        with _open_span(tracer, method, SpanKind.SERVER) as span:
            span.set_attribute("http.request.method", method)
            try:
                await app(scope, receive, send_and_record)
            finally:
                if route := _get_route_template(scope):
                    span.update_name(f"{method} {route}")
                    span.set_attribute("http.route", route)
        detach(context_token)

    return call_with_span


class TracedRelay(Relay):
    """A `Relay` that describes the request on the server span, and traces the backend's call."""

    def __init__(self, tracer: Tracer, *relay_arguments: Any) -> None:
        super().__init__(*relay_arguments)
        self._tracer = tracer
        self._send_to_backends = self._send_with_span

    async def _relay_response(
        self, processor: ResponseProcessor, scope: Scope, body: bytes, send: Send
    ) -> None:
        server_span = trace.get_current_span()
        try:
            with ExitStack() as stack:
                _backend_span_stack.set(stack)
                await super()._relay_response(processor, scope, body, send)
        finally:
            if server_span.is_recording():
                _record_result(server_span, processor)

    async def _send_with_span(
        self,
        backends: Sequence[Upstream],
        method: str,
        route: str,
        headers: Iterable[Header],
        body: bytes,
    ) -> HttpResponse:
        with ExitStack() as stack:
            span = stack.enter_context(
                _open_span(self._tracer, f"{method} backend", SpanKind.CLIENT)
            )
            span.set_attribute("http.request.method", method)
            response = await send_with_failover(
                backends, method, route, _inject_trace_context(headers), body
            )
            _record_status(span, response.status, min_error_status=400)
            if response.connection:
                _backend_span_stack.get().push(stack.pop_all())
            return response


@contextmanager
def _open_span(tracer: Tracer, name: str, span_kind: SpanKind) -> Iterator[Span]:
    with tracer.start_as_current_span(
        name, kind=span_kind, record_exception=False, set_status_on_exception=False
    ) as span:
        try:
            yield span
        except Exception as error:
            _record_error(span, type(error).__name__)
            raise


def _inject_trace_context(headers: Iterable[Header]) -> list[Header]:
    """Return `headers` with the current span in place of the caller's."""
    carrier: dict[str, str] = {}
    propagate.inject(carrier)
    injected = {name.lower().encode(): value.encode() for name, value in carrier.items()}
    return [*(header for header in headers if header[0] not in injected), *injected.items()]


def _get_route_template(scope: Scope) -> str | None:
    """Return the route without its parameters, once the request has been dispatched."""
    if is_relayed(scope["method"], scope["path"]):
        path = _RESPONSE_ID_SEGMENT.sub("{response_id}", scope["path"])
        return _MODEL_SEGMENT.sub("{model}", path)
    return getattr(scope.get("route"), "path_format", None)


def _record_status(span: Span, status: int, min_error_status: int) -> None:
    span.set_attribute("http.response.status_code", status)
    if status >= min_error_status:
        _record_error(span, str(status))


def _record_error(span: Span, error_type: str) -> None:
    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR)


def _record_result(span: Span, processor: ResponseProcessor) -> None:
    attributes: dict[str, str | int | None] = {
        "shotcaller.task": processor.task or None,
        "shotcaller.version": processor.version,
        "shotcaller.reason": processor.skip_reason and processor.skip_reason.value,
    }
    # The model of a request that the backend rejected can be any text.
    if isinstance(processor, TaggedResponseProcessor) and processor.status == 200:
        attributes["gen_ai.request.model"] = processor.request.model[:_MAX_MODEL_NAME_CHARACTERS]
        attributes["gen_ai.response.id"] = processor.public_id
        if usage := processor.response.usage:
            attributes["gen_ai.usage.input_tokens"] = usage.prompt_tokens
            attributes["gen_ai.usage.output_tokens"] = usage.completion_tokens
    span.set_attributes({name: value for name, value in attributes.items() if value is not None})
    if (processor.stream_status or 0) >= 500 and not processor.has_stream_ended:
        _record_error(span, "broken_stream")
