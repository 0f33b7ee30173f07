"""Name resolution, compression, trust and proxies of the client that all model calls use."""

import asyncio
import gzip
import json
import socket
import ssl
from contextlib import ExitStack

import pytest
import trustme
from starlette.responses import Response

from core.http.client import HttpClient
from core.settings import ModelSettings
from optimizer.llm.transport import ChatTransport
from tests.support.fake_backend import make_completion


def test_compressed_response_is_logged(task, backend):
    body = gzip.compress(json.dumps(make_completion({"content": "billing"})).encode())
    backend.respond = lambda _: Response(body, headers={"content-encoding": "gzip"})
    assert task.send_chat().parse().choices[0].message.content == "billing"
    (logged,) = task.wait_for_completions()
    assert (logged["status"], logged["output"]) == ("completed", "billing")


def test_next_address_is_tried_if_the_first_drops_packets(backend, monkeypatch):
    with ExitStack() as stack:
        # The kernel drops connection attempts to a listener whose queue is full.
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        stack.enter_context(socket.create_connection(listener.getsockname()))
        addresses = [
            (socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", address)
            for address in (listener.getsockname(), ("127.0.0.1", backend.port))
        ]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_: addresses)
        url = "http://backend.test/v1"
        assert b"small" in asyncio.run(HttpClient(url, "").fetch(f"{url}/models", None))


@pytest.mark.parametrize(("is_backend", "expected_tunnel_count"), [(False, 1), (True, 0)])
def test_system_trust_store_is_used_and_only_other_servers_use_the_proxy(
    tmp_path, monkeypatch, is_backend, expected_tunnel_count
):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    tunnels = []

    async def respond(reader, writer):
        await reader.readuntil(b"{}")
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok")

    async def respond_through_tunnel(reader, writer):
        tunnels.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await writer.start_tls(tls)
        await respond(reader, writer)

    async def send_call():
        server = await asyncio.start_server(respond, "127.0.0.1", ssl=tls)
        proxy = await asyncio.start_server(respond_through_tunnel, "127.0.0.1")
        server_port, proxy_port = (item.sockets[0].getsockname()[1] for item in (server, proxy))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{proxy_port}")
        settings = ModelSettings(url=f"https://127.0.0.1:{server_port}/v1")
        return await ChatTransport("writer", settings, 30, is_backend=is_backend).post_completion(
            b"{}"
        )

    assert asyncio.run(send_call()) == b"ok"
    assert len(tunnels) == expected_tunnel_count
