"""Tests of backend response framing, keep-alive and connection loss."""

import socketserver
import ssl
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler

import pytest
import trustme

from tests.support.server import Server, get_error_message

STATUS_LINE_200 = b"HTTP/1.1 200 OK\r\n"
CONTENT_LENGTH_RESPONSE = STATUS_LINE_200 + b"Content-Length: 2\r\n\r\n{}"


class RawResponseHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.server.client_addresses.append(self.client_address)
        closes_connection = self.server.closes_connection
        self.wfile.write(self.server.raw_response)
        self.close_connection = closes_connection
        if self.close_connection:
            with suppress(OSError):
                self.request.unwrap()


@pytest.fixture(scope="module")
def relay_and_backend(tmp_path_factory):
    """Yield a relay and a TLS backend whose CA the relay trusts through SSL_CERT_FILE."""
    directory, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost").configure_cert(context)
    authority.cert_pem.write_to_path(directory / "authority.pem")
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), RawResponseHandler) as backend:
        backend.socket = context.wrap_socket(backend.socket, server_side=True)
        backend.daemon_threads, backend.client_addresses = True, []
        threading.Thread(target=backend.serve_forever, daemon=True).start()
        url = f"https://localhost:{backend.server_address[1]}/v1"
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SSL_CERT_FILE", str(directory / "authority.pem"))
            with Server(directory, "--backend", url, "--no-worker") as server:
                yield server, backend
        backend.shutdown()


def send_request(relay_and_backend, raw_response, closes_connection=False):
    server, backend = relay_and_backend
    backend.raw_response, backend.closes_connection = raw_response, closes_connection
    return server.api.post("/v1/embeddings", content=b"{}")


@pytest.mark.parametrize(
    ("raw_response", "closes_connection"),
    [
        (CONTENT_LENGTH_RESPONSE, False),
        (
            STATUS_LINE_200
            + b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n1\r\n}\r\n0\r\nA: b\r\n\r\n",
            False,
        ),
        (b"HTTP/1.1 103 Early Hints\r\nLink: a\r\n\r\n" + CONTENT_LENGTH_RESPONSE, False),
        (
            CONTENT_LENGTH_RESPONSE.replace(
                STATUS_LINE_200, STATUS_LINE_200 + b"Connection: close\r\n"
            ),
            True,
        ),
        (b"HTTP/1.0 200 OK\r\n\r\n{}", True),
    ],
)
def test_each_framing_returns_body_and_keep_alive_connection_is_reused(
    relay_and_backend, raw_response, closes_connection
):
    assert [
        send_request(relay_and_backend, raw_response, closes_connection).content for _ in range(3)
    ] == [b"{}"] * 3
    assert len(set(relay_and_backend[1].client_addresses[-3:])) == (3 if closes_connection else 1)


def test_unsolicited_response_is_discarded(relay_and_backend):
    assert (
        send_request(
            relay_and_backend,
            CONTENT_LENGTH_RESPONSE + CONTENT_LENGTH_RESPONSE.replace(b"{}", b"[]"),
        ).content
        == b"{}"
    )
    assert send_request(relay_and_backend, CONTENT_LENGTH_RESPONSE).content == b"{}"


def test_response_larger_than_buffer_and_empty_response_are_relayed(relay_and_backend):
    assert (
        len(
            send_request(
                relay_and_backend,
                STATUS_LINE_200 + b"Content-Length: 3000000\r\n\r\n" + b"x" * 3000000,
            ).text
        )
        == 3000000
    )
    assert send_request(relay_and_backend, b"HTTP/1.1 204 No Content\r\n\r\n").status_code == 204


@pytest.mark.parametrize(
    "raw_response", [b"", b"nonsense\r\n\r\n", STATUS_LINE_200, CONTENT_LENGTH_RESPONSE[:-1]]
)
def test_truncated_response_returns_502_without_retry(relay_and_backend, raw_response):
    initial_request_count = len(relay_and_backend[1].client_addresses)
    assert "backend" in get_error_message(
        send_request(relay_and_backend, raw_response, closes_connection=True), 502
    )
    assert len(relay_and_backend[1].client_addresses) == initial_request_count + 1


def test_untrusted_certificate_returns_502(tmp_path, relay_and_backend, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    url = f"https://localhost:{relay_and_backend[1].server_address[1]}/v1"
    with Server(tmp_path, "--backend", url, "--no-worker") as server:
        assert "SSL" in get_error_message(server.api.post("/v1/embeddings"), 502)


def test_slow_client_receives_full_stream_after_backend_closes(relay_and_backend):
    server, backend = relay_and_backend
    events = b"data: %b\n\n" % (b"x" * 1000) * 9000
    headers = b"Content-Type: text/event-stream\r\nContent-Length: %d\r\n\r\n" % len(events)
    backend.raw_response, backend.closes_connection = STATUS_LINE_200 + headers + events, True
    with server.api.stream("POST", "/v1/completions", content=b"{}") as response:
        assert sum(time.sleep(0.005) or len(chunk) for chunk in response.iter_raw()) == len(events)
