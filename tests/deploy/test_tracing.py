"""Spans, as a receiver decodes them from OTLP's protobuf messages."""

import subprocess
import sys

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from proxy.tracing import get_exporter_names
from proxy.tracing.provider import create_tracer_provider
from tests.support.fake_backend import make_chunk_event, make_error_response, make_stream_response
from tests.support.http_receiver import HttpReceiver
from tests.support.server import CHAT_PATH, Server, make_messages, wait_until

CALLER_SPAN_ID = "00f067aa0ba902b7"
ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318"}


@pytest.fixture(scope="module")
def receiver():
    with HttpReceiver() as running_receiver:
        yield running_receiver


@pytest.fixture(scope="module")
def server(shared_backend, receiver, tmp_path_factory):
    flags = "--backend", shared_backend.url, "--no-worker"
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, "OTEL_BSP_SCHEDULE_DELAY": "50"}
    with Server(tmp_path_factory.mktemp("tracing"), *flags, variables=variables) as running_server:
        yield running_server
    assert "Traceback" not in running_server.log_path.read_text()
    assert not any(b"canary" in request.raw_body for request in receiver.requests)


def build_headers(trace_id, flags="01"):
    return {"traceparent": f"00-{trace_id}-{CALLER_SPAN_ID}-{flags}", "tracestate": "vendor=a"}


def decode_attributes(message):
    return {
        item.key: getattr(item.value, item.value.WhichOneof("value")) for item in message.attributes
    }


def list_spans(receiver, trace_id):
    """Return the spans of a trace, with the server's first."""
    spans = []
    for request in receiver.requests:
        assert request.path == "/v1/traces"
        for group in ExportTraceServiceRequest.FromString(request.raw_body).resource_spans:
            assert decode_attributes(group.resource)["service.name"] == "shotcaller"
            spans += [span for scope in group.scope_spans for span in scope.spans]
    return sorted((s for s in spans if s.trace_id.hex() == trace_id), key=lambda span: span.kind)


def wait_for_spans(receiver, trace_id, count):
    wait_until(lambda: len(list_spans(receiver, trace_id)) >= count)
    return list_spans(receiver, trace_id)


@pytest.mark.parametrize(("is_stream", "trace_id"), [(False, "a1" * 16), (True, "a2" * 16)])
def test_spans_join_the_callers_trace_and_continue_at_the_backend(
    task, backend, receiver, is_stream, trace_id
):
    task.create_version()
    backend.respond = lambda body: "canary output"
    body = {"model": "small", "messages": make_messages("canary input"), "stream": is_stream}
    headers = build_headers(trace_id) | {"x-reference-id": "canary"}
    response = task.api.post(f"/tasks/{task.name}{CHAT_PATH}", json=body, headers=headers)

    server_span, client_span = wait_for_spans(receiver, trace_id, 2)
    assert (server_span.name, server_span.kind) == (f"POST {CHAT_PATH}", Span.SPAN_KIND_SERVER)
    assert server_span.parent_span_id.hex() == CALLER_SPAN_ID
    assert client_span.parent_span_id == server_span.span_id
    forwarded_headers = backend.chat_requests[-1].headers
    assert forwarded_headers["traceparent"] == f"00-{trace_id}-{client_span.span_id.hex()}-01"
    assert forwarded_headers["tracestate"] == "vendor=a"
    expected = {
        "http.response.status_code": 200,
        "shotcaller.task": task.name,
        "shotcaller.version": 1,
        "gen_ai.request.model": "small",
        "gen_ai.response.id": response.headers["x-request-id"],
    } | ({} if is_stream else {"gen_ai.usage.output_tokens": 2})
    assert expected.items() <= decode_attributes(server_span).items()


@pytest.mark.parametrize(
    ("response", "error_type", "trace_id"),
    [
        (make_error_response(500, "canary"), "500", "b1" * 16),
        (make_stream_response([make_chunk_event({"content": "a"})]), "broken_stream", "b2" * 16),
    ],
)
def test_backend_failure_marks_the_span(task, backend, receiver, response, error_type, trace_id):
    backend.respond = lambda body: response
    body = {"model": "small", "messages": make_messages("hi"), "stream": True}
    task.api.post(f"/tasks/{task.name}{CHAT_PATH}", json=body, headers=build_headers(trace_id))
    server_span, _ = wait_for_spans(receiver, trace_id, 2)
    assert server_span.status.code == Status.STATUS_CODE_ERROR
    assert decode_attributes(server_span)["error.type"] == error_type


def test_span_has_the_route_template_and_follows_the_callers_sampling(server, receiver):
    unsampled_id, trace_id = "c1" * 16, "c2" * 16
    server.api.get("/v1/tasks", headers=build_headers(unsampled_id, flags="00"))
    server.api.delete("/v1/users/canary?reason=canary", headers=build_headers(trace_id))
    (span,) = wait_for_spans(receiver, trace_id, 1)
    assert span.name == "DELETE /v1/users/{user}"
    assert list_spans(receiver, unsampled_id) == []


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"OTEL_SERVICE_NAME": "a"}, []),
        (ENDPOINT, ["otlp"]),
        (ENDPOINT | {"OTEL_SDK_DISABLED": "TRUE"}, []),
        (ENDPOINT | {"OTEL_TRACES_EXPORTER": "none"}, []),
        ({"OTEL_TRACES_EXPORTER": "otlp, console"}, ["otlp", "console"]),
    ],
)
def test_standard_variables_select_the_exporters(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert get_exporter_names() == expected


def test_missing_exporter_disables_tracing_with_a_warning(caplog):
    assert create_tracer_provider(["missing"]) is None
    assert "'missing' is not installed" in caplog.text


def test_relay_without_tracing_does_not_import_opentelemetry(tmp_path):
    script = (
        "import sys; from core.settings import Settings; from proxy.app import App; "
        "App(Settings()); sys.exit('opentelemetry' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
